"""Copies of layers that share nothing with the originals."""

import types
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals


class Copier:
    """Copies layers and their weights. What the originals share, such as a tied weight, the copies share.

    It goes by attributes and not by `get_config`, which custom layers often lack and which unties weights.
    """

    def __init__(self, *, float32: bool = False, merge_lora: bool = False) -> None:
        self._float32, self._merge_lora = float32, merge_lora
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._channels: dict[int, list[int]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, keras.Layer):
            return self._layer(value)
        if isinstance(value, keras.Variable):
            return self._remember(value, _variable(value, self._float32))
        if isinstance(value, tf.Variable):
            return self._remember(value, tf.Variable(value, trainable=value.trainable))
        if isinstance(value, keras.random.SeedGenerator):
            generator = keras.random.SeedGenerator.from_config(value.get_config())
            generator.state.assign(value.state.numpy())
            return self._remember(value, generator)
        if isinstance(value, keras.metrics.Metric | keras.Optimizer):
            return self._remember(value, type(value).from_config(value.get_config()))
        if isinstance(value, types.MethodType) and isinstance(value.__self__, keras.Layer):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, keras.DTypePolicy) and self._float32 and "float" in value.compute_dtype:
            return keras.DTypePolicy("float32")
        if isinstance(value, dict):
            return {key: self(item) for key, item in value.items()}
        if isinstance(value, list | set):
            return (list if isinstance(value, list) else set)(map(self, value))
        if isinstance(value, tuple) and not hasattr(value, "_fields"):
            return tuple(map(self, value))
        return value

    def replace(self, original: keras.Layer, replacement: keras.Layer) -> None:
        """Has later copies hold `replacement` wherever their originals hold `original`."""
        self._remember(original, replacement)

    def narrow_inputs(self, model: keras.Model, channels: list[int]) -> None:
        """Has the model's copy take inputs with these sizes of their last axes, where those are not 0."""
        self._channels[id(model)] = channels

    def original(self, value: Any) -> Any:
        """What this is a copy of, or else the value itself."""
        return self._copies.get(id(value), (value,))[0]

    def copy_of(self, value: Any) -> Any:
        """None if none has been made."""
        return self._copies.get(id(value), (None, None))[1]

    def _layer(self, layer: keras.Layer) -> keras.Layer:
        if isinstance(layer, keras.Sequential | keras.Function):
            return self._model(layer)
        copy = self._remember(layer, _internals.blank_layer(layer))
        with keras.name_scope(layer.name):
            _internals.fill_layer(copy, layer, self)
        if self._merge_lora and getattr(copy, "lora_enabled", False):
            _internals.merge_lora(copy)
        return copy

    def _model(self, model: keras.Model) -> keras.Model:
        inputs = None
        if id(model) in self._channels:
            narrowed = map(_narrowed, model.inputs, self._channels[id(model)])
            structure = _internals.interface_of(_internals.functional_of(model))[0]
            inputs = keras.tree.pack_sequence_as(structure, list(narrowed))
        copy = self._remember(model, keras.models.clone_model(model, inputs, clone_function=self._operation))
        copy.activity_regularizer = model.activity_regularizer
        if type(copy) is not type(model):  # A subclass that builds its graph in `__init__`.
            copy.__class__ = type(model)
            for name, value in _internals.own_attributes(model).items():
                setattr(copy, name, self(value))
        return copy

    def _operation(self, operation: keras.Operation) -> keras.Operation:
        return self(operation) if isinstance(operation, keras.Layer) else operation.from_config(operation.get_config())

    def _remember(self, original: Any, copy: Any) -> Any:
        # Holding on to the original keeps its id from being used again.
        self._copies[id(original)] = self._copies[id(copy)] = (original, copy)
        return copy


def _narrowed(x: keras.KerasTensor, channels: int) -> keras.KerasTensor:
    shape = (*x.shape[:-1], channels) if channels and x.shape[-1] else x.shape
    return keras.Input(batch_shape=shape, dtype=x.dtype, name=x.name)


def _variable(variable: keras.Variable, float32: bool) -> keras.Variable:
    """It shares the original's memory until either changes."""
    dtype = "float32" if float32 and variable.dtype.endswith("float16") else variable.dtype
    copy = keras.Variable(
        tf.cast(tf.convert_to_tensor(variable.value), dtype),
        dtype=dtype,
        trainable=variable.value.trainable,  # Or a tape would not watch a frozen one once it is thawed.
        autocast=_internals.autocasts(variable),
        aggregation=variable.aggregation,
        name=variable.name,
    )
    copy.trainable = variable.trainable
    copy.regularizer, copy.constraint = variable.regularizer, variable.constraint
    return copy

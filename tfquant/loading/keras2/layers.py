"""A converter for each class of Keras 2 layer. Most layers are rebuilt from their config as they are."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfquant.errors import TfquantError, warn
from tfquant.loading.registered import hard_sigmoid_v2
from tfquant.loading.types import Config, Context, OldLayer

# Returns a Keras 3 layer, or a function that takes the old layer's call arguments and applies layers to them.
Converter = Callable[[OldLayer, Context], Callable]

# Options that Keras 3 lacks on some layers, and that do not change what those layers compute or learn.
_IDLE_OPTIONS = {
    *("batch_input_shape", "groups", "implementation", "input_length", "noise_shape", "time_major"),
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint", "query_shape", "key_shape", "value_shape"),
    *("has_input_vocabulary", "vocabulary_size", "encoding", "trainable", "rng_type"),
}


def converter_of(old: OldLayer) -> Converter | None:
    """How to convert a layer. None for models and custom layers, which are converted through their graph."""
    kind, module = type(old).__name__, type(old).__module__
    if module.startswith("tensorflow_model_optimization"):
        if kind not in CONVERTERS:
            raise TfquantError(f"Layer {old.name!r} is tfmot's {kind}, which is not supported. Use the float model.")
        return CONVERTERS[kind]
    if not module.startswith("tf_keras.") or kind in ("Functional", "Model", "Sequential"):
        return None
    return CONVERTERS.get(kind, rebuild)


def built_like(old: OldLayer, inputs: Any, **changes: Any) -> OldLayer:
    """A new `tf_keras` layer with the config of `old`, built for `inputs`. Its weights are yet to be set."""
    import tf_keras

    config = {**old.get_config(), **changes}
    # Custom ones cannot be looked up by name here.
    config |= {key: getattr(old, key, config[key]) for key in config if key.endswith(("_regularizer", "_constraint"))}
    config |= {key: "zeros" for key in config if key.endswith("_initializer")}
    twin = type(old).from_config(config)
    twin(keras.tree.map_structure(lambda x: tf_keras.Input(batch_shape=x.shape, dtype=x.dtype), inputs))
    return twin


def rebuild(old: OldLayer, conversion: Context, **changes: Any) -> keras.Layer:
    """The Keras 3 layer of the same class, options and weights."""
    return conversion.with_weights(old, _construct(old, conversion, **changes))


def copy_weights(old: OldLayer, new: keras.Layer) -> None:
    """Gives a built Keras 3 layer those of its Keras 2 original."""
    if new.weights:
        new.set_weights(old.get_weights())
    if isinstance(new, keras.layers.Normalization):
        new.finalize_state()
    if not old.trainable:  # only now, as it must reach the layers that `new` made when it was built
        new.trainable = False


def _construct(old: OldLayer, conversion: Context, **changes: Any) -> keras.Layer:
    cls = getattr(keras.layers, type(old).__name__, None)
    if cls is None:
        raise ValueError("Keras 3 has no such layer")
    accepted = {*inspect.signature(cls.__init__).parameters, "name", "dtype"}
    if issubclass(cls, keras.layers.RNN):
        accepted |= {*inspect.signature(keras.layers.RNN.__init__).parameters}
    options: Config = {}
    for key, value in {**old.get_config(), **_common(old, conversion), **changes}.items():
        if key not in accepted:
            if value and key not in _IDLE_OPTIONS and key != "activity_regularizer":
                warn(f"Layer {old.name!r} loses its option {key!r}, which Keras 3 lacks.")
        elif key in ("activation", "recurrent_activation"):
            options[key] = _activation(getattr(old, key), conversion)
        elif key.endswith(("_initializer", "_regularizer", "_constraint")):
            if value is not None and (helper := _helper(old, key, value, conversion)) is not None:
                options[key] = helper
        else:
            options[key] = value
    new = cls(**options)
    if old.activity_regularizer is not None and "activity_regularizer" not in options:
        saved = {"class_name": type(old.activity_regularizer).__name__, "config": old.activity_regularizer.get_config()}
        new.activity_regularizer = _helper(old, "activity_regularizer", saved, conversion)
    return new


def _common(old: OldLayer, conversion: Context) -> dict[str, Any]:
    policy = old.dtype_policy.name
    return {"name": conversion.name(old.name), "dtype": None if policy == "_infer" else policy}


def _helper(old: OldLayer, key: str, saved: Config | str, conversion: Context) -> object:
    """The Keras 3 initializer, regularizer or constraint for a saved one."""
    family = getattr(keras, f"{key.rpartition('_')[2]}s")
    name = saved["class_name"] if isinstance(saved, dict) else str(saved)
    cls: Any = conversion.objects.get(name) or getattr(family, name, None)
    if any(base.__module__.startswith("keras.") for base in getattr(cls, "__mro__", ())):
        options = saved["config"] if isinstance(saved, dict) else {}
        if family is keras.initializers:  # only ever used for weights that are then overwritten
            options = {key: value for key, value in options.items() if key != "dtype"}
        return cls.from_config(options)
    if family is not keras.initializers:
        warn(f"Layer {old.name!r} loses its custom {key}. To keep it, pass a Keras 3 class in custom_objects.")
    return None


def _activation(function: Callable, conversion: Context) -> Callable:
    if hasattr(function, "get_config"):
        return conversion.layer(function)
    if not getattr(function, "__module__", "").startswith(("tf_keras.", "tensorflow.")):
        return function
    name = {"swish": "silu", "softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}.get(function.__name__)
    name = name or function.__name__
    return hard_sigmoid_v2 if name == "hard_sigmoid" else getattr(keras.activations, name, function)


def _batch_normalization(old: OldLayer, conversion: Context) -> keras.Layer:
    axes = np.ravel(old.axis).tolist()
    if len(axes) > 1:
        raise ValueError("Keras 3 normalizes batches along one axis only")
    return rebuild(old, conversion, axis=axes[0])


def _relu(old: OldLayer, conversion: Context) -> keras.Layer:
    limit = None if old.max_value is None else float(old.max_value)
    return rebuild(
        old, conversion, max_value=limit, negative_slope=float(old.negative_slope), threshold=float(old.threshold)
    )


def _lambda(old: OldLayer, conversion: Context) -> keras.Layer:
    return keras.layers.Lambda(old.function, mask=old.mask, arguments=dict(old.arguments), **_common(old, conversion))


def _lookup(old: OldLayer, conversion: Context) -> keras.Layer:
    return _construct(old, conversion, vocabulary=old.get_vocabulary(include_special_tokens=False))


def _unconnected_rnn(old: OldLayer, conversion: Context) -> keras.Layer:
    cell = {"cell": conversion.layer(old.cell)} if type(old).__name__ == "RNN" else {}
    return _construct(old, conversion, **cell)


def _recurrent(old: OldLayer, conversion: Context) -> Callable:
    if type(old).__name__ == "Bidirectional":
        rnn = old.forward_layer
        forward, backward = (_unconnected_rnn(half, conversion) for half in (rnn, old.backward_layer))
        # Both versions put "forward_" and "backward_" before the names of the halves.
        forward.name, backward.name = forward.name.removeprefix("forward_"), backward.name.removeprefix("backward_")
        new = keras.layers.Bidirectional(forward, old.merge_mode, backward_layer=backward, **_common(old, conversion))
        conversion.with_weights(rnn, new.forward_layer)
        conversion.with_weights(old.backward_layer, new.backward_layer)
        new.forward_layer.supports_masking = new.backward_layer.supports_masking = True  # or Keras warns
        sequences = 1 if old.merge_mode else 2
    else:
        rnn, sequences = old, 1
        new = conversion.with_weights(old, _unconnected_rnn(old, conversion))

    conversion.pass_masks_through(new)

    def apply(inputs: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, list | tuple):  # Keras 2 appends the initial state to the inputs
            inputs, *state = inputs
            kwargs = {**kwargs, "initial_state": state} if state else kwargs
        if "mask" in kwargs:
            kwargs["mask"] = keras.tree.flatten(kwargs["mask"])[0]
        if not rnn.time_major:
            return new(inputs, **kwargs)
        outputs = keras.tree.flatten(new(keras.ops.swapaxes(inputs, 0, 1), **kwargs))
        count = sequences if rnn.return_sequences else 0
        return [keras.ops.swapaxes(output, 0, 1) for output in outputs[:count]] + outputs[count:]

    return apply


def _time_distributed(old: OldLayer, conversion: Context) -> Callable:
    made: list[keras.Layer] = []

    def apply(inputs: keras.KerasTensor, **kwargs: Any) -> keras.KerasTensor:
        if not made:  # a custom layer inside can be traced only now that its input is known
            step = keras.KerasTensor((None, *inputs.shape[2:]), inputs.dtype)
            inner = conversion.layer(old.layer, step)
            if not isinstance(inner, keras.Layer):
                inner = conversion.with_weights(old.layer, _unconnected_rnn(old.layer, conversion))
            made.append(keras.layers.TimeDistributed(inner, **_common(old, conversion)))
            conversion.pass_masks_through(made[0])
        return made[0](inputs, **kwargs)

    return apply


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch_normalization,
    "Lambda": _lambda,
    "LeakyReLU": lambda old, conversion: keras.layers.LeakyReLU(float(old.alpha), **_common(old, conversion)),
    "ReLU": _relu,
    "ThresholdedReLU": lambda old, conversion: keras.layers.ReLU(
        threshold=float(old.theta), **_common(old, conversion)
    ),
    "TimeDistributed": _time_distributed,
    "StackedRNNCells": lambda old, conversion: keras.layers.StackedRNNCells(
        [conversion.layer(cell) for cell in old.cells], **_common(old, conversion)
    ),
    **dict.fromkeys(("IntegerLookup", "StringLookup", "TextVectorization"), _lookup),
    **dict.fromkeys(
        ("RNN", "SimpleRNN", "GRU", "LSTM", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "Bidirectional"), _recurrent
    ),
}

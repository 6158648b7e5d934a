"""Turning a subclassed model or a custom block into the calls that it makes, where that is provably the same."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import generated_batch
from tfquant.errors import summary
from tfquant.graph.graph import Tensor, substitute, tensors_in
from tfquant.layers import Operation
from tfquant.metrics import Gap
from tfquant.tracing.lifting import Opened, lift
from tfquant.tracing.recording import Call, Masks, Opaque, Recording, graph_tensors, nesting_of, record

# In dB. Lifting may sum in another order, and 16-bit floats are good for little more than this.
_SAME, _SAME_IN_16_BITS = 70, 25
# For an open size: one that strides divide, or else one that fits a short table of positions.
_PROBE_SIZES = (32, 4)


def open_symbolically(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> Opened:
    """Calls the layer on symbolic tensors, which keeps each of its `keras.ops` as it is written.

    That takes a layer which uses no weights of its own, no masks and no open dimension's size.
    """
    if _internals.own_variables(layer):
        raise Opaque("it has weights of its own")
    passes_training = "training" in inspect.signature(layer.call).parameters

    def trace(mode: dict[str, Any]) -> Opened:
        return _trace(layer, args, (mode if passes_training else {}) | kwargs)

    opened = _in_both_modes(trace)
    _check_outputs(layer, opened, args, kwargs, {})
    return opened


def open_by_recording(
    layer: keras.Layer, args: tuple, kwargs: dict[str, Any], masks: Masks, made: dict[object, keras.Layer]
) -> Opened:
    """Runs the layer in a TensorFlow graph, and lifts that back to Keras."""
    adds_loss = {}

    def trace(mode: dict[str, Any]) -> Opened:
        recording = record(layer, args, mode | kwargs, masks)
        adds_loss[mode["training"]] = bool(recording.losses)
        return lift(layer, recording, made)

    opened = _in_both_modes(trace)
    if adds_loss[True]:
        recording = record(layer, args, {"training": True} | kwargs, masks)
        opened = _with_losses(opened, layer, recording, made)._replace(
            when="always" if adds_loss[False] else "training"
        )
    _check_outputs(layer, opened, args, kwargs, masks)
    return opened


def _with_losses(opened: Opened, layer: keras.Layer, recording: Recording, made: dict[object, keras.Layer]) -> Opened:
    """Lifts the layer again, with the losses of its `recording` in training as further outputs."""
    count = len(recording.outputs)
    recording.outputs += recording.losses
    whole = lift(layer, recording, made)
    has_own_mode = {id(call.operation) for call in opened.calls if "training" in call.kwargs}
    calls = [
        call if id(call.operation) in has_own_mode else call._replace(kwargs=_without_training(call.kwargs))
        for call in whole.calls
    ]
    return whole._replace(calls=calls, outputs=whole.outputs[:count], losses=whole.outputs[count:])


def calls_in(model: keras.Function) -> Opened:
    """The calls of a Functional model, in running order."""
    calls = [Call(*call) for call in _internals.calls_of(model)]
    return Opened(model.inputs, calls, model.outputs, nesting=nesting_of(_internals.interface_of(model)[1]))


def _in_both_modes(trace: Callable[[dict[str, Any]], Opened]) -> Opened:
    """`training` may choose between branches, which a graph cannot hold; so each value gets a trace."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            inference, training = trace({"training": False}), trace({"training": True})
            if _describe(inference, training) != _describe(training, inference):
                raise Opaque("it does different things in training and inference")
    except Opaque:
        raise
    except Exception as error:  # The user's own code ran, so anything may come.
        if "KerasTensor" in str(error):
            raise Opaque("it calls TensorFlow directly") from error
        raise Opaque(f"tracing it failed ({summary(error)})") from error
    calls = []
    for call, other in zip(inference.calls, training.calls, strict=True):
        given = call.kwargs.get("training"), other.kwargs.get("training")
        if given[0] != given[1] and (given[0] or not given[1]):
            raise Opaque("it does different things in training and inference")
        calls.append(call if given[0] == given[1] else call._replace(kwargs=_without_training(call.kwargs)))
    return inference._replace(calls=calls, notes=training.notes)


def _trace(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> Opened:
    inputs = {x: keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in dict.fromkeys(tensors_in([args, kwargs]))}
    with _internals.Substitution([]) as scope:
        results = layer.call(*substitute(args, inputs), **substitute(kwargs, inputs))
        model = keras.Model(list(inputs.values()), tensors_in(results))
    given = keras.tree.flatten([call[1:3] for call in _internals.calls_of(model)])
    if scope.reads or any(isinstance(value, keras.Variable) for value in given):
        raise Opaque("it reads the weights of another layer")
    if scope.losses:
        raise Opaque("it calls add_loss")
    return calls_in(model)._replace(nesting=nesting_of(results))


def _describe(opened: Opened, other: Opened) -> list[object]:
    """Each call and its wiring, in a form that compares with the other trace."""
    shared = {id(call.operation) for call in other.calls}
    numbers: dict[Tensor, str] = {tensor: f"#{index}" for index, tensor in enumerate(opened.inputs)}
    steps: list[object] = []
    for operation, args, kwargs, outputs in opened.calls:
        kwargs = _without_training(kwargs)
        if not isinstance(operation, keras.Layer):
            operation, tensors = Operation.lift(operation, args, kwargs)
            args, kwargs = (tensors,), {}
        # A layer without weights may be made anew in each call.
        is_new = id(operation) not in shared and not operation.weights
        what = {**operation.get_config(), "name": type(operation), "dtype": None} if is_new else id(operation)
        steps.append((what, repr(substitute((args, kwargs), numbers))))
        numbers.update({tensor: f"#{len(numbers) + index}" for index, tensor in enumerate(outputs)})
    return [*steps, substitute(opened.outputs, numbers)]


def _without_training(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if key != "training"}


def _check_outputs(layer: keras.Layer, opened: Opened, args: tuple, kwargs: dict[str, Any], masks: Masks) -> None:
    """Runs the layer and the calls that are to stand for it on generated inputs."""
    tensors = list(dict.fromkeys(tensors_in([args, kwargs])))

    def in_layer(size: int) -> list[tf.Tensor]:
        probe = dict(zip(tensors, _probe(tensors, masks, size), strict=True))
        return graph_tensors(layer(*substitute(args, probe), **{**substitute(kwargs, probe), "training": False}))

    for size in _PROBE_SIZES:
        # The scope takes what a call does to seeds and states.
        with contextlib.suppress(ValueError, tf.errors.OpError), keras.StatelessScope():
            expected = in_layer(size)
            break
    else:
        return  # The layer itself takes no generated inputs, so there is nothing to compare with.
    try:
        with keras.StatelessScope():
            actual = _run(opened, _probe(tensors, masks, size))
    except (ValueError, tf.errors.OpError) as error:
        raise Opaque(f"its trace fails ({summary(error)})") from error
    least = _SAME_IN_16_BITS if any("16" in each.compute_dtype for each in _internals.all_layers(layer)) else _SAME
    if len(expected) != len(actual) or not all(_agree(*pair, least) for pair in zip(expected, actual, strict=True)):
        raise Opaque("its trace gave other outputs")


def _probe(tensors: list[Tensor], masks: Masks, size: int) -> list[tf.Tensor]:
    """Where a tensor has a mask, the last step of its first row is padding."""
    values = [tf.convert_to_tensor(x) for x in generated_batch(tensors, 2, unknown=size)]
    for tensor, x in zip(tensors, values, strict=True):
        if tensor in masks:
            mask = np.ones(x.shape[: masks[tensor].shape.rank], bool)
            mask.flat[mask[0].size - 1] = mask[0].size == 1
            _internals.set_mask(x, tf.cast(mask, masks[tensor].dtype))
    return values


def _run(opened: Opened, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
    values = dict(zip(opened.inputs, inputs, strict=True))
    for operation, args, kwargs, outputs in opened.calls:
        args, kwargs = substitute((args, kwargs), values)
        if isinstance(operation, keras.Layer):
            kwargs = {"training": False, **kwargs}
        values.update(zip(outputs, graph_tensors(operation(*args, **kwargs)), strict=True))
    return [values[tensor] for tensor in opened.outputs]


def _agree(expected: tf.Tensor, actual: tf.Tensor, least_sqnr: float) -> bool:
    if expected.shape != actual.shape or not expected.dtype.is_floating:
        return np.array_equal(expected, actual)
    return Gap.of(expected, actual).sqnr >= least_sqnr

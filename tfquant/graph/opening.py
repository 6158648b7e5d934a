"""Turning a subclassed model or a custom block into the calls that it makes, where that is provably the same."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfquant import _internals
from tfquant.data import generated_batch
from tfquant.errors import summary
from tfquant.graph.graph import Tensor, substitute, tensors_in
from tfquant.graph.lifting import Opened, lift
from tfquant.graph.recording import Call, Masks, Opaque, record
from tfquant.layers import Operation


def open_symbolically(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> Opened:
    """Calls the layer on symbolic tensors, which keeps each of its `keras.ops` as it is written.

    That takes a layer which uses no weights of its own, no masks and no open dimension's size.
    """
    if _internals.own_variables(layer):
        raise Opaque("it has weights of its own")
    passes_training = "training" in inspect.signature(layer.call).parameters
    models = []

    def trace(mode: dict[str, Any]) -> Opened:
        models.append(_trace(layer, args, (mode if passes_training else {}) | kwargs))
        if len(models) == 1:
            _check_outputs(layer, models[0], args, kwargs)
        return calls_in(models[-1])

    return _in_both_modes(trace)


def open_by_recording(
    layer: keras.Layer, args: tuple, kwargs: dict[str, Any], masks: Masks, made: dict[object, keras.Layer]
) -> Opened:
    """Runs the layer in a TensorFlow graph, and lifts that back to Keras."""
    return _in_both_modes(lambda mode: lift(layer, record(layer, args, mode | kwargs, masks), made))


def calls_in(model: keras.Function) -> Opened:
    return Opened(model.inputs, [Call(*call) for call in _internals.calls_of(model)], model.outputs)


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


def _trace(layer: keras.Layer, args: tuple, kwargs: dict[str, Any]) -> keras.Model:
    inputs = {x: keras.Input(batch_shape=x.shape, dtype=x.dtype) for x in dict.fromkeys(tensors_in([args, kwargs]))}
    with _internals.Substitution([]) as scope:
        results = layer.call(*substitute(args, inputs), **substitute(kwargs, inputs))
        model = keras.Model(list(inputs.values()), tensors_in(results))
    given = keras.tree.flatten([call[1:3] for call in _internals.calls_of(model)])
    if scope.reads or any(isinstance(value, keras.Variable) for value in given):
        raise Opaque("it reads the weights of another layer")
    if scope.losses:
        raise Opaque("it calls add_loss")
    return model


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


def _check_outputs(layer: keras.Layer, model: keras.Model, args: tuple, kwargs: dict[str, Any]) -> None:
    tensors = list(dict.fromkeys(tensors_in([args, kwargs])))
    probe = [keras.ops.convert_to_tensor(x) for x in generated_batch(tensors, 3)]
    args, kwargs = substitute((args, kwargs), dict(zip(tensors, probe, strict=True)))
    results = layer(*args, **{**kwargs, "training": False}), model(probe, training=False)
    pairs = zip(*([y for y in keras.tree.flatten(each) if y is not None] for each in results), strict=True)
    if not all(np.array_equal(expected, actual, equal_nan=True) for expected, actual in pairs):
        raise Opaque("its trace gave other outputs")

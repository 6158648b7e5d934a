"""Checking that a converted model gives the outputs of its Keras 2 original."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError, summary, warn
from tfquant.loading.keras2.convert import Conversion, ConvertedModel
from tfquant.loading.types import Objects, OldLayer, OldModel

# The largest difference allowed, as a share of the output's largest value.
TOLERANCE = 1e-3
TOLERANCE_16_BIT = 5e-2
_UNKNOWN_SIZES = (32, 224)  # tried in turn for the dimensions that a model leaves open
# A quarter of a gigabyte.
_MAX_INPUT_VALUES = 2**26


def convert_and_check(old: OldModel, objects: Objects) -> keras.Model:
    """The same model in Keras 3. Raises, naming the first layer, if its outputs differ."""
    conversion = Conversion(objects)
    graph = conversion.run(old)
    for size in _UNKNOWN_SIZES:
        try:
            inputs = _generate_inputs(graph.old, size)
            expected = _run(old, inputs)
            break
        except (ValueError, tf.errors.OpError) as error:
            reason = f"it does not run on generated inputs ({summary(error)})"
    else:
        warn(f"The conversion of {old.name!r} was not checked against Keras 2: {reason}.")
        return graph.new
    is_16_bit = any("16" in str(getattr(layer, "compute_dtype", "")) for layer in old.submodules)
    tolerance = TOLERANCE_16_BIT if is_16_bit else TOLERANCE
    try:
        actual = _run(graph.new, inputs)
    except Exception as error:
        raise TfquantError(
            f"{old.name!r} does not run in Keras 3: {summary(error)}. Rebuild it there and copy the weights."
        ) from error
    if _agree(expected, actual, tolerance):
        return graph.new
    if not _agree(expected, _run(old, inputs), tolerance):
        warn(f"The conversion of {old.name!r} was not checked against Keras 2: its outputs are random.")
        return graph.new
    culprit = _first_difference(graph, inputs, conversion, tolerance) or old
    raise TfquantError(
        f"The model gives other outputs in Keras 3 than in Keras 2, first at layer {culprit.name!r} "
        f"({type(culprit).__name__}). Replace that layer, or rebuild the model in Keras 3 and copy the weights."
    )


def _generate_inputs(model: OldModel, unknown_size: int) -> Any:
    random = np.random.default_rng(0)
    vocabularies = [layer.input_dim for layer in model.submodules if type(layer).__name__ == "Embedding"]
    limit = min([8, *vocabularies])

    def generate(tensor: tf.Tensor) -> tf.Tensor:
        shape = [size or (unknown_size if axis else 2) for axis, size in enumerate(tensor.shape)]
        if math.prod(shape) > _MAX_INPUT_VALUES:
            raise ValueError("they would be too large")
        values: np.ndarray
        if tensor.dtype.is_floating:  # an Embedding may be fed floats, which it truncates
            values = random.uniform(0, limit - 0.01, shape) if vocabularies else random.standard_normal(shape)
        else:
            values = random.integers(0, {tf.bool: 2, tf.uint8: 256}.get(tensor.dtype, limit), shape)
        if len(shape) > 1 and shape[1] > 1:
            values[0, -1] = 0  # padding, which brings masks into play
        return tf.constant(values.astype(str)) if tensor.dtype == tf.string else tf.cast(values, tensor.dtype)

    return tf.nest.map_structure(generate, model.input)


def _run(model: OldModel, inputs: Any) -> list[tf.Tensor]:
    with _fresh_states(model):
        return tf.nest.flatten(model(inputs, training=False))


@contextlib.contextmanager
def _fresh_states(model: OldModel) -> Iterator[None]:
    """Starts stateful recurrent layers from zero, and afterwards puts back the states they had."""
    states = [state for layer in _stateful_layers(model) for state in tf.nest.flatten(list(layer.states))]
    saved = [state.numpy() for state in states]
    for state, value in zip(states, saved, strict=True):
        state.assign(np.zeros_like(value))
    try:
        yield
    finally:
        for state, value in zip(states, saved, strict=True):
            state.assign(value)


def _stateful_layers(layer: OldLayer) -> Iterator[OldLayer]:
    if hasattr(layer, "cell") and layer.stateful:
        yield layer
    halves = [getattr(layer, name) for name in ("forward_layer", "backward_layer") if hasattr(layer, name)]
    for inner in getattr(layer, "layers", halves):
        yield from _stateful_layers(inner)


def _agree(expected: list[tf.Tensor], actual: list[tf.Tensor], tolerance: float) -> bool:
    def close(old: tf.Tensor, new: tf.Tensor) -> bool:
        if old.shape != new.shape:
            return False
        if not old.dtype.is_floating:
            return np.array_equal(old, new)
        old, new = np.asarray(old).astype("float64"), np.asarray(new).astype("float64")
        peak = np.abs(old[np.isfinite(old)]).max(initial=0)
        return np.allclose(old, new, rtol=0, atol=tolerance * peak + 1e-7, equal_nan=True)

    return len(expected) == len(actual) and all(map(close, expected, actual))


def _first_difference(
    graph: ConvertedModel, inputs: Any, conversion: Conversion, tolerance: float
) -> "OldLayer | None":
    """The first Keras 2 layer whose results differ, looking inside nested models."""
    import tf_keras

    def probe(kind: type, model: OldModel, tensors: list[list]) -> Iterator[list[tf.Tensor]]:
        flat = [tensor for group in tensors for tensor in group]
        values = iter(_run(kind(model.inputs, flat), tf.nest.flatten(inputs)))
        return ([next(values) for _ in group] for group in tensors)

    expected = probe(tf_keras.Model, graph.old, [step.old_outputs for step in graph.steps])
    actual = probe(keras.Model, graph.new, [step.new_outputs for step in graph.steps])
    for step, old, new in zip(graph.steps, expected, actual, strict=True):
        if not _agree(old, new, tolerance):
            if step.layer not in conversion.graphs:
                return step.layer
            (inner_inputs,) = probe(tf_keras.Model, graph.old, [tf.nest.flatten(step.old_inputs)])
            return _first_difference(conversion.graphs[step.layer], inner_inputs, conversion, tolerance) or step.layer
    return None

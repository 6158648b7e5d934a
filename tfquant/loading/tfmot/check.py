"""Checking a converted tfmot model against `tf_keras`, from one rounding to the next.

End to end, one value that rounds the other way sets off more in each later layer, which would hide a real
difference. So each stretch starts from tfmot's own tensors, and must then arrive within half a step of tfmot's.
"""

from collections import defaultdict
from collections.abc import Mapping, Set

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import generated_batch
from tfquant.errors import TfquantError, summary, warn
from tfquant.layers import Grid, Quantizer, intercept
from tfquant.loading.keras2.check import TOLERANCE
from tfquant.loading.tfmot.layers import Mark
from tfquant.loading.types import OldModel
from tfquant.tracing.trace import trace

_SAMPLES = 5
_HALF_A_STEP = 0.55
_ALLOWED_SHARE = 0.01


def check_against_tfmot(
    old: OldModel, quantized: keras.Model, marks: Mapping[Quantizer, Mark], kept: Set[Quantizer]
) -> None:
    """`kept` has the quantizers of the weights that tfmot rounds too."""
    graph = trace(quantized)
    inputs = generated_batch(graph.flat_inputs, _SAMPLES)
    readers = graph.consumers()
    for index, tensor in enumerate(graph.flat_inputs):
        for mark in (marks[node.layer] for node in readers[tensor][:1] if node and node.layer in marks):
            inputs[index] = mark.range.low + inputs[index] / 2 * (mark.range.high - mark.range.low)
    seen: dict[int, list[np.ndarray]] = defaultdict(list)
    try:
        expected = _run(old, [tf.constant(x) for x in inputs], seen)
    except (ValueError, tf.errors.OpError) as error:
        warn(f"{old.name!r} was not checked against tfmot: it does not run on generated inputs ({summary(error)}).")
        return

    def follow_tfmot(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
        mark = marks.get(quantizer)
        if quantizer in kept or (mark and mark.of is None and not mark.derived):
            return grid.round(x)
        if mark is None or mark.of is None:  # tfmot rounds neither biases nor what was given a range here
            return x
        clipped = np.clip(x, *grid.round([-np.inf, np.inf]))
        # A shared layer has several results.
        shares = [_share_apart(y, clipped, _HALF_A_STEP * float(grid.scale)) for y in seen[mark.of]]
        _require(min(shares), quantizer.sources[site][-1])
        return tf.constant(seen[mark.of][np.argmin(shares)])

    with intercept(follow_tfmot):
        actual = graph.run(inputs)
    for name, wanted, got in zip(graph.output_names, expected, actual, strict=True):
        wanted, got = (np.asarray(y, np.float64) for y in (wanted, got))
        _require(_share_apart(wanted, got, TOLERANCE * np.abs(wanted).max() + 1e-7), name)


def _run(model: OldModel, inputs: list[tf.Tensor], seen: dict[int, list[np.ndarray]]) -> list[tf.Tensor]:
    """Runs a `tf_keras` model layer by layer, and keeps each layer's first result under the layer's id."""
    nodes = _internals.keras2_nodes(model)
    if not nodes:
        raise ValueError("it is a subclassed model")
    values = dict(zip(map(id, model.inputs), inputs, strict=True))
    for node in nodes:
        args, kwargs = tf.nest.map_structure(lambda x: values.get(id(x), x), (node.call_args, node.call_kwargs))
        if _internals.keras2_nodes(node.layer):
            outputs = _run(node.layer, tf.nest.flatten(args[0]), seen)
        else:
            outputs = tf.nest.flatten(node.layer(*args, **kwargs))
        seen[id(node.layer)].append(np.asarray(outputs[0]))
        values.update(zip(map(id, tf.nest.flatten(node.outputs)), outputs, strict=True))
    return [values[id(tensor)] for tensor in model.outputs]


def _share_apart(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> float:
    """The share of values that differ, in the median sample: a tie just before a softmax moves a whole sample."""
    if expected.shape != actual.shape:
        return 1.0
    apart = np.atleast_1d(~np.isclose(expected, actual, rtol=0, atol=tolerance, equal_nan=True))
    return float(np.median(apart.reshape(len(apart), -1).mean(1)))


def _require(share: float, layer: str) -> None:
    if share > _ALLOWED_SHARE:
        raise TfquantError(
            f"The converted model differs from tfmot's in {share:.0%} of the values after {layer!r}. "
            "Replace that layer, or quantize the float model with tfquant."
        )

"""A model as a pruned TensorFlow graph, with its large weights held apart, since every converter copies constants."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.caching import with_shared_tables
from tfquant.exporting.source import Marker, Rounding, Source, StandIn
from tfquant.exporting.substitutes import SUBSTITUTES, Substitute
from tfquant.graph.graph_def import GraphDef, node_of, pruned
from tfquant.quiet import native_logs_off

LARGE = 2**14
"""From this many values, a float weight is not worth a converter's copies for the sake of its constant folding."""


class Frozen(NamedTuple):
    """A traced model, and the names of its input and output tensors."""

    graph_def: GraphDef
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, Rounding | np.ndarray]
    """What the other placeholders stand for: a quantized weight or bias, or a large float weight."""


def freeze(
    source: Source,
    batch_size: int | None,
    mark: Marker,
    *,
    remark: Marker | None = None,
    apart: bool = True,
    substitutes: Mapping[str, Substitute] = SUBSTITUTES,
    stand_in: StandIn | None = None,
) -> Frozen:
    """The markers are those of `Source.call`. Unless weights stay `apart`, `mark` gets them too."""
    stored = [rounding for rounding in source.roundings.values() if apart and rounding.weights is not None]

    def function(inputs: list[tf.Tensor], weights: list[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(stored, weights, strict=True))

        def marked(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
            return given[rounding] if rounding in given else mark(rounding, x)

        with _internals.substituting(substitutes):
            may_draw = "StatelessRandomNormalV2" in substitutes
            return source.call(inputs, marked, remark, may_draw=may_draw, stand_in=stand_in)

    signature = source.signature(batch_size)
    specs = [tf.TensorSpec(np.shape(rounding.weights)) for rounding in stored]  # type: ignore[arg-type]
    traced = tf.function(function, autograph=False).get_concrete_function(signature, specs)
    inputs, outputs = [x.name for x in traced.inputs], [y.name for y in traced.outputs]
    graph_def = pruned(traced.graph.as_graph_def(), [*inputs[: len(signature)], *outputs])
    nodes = {node.name: node for node in graph_def.node}
    captured = {x.name: value for value, x in traced.graph.captures if x.op.name in nodes}
    if any(value.dtype == tf.resource for value in captured.values()):  # Variables that Keras does not own.
        with native_logs_off():
            graph_def, inputs, outputs = _internals.frozen_graph(traced)
        captured = {}

    weights: dict[str, Rounding | np.ndarray] = dict(zip(inputs[len(signature) :], stored, strict=False))
    for name, value in captured.items():
        if apart and value.ndim > 1 and value.shape.num_elements() >= LARGE:
            weights[name] = np.asarray(value)
        else:
            node = nodes[node_of(name)]
            node.op = "Const"
            node.ClearField("attr")
            node.attr["dtype"].type = value.dtype.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value.numpy(), value.dtype))
    names = dict(zip(inputs, source.input_names, strict=False))
    graph_def = with_shared_tables(graph_def, names, outputs)
    present = {node.name for node in graph_def.node}
    weights = {name: weight for name, weight in weights.items() if node_of(name) in present}
    return Frozen(graph_def, inputs[: len(signature)], outputs, weights)

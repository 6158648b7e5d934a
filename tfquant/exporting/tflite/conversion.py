"""TensorFlow's converter, used for the float graph alone."""

import re

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers

from tfquant import _internals
from tfquant.errors import TfquantError, summary
from tfquant.exporting.freezing import freeze
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.substitutes import SUBSTITUTES
from tfquant.exporting.tflite.editor import Op, Subgraph
from tfquant.exporting.tflite.flatbuffer import read
from tfquant.exporting.tflite.substitutes import MARKER, TFLITE_SUBSTITUTES, marker
from tfquant.graph.graph_def import GraphDef, node_of
from tfquant.quiet import native_logs_off


def convert(source: Source, batch_size: int | None) -> tuple[list[Subgraph], dict[Op, Rounding]]:
    """The model in float, with its weights on their grids, and what each `MARKER` in it rounds to.

    Weights pass through the converter as inputs. So it neither copies nor changes them, and they stay who they are.
    """
    roundings = [None, *source.roundings.values()]
    numbers = {rounding: number for number, rounding in enumerate(roundings)}

    def mark(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
        if scaler := rounding.grid.scaler:
            # The marker has both, for a kernel that rounds its own input.
            return marker(_rounded_at_run_time(x, scaler.spatial), numbers[rounding], x)
        return marker(x, numbers[rounding])

    def remark(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
        return x if rounding.grid.scaler else mark(rounding, x)

    frozen = freeze(source, batch_size, mark, remark=remark, substitutes=SUBSTITUTES | TFLITE_SUBSTITUTES)
    arrays = [weight.values if isinstance(weight, Rounding) else weight for weight in frozen.weights.values()]
    specs = [*source.signature(batch_size), *(tf.TensorSpec(x.shape, x.dtype) for x in map(np.asarray, arrays))]
    ports = list(map(tf.TensorSpec.from_spec, specs, [*frozen.inputs, *frozen.weights]))
    unrounded = {*frozen.outputs, *_after_zero_sums(frozen.graph_def)}
    for node in frozen.graph_def.node:
        if node.op == "EnsureShape":
            node.op = "Identity"
            del node.attr["shape"]
        # An output loses its name to "Identity". This way a marker's does, and not that of the last layer.
        if f"{node.name}:0" in unrounded:
            node.op, node.attr["message"].s = MARKER, b"0"
            node.attr["U"].list.SetInParent()
    try:
        with native_logs_off():
            content = _internals.tflite_from_graph(frozen.graph_def, ports, frozen.outputs)
        subgraphs = read(content)
    except Exception as error:  # The converter's errors share no base class.
        layer, cause = source.layer_of(str(error)), re.search(r"error: (?!.*loc\()(.+)", str(error))
        raise TfquantError(
            f"TFLite cannot convert {layer or source.graph.name}: {cause[1][:300] if cause else summary(error)}. "
            "Replace that layer, or give the inputs a fixed shape."
        ) from error

    main, count = subgraphs[0], len(frozen.inputs)
    weights, main.inputs = main.inputs[count:], main.inputs[:count]
    for x, array in zip(weights, arrays, strict=True):
        x.data = array
    _name_by_layer(subgraphs, source)
    for x, rounding in zip(weights, frozen.weights.values(), strict=True):
        if isinstance(rounding, Rounding):
            x.rounding, x.fields.name = (
                rounding,
                f"{rounding.layer}/{rounding.quantizer.name.removesuffix('_quantizer')}",
            )
    ops = [op for subgraph in subgraphs for op in subgraph.ops]
    if unknown := [op for op in ops if not op.is_builtin and op.kind != MARKER]:
        missing = ", ".join(
            dict.fromkeys(f"{op.layers[0]} uses {op.kind}" for op in unknown if op.kind != "Placeholder")
        )
        raise TfquantError(f"{missing}, which TFLite does not have for these inputs. Replace that layer.")
    messages = {op: flexbuffers.Loads(op.fields.customOptions.tobytes()) for op in ops if op.kind == MARKER}
    markers = {op: marked for op, options in messages.items() if (marked := roundings[int(options["message"])])}
    for subgraph in subgraphs:
        subgraph.rewrite(lambda op: op.inputs[0] if op.kind == MARKER and op not in markers else None)
    return subgraphs, markers


def _after_zero_sums(graph_def: GraphDef) -> list[str]:
    """Makes room for a marker between a sum with zeros and its ReLU, which the converter would drop together."""
    nodes, places = {node.name: node for node in graph_def.node}, []

    def is_zero(tensor: str) -> bool:
        node = nodes[node_of(tensor)]
        if node.op == "Identity":
            return is_zero(node.input[0])
        return node.op == "Const" and not tf.make_ndarray(node.attr["value"].tensor).any()

    for relu in (node for node in nodes.values() if node.op in ("Relu", "Relu6")):
        if (total := nodes[node_of(relu.input[0])]).op in ("AddV2", "BiasAdd") and any(map(is_zero, total.input)):
            place = graph_def.node.add(name=f"{relu.name}_input", op="Identity", input=relu.input)
            place.attr["T"].CopyFrom(relu.attr["T"])
            relu.input[0] = place.name
            places.append(f"{place.name}:0")
    return places


def _rounded_at_run_time(x: tf.Tensor, per_sample: bool) -> tf.Tensor:
    largest = tf.reduce_max(tf.abs(x), list(range(1, x.shape.rank)) if per_sample else -1, keepdims=True)
    scale = tf.maximum(largest / 127, 2.0**-100)
    return tf.round(x / scale) * scale


def _name_by_layer(subgraphs: list[Subgraph], source: Source) -> None:
    """Finds each operation's Keras layers, and shortens the tensors' names: those are much of a small file."""
    for x, name in zip(subgraphs[0].inputs, source.input_names, strict=True):
        x.fields.name = name
    callers = {0: [source.graph.name]}
    for number, subgraph in enumerate(subgraphs):
        layers = dict.fromkeys(subgraph.inputs, callers.get(number, callers[0]))
        for op in subgraph.ops:
            # A fused operation joins the names of its parts, the last one first.
            parts = [part for y in op.outputs[:1] for part in reversed(y.fields.name.split(";"))]
            inherited = next((layers[x] for x in op.inputs if x in layers), callers.get(number, callers[0]))
            op.layers = list(dict.fromkeys(filter(None, map(source.layer_of, parts)))) or inherited
            layers.update(dict.fromkeys(op.outputs, op.layers))
            for name, value in vars(op.options).items() if op.options else ():
                if name.endswith("SubgraphIndex"):
                    callers[value] = op.layers
            for x in op.inputs:
                if x.data is not None:
                    x.fields.name = f"{op.layers[0]}/constant"
            for y in op.outputs:
                y.fields.name = f"{op.layers[-1]}/{op.kind.lower()}"

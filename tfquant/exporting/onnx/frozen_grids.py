"""A frozen graph's `QuantizeAndDequantize` nodes, in terms that tf2onnx gets right.

It takes every such node for 8 bits that round to even, and does not clip a narrow range.
"""

import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.exporting.substitutes import substituted
from tfquant.graph import Note
from tfquant.graph.graph_def import GraphDef

_OPS = ("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
_TINY = 1e-30  # the step of a range that is empty


def runnable(graph_def: GraphDef) -> GraphDef:
    """On a CPU, only the third version of the op takes a range for each channel."""

    def rewrite(op: tf.Operation) -> tf.Tensor | None:
        if op.type.endswith("V3") or op.get_attr("axis") == -1:
            return None
        kept = {key: op.get_attr(key) for key in ("num_bits", "signed_input", "range_given", "narrow_range", "axis")}
        return tf.raw_ops.QuantizeAndDequantizeV3(
            input=op.inputs[0], input_min=op.inputs[1], input_max=op.inputs[2], **kept
        )

    return substituted(graph_def, dict.fromkeys(_OPS, rewrite))


def convertible(graph_def: GraphDef) -> tuple[GraphDef, list[Note]]:
    """A grid that fits in 8 bits becomes a clip and an 8-bit node with the same step. Any other becomes arithmetic."""
    for function in graph_def.library.function:
        for node in (node for node in function.node_def if node.op in _OPS):
            raise TfquantError(
                f"{node.name!r} quantizes inside a function or loop. Inline or unroll it, and freeze again."
            )
    notes = []

    def rewrite(op: tf.Operation) -> tf.Tensor:
        x, axis, signed = op.inputs[0], op.get_attr("axis"), op.get_attr("signed_input")
        bits = tf.get_static_value(op.inputs[3]) if op.type.endswith("V3") else op.get_attr("num_bits")
        if bits is None or (axis != -1 and x.shape.rank is None):
            raise TfquantError(f"The num_bits or the rank of {op.name!r} is not known. Make it a constant.")
        first = -(2 ** (int(bits) - 1)) + op.get_attr("narrow_range") if signed else 0
        last = 2 ** (int(bits) - signed) - 1
        others = None if axis == -1 else [i for i in range(x.shape.rank) if i != axis]
        shape = [] if axis == -1 else [-1] + [1] * (x.shape.rank - 1 - axis)
        given = op.get_attr("range_given")
        low, high = op.inputs[1:3] if given else (tf.reduce_min(x, others), tf.reduce_max(x, others))
        rounds_up = not op.type.endswith("V3") and op.get_attr("round_mode") == b"HALF_UP"

        ends = [tf.get_static_value(end) for end in (low, high)]
        if bits <= 8 and not rounds_up and not any(end is None for end in ends):
            step = np.maximum(np.maximum(ends[0] / (first or np.inf), ends[1] / last), _TINY).astype(np.float32)
            whole = (-128, 127) if signed else (0, 255)
            if (first, last) != whole:
                x = tf.maximum(tf.minimum(x, step.reshape(shape) * last), step.reshape(shape) * first)
            low, high = (step * np.float32(end) for end in whole)
            return tf.raw_ops.QuantizeAndDequantizeV3(
                input=x, input_min=low, input_max=high, num_bits=8, signed_input=signed, axis=axis
            )
        notes.append(Note(op.name, "it rounds in float32: Q/DQ needs a fixed range, ties to even and 8 bits at most"))
        step = tf.reshape(tf.maximum(tf.maximum(low / (first or np.inf), high / last), _TINY), shape)
        steps = tf.maximum(tf.minimum(x / step, last), first)
        return (tf.floor(steps + 0.5) if rounds_up else tf.round(steps)) * step

    return substituted(graph_def, dict.fromkeys(_OPS, rewrite)), notes

"""Recurrent layers as ONNX's LSTM, GRU and RNN operators."""

import keras
import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.exporting.loops import Loopless, States, replace_loops
from tfquant.exporting.onnx.edits import DQ, add, array, find, replace
from tfquant.exporting.onnx.substitutes import onnx_op
from tfquant.graph import Graph
from tfquant.layers.loops import cells_of
from tfquant.registry import computes_as, function_name

# Each cell's operator, and where ONNX's gates are among Keras's.
_OPERATORS = {
    keras.layers.LSTMCell: ("LSTM", (0, 3, 1, 2)),
    keras.layers.GRUCell: ("GRU", (0, 1, 2)),
    keras.layers.SimpleRNNCell: ("RNN", (0,)),
}
# ONNX's name, then its alpha and beta as far as it takes them.
_ACTIVATIONS: dict[str | None, tuple] = {
    "sigmoid": ("Sigmoid",),
    "tanh": ("Tanh",),
    "relu": ("Relu",),
    "linear": ("Affine", 1.0, 0.0),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
}


def use_operators(graph: Graph) -> None:
    """Replaces each loop whose cells and activations ONNX has."""

    def has_operator(cell: keras.Layer) -> bool:
        return bool(_kind(cell)) and all(_activations(cell))

    replace_loops(graph, lambda loop, node: Operators if all(map(has_operator, cells_of(loop.cell))) else None)


class Operators(Loopless):
    """ONNX knows only padding at the end. So masked steps move there, and their outputs are filled in afterwards."""

    def run(self, x: tf.Tensor, states: States, mask: tf.Tensor | None) -> tuple[tf.Tensor, States]:
        if self.go_backwards:
            x, mask = x[:, ::-1], None if mask is None else mask[:, ::-1]
        lengths = None
        if mask is not None:
            seen, steps = tf.cumsum(tf.cast(mask, tf.int32), 1), keras.ops.shape(x)[1]
            order = tf.math.top_k(-tf.cast(tf.range(steps) + tf.where(mask, 0, steps), tf.float32), steps).indices
            x, lengths = _steps_at(x, order), seen[:, -1]

        x, given, after = tf.transpose(x, (1, 0, 2)), iter(keras.tree.flatten(states)), []
        for cell in cells_of(self.cell):
            before = [next(given) for _ in keras.tree.flatten(cell.state_size)]
            x, *ends = _trace_operator(cell, x, before, lengths)
            pairs = zip(ends, before, strict=True)
            after += ends if lengths is None else [tf.where(lengths[:, None] > 0, end, start) for end, start in pairs]

        if mask is None:
            return tf.transpose(x, (1, 0, 2)) if self.return_sequences else ends[0], after
        y = _steps_at(tf.transpose(x, (1, 0, 2)), tf.maximum(seen - 1, 0))
        y = tf.where((mask if self.zero_output_for_mask else seen > 0)[..., None], y, 0.0)
        return y if self.return_sequences else y[:, -1], after


def _trace_operator(cell: keras.Layer, x: tf.Tensor, states: States, lengths: tf.Tensor | None) -> list[tf.Tensor]:
    """The outputs of all steps, time first as `x` has it, and then the last states."""
    (kind, gates), units, activations = _OPERATORS[_kind(cell)], cell.units, _activations(cell)
    order = np.arange(len(gates) * units).reshape(-1, units)[list(gates)].ravel()
    kernels = [tf.gather(tf.transpose(kernel), order) for kernel in (cell.kernel, cell.recurrent_kernel)]
    biases = tf.reshape(cell.bias, (-1, len(order))) if cell.use_bias else tf.zeros((1, len(order)))
    biases = tf.reshape(tf.pad(tf.gather(biases, order, axis=1), [(0, 2 - biases.shape[0]), (0, 0)]), [-1])
    attributes = {
        "hidden_size": units,
        "activations": [activation[0] for activation in activations],
        "activation_alpha": [activation[1] for activation in activations if activation[1:]] or None,
        "activation_beta": [activation[2] for activation in activations if activation[2:]] or None,
        "linear_before_reset": int(cell.reset_after) if kind == "GRU" else None,
    }
    operands = [x, *(tf.expand_dims(each, 0) for each in (*kernels, biases))]
    operands.append(None if lengths is None else tf.maximum(lengths, 1))
    operands += [tf.expand_dims(state, 0) for state in states]
    steps, batch = x.shape[:2]
    results = [tf.TensorSpec((steps, 1, batch, units)), *[tf.TensorSpec((1, batch, units))] * len(states)]
    y, *ends = onnx_op(kind, operands, *results, **{key: value for key, value in attributes.items() if value})
    return [tf.squeeze(y, 1), *(tf.squeeze(end, 0) for end in ends)]


def _steps_at(x: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    return tf.gather_nd(x, times[..., None], batch_dims=1)


def _kind(cell: keras.Layer) -> type | None:
    return next((cls for cls in _OPERATORS if computes_as(cell, cls)), None)


def _activations(cell: keras.Layer) -> list[tuple]:
    """In the operator's order. Empty for one that it lacks."""
    functions = [cell.recurrent_activation] if hasattr(cell, "recurrent_activation") else []
    functions += [cell.activation] * (2 if isinstance(cell, keras.layers.LSTMCell) else 1)
    return [_ACTIVATIONS.get(function_name(function), ()) for function in functions]


def dequantize_on_loading(graph: ir.Graph) -> None:
    """Spells the operators' weights as casts and a product, which runtimes fold. OpenVINO takes only constants."""
    pending = [x for node in find(graph, "LSTM", "GRU", "RNN") for x in node.inputs[1:4]]
    while pending:
        node = x.producer() if (x := pending.pop()) else None
        if node is None or node.op_type != DQ:
            pending += node.inputs if node else ()
            continue
        values, scale, *zero_point = node.inputs
        if array(values).dtype.name.lstrip("u").startswith("int") and "block_size" not in node.attributes:
            shape = [-1 if axis == node.attributes.get_int("axis") else 1 for axis in range(array(values).ndim)]
            y = add(graph, "Cast", add(graph, "Cast", values, to=ir.DataType.INT32), to=ir.DataType.FLOAT)
            for offset in filter(np.any, map(array, zero_point)):
                y = add(graph, "Sub", y, offset.astype(np.float32).reshape(shape))
            replace(node.outputs[0], add(graph, "Mul", y, array(scale).reshape(shape)))

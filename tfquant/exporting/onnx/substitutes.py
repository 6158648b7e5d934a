"""The substitutes for TensorFlow operations that only ONNX needs or can hold."""

import json
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from tfquant.caching.sizes import KEEPS_SHAPE
from tfquant.exporting.onnx.edits import find, rewire
from tfquant.exporting.substitutes import Substitute, made_by

_CARRIER = "PyFuncStateless"
"""Never run. It takes any tensors and a text, and tf2onnx copies it as it is."""

# Each takes the real and the imaginary part of each operand, and returns those of the result.
_COMPLEX_ARITHMETIC: dict[str, Callable[..., tuple[tf.Tensor, tf.Tensor]]] = {
    **dict.fromkeys(("Cast", "Const", "EnsureShape", "Identity"), lambda a, b: (a, b)),
    "AddV2": lambda a, b, c, d: (a + c, b + d),
    "Conj": lambda a, b: (a, -b),
    "Exp": lambda a, b: (tf.exp(a) * tf.cos(b), tf.exp(a) * tf.sin(b)),
    "Mul": lambda a, b, c, d: (a * c - b * d, a * d + b * c),
    "Sub": lambda a, b, c, d: (a - c, b - d),
}


def onnx_op(
    op_type: str, inputs: Sequence[tf.Tensor | None], *results: tf.TensorSpec, domain: str = "", **attributes: object
) -> list[tf.Tensor]:
    """An operator of ONNX itself, as a part of the traced graph. None leaves an optional input out."""
    token = json.dumps([op_type, domain, attributes, [x is not None for x in inputs]])
    inputs = [x for x in inputs if x is not None]
    name = KEEPS_SHAPE if op_type in ("Gelu", "LayerNormalization") else None
    outputs = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[spec.dtype for spec in results], name=name)
    return [tf.ensure_shape(y, spec.shape) for y, spec in zip(outputs, results, strict=True)]


def unpack_onnx_ops(model: ir.Model) -> None:
    """Turns what `onnx_op` put into the traced graph into those operators."""
    for graph in model.graphs():
        for node in find(graph, _CARRIER):
            node.op_type, node.domain, attributes, is_given = json.loads(node.attributes["token"].as_string())
            given = iter(node.inputs)
            rewire(node, *(next(given) if flag else None for flag in is_given))
            node.attributes.clear()
            node.attributes.update({each.name: each for each in ir.convenience.convert_attributes(attributes)})


def _lookup(op: tf.Operation) -> tf.Tensor | None:
    table, keys, default = op.inputs
    while tf.is_symbolic_tensor(table):
        table = next((outer for outer, inner in table.graph.captures if inner is table), None)
    if table is None:
        return None
    with tf.init_scope():
        entries = tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys=keys.dtype, Tvalues=default.dtype)
    rows = np.argsort(entries.keys.numpy())
    known, values, (otherwise,) = (
        [item.decode() if isinstance(item, bytes) else item for item in np.ravel(side).tolist()]
        for side in (entries.keys.numpy()[rows], entries.values.numpy()[rows], tf.get_static_value(default))
    )
    key, value = (tf.int64 if x.dtype.is_integer else x.dtype for x in (keys, default))
    named = {f"keys_{key.name}s": known, f"values_{value.name}s": values, f"default_{value.name}": otherwise}
    result = tf.TensorSpec(keys.shape, value)
    return tf.cast(
        onnx_op("LabelEncoder", [tf.cast(keys, key)], result, domain="ai.onnx.ml", **named)[0], default.dtype
    )


def _spectrum(x: tf.Tensor) -> tf.Tensor | None:
    """A complex tensor with its real and imaginary parts along a last axis, as ONNX has it."""
    if pair := made_by(x, "Complex"):
        return tf.stack(list(pair.inputs), -1)
    if x.op.type in _COMPLEX_ARITHMETIC:
        return _computed(x.op)
    if transform := made_by(x, "RFFT"):
        signal, length = transform.inputs[0][..., None], int(tf.get_static_value(transform.inputs[1])[0])
        signal, axes = signal[..., :length, :], [-2]
    elif transform := made_by(x, "FFT", "IFFT", "FFT2D", "IFFT2D"):
        signal, axes = _spectrum(transform.inputs[0]), [-2, -3] if transform.type.endswith("2D") else [-2]
    if not transform or signal is None:
        return None
    signal, result = signal[None], tf.TensorSpec([1, *x.shape, 2], signal.dtype)  # Its first axis is the batch.
    onesided, inverse = int(transform.type == "RFFT"), int(transform.type.startswith("I"))
    for axis in axes:
        (signal,) = onnx_op("DFT", [signal], result, axis=signal.shape.rank + axis, onesided=onesided, inverse=inverse)
    if not onesided:
        return signal[0]
    # A bin that is its own mirror image is real. The least noise there would turn a phase of π into -π.
    is_complex = 2 * np.arange(length // 2 + 1) % length != 0
    return tf.where(np.stack([np.ones_like(is_complex), is_complex], -1), signal[0], 0)


def _computed(op: tf.Operation) -> tf.Tensor | None:
    """The `_spectrum` of complex arithmetic, as when a mask is applied or a phase is put back."""
    if op.type == "Const":
        values = tf.get_static_value(op.outputs[0])
        return tf.constant(np.stack([values.real, values.imag], -1))
    if op.type == "Cast" and not op.inputs[0].dtype.is_complex:
        return tf.stack([op.inputs[0], tf.zeros_like(op.inputs[0])], -1)
    operands = list(map(_spectrum, op.inputs))
    if any(operand is None for operand in operands):
        return None
    parts = [part for operand in operands for part in tf.unstack(operand, axis=-1)]
    return tf.stack(_COMPLEX_ARITHMETIC[op.type](*parts), -1)


def _complex_part(part: Callable[[tf.Tensor], tf.Tensor]) -> Substitute:
    return lambda op: None if (spectrum := _spectrum(op.inputs[0])) is None else part(spectrum)


def _phase(spectrum: tf.Tensor) -> tf.Tensor:
    """ONNX has only the arctangent of one number. Silence has the phase 0."""
    real, imaginary = tf.unstack(spectrum, axis=-1)
    half_turn = tf.where(imaginary < 0, -np.pi, np.pi)
    is_upright = tf.equal(real, 0)
    # tf2onnx selects by multiplying, so even the branch that is not taken must be finite.
    angle = tf.atan(imaginary / tf.where(is_upright, 1.0, real)) + tf.where(real < 0, half_turn, 0)
    return tf.where(is_upright, tf.sign(imaginary) * (np.pi / 2), angle)


def _real_signal(op: tf.Operation) -> tf.Tensor | None:
    """Each bin of half a spectrum stands for its mirror image too, unless it is its own."""
    half, length = _spectrum(op.inputs[0]), int(tf.get_static_value(op.inputs[1])[0])
    if half is None or (bins := (half := half[..., : length // 2 + 1, :]).shape[-2]) is None:
        return None
    counts = np.where(2 * np.arange(bins) % length, 2, 1)[:, None]
    whole = tf.pad(half * counts, [*[[0, 0]] * (half.shape.rank - 2), [0, length - bins], [0, 0]])[None]
    return onnx_op("DFT", [whole], tf.TensorSpec.from_tensor(whole), axis=whole.shape.rank - 2, inverse=1)[0][0, ..., 0]


def _late_bias(op: tf.Operation) -> tf.Tensor | None:
    """tf2onnx would move the bias into a transposed convolution, and then pad the result with zeros."""
    x, bias = op.inputs
    return x + bias if made_by(x, "Conv2DBackpropInput") and op.get_attr("data_format") == b"NHWC" else None


def _updated_slice(op: tf.Operation) -> tf.Tensor:
    """The update is padded to the whole size. A start that would leave it sticking out is moved, as XLA does."""
    whole, update, start = op.inputs
    room = tf.shape(whole) - tf.shape(update)
    before = tf.clip_by_value(tf.cast(start, tf.int32), 0, room)
    paddings = tf.stack([before, room - before], 1)
    is_updated = tf.pad(tf.ones_like(update, tf.int32), paddings) > 0
    padded = tf.ensure_shape(tf.pad(update, paddings), whole.shape)
    return onnx_op("Where", [is_updated, padded, whole], tf.TensorSpec.from_tensor(whole))[0]


ONNX_SUBSTITUTES: dict[str, Substitute] = {
    "XlaDynamicUpdateSlice": _updated_slice,
    "BiasAdd": _late_bias,
    "LookupTableFindV2": _lookup,
    "IRFFT": _real_signal,
    "TruncateMod": lambda op: onnx_op("Mod", list(op.inputs), tf.TensorSpec.from_tensor(op.outputs[0]), fmod=1)[0],
    "Real": _complex_part(lambda spectrum: spectrum[..., 0]),
    "Imag": _complex_part(lambda spectrum: spectrum[..., 1]),
    "Angle": _complex_part(_phase),
    "ComplexAbs": _complex_part(lambda spectrum: tf.sqrt(tf.reduce_sum(tf.square(spectrum), -1))),
    # The file draws new numbers in each run, so the seed has no part in it.
    "StatelessRandomNormalV2": lambda op: tf.random.normal(op.inputs[0], dtype=op.outputs[0].dtype),
    "StatelessRandomUniformV2": lambda op: tf.random.uniform(op.inputs[0], dtype=op.outputs[0].dtype),
    "StatelessRandomUniformIntV2": lambda op: tf.random.uniform(op.inputs[0], *op.inputs[-2:], op.outputs[0].dtype),
    "StatelessMultinomial": lambda op: tf.random.categorical(*op.inputs[:2], op.outputs[0].dtype),
}

"""Keras 2's bare TensorFlow operations as `keras.ops` calls, or else as a `TensorFlowFunction` layer."""

import contextlib
import inspect
import json
import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tfquant.loading.registered import TensorFlowFunction, encode_arguments, tensor_function


class _NoTwin(Exception):
    """`keras.ops` cannot express this use of the function."""


def _constant(value: Any) -> Any:
    """An axis, shape or the like as plain Python."""
    if any(isinstance(item, keras.KerasTensor) for item in keras.tree.flatten(value)):
        raise _NoTwin
    return np.asarray(value).tolist()


def _operands(*values: Any) -> list[Any]:
    """As in TensorFlow, constants take the dtype of the tensor beside them."""
    dtype = next(value.dtype for value in values if isinstance(value, keras.KerasTensor))
    return [
        value
        if isinstance(value, keras.KerasTensor)
        else np.asarray(_constant(value), dtype)
        if np.ndim(_constant(value))
        else _constant(value)
        for value in values
    ]


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: function(*_operands(x, y))


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, axis, keepdims: function(x, axis=_constant(axis), keepdims=bool(keepdims))


def _matmul(a: Any, b: Any, transpose_a: bool, transpose_b: bool, *other_options: Any) -> Any:
    if any(other_options):
        raise _NoTwin
    a, b = (
        (ops if isinstance(x, keras.KerasTensor) else np).swapaxes(x, -1, -2) if transposed else x
        for x, transposed in zip(_operands(a, b), (transpose_a, transpose_b), strict=True)
    )
    return ops.matmul(a, b)


def _split(x: Any, sizes: Any, axis: Any, *_: Any) -> Any:
    sizes, axis = _constant(sizes), _constant(axis)
    if isinstance(sizes, list):
        sizes = np.cumsum([x.shape[axis] - sum(sizes) - 1 if size < 0 else size for size in sizes])[:-1].tolist()
    return ops.split(x, sizes, axis)


def _pad(x: Any, paddings: Any, mode: str = "constant", value: Any = 0) -> Any:
    mode = mode.lower()
    return ops.pad(x, _constant(paddings), mode, _constant(value) if mode == "constant" else None)


def _getitem(x: Any, index: Any, *_: Any) -> Any:
    index = tuple(index) if isinstance(index, list | tuple) else (index,)
    for item in index:
        _constant([item.start, item.stop, item.step] if isinstance(item, slice) else item)
    return x[index]


def _strided_slice(x: Any, begins: Any, ends: Any, strides: Any, *masks: int) -> Any:
    index: list[Any] = []
    for axis, (begin, end, stride) in enumerate(zip(*map(_constant, (begins, ends, strides)), strict=True)):
        open_begin, open_end, ellipsis, new_axis, shrink = (mask >> axis & 1 for mask in masks)
        span = slice(None if open_begin else begin, None if open_end else end, stride)
        index.append(... if ellipsis else None if new_axis else begin if shrink else span)
    return x[tuple(index)]


def _squeeze(x: Any, axis: Any, old_axis: Any = None) -> Any:
    axis = _constant(old_axis if axis is None else axis)
    if axis in (None, []):  # depends on the sizes at run time
        raise _NoTwin
    return ops.squeeze(x, axis)


def _concat(values: Any, axis: Any) -> Any:
    return ops.concatenate(_operands(*values), _constant(axis))


# Each twin takes the TensorFlow function's arguments in order, without `name`. The key is the function's name in
# lower case, without namespace or underscores, so that it serves tf.math.real_div and tf.raw_ops.RealDiv alike.
_UNARY = "abs ceil cos elu erf exp floor log log1p negative relu relu6 round rsqrt selu sigmoid sign sin softplus"
_BINARY = "add subtract multiply divide maximum minimum equal not_equal greater greater_equal less less_equal"
_TWINS: dict[str, Callable[..., Any]] = {
    **{name: getattr(ops, name) for name in f"{_UNARY} softsign sqrt square tanh".split()},
    **{name.replace("_", ""): _binary(getattr(ops, name)) for name in _BINARY.split()},
    **{f"reduce{name}": _reduction(getattr(ops, name)) for name in ("mean", "sum", "max", "min", "prod", "std")},
    **{name: _reduction(getattr(ops, name)) for name in ("mean", "sum", "max", "min", "prod")},
    **dict.fromkeys(("truediv", "realdiv"), _binary(ops.divide)),
    **dict.fromkeys(("matmul", "batchmatmulv2"), _matmul),
    **dict.fromkeys(("concat", "concatv2"), _concat),
    **dict.fromkeys(("stack", "pack"), lambda values, axis: ops.stack(_operands(*values), axis)),
    **dict.fromkeys(("pad", "mirrorpad"), _pad),
    **dict.fromkeys(("where", "selectv2"), ops.where),
    "addv2": _binary(ops.add),
    "sub": _binary(ops.subtract),
    "mul": _binary(ops.multiply),
    "pow": _binary(ops.power),
    "neg": ops.negative,
    "reducevariance": _reduction(ops.var),
    "stopgradient": ops.stop_gradient,
    "silu": lambda x, beta=1.0: ops.silu(x) if _constant(beta) == 1 else x * ops.sigmoid(x * beta),
    "gelu": lambda x, approximate: ops.gelu(x, approximate),
    "leakyrelu": lambda x, slope: ops.leaky_relu(x, _constant(slope)),
    "softmax": lambda x, axis=None: ops.softmax(x, -1 if axis is None else axis),
    "logsoftmax": lambda x, axis=None: ops.log_softmax(x, -1 if axis is None else axis),
    "clipbyvalue": lambda x, low, high: ops.clip(x, _constant(low), _constant(high)),
    "cast": lambda x, dtype, *_: ops.cast(x, tf.as_dtype(dtype).name),
    "einsum": lambda equation, operands, _: ops.einsum(equation, *_operands(*operands)),
    "expanddims": lambda x, axis, old_axis=None: ops.expand_dims(x, _constant(old_axis if axis is None else axis)),
    "transpose": lambda x, order, conjugate=False: ops.transpose(x, _constant(order)),
    "reshape": lambda x, shape: ops.reshape(x, _constant(shape)),
    "tile": lambda x, repeats: ops.tile(x, _constant(repeats)),
    "unstack": lambda x, count, axis: ops.unstack(x, count, axis),
    "squeeze": _squeeze,
    "split": _split,
    "getitem": _getitem,
    "stridedslice": _strided_slice,
}


def call_function(name: str, args: Any, kwargs: dict[str, Any], expected: list[Any], layer_name: str) -> Any:
    """Applies TensorFlow's function `name` to symbolic Keras 3 tensors. `expected` are its results in Keras 2."""
    bound = inspect.signature(tensor_function(name)).bind(*map(_restore_slices, args), **_restore_slices(kwargs))
    bound.arguments.pop("name", None)
    given = dict(bound.arguments)
    bound.apply_defaults()
    values = [value for key, value in bound.arguments.items() if key != "name"]
    results = [(tuple(tensor.shape), tensor.dtype.name) for tensor in expected]
    key = re.sub(r"^tf\.(compat\.v1\.)?((math|nn|linalg|raw_ops|__operators__)\.)?|_", "", name).lower()
    if key == "reshape" and results[0][0].count(None) <= 1:  # often computed from tf.shape, yet known
        values[1] = [-1 if size is None else size for size in results[0][0]]
    if key in _TWINS and name != "tf.raw_ops.Split":  # that one takes its arguments in another order
        with contextlib.suppress(_NoTwin, TypeError, ValueError):
            outputs = _TWINS[key](*values)
            if [(tuple(tensor.shape), tensor.dtype) for tensor in keras.tree.flatten(outputs)] == results:
                return outputs
    keywords, tensors = encode_arguments(given)
    return TensorFlowFunction(name, keywords, json.dumps(results), name=layer_name)(tensors)


def _restore_slices(value: Any) -> Any:
    """Keras 2 holds a slice as a dictionary."""
    if isinstance(value, dict):
        if value.keys() == {"start", "stop", "step"}:
            return slice(value["start"], value["stop"], value["step"])
        return {key: _restore_slices(item) for key, item in value.items()}
    return [_restore_slices(item) for item in value] if isinstance(value, list | tuple) else value


def raw_call(layer: Any, tensors: list[Any]) -> tuple[str, list[Any], dict[str, Any]]:
    """The name and arguments of the `tf.raw_ops` call that a TensorFlowOpLayer (Keras 2.3 and older) stands for."""
    name, attributes = f"tf.raw_ops.{layer.node_def.op}", layer.node_def.attr
    inputs = list(tensors)
    for index, constant in sorted(layer.constants.items()):
        inputs.insert(index, constant.numpy() if tf.is_tensor(constant) else constant)
    if "N" in attributes:  # the length of a leading list of tensors
        inputs = [inputs[: attributes["N"].i], *inputs[attributes["N"].i :]]
    parameters = inspect.signature(tensor_function(name)).parameters
    return name, inputs, {key: _attribute(attributes[key]) for key in attributes if key in parameters}


def _attribute(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    value = getattr(attribute, kind)
    if kind == "list":
        return [*value.i, *value.f, *value.b]
    return value.decode() if kind == "s" else tf.as_dtype(value) if kind == "type" else value

"""A few TensorFlow operations as a layer: what a block computes between the calls of its own layers."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.layers.arguments import decode
from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register

_MOVES = (
    "Reshape Transpose ExpandDims Squeeze StridedSlice Slice Tile Split SplitV Unpack ReverseV2 Roll Pad GatherV2 "
    "BroadcastTo DepthToSpace SpaceToDepth"
)
_ELEMENTWISE = (
    "Add AddV2 Sub Mul RealDiv DivNoNan Neg Abs Sign Square Sqrt Rsqrt Reciprocal Pow Exp Expm1 Log Log1p Sin Cos "
    "Tanh Sigmoid Erf Erfc Relu Relu6 LeakyRelu Elu Selu Softplus Softsign Maximum Minimum SquaredDifference Cast"
)
_OTHERS = (
    "Const Shape Size Rank Range Fill ZerosLike OnesLike ConcatV2 Pack PadV2 MirrorPad GatherNd OneHot MatrixBandPart "
    "TensorScatterUpdate TensorScatterAdd ScatterNd BroadcastArgs InvertPermutation ListDiff StopGradient Select "
    "SelectV2 Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot IsNan IsInf IsFinite "
    "Floor Ceil Round FloorDiv FloorMod AddN BiasAdd Sum Mean Prod Max Min All Any ArgMax ArgMin TopKV2 Cumsum Softmax "
    "LogSoftmax MatMul BatchMatMulV2 Einsum ResizeBilinear ResizeBicubic ResizeNearestNeighbor ExtractImagePatches"
)
MOVES, ELEMENTWISE = frozenset(_MOVES.split()), frozenset(_ELEMENTWISE.split())
OPERATIONS = MOVES | ELEMENTWISE | frozenset(_OTHERS.split())
"""All that a fragment may hold. They only compute, so a model file cannot touch the machine through them."""

HALF_FLOATS = ("float16", "bfloat16")


@serializable
class Fragment(StoredLayer):
    """It is called with the list of its tensors. `spec` is JSON, with these entries:

    - `weights`: how to make each weight, and whether it is a table whose rows are looked up.
    - `steps`: each operation and its arguments. They number the tensors, then the weights, then each result.
    - `outputs`: the number, shape and dtype of each.
    - `moved`: if the steps only move values, how many of the leading tensors hold those.
    """

    def __init__(self, spec: str, weights: Sequence[keras.Variable] = (), **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.spec = spec
        parts = json.loads(spec)
        if unknown := {operation for operation, _ in parts["steps"]} - OPERATIONS:
            raise TfquantError(f"A stored block may not run {min(unknown)}. The model file is damaged; save it again.")
        names = [f"weight_{index}" for index in range(len(parts["weights"]))]
        for index, (name, entry) in enumerate(zip(names, parts["weights"], strict=True)):
            setattr(self, name, weights[index] if weights else self._new_weight(name, entry))
        tables = {name: -2 for name, entry in zip(names, parts["weights"], strict=True) if entry["table"]}
        self.quantize_config = _config(tables, parts["moved"])
        self.built = True

    def _new_weight(self, name: str, entry: dict[str, Any]) -> keras.Variable:
        options = {key: entry[key] for key in ("shape", "dtype", "trainable", "regularizer", "constraint")}
        return self.add_weight(name=name, initializer="zeros", **options)

    def call(self, tensors: list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
        parts = json.loads(self.spec)
        weights = [getattr(self, f"weight_{index}") for index in range(len(parts["weights"]))]
        values = [tf.cast(x, self._dtype_for(x.dtype)) for x in map(tf.convert_to_tensor, [*tensors, *weights])]
        for operation, encoded in parts["steps"]:
            arguments = {key: self._with_own_floats(decode(value, values)) for key, value in encoded.items()}
            values += keras.tree.flatten(run_operation(operation, arguments))
        outputs = [values[number] for number, _, _ in parts["outputs"]]
        for y, (_, shape, _) in zip(outputs, parts["outputs"], strict=True):
            y.set_shape(shape)
        return outputs[0] if len(outputs) == 1 else outputs

    def compute_output_spec(self, tensors: list[keras.KerasTensor]) -> keras.KerasTensor | list[keras.KerasTensor]:
        described = json.loads(self.spec)["outputs"]
        outputs = [keras.KerasTensor(shape, self._dtype_for(dtype).name) for _, shape, dtype in described]
        return outputs[0] if len(outputs) == 1 else outputs

    def _dtype_for(self, dtype: str | tf.DType) -> tf.DType:
        """16-bit floats follow the layer's policy, so that export can switch them to float32."""
        return tf.as_dtype(self.compute_dtype if tf.as_dtype(dtype).name in HALF_FLOATS else dtype)

    def _with_own_floats(self, value: object) -> object:
        if isinstance(value, np.ndarray):
            return value.astype(self._dtype_for(value.dtype.name).as_numpy_dtype)
        return self._dtype_for(value) if isinstance(value, tf.DType) else value

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """Operations drop masks, and say nothing about it."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "spec": self.spec}


def run_operation(operation: str, arguments: dict[str, Any]) -> tf.Tensor | Sequence[tf.Tensor]:
    """Calls one of `tf.raw_ops` by its name."""
    return tf.constant(arguments["value"]) if operation == "Const" else getattr(tf.raw_ops, operation)(**arguments)


def describe_weight(variable: keras.Variable, is_table: bool) -> dict[str, Any]:
    """An entry of a spec's `weights`."""
    return {
        "shape": list(variable.shape),
        "dtype": variable.dtype,
        "trainable": variable.trainable,
        "regularizer": variable.regularizer and keras.regularizers.serialize(variable.regularizer),
        "constraint": variable.constraint and keras.constraints.serialize(variable.constraint),
        "table": is_table,
    }


def _config(tables: dict[str, int], moved: int) -> QuantizeConfig:
    if moved:
        return QuantizeConfig(output="same", inputs=moved)
    family = "embedding" if tables else None
    return QuantizeConfig(weights=tables, output="float", family=family, reason="it has no integer kernel")


register(Fragment, lambda fragment: fragment.quantize_config)

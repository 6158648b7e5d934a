"""NVIDIA's TensorRT, from the list of operators of its ONNX parser (docs/operators.md of onnx-tensorrt 10.0)."""

import dataclasses
from collections.abc import Callable, Mapping

import keras
import numpy as np
import onnx_ir as ir

from tfquant.errors import TfquantError
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx import write_onnx
from tfquant.exporting.onnx.artifact import layer_name
from tfquant.exporting.onnx.edits import DQ, Q, array, find
from tfquant.exporting.source import Rounding, Source
from tfquant.formats import Integer
from tfquant.targets.compiled import SYMMETRIC, CompiledTarget

_OPERATORS = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Cast CastLike Ceil Celu
    Clip Concat Constant ConstantOfShape Conv ConvTranspose Cos Cosh CumSum DeformConv DepthToSpace DequantizeLinear
    Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten Floor Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization GRU HardSigmoid
    HardSwish Hardmax Identity If ImageScaler InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less
    LessOrEqual Log LogSoftmax Loop LRN LSTM LpNormalization LpPool MatMul Max MaxPool Mean MeanVarianceNormalization
    Min Mish Mod Mul Neg NonMaxSuppression NonZero Not OneHot Or Pad ParametricSoftplus Pow PRelu QuantizeLinear
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize
    ReverseSequence RNN RoiAlign Round ScaledTanh Scan Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid
    Sign Sin Sinh Size Slice Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Upsample Where Xor
"""


class TensorRT(CompiledTarget):
    """Symmetric int8 or float8, with float biases."""

    name = "tensorrt"
    preset = SYMMETRIC
    kernels = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "AveragePool", "GlobalAveragePool")

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".onnx": self._write}

    def packs(self, layer: keras.Layer) -> bool:
        return False

    def check(self, graph: ir.Graph) -> None:
        known = _OPERATORS.split()
        unknown = [node for node in graph.all_nodes() if node.op_type not in known]
        if unknown:
            uses = ", ".join(dict.fromkeys(f"{layer_name(node)} uses {node.op_type}" for node in unknown))
            raise TfquantError(f"{uses}, which TensorRT's parser does not have. Move that layer out of the model.")
        zero_points = [array(x) for node in find(graph, Q, DQ) for x in node.inputs[2:]]
        if any(x.dtype == np.uint8 or x.any() for x in zero_points):
            raise TfquantError(
                "TensorRT rounds only to signed types with a zero point of 0, so uint8 cannot be on the model's grid. "
                "Use int8, or give input_range for an input that takes raw bytes."
            )

    def _write(self, source: Source, options: Options) -> Artifact:
        """TensorRT does not dequantize int32, so the rounded biases are stored as floats."""
        for rounding in source.roundings.values():
            if rounding.quantizer.role != "bias" and (problem := _problem(rounding)):
                raise TfquantError(
                    f"TensorRT does not take the {rounding.quantizer.role} of {rounding.layer}: {problem}. "
                    "Quantize the float model with the preset 'tensorrt'."
                )
        return write_onnx(source, dataclasses.replace(options, float_bias=True, pack=False), self)


def _problem(rounding: Rounding) -> str | None:
    grid = rounding.grid
    if grid.source == "dynamic":
        return "its scale is computed at run time"
    if not isinstance(grid.format, Integer):
        return None if grid.format.name.startswith("float8_e4m3fn") else f"it is {grid.format.name}"
    if grid.format.bits > 8:
        return f"it has {grid.format.bits} bits"
    if not grid.format.signed or (grid.zero_point is not None and np.any(grid.zero_point)):
        return "it is not signed with a zero point of 0"
    return None

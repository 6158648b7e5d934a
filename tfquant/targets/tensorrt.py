"""NVIDIA's TensorRT, from the list of operators of its ONNX parser (onnx-tensorrt, docs/operators.md)."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx import write_onnx
from tfquant.exporting.source import Rounding, Source
from tfquant.formats import Integer
from tfquant.targets.compiled import SYMMETRIC, CompiledTarget


class TensorRT(CompiledTarget):
    """Symmetric int8 or float8, with float biases."""

    name = "tensorrt"
    preset = SYMMETRIC
    kernels = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Mul", "AveragePool", "GlobalAveragePool")

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".onnx": self._write}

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

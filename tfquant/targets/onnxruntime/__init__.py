"""onnxruntime on a CPU, in a default session."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import onnx_ir as ir

from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.onnx import write_onnx
from tfquant.exporting.onnx.activations import spread_grids
from tfquant.exporting.onnx.isolation import isolate_narrow_types
from tfquant.exporting.onnx.recurrent import dequantize_on_loading
from tfquant.exporting.onnx.writer import Loading
from tfquant.graph.target import Target
from tfquant.recipe.presets import PRESETS
from tfquant.targets.onnxruntime import kernels

_EXACT_PRODUCTS = "session.x64quantprecision"
"""Gives any x86 CPU the results of one with VNNI."""


class OnnxRuntime(Target):
    """Its `Dialect` keeps a default session on integer kernels."""

    name = "onnxruntime"
    preset: ClassVar[Mapping[str, Any]] = PRESETS["int8"]
    writes_for_others = True
    has_gelu: ClassVar[bool] = True

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".onnx": functools.partial(write_onnx, dialect=self)}

    def place_pairs(self, graph: ir.Graph) -> None:
        kernels.unpack_on_loading(graph)
        dequantize_on_loading(graph)
        spread_grids(graph, for_cpu=True)
        kernels.match_constants(graph)

    def edit_onnx(self, graph: ir.Graph) -> None:
        isolate_narrow_types(graph, for_cpu=True)

    def finish(self, graph: ir.Graph, options: Options, has_signed_activations: bool) -> Loading:
        kernels.keep_as_written(graph)
        # A float bias is for GPU runtimes, where signed activations need signed weights.
        if options.vnni or (options.float_bias and has_signed_activations):
            return Loading(_EXACT_PRODUCTS)
        return Loading(None, kernels.avoid_saturation(graph))

    def check(self, graph: ir.Graph) -> None:
        """Loading the file shows that."""

    def float_ops(self, graph: ir.Graph) -> None:
        """The session itself shows them."""

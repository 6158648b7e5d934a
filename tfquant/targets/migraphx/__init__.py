"""AMD's MIGraphX, which takes ONNX files and frozen TensorFlow graphs. All of this is read from its source."""

from collections.abc import Callable, Mapping

from tfquant.exporting.frozen import write_frozen
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.source import Source
from tfquant.targets.compiled import SYMMETRIC, CompiledTarget
from tfquant.targets.migraphx import parser
from tfquant.targets.migraphx.rewrites import REWRITES


class MIGraphX(CompiledTarget):
    """Symmetric int8 products, in an ONNX file or a frozen graph."""

    name = "migraphx"
    preset = SYMMETRIC
    kernels = ("Conv", "Gemm", "MatMul")

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {**super().writers, ".pb": _write_graph}


def _write_graph(source: Source, options: Options) -> Artifact:
    artifact, graph_def, layers = write_frozen(source, options, REWRITES)
    artifact.findings = parser.missing_ops(graph_def, layers)
    artifact.notes += parser.pitfalls(graph_def, layers, [*artifact.session.input_names, *artifact.session.outputs])
    return artifact

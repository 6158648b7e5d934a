"""What a runtime or chip can do, from the graph that it computes to the file that it takes."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import onnx_ir as ir

from tfquant.exporting.job import Artifact, FloatOp
from tfquant.graph.target import GraphTarget


class Target(GraphTarget):
    """The base of every target. The defaults suit onnxruntime and LiteRT."""

    batch_size: ClassVar[int | None] = None
    """What its files fix the batch at, unless the user says otherwise."""
    has_static_shapes: ClassVar[bool] = False
    """Whether its files fix each open size, at that of the data."""
    is_cpu: ClassVar[bool] = True
    """Whether an ONNX file gets the edits that keep onnxruntime on integers, which a compiler does not expect."""
    accelerators: ClassVar[tuple[str, ...]] = ()
    """What `export`'s `accelerator` may be."""

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        """By suffix, the kinds of file that it writes in its own way. Each takes a `Source` and the `Options`."""
        return {}

    def edit_onnx(self, graph: ir.Graph) -> None:
        """Its own edits, once the weights are in the file."""

    def float_ops(self, graph: ir.Graph) -> list[FloatOp] | None:
        """What it would compute in float in a finished ONNX file. None leaves that to onnxruntime."""
        return None


def with_files(target: GraphTarget) -> Target:
    return target if isinstance(target, Target) else Target()

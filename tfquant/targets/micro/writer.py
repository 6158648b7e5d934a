"""A file for a microcontroller, checked with the tools that are installed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.generating import generated_inputs
from tfquant.exporting.job import Artifact, Findings, Memory, Options
from tfquant.exporting.source import Source
from tfquant.exporting.tflite.editor import Subgraph
from tfquant.exporting.tflite.flatbuffer import read, write
from tfquant.exporting.tflite.writer import write_tflite
from tfquant.runtimes.micro.interpreter import Interpreter
from tfquant.runtimes.session import Session
from tfquant.targets.micro.arena import CORES, arena_size, peak_by_layer
from tfquant.targets.micro.header import Example, c_source
from tfquant.targets.micro.kernels import first_failing, refuse_missing
from tfquant.targets.micro.limits import meet_limits
from tfquant.targets.micro.rewrites import adapt
from tfquant.targets.micro.vela import Estimate, compile_for

Result = TypeVar("Result")

_INSTALL = "pip install 'tfquant[micro]'"


@dataclass(frozen=True)
class Footprint(Findings):
    """What the file needs on the device."""

    model_size: int
    operators: list[str]
    arena_size: int
    """Enough for each of `arenas`."""
    arenas: dict[str, int]
    """By Cortex-M core with CMSIS-NN, and for the reference kernels on this "host" if TFLite Micro is installed."""
    vela: Estimate | None = None
    not_checked: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        arenas = ", ".join(f"{core} {size:,}" for core, size in self.arenas.items())
        lines = [
            f"On the device: model {self.model_size:,} bytes, arena {self.arena_size:,} bytes ({arenas})",
            f"Operators: {', '.join(self.operators)}",
        ]
        lines += [str(self.vela)] if self.vela else []
        return "\n".join([*lines, *(f"Not checked: {what}. That needs {_INSTALL}" for what in self.not_checked)])


def write_file(source: Source, options: Options, *, as_header: bool) -> Artifact:
    """With an accelerator, a `.tflite` file is what Vela compiles, and a header holds what Vela makes of it."""
    if options.float16:
        raise TfquantError("TFLite Micro has no float16. Leave it out, and quantize the model.")
    subgraphs: list[Subgraph] = []

    def edit(lowered: list[Subgraph]) -> None:
        subgraphs.extend(lowered)
        for subgraph in subgraphs:
            adapt(subgraph)
        refuse_missing(subgraphs)
        for subgraph in subgraphs:
            meet_limits(subgraph)

    artifact = write_tflite(source, replace(options, accelerator=None), edit)
    session, content = artifact.session, artifact.content
    size = session.batch_size or 1
    feed = session.feed([x.take(range(size), 0, mode="wrap") for x in source.sample])
    arenas = {core: arena_size(subgraphs, core) for core in CORES}
    peak, not_checked, compiled = peak_by_layer(subgraphs[0], max(CORES, key=arenas.__getitem__)), [], None

    def load(content: bytes, output_count: int) -> Interpreter:
        interpreter = Interpreter(content, output_count)
        interpreter(list(feed.values()))
        return interpreter

    if find_spec("tflite_micro"):
        interpreter = _attempt("TFLite Micro", load, content, subgraphs)
        session, arenas["host"] = interpreter.session(like=session), interpreter.arena_size
    else:
        not_checked.append("that the file runs in TFLite Micro")
    if (accelerator := options.accelerator) and find_spec("ethosu"):
        compiled = _attempt("Vela", lambda content, _: compile_for(accelerator, content), content, subgraphs)
    elif accelerator and as_header:
        raise TfquantError(f"A header for {accelerator} holds the model as Vela compiles it. Run {_INSTALL}.")
    elif accelerator:
        not_checked.append(f"what Vela runs on the {accelerator}, and its memory and cycles")

    if compiled and as_header:
        content, subgraphs = compiled.content, read(compiled.content)
        arenas = {core: arena_size(subgraphs, core, compiled.tensor_size) for core in CORES}
    operators = sorted({op.kind for subgraph in subgraphs for op in subgraph.ops})
    estimate = compiled.estimate if compiled else None
    footprint = Footprint(len(content), operators, max(arenas.values()), arenas, estimate, not_checked)
    if as_header:
        example = _test_vector(source, session)
        content = c_source(options.stem, content, session.metadata, example, operators, arenas)
    memory, needs = Memory(footprint.model_size, footprint.arena_size, peak), {} if as_header else artifact.needs
    return replace(artifact, content=content, session=session, findings=footprint, needs=needs, memory=memory)


def _test_vector(source: Source, session: Session) -> Example:
    """Generated, since a header ships in firmware and the user's data may be private."""
    generated = zip(generated_inputs(source.graph), session.inputs, strict=True)
    feed = session.feed([np.resize(x, spec.shape) for x, spec in generated])
    return Example(session.runtime, feed, session.call(feed))


def _attempt(tool: str, use: Callable[[bytes, int], Result], content: bytes, subgraphs: list[Subgraph]) -> Result:
    """`use` takes a file and its number of outputs. If it fails, the error names the layer."""
    try:
        return use(content, len(subgraphs[0].outputs))
    except RuntimeError as error:
        names = [x.fields.name for x in subgraphs[0].inputs]
        op = first_failing(subgraphs, lambda part: use(write(part, names, ["part"], {}), 1))
        has_many_axes = any(len(x.shape) > 4 for x in op.inputs)
        raise TfquantError(
            f"{op.layers[0]} uses {op.kind} in a way that {tool} does not take: {str(error).rstrip('.')}. "
            f"Replace that layer{', or keep its tensors to four axes' * has_many_axes}."
        ) from error

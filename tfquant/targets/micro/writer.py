"""A file for a microcontroller, checked with the tools that are installed."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

from tfquant.errors import TfquantError
from tfquant.exporting.generating import generated_inputs
from tfquant.exporting.job import Artifact, Findings, Options
from tfquant.exporting.source import Source
from tfquant.exporting.tflite.editor import Subgraph
from tfquant.exporting.tflite.flatbuffer import read, write
from tfquant.exporting.tflite.writer import write_tflite
from tfquant.runtimes.micro.interpreter import Interpreter
from tfquant.runtimes.session import Metadata, Session
from tfquant.targets.micro.header import Example, c_source
from tfquant.targets.micro.kernels import first_failing, refuse_missing
from tfquant.targets.micro.rewrites import adapt
from tfquant.targets.micro.vela import Estimate, compile_for

Result = TypeVar("Result")

_INSTALL = "pip install 'tfquant[micro]'"


@dataclass(frozen=True)
class Footprint(Findings):
    """What the file needs on the device."""

    model_size: int
    operators: list[str]
    arena_size: int | None = None
    vela: Estimate | None = None
    not_checked: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        arena = f", arena {self.arena_size:,} bytes" if self.arena_size else ""
        lines = [f"On the device: model {self.model_size:,} bytes{arena}; operators {', '.join(self.operators)}"]
        lines += [str(self.vela)] if self.vela else []
        return "\n".join([*lines, *(f"Not checked: {what}. That needs {_INSTALL}" for what in self.not_checked)])


def write_file(source: Source, options: Options, *, as_header: bool) -> Artifact:
    """With an accelerator, a `.tflite` file is what Vela compiles, and a header holds what Vela makes of it."""
    subgraphs: list[Subgraph] = []

    def edit(lowered: list[Subgraph]) -> None:
        subgraphs.extend(lowered)
        for subgraph in subgraphs:
            adapt(subgraph)
        refuse_missing(subgraphs)

    artifact = write_tflite(source, replace(options, accelerator=None), edit)
    session, content = artifact.session, artifact.content
    size = session.batch_size or 1
    feed = session.feed([x.take(range(size), 0, mode="wrap") for x in source.sample])
    arena_size, persistent_size, not_checked, compiled = None, None, [], None

    def load(content: bytes, output_count: int) -> Interpreter:
        interpreter = Interpreter(content, output_count)
        interpreter(list(feed.values()))
        return interpreter

    if find_spec("tflite_micro"):
        interpreter = _attempt("TFLite Micro", load, content, subgraphs)
        session, arena_size = interpreter.session(like=session), interpreter.arena_size
        persistent_size = interpreter.persistent_size
    else:
        not_checked.append("that the file runs in TFLite Micro, and its arena")
    if (accelerator := options.accelerator) and find_spec("ethosu"):
        compiled = _attempt("Vela", lambda content, _: compile_for(accelerator, content), content, subgraphs)
    elif accelerator and as_header:
        raise TfquantError(f"A header for {accelerator} holds the model as Vela compiles it. Run {_INSTALL}.")
    elif accelerator:
        not_checked.append(f"what Vela runs on the {accelerator}, and its memory and cycles")

    if compiled and as_header:
        # The runtime's own bookkeeping is at most what it is for all the operators.
        content, subgraphs = compiled.content, read(compiled.content)
        arena_size = persistent_size and compiled.tensor_size + persistent_size
    operators = sorted({op.kind for subgraph in subgraphs for op in subgraph.ops})
    footprint = Footprint(len(content), operators, arena_size, compiled and compiled.estimate, not_checked)
    if as_header:
        example = _test_vector(source, session)
        content = c_source(options.stem, content, session.metadata, example, operators, arena_size)
    return replace(artifact, content=content, session=session, findings=footprint)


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
        op = first_failing(subgraphs, lambda part: use(write(part, names, ["part"], Metadata()), 1))
        has_many_axes = any(len(x.shape) > 4 for x in op.inputs)
        raise TfquantError(
            f"{op.layers[0]} uses {op.kind} in a way that {tool} does not take: {str(error).rstrip('.')}. "
            f"Replace that layer{', or keep its tensors to four axes' * has_many_axes}."
        ) from error

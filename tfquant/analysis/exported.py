"""`compare` for an exported file: what the user gets in its runtime."""

import statistics
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from tfquant.analysis.display import Result, printable
from tfquant.analysis.scoring import Score, Scorer, with_labels
from tfquant.data import Columns, Data, input_names
from tfquant.diagnosis.errors import gaps_for
from tfquant.errors import TfquantError, TfquantWarning
from tfquant.exporting import export
from tfquant.files import scratch_folder
from tfquant.graph import Graph, Note, quantizers_in
from tfquant.graph.stepping import traced_steps
from tfquant.metrics import Gap, worst_sqnr
from tfquant.passes.states import open_states
from tfquant.progress import progress
from tfquant.runtimes.api import open_file, stepper
from tfquant.runtimes.session import Session
from tfquant.streaming import Carry
from tfquant.streaming.steps import steps_of
from tfquant.tracing import example_for, trace

# Each file is timed at least this often, and until this many seconds have passed.
_TIMINGS, _SECONDS = 5, 0.5


@dataclass(frozen=True, repr=False)
class FileComparison(Result):
    """SQNR is in dB. Latency is the median time of one call in milliseconds, on this machine.

    The float figures are those of the float model's own file, and None if there is none.
    """

    model: str
    path: str
    runtime: str
    samples: int
    sqnr: float
    agreement: float | None
    outputs: dict[str, Gap]
    metric: Score | None
    bytes: int
    float_bytes: int | None
    batch_size: int
    latency: float
    float_latency: float | None
    notes: list[Note]

    def __str__(self) -> str:
        def against(value: float | None, form: str) -> str:
            return "" if value is None else f", from {value:{form}} in float"

        lines = [f"{self.path} in {self.runtime}, against {self.model} on {self.samples:,} samples:"]
        lines += [f"  {name}: {gap}" for name, gap in self.outputs.items()]
        if score := self.metric:
            lines.append(f"  {score.name}: {score.quantized:.4g}, from {score.reference:.4g} in Keras")
        lines.append(f"  {self.bytes:,} bytes{against(self.float_bytes, ',')}")
        lines.append(f"  {self.latency:.3g} ms for a batch of {self.batch_size}{against(self.float_latency, '.3g')}")
        return "\n".join(map(printable, [*lines, *(f"Note on {note}" for note in self.notes)]))


def compare_file(
    model: keras.Model,
    path: Path,
    data: Data,
    labels: object,
    steps: int | None,
    batch_size: int | None,
    scorer: Scorer,
) -> FileComparison:
    """Runs the file in its runtime beside the model, and times it against the float model's file."""
    session = open_file(path)
    example, data = example_for(model, data)
    graph = trace(model, example)
    open_states(graph, {})
    _check_interface(graph, session, path)
    stream, links = steps_of(data, graph.inputs, session.links, steps, batch_size, Columns(session.metadata.columns))
    if labels is not None:
        stream = with_labels(stream, labels, uses_all=steps is None)

    reference, call = Carry(traced_steps(graph) if links else graph.run, links), stepper(session, links)
    gaps, samples = dict(zip(keras.tree.flatten(graph.own_names[1]), gaps_for(graph), strict=False)), 0
    for batch in progress(stream, f"Comparing in {session.runtime}"):
        expected, actual = reference(batch.inputs), call(batch.inputs)
        for (name, gap), wanted, got in zip(gaps.items(), expected, actual, strict=False):  # The states come last.
            if np.shape(wanted) != np.shape(got):
                raise TfquantError(
                    f"The output {name!r} has shape {np.shape(got)} in {path} and {np.shape(wanted)} in the model. "
                    "Pass the model that the file was made from."
                )
            gap.add(wanted, got)
        if batch.labels is not None:
            scorer.add(batch.labels, expected[0], actual[0])
        samples += batch.size

    size, notes = session.batch_size or 1, []
    sample = dict(zip(input_names(graph.inputs), batch.inputs, strict=True))
    float_file: Session | None
    try:
        float_file, float_bytes = _float_file(model, session, path, sample)
    except TfquantError as error:
        float_file = float_bytes = None
        notes.append(Note(model.name, f"there is no float file to compare size and latency with. {error}"))
    latencies = _latencies(
        list(filter(None, (session, float_file))), [x[np.arange(size) % len(x)] for x in batch.inputs]
    )
    return FileComparison(
        model=model.name,
        path=str(path),
        runtime=session.runtime,
        samples=samples,
        sqnr=worst_sqnr(gaps.values()),
        agreement=min((gap.agreement for gap in gaps.values() if gap.agreement is not None), default=None),
        outputs=gaps,
        metric=scorer.finish(),
        bytes=path.stat().st_size,
        float_bytes=float_bytes,
        batch_size=size,
        latency=latencies[0],
        float_latency=latencies[1] if float_file else None,
        notes=notes,
    )


def _check_interface(graph: Graph, session: Session, path: Path) -> None:
    theirs, ours = ([x.shape[1:] for x in inputs] for inputs in (session.inputs, graph.flat_inputs))
    if list(map(len, theirs)) != list(map(len, ours)) or len(session.outputs) != len(graph.flat_outputs):
        raise TfquantError(
            f"{path} takes the shapes {theirs} and has {len(session.outputs)} outputs; the model takes {ours} and has "
            f"{len(graph.flat_outputs)}. Pass the model that the file was made from."
        )


def _float_file(model: keras.Model, like: Session, path: Path, sample: Data) -> tuple[Session, int]:
    """The float model in the same kind of file, and that file's size."""
    if quantizers_in(model):
        raise TfquantError("The model is quantized; pass the float one for that.")
    layout = "NCHW" if like.metadata.channels_first else "NHWC"
    with scratch_folder() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", TfquantWarning)
        report = export(model, Path(folder, f"float{path.suffix}"), sample, batch_size=like.batch_size, layout=layout)
        return open_file(report.path), report.size


def _latencies(sessions: list[Session], inputs: list[np.ndarray]) -> list[float]:
    """The files take turns, so that a busy moment slows each. The first call, which allocates, does not count."""
    feeds = [session.feed(inputs) for session in sessions]
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + _SECONDS
    while len(times[0]) <= _TIMINGS or time.perf_counter() < deadline:
        for session, feed, seen in zip(sessions, feeds, times, strict=True):
            start = time.perf_counter()
            session.call(feed)
            seen.append(time.perf_counter() - start)
    return [1000 * statistics.median(seen[1:]) for seen in times]

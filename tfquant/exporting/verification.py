"""Running a file against its source."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tfquant.data import Batch
from tfquant.data.streams import Function
from tfquant.errors import TfquantError, summary, warn
from tfquant.exporting.job import Artifact
from tfquant.exporting.session import Session
from tfquant.graph import Note
from tfquant.metrics import Gap
from tfquant.progress import progress

MISMATCH_DB = 20
"""Below this SQNR against the model, an output is far from it."""

NUDGES = (1e-4, -1e-4)
"""Shares of a tensor's range that cover a kernel's own error: enough to round each near-tie the other way."""

_MARGIN = 4
"""A file may have this many times the noise of those other roundings, since both are a matter of chance."""


def verify(
    artifact: Artifact,
    reference: Function,
    batches: Iterable[Batch],
    variants: Sequence[Function] = (),
    allow_mismatch: bool = False,
) -> dict[str, Gap]:
    """The gap at each output. A wide one is an error, unless the `variants` of the model are as far from it."""
    gaps = {name: Gap() for name in artifact.outputs}
    unexplained, sampled, not_finite = set(), set(), set()
    for batch in progress(batches, f"Checking in {artifact.runtime}"):
        expected, far = reference(batch.inputs), {}
        for index, (name, actual) in enumerate(zip(gaps, _run(artifact, batch, expected), strict=True)):
            gaps[name].add(expected[index], actual)
            if (gap := _gap(expected[index], actual)).sqnr < MISMATCH_DB:
                far[index, name] = gap
            if np.asarray(actual).dtype.kind == "f" and (np.isnan(actual) | np.isposinf(actual)).any():
                not_finite.add(name)  # -inf is left alone: masked logits have it.
        again, *others = (function(batch.inputs) for function in (reference, *variants)) if far else [[]]
        for (index, name), gap in far.items():
            noises = [_gap(expected[index], outputs[index]).noise for outputs in (again, *others)]
            sampled.update([name] if noises[0] else [])
            unexplained.update([name] if gap.noise > _MARGIN * max(noises) else [])

    for name, gap in gaps.items():
        if name in not_finite:
            text = f"it holds NaN or infinity in {artifact.runtime}"
        elif gap.sqnr >= MISMATCH_DB:
            continue
        elif name in unexplained:
            text = f"{artifact.runtime} does not compute what the model does: {gap}"
        elif name in sampled:
            artifact.notes.append(Note(name, "the model draws random numbers, and differs as much from run to run"))
            continue
        else:
            text = f"the model is so sensitive that values near a tie, rounded the other way, explain this gap: {gap}"
        artifact.notes.append(Note(name, text))
        if name in not_finite | unexplained and not allow_mismatch:
            raise TfquantError(
                f"{artifact.notes[-1]}. Nothing was written. Check with real data, or pass allow_mismatch=True."
            )
        warn(str(artifact.notes[-1]))
    return gaps


def _gap(expected: ArrayLike, actual: ArrayLike) -> Gap:
    gap = Gap()
    gap.add(expected, actual)
    return gap


def _run(artifact: Artifact, batch: Batch, expected: Sequence[ArrayLike]) -> list[np.ndarray]:
    try:
        outputs = run_in_parts(artifact, batch)
    except Exception as error:  # Runtimes share no base class for their errors.
        raise TfquantError(f"The file fails in {artifact.runtime}: {summary(error)}. Nothing was written.") from error
    for name, wanted, actual in zip(artifact.outputs, expected, outputs, strict=True):
        if np.shape(wanted) != np.shape(actual):
            raise TfquantError(
                f"The output {name!r} has shape {np.shape(actual)} in {artifact.runtime} and {np.shape(wanted)} in "
                "the model. Nothing was written; try a fixed batch_size."
            )
    return outputs


def run_in_parts(artifact: Artifact | Session, batch: Batch) -> list[np.ndarray]:
    size = artifact.batch_size
    if size in (None, batch.size):
        return artifact.run(batch.inputs)
    # A last part that is too short is filled up from the start.
    parts = [np.arange(start, start + size) % batch.size for start in range(0, batch.size, size)]
    results = [artifact.run([x[rows] for x in batch.inputs]) for rows in parts]
    return [np.concatenate(outputs)[: batch.size] for outputs in zip(*results, strict=True)]

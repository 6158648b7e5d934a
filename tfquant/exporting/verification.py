"""Running a file against its source."""

from collections.abc import Iterable, Sequence
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tfquant.data import Batch
from tfquant.errors import TfquantError, summary, warn
from tfquant.exporting.job import Artifact
from tfquant.graph import Note
from tfquant.metrics import Gap
from tfquant.progress import progress
from tfquant.runtimes.session import Session
from tfquant.streaming import Carry, Function, Links

MISMATCH_DB = 20
"""Below this SQNR against the model, an output is far from it."""

NUDGES = (1e-4, -1e-4)
"""Shares of a tensor's range that cover a kernel's own error: enough to round each near-tie the other way."""

_MARGIN = 4
"""A file may have this many times the noise of those other roundings, since both are a matter of chance."""


class Reference(NamedTuple):
    """What a file is checked against."""

    function: Function
    batches: Iterable[Batch]
    links: Links = MappingProxyType({})
    """The states to carry. The function and the file each go on from their own."""
    variants: Sequence[Function] = ()
    """The function as it is with other roundings at ties."""


def verify(artifact: Artifact, reference: Reference, allow_mismatch: bool = False) -> dict[str, Gap]:
    """The gap at each output. A wide one is an error, unless the variants of the model are as far from it."""
    session = artifact.driver or artifact.session
    gaps = {name: Gap() for name in session.outputs}
    unexplained, sampled, not_finite = set(), set(), set()
    in_file = Carry(session.run, reference.links)
    steps = Carry(reference.function, reference.links).over(reference.batches)
    for batch, expected in progress(steps, f"Checking in {session.runtime}"):
        far = {}
        for index, (name, actual) in enumerate(zip(gaps, _run(session, in_file, batch, expected), strict=True)):
            gaps[name].add(expected[index], actual)
            if (gap := Gap.of(expected[index], actual)).sqnr < MISMATCH_DB:
                far[index, name] = gap
            if np.asarray(actual).dtype.kind == "f" and (np.isnan(actual) | np.isposinf(actual)).any():
                not_finite.add(name)  # -inf is left alone: masked logits have it.
        reruns = [function(batch.inputs) for function in (reference.function, *reference.variants)] if far else []
        for (index, name), gap in far.items():
            noises = [Gap.of(expected[index], outputs[index]).noise for outputs in reruns]
            if noises[0]:
                sampled.add(name)
            if gap.noise > _MARGIN * max(noises):
                unexplained.add(name)

    for name, gap in gaps.items():
        if name in not_finite:
            text = f"it holds NaN or infinity in {session.runtime}"
        elif gap.sqnr >= MISMATCH_DB:
            continue
        elif name in unexplained:
            text = f"{session.runtime} does not compute what the model does: {gap}"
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


def _run(session: Session, in_file: Carry, batch: Batch, expected: Sequence[ArrayLike]) -> list[np.ndarray]:
    try:
        outputs = in_file(batch.inputs)
    except Exception as error:  # Runtimes share no base class for their errors.
        raise TfquantError(f"The file fails in {session.runtime}: {summary(error)}. Nothing was written.") from error
    for name, wanted, actual in zip(session.outputs, expected, outputs, strict=True):
        if np.shape(wanted) != np.shape(actual):
            raise TfquantError(
                f"The output {name!r} has shape {np.shape(actual)} in {session.runtime} and {np.shape(wanted)} in "
                "the model. Nothing was written; try a fixed batch_size."
            )
    return outputs

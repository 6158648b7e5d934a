"""Which target a file is written for, and which target's writer makes it."""

from collections.abc import Callable
from pathlib import Path

from tfquant.errors import TfquantError, check_choice
from tfquant.exporting.job import FOLDER, Artifact, Options
from tfquant.exporting.source import Source
from tfquant.graph.target import TARGETS, Target

Writer = Callable[[Source, Options], Artifact]


def file_types() -> dict[str, Target]:
    """For each suffix, the first target that takes such files."""
    owners: dict[str, Target] = {}
    for target in TARGETS.values():
        for suffix in filter(None, target.writers):
            owners.setdefault(suffix, target)
    return owners


def suffix_of(path: Path, target: Target) -> str:
    """Which of the writers the path asks for. A folder's name may have a dot in it."""
    suffix = path.suffix.lower()
    if FOLDER in target.writers and suffix not in file_types():
        return FOLDER
    check_choice("file type", suffix, file_types())
    return suffix


def choose_target(own: Target, wish: str | None, suffix: str, accelerator: str | None) -> tuple[Target, Writer]:
    """`own` is the recipe's target, and `wish` the name of one that the user gives instead."""
    target = TARGETS[wish] if wish else own
    owner = target if suffix in target.writers else file_types()[suffix]
    if not owner.writes_for_others:
        if wish and owner is not target:
            raise TfquantError(f"The target {wish!r} has no {suffix} files. Use target={owner.name!r}.")
        target = owner
    if accelerator and not owner.accelerators:
        raise TfquantError(f"accelerator does not apply to this target's {suffix} files. Leave it out, or set target.")
    if accelerator:
        check_choice("accelerator", accelerator, owner.accelerators)
    return target, owner.writers[suffix]

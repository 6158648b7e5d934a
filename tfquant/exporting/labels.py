"""The names of a classifier's classes, for a file's metadata."""

import os
from collections.abc import Mapping, Sequence

from tfquant.errors import TfquantError, check_choice
from tfquant.exporting.source import Source
from tfquant.files import PathLike, read_text

Names = Sequence[str] | PathLike
"""Or the path of a text file with one in each line."""

Labels = Names | Mapping[str, Names]


def labels_by_output(source: Source, labels: Labels | None) -> dict[str, list[str]]:
    """A single list belongs to the one output that has as many classes."""
    if labels is None:
        return {}
    counts = {name: y.shape[-1] for name, y in zip(source.output_names, source.graph.flat_outputs, strict=True)}
    if not isinstance(labels, Mapping):
        names = _as_list(labels)
        fitting = [output for output, count in counts.items() if count == len(names)]
        if len(fitting) > 1:
            raise TfquantError(f"The labels fit the outputs {fitting}. Say which, as in labels={{{fitting[0]!r}: …}}.")
        labels = {(fitting or list(counts))[0]: names}
    found = {output: _as_list(names) for output, names in labels.items()}
    for output, names in found.items():
        check_choice("output", output, counts)
        if len(names) != counts[output]:
            raise TfquantError(
                f"There are {len(names)} labels, and {output!r} has {counts[output]} values along its last axis. "
                "Give one label for each, in their order."
            )
    return found


def _as_list(labels: Names) -> list[str]:
    if isinstance(labels, str | os.PathLike):
        names = [line.strip() for line in read_text(labels, "file of labels").rstrip().split("\n")]
    elif isinstance(labels, set | frozenset):
        raise TfquantError("A set has no order. Give the labels as a list, in the order of the model's classes.")
    else:
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in labels]
    for number, name in enumerate(names, 1):
        if not name.strip() or "\n" in name or "\r" in name:
            raise TfquantError(f"Label {number} is {name!r}. Give each class a name of one line.")
    return names

"""From elements to checked batches of one size, in the order of the model's inputs."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np

from tfquant.data.columns import Columns
from tfquant.data.conforming import cast, input_names, named_inputs, shaped
from tfquant.data.files import read_data
from tfquant.data.frames import is_frame, read_frame
from tfquant.data.sources import Chunks, Data, Nested, elements, is_array
from tfquant.data.tables import Table
from tfquant.errors import TfquantError, suggestion

MAX_UNCOUNTED_SAMPLES = 100_000
"""A generator that yields more than this, with no `steps`, is taken to be endless."""

# The tensors inside a model are many times its inputs. Beyond these, larger batches run no faster.
_VALUES_PER_BATCH = 2**21
_LARGEST_BATCH = 64


class Batch(NamedTuple):
    """Some samples: an array for each of the model's flat inputs, and any labels."""

    inputs: list[np.ndarray]
    labels: np.ndarray | None = None

    @property
    def size(self) -> int:
        return len(self.inputs[0])


def batches(
    data: Data,
    inputs: Nested[keras.KerasTensor],
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    columns: Columns | None = None,
) -> Iterator[Batch]:
    """Streams any kind of data for a model whose symbolic `inputs` are given, nested as the model has them.

    The batches do not depend on how the data was batched. `steps` counts the data's own batches. A table's columns
    are matched to `columns`, or else noted there.
    """
    for name, value in (("steps", steps), ("batch_size", batch_size)):
        if value is not None and not (isinstance(value, int | np.integer) and value > 0):
            raise TfquantError(f"{name} must be a positive whole number, not {value!r}.")
    specs, columns = keras.tree.flatten(inputs), columns or Columns()
    if isinstance(data, str | os.PathLike):
        data = read_data(data, inputs)
    if isinstance(data, Table):
        data = dataclasses.replace(data, known=columns)
    source, ends = elements(data, len(specs), steps)
    pieces = (_conform(element, inputs, columns) for element in source)
    stream = regroup(_counted(pieces, ends or steps is not None), batch_size or specs[0].shape[0])
    has_own_batches = not isinstance(source, list | Chunks)
    for batch in itertools.islice(stream, None if has_own_batches else steps):
        arrays = zip(batch.inputs, specs, input_names(inputs), strict=True)
        yield Batch([cast(x, spec.dtype, name) for x, spec, name in arrays], batch.labels)


def generated_batch(specs: Sequence[keras.KerasTensor], size: int, *, unknown: int = 32) -> list[np.ndarray]:
    """Seeded values from 0 up to 2, which as whole numbers are valid indices for any embedding."""
    random = np.random.default_rng(0)
    shapes = [(spec.shape[0] or size, *(n or unknown for n in spec.shape[1:])) for spec in specs]
    values = [random.uniform(0, 1.99, shape) for shape in shapes]
    values = [x if "float" in spec.dtype else x.astype(int) for x, spec in zip(values, specs, strict=True)]
    return [
        cast(x.astype(str) if spec.dtype == "string" else x, spec.dtype, "")
        for x, spec in zip(values, specs, strict=True)
    ]


def _conform(element: Data, inputs: Nested[keras.KerasTensor], columns: Columns) -> Batch:
    specs, names, labels = keras.tree.flatten(inputs), input_names(inputs), None
    if isinstance(element, tuple) and element and _has_all_inputs(element[0], names):
        element, labels = element[0], element[1] if len(element) > 1 else None
    if is_frame(element):
        element, own_labels = read_frame(element, named_inputs(inputs), columns)
        labels = own_labels if labels is None else labels
    if isinstance(element, Mapping):
        if missing := [name for name in names if name not in element]:
            hint = suggestion(missing[0], map(str, element))
            raise TfquantError(f"The data has nothing for the input {missing[0]!r}; the model takes {names}. {hint}")
        arrays = [element[name] for name in names]
    elif len(specs) == 1:
        arrays = element if isinstance(element, list) and len(element) == 1 and is_array(element[0]) else [element]
    elif isinstance(inputs, Mapping) and list(inputs) != sorted(inputs):
        raise TfquantError(f"The model takes its inputs by name. Pass the data as dicts with the keys {list(inputs)}.")
    else:
        arrays = keras.tree.flatten(element)
    if len(arrays) != len(specs):
        raise TfquantError(f"The model has the inputs {names}, but the data has {len(arrays)}. Give an array for each.")

    arrays = [shaped(x, spec.shape, name) for x, spec, name in zip(arrays, specs, names, strict=True)]
    sizes = dict(zip(names, map(len, arrays), strict=True))
    if len(set(sizes.values())) > 1:
        raise TfquantError(f"The inputs have different numbers of samples: {sizes}. Give each the same number.")
    if labels is None or isinstance(labels, Mapping | tuple):
        return Batch(arrays)
    labels = np.asarray(labels)
    labels = labels[None] if len(arrays[0]) == 1 and labels.shape[:1] != (1,) else labels
    return Batch(arrays, labels if labels.shape[:1] == (len(arrays[0]),) else None)


def _has_all_inputs(first: Data, names: list[str]) -> bool:
    """Whether the first part of a tuple is all the inputs, so that the second is the labels."""
    if is_frame(first):
        return len(names) == 1 or set(names) <= set(first.columns)
    return len(names) == 1 or not is_array(first)


def _counted(pieces: Iterable[Batch], ends: bool) -> Iterator[Batch]:
    samples = 0
    for piece in pieces:
        samples += piece.size
        if samples > MAX_UNCOUNTED_SAMPLES and not ends:
            raise TfquantError(
                f"The data has not ended after {MAX_UNCOUNTED_SAMPLES:,} samples. Pass steps= to say how many to use."
            )
        yield piece
    if not samples:
        raise TfquantError("The data is empty. Pass at least one sample; a generator can be used only once.")


def regroup(pieces: Iterable[Batch], batch_size: int | None) -> Iterator[Batch]:
    """The same rows in batches of `batch_size`, or of a size that suits them. A change of shape ends a batch."""
    for shapes, alike in itertools.groupby(pieces, lambda piece: [x.shape[1:] for x in piece.inputs]):
        values_per_row = max(sum(map(math.prod, shapes)), 1)
        suitable = min(max(_VALUES_PER_BATCH // values_per_row, 1), _LARGEST_BATCH)
        size = batch_size or suitable
        parts, room = [], size
        for piece in alike:
            start = 0
            while start < piece.size:
                rows = slice(start, start + room)
                parts.append(
                    Batch([x[rows] for x in piece.inputs], None if piece.labels is None else piece.labels[rows])
                )
                start, room = start + parts[-1].size, room - parts[-1].size
                if not room:
                    yield _join(parts)
                    parts, room = [], size
        if parts:
            yield _join(parts)


def _join(parts: list[Batch]) -> Batch:
    inputs = [np.concatenate(arrays) for arrays in zip(*(part.inputs for part in parts), strict=True)]
    labels = [part.labels for part in parts if part.labels is not None]
    return Batch(inputs, np.concatenate(labels) if len(labels) == len(parts) else None)

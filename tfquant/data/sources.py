"""Every accepted kind of data as a sequence of elements, each a sample or a batch of any size."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError

ENDLESS = "The data never ends. Pass steps= to say how many batches to use, or remove .repeat()."

T = TypeVar("T")
Nested: TypeAlias = Mapping[str, T] | list[T] | tuple[T, ...] | T
"""One value for each of a model's inputs or outputs, in the structure that the model has them in."""
Data = Any
"""Arrays, nested as the inputs are; a Dataset, PyDataset, iterable or function that gives those; or a path."""


class Chunks:
    """Reads a file piece by piece. It ends, and its pieces are not what `steps` counts."""

    def __iter__(self) -> Iterator[Data]:
        """Yields pairs of inputs and labels, which may be None."""
        raise NotImplementedError


def elements(data: Data, input_count: int, steps: int | None) -> tuple[Iterable[Data], bool]:
    """The elements, and whether they are known to end."""
    if isinstance(data, str | os.PathLike):
        raise TfquantError(f"This model's inputs are unknown, so {data} cannot be read for it. Pass arrays.")
    if isinstance(data, Chunks):
        return data, True
    if isinstance(data, tf.data.Dataset):
        size = int(data.cardinality())
        return _limited(data, steps, endless=size == tf.data.INFINITE_CARDINALITY), size >= 0
    if hasattr(data, "on_epoch_end"):  # A PyDataset, or Keras 2's Sequence.
        count = data.num_batches if isinstance(data, keras.utils.PyDataset) else len(data)
        indices = itertools.count() if count is None else range(count)
        return _limited(map(data.__getitem__, indices), steps, endless=count is None), True
    if callable(data):
        return elements(data(), input_count, steps)
    if _is_one_element(data, input_count):
        return [data], True
    if not isinstance(data, Iterable):
        raise TfquantError(
            f"Cannot read data from a {type(data).__name__}. Pass arrays, a Dataset, a PyDataset or a generator."
        )
    return _limited(data, steps), hasattr(data, "__len__")


def peek(data: Data) -> tuple[Nested[np.ndarray], Data]:
    """The first element's inputs as arrays, and data that still starts with that element."""
    if isinstance(data, Iterator):
        data, ahead = itertools.tee(data)
    else:
        ahead = data
    is_input_list = isinstance(data, list) and len({getattr(x, "shape", (None,))[:1] for x in data}) == 1
    first = next(iter(elements(ahead, len(data) if is_input_list else 1, 1)[0]), None)
    if first is None:
        raise TfquantError("The data is empty. Pass at least one sample.")
    inputs = first[0] if isinstance(first, tuple) else first
    inputs = without_only_name(inputs) if isinstance(ahead, Chunks) else inputs
    inputs = inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs
    return keras.tree.map_structure(np.asarray, inputs), data


def without_only_name(inputs: Mapping[str, np.ndarray]) -> Nested[np.ndarray]:
    """A file's reader names its arrays, but a model with one input takes it bare."""
    return next(iter(inputs.values())) if len(inputs) == 1 else inputs


def is_array(value: object) -> bool:
    """Whether it is an array of NumPy or any other library."""
    return hasattr(value, "shape")


def _is_one_element(data: Data, input_count: int) -> bool:
    if isinstance(data, list):
        return len(data) == input_count and all(map(is_array, data))
    return is_array(data) or isinstance(data, tuple | Mapping)


def _limited(items: Iterable[T], steps: int | None, endless: bool = False) -> Iterable[T]:
    if endless and steps is None:
        raise TfquantError(ENDLESS)
    return itertools.islice(items, steps)

"""Data for a model that carries a state from each call to the next."""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tfquant.data.batches import Batch, batches
from tfquant.data.columns import Columns
from tfquant.data.conforming import input_names
from tfquant.data.sources import Data, Nested, peek
from tfquant.errors import TfquantError

Links = Mapping[int, int]
"""For each input that is a state, by position, the position of the output that is its next value."""

Function = Callable[[list[np.ndarray]], list[Any]]


def steps_of(
    data: Data,
    inputs: Nested[keras.KerasTensor],
    links: Links,
    steps: int | None,
    batch_size: int | None,
    columns: Columns | None = None,
) -> tuple[Iterator[Batch], Links]:
    """The batches, and the states that are left to carry.

    Data that holds the states is taken as it is. Otherwise each batch is the next step of its rows' streams, of
    which there is one unless the model or `batch_size` says more, and its states are zeros.
    """
    specs = keras.tree.flatten(inputs)
    if links and not isinstance(data, str | os.PathLike):
        first, data = peek(data)
        shapes = [x.shape[1:] for x in keras.tree.flatten(first)]
        has_states = len(shapes) == len(specs) and all(specs[index].shape[1:] in shapes for index in links)
        links = {} if has_states else links
    if not links:
        return batches(data, inputs, steps=steps, batch_size=batch_size, columns=columns), {}
    named = enumerate(zip(input_names(inputs), specs, strict=True))
    others = [keras.KerasTensor(x.shape, x.dtype, name=name) for index, (name, x) in named if index not in links]
    if not others:
        raise TfquantError("Every input is a state, so the data has to hold them all. Give an array for each.")

    def complete(batch: Batch) -> Batch:
        given = iter(batch.inputs)
        zeros = {index: np.zeros((batch.size, *specs[index].shape[1:]), specs[index].dtype) for index in links}
        return Batch([zeros[index] if index in links else next(given) for index in range(len(specs))], batch.labels)

    streams = batch_size or max(x.shape[0] or 1 for x in specs)
    return map(complete, batches(data, others, steps=steps, batch_size=streams, columns=columns)), links


def whole_steps(stream: Iterator[Batch], size: int) -> Iterator[Batch]:
    """For a model that runs `size` streams. Rows at the end that fill no step are dropped."""
    for index, batch in enumerate(stream):
        if batch.size == size:
            yield batch
        elif not index:
            raise TfquantError(f"The model runs {size} streams, and the data has {batch.size} rows. Give it more.")


class Feedback:
    """Calls `function` on consecutive steps, each with the states that the step before it returned."""

    def __init__(self, function: Function, links: Links) -> None:
        self._function, self._links = function, links
        self._states: dict[int, np.ndarray] = {}

    def __call__(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        outputs = self._function(self._with_states(inputs))
        self._states = {index: np.asarray(outputs[output]) for index, output in self._links.items()}
        return outputs

    def fill(self, stream: Iterator[Batch]) -> Iterator[Batch]:
        """Gives each step the states that it starts from."""
        for batch in stream:
            yield (filled := Batch(self._with_states(batch.inputs), batch.labels))
            if self._links:
                self(filled.inputs)

    def _with_states(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """The last step may hold fewer streams."""
        return [self._states[index][: len(x)] if index in self._states else x for index, x in enumerate(inputs)]

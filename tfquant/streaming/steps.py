"""Data for a model that carries a state from each call to the next."""

import os
from collections.abc import Iterator

import keras
import numpy as np

from tfquant.data.batches import Batch, batches
from tfquant.data.columns import Columns
from tfquant.data.conforming import input_names
from tfquant.data.sources import Data, Nested, peek
from tfquant.errors import TfquantError
from tfquant.streaming.carry import Links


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
    if any(None in specs[index].shape[1:] for index in links):
        raise TfquantError(
            "This file has a key-value cache, which only a loop that generates can fill. Export without."
        )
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

"""The batches that calibrate or measure a model, which may carry a state."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

from tfquant.data import Batch, Columns, Data, Nested, Sample, batches, input_names
from tfquant.files import scratch_folder
from tfquant.graph import Graph
from tfquant.graph.stepping import traced_steps
from tfquant.layers import intercept
from tfquant.passes.states import links_of
from tfquant.streaming import Carry
from tfquant.streaming.carry import state_variables
from tfquant.streaming.steps import steps_of, whole_steps
from tfquant.tracing.trace import trace

# A single step would be too little to check a model on.
_ROWS = 64
# A model with a fixed batch runs each of them apart, which is slow.
_MOST_FIXED_BATCHES = 32

Reader = Callable[[Nested[keras.KerasTensor]], Iterator[Batch]]
"""Gives the batches for a graph's symbolic inputs."""


def batches_for(
    model: keras.Model,
    states: Mapping[str, str | int],
    data: Data,
    inputs: Nested[keras.KerasTensor],
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    columns: Columns | None = None,
) -> Iterator[Batch]:
    """A stateful model gets whole steps, several a batch. Paired `states` get the values they take in float."""
    variables = state_variables(model)
    if variables:
        streams = variables[0].shape[0]
        stream = whole_steps(batches(data, inputs, steps=steps, batch_size=streams, columns=columns), streams)
        return _regrouped(stream, inputs, streams * max(_ROWS // streams, 1))
    if not states:
        return batches(data, inputs, steps=steps, batch_size=batch_size, columns=columns)
    graph = trace(model, inputs)
    stream, links = steps_of(data, inputs, links_of(graph, states), steps, batch_size, columns)
    if not links:
        return stream
    in_float = intercept(lambda quantizer, x, grid, site: quantizer.activate(x))(traced_steps(graph))
    filled = (batch for batch, _ in Carry(in_float, links).over(stream))
    # With their states, the steps no longer depend on each other, and run faster in large batches.
    return _regrouped(filled, inputs, None)


def _regrouped(stream: Iterator[Batch], inputs: Nested[keras.KerasTensor], size: int | None) -> Iterator[Batch]:
    names = input_names(inputs)
    elements = ((dict(zip(names, batch.inputs, strict=True)), batch.labels) for batch in stream)
    return batches(elements, inputs, steps=sys.maxsize, batch_size=size)  # The stream is known to end.


def sample_for(model: keras.Model, most_rows: int, most_values: int) -> Sample:
    """An empty sample for the model's `batches_for`."""
    if state_variables(model):
        return Sample(max(most_rows // _ROWS, 1), most_values, consecutive=True)
    return Sample(most_rows, most_values)


def parts_of(sample: Sample, graph: Graph, most_rows: int | None = None) -> list[list[np.ndarray]]:
    """The sample's inputs in batches that the graph can run, of up to `most_rows` or a size that suits them."""
    fixed_size = graph.flat_inputs[0].shape[0]
    if not fixed_size:
        return [batch.inputs for batch in sample.batches(most_rows)]
    is_stateful = any(state_variables(node.layer) for node in graph.nodes)
    first = sample.batches(sys.maxsize if is_stateful else fixed_size * _MOST_FIXED_BATCHES)[0]
    # Too few rows are repeated.
    rows = np.arange(max(first.size // fixed_size, 1) * fixed_size) % first.size
    return [[x[rows] for x in first.inputs]]


@contextlib.contextmanager
def repeatable(read: Reader, data: Data) -> Iterator[Reader]:
    """A generator can be read only once, so its batches wait in a temporary file. The first reader takes them all."""
    is_generator = isinstance(data, Iterator) or (callable(data) and not hasattr(data, "on_epoch_end"))
    if not is_generator:
        yield read
        return
    with scratch_folder() as folder, (folder / "batches").open("w+b") as file:

        def replay(inputs: Nested[keras.KerasTensor]) -> Iterator[Batch]:
            end = file.seek(0, os.SEEK_END)
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)
            for batch in () if end else read(inputs):
                pickle.dump(batch, file)
                yield batch

        yield replay

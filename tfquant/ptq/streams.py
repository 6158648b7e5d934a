"""The batches that calibrate or measure a model, which may carry a state."""

import contextlib
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping

import keras

from tfquant.data import Batch, Data, Nested, batches, input_names
from tfquant.data.streams import Feedback, steps_of, whole_steps
from tfquant.graph.states import links_of
from tfquant.graph.stepping import traced_steps
from tfquant.graph.trace import trace
from tfquant.layers import intercept
from tfquant.layers.carry import state_variables

# A single step would be too little to check a model on.
_ROWS = 64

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
) -> Iterator[Batch]:
    """A stateful model gets whole steps, several a batch. Paired `states` get the values they take in float."""
    variables = state_variables(model)
    if variables:
        streams = variables[0].shape[0]
        stream = whole_steps(batches(data, inputs, steps=steps, batch_size=streams), streams)
        return _regrouped(stream, inputs, streams * max(_ROWS // streams, 1))
    if not states:
        return batches(data, inputs, steps=steps, batch_size=batch_size)
    graph = trace(model, inputs)
    stream, links = steps_of(data, inputs, links_of(graph, states), steps, batch_size)
    if not links:
        return stream
    in_float = intercept(lambda quantizer, x, grid, site: quantizer.activate(x))(traced_steps(graph))
    filled = Feedback(in_float, links).fill(stream)
    # With their states, the steps no longer depend on each other, and run faster in large batches.
    return _regrouped(filled, inputs, None)


def _regrouped(stream: Iterator[Batch], inputs: Nested[keras.KerasTensor], size: int | None) -> Iterator[Batch]:
    names = input_names(inputs)
    elements = ((dict(zip(names, batch.inputs, strict=True)), batch.labels) for batch in stream)
    return batches(elements, inputs, steps=sys.maxsize, batch_size=size)  # The stream is known to end.


@contextlib.contextmanager
def repeatable(read: Reader, data: Data) -> Iterator[Reader]:
    """A generator can be read only once, so its batches wait in a temporary file in case a repair needs them."""
    if not isinstance(data, Iterator):
        yield read
        return
    with tempfile.TemporaryFile() as file:

        def replay(inputs: Nested[keras.KerasTensor]) -> Iterator[Batch]:
            end = file.tell()
            file.seek(0)
            while file.tell() < end:
                yield pickle.load(file)
            for batch in () if end else read(inputs):
                pickle.dump(batch, file)
                yield batch

        yield replay

"""The one holder of a model's state between calls."""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.data import Batch

Links = Mapping[int, int]
"""For each input that is a state, by position, the position of the output that is its next value."""

Function = Callable[[list[np.ndarray]], list[Any]]


def state_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Those of the stateful layers in a layer or model, at any depth."""
    loops = (each for each in _internals.all_layers(layer) if isinstance(each, keras.layers.RNN) and each.stateful)
    return keras.tree.flatten([loop.states or [] for loop in loops])


class Carry:
    """Calls `function` on consecutive steps. Each starts from the state that the one before it ended in.

    The state starts at zero. It is that of the `links`, and that of the stateful layers that `function` runs, whose
    own variables are left alone.
    """

    def __init__(self, function: Function, links: Links | None = None) -> None:
        self._function, self._links = function, links or {}
        self._inputs: dict[int, np.ndarray] = {}
        self._variables: dict[int, tf.Tensor] = {}
        self._next_variables: dict[int, tf.Tensor] = {}

    def __call__(self, inputs: list[np.ndarray]) -> list[Any]:
        token = _carry.set(self)
        try:
            outputs = self._function(self.with_states(inputs))
        finally:
            _carry.reset(token)
        self._variables = dict(self._next_variables)
        self._inputs = {index: np.asarray(outputs[output]) for index, output in self._links.items()}
        return outputs

    def with_states(self, inputs: list[np.ndarray]) -> list[np.ndarray]:
        """The inputs that the next step gets. The last one may hold fewer streams."""
        return [self._inputs[index][: len(x)] if index in self._inputs else x for index, x in enumerate(inputs)]

    def over(self, stream: Iterable[Batch]) -> Iterator[tuple[Batch, list[Any]]]:
        """Each step with the states that it starts from, and its outputs."""
        for batch in stream:
            inputs = self.with_states(batch.inputs)
            yield Batch(inputs, batch.labels), self(inputs)

    @contextlib.contextmanager
    def _holding(self, variables: list[keras.Variable]) -> Iterator[None]:
        values = [(each, self._variables.get(id(each), tf.zeros(each.shape, each.dtype))) for each in variables]
        with keras.StatelessScope(values) as scope:
            yield
        self._next_variables |= {id(each): scope.get_current_value(each) for each in variables}


_carry: contextvars.ContextVar[Carry | None] = contextvars.ContextVar("carry", default=None)


def carried(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """A scope in which a call of `layer` leaves its state alone. Outside a `Carry`, the state reads as zero."""
    variables = state_variables(layer)
    if not variables:
        return contextlib.nullcontext()
    carry = _carry.get() or Carry(list)
    return carry._holding(variables)

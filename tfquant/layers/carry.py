"""Running layers that have `stateful=True` without changing their variables."""

import contextlib
import contextvars
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfquant import _internals


def state_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Those of the stateful layers in a layer or model, at any depth."""
    loops = (each for each in _internals.all_layers(layer) if isinstance(each, keras.layers.RNN) and each.stateful)
    return keras.tree.flatten([loop.states or [] for loop in loops])


class Carry:
    """Holds the state of stateful layers from step to step, in place of their variables. It starts at zero."""

    def __init__(self) -> None:
        self._before: dict[int, tf.Tensor] = {}
        self._after: dict[int, tf.Tensor] = {}

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Inside, a `carried` layer starts each call from the state that its last call in the step before ended in."""
        token = _carry.set(self)
        try:
            yield
        finally:
            _carry.reset(token)
        self._before = dict(self._after)

    @contextlib.contextmanager
    def _holding(self, variables: list[keras.Variable]) -> Iterator[None]:
        values = [(each, self._before.get(id(each), tf.zeros(each.shape, each.dtype))) for each in variables]
        with keras.StatelessScope(values) as scope:
            yield
        self._after |= {id(each): scope.get_current_value(each) for each in variables}


_carry: contextvars.ContextVar[Carry | None] = contextvars.ContextVar("carry", default=None)


def carried(layer: keras.Layer) -> contextlib.AbstractContextManager[None]:
    """A scope in which a call of `layer` leaves its state alone. Outside a `Carry`'s step, the state reads as zero."""
    variables = state_variables(layer)
    return (_carry.get() or Carry())._holding(variables) if variables else contextlib.nullcontext()

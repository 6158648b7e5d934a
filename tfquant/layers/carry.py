"""Running layers that have `stateful=True` step by step, without changing their variables."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import TypeVar

import keras
import tensorflow as tf

from tfquant import _internals

T = TypeVar("T")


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


def split_steps(call: tuple[tuple, dict], symbolic: tuple[tuple, dict]) -> list[tuple[tuple, dict]]:
    """The arguments of each step, where tensors have several times the rows that their symbolic twins fix."""
    arguments = ([*args, *(kwargs.get(key) for key in symbolic[1])] for args, kwargs in (call, symbolic))
    counts = {
        id(x): x.shape[0] // spec.shape[0]
        for x, spec in zip(*map(keras.tree.flatten, arguments), strict=False)
        if isinstance(spec, keras.KerasTensor) and tf.is_tensor(x) and all(spec.shape[:1] or [0])
        if x.shape[0] > spec.shape[0] and not x.shape[0] % spec.shape[0]
    }
    if not counts:
        return [call]

    def part(x: tf.Tensor, step: int) -> tf.Tensor:
        if id(x) not in counts:
            return x
        size, mask = x.shape[0] // counts[id(x)], _internals.get_mask(x)
        rows = slice(step * size, (step + 1) * size)
        _internals.set_mask(y := x[rows], None if mask is None else mask[rows])
        return y

    return [keras.tree.map_structure(functools.partial(part, step=step), call) for step in range(max(counts.values()))]


def join_steps(results: list[T]) -> T:
    def join(*parts: tf.Tensor) -> tf.Tensor:
        masks = list(map(_internals.get_mask, parts))
        y = tf.concat(parts, 0) if parts[0].shape.rank else tf.stack(parts)
        _internals.set_mask(y, None if masks[0] is None else tf.concat(masks, 0))
        return y

    return results[0] if len(results) == 1 else keras.tree.map_structure(join, *results)

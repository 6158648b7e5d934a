"""Changed copies of recurrent layers."""

from collections.abc import Callable

import keras

from tfquant import _internals
from tfquant.layers.wrapper import QuantizeWrapper, unwrapped
from tfquant.registry import computes_as

_PLAIN_LOOPS = (keras.layers.RNN, keras.layers.SimpleRNN, keras.layers.LSTM, keras.layers.GRU)
_LOOP_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")


def loops_in(layer: keras.Layer) -> list[keras.layers.RNN]:
    """The layer itself or its two directions, if it is a recurrent one, wrapped or not."""
    if isinstance(layer, QuantizeWrapper):
        return loops_in(layer.layer)
    if computes_as(layer, keras.layers.Bidirectional):
        return [*loops_in(layer.forward_layer), *loops_in(layer.backward_layer)]
    return [layer] if isinstance(layer, keras.layers.RNN) else []


def is_plain(loop: keras.layers.RNN) -> bool:
    """Whether all that it does is to call its cell at each step."""
    return any(computes_as(loop, cls) for cls in _PLAIN_LOOPS)


def cells_of(cell: keras.Layer) -> list[keras.Layer]:
    """The cells of a stack, or else the cell itself."""
    return list(cell.cells) if computes_as(cell, keras.layers.StackedRNNCells) else [cell]


def loop_options(loop: keras.layers.RNN) -> dict[str, object]:
    """The constructor arguments that a plain `RNN` needs in order to loop in the same way."""
    return {"dtype": loop.dtype_policy, **{key: getattr(loop, key) for key in _LOOP_OPTIONS}}


def with_loops(layer: keras.Layer, replace: Callable[[keras.layers.RNN], keras.Layer]) -> keras.Layer:
    """A layer that shares this one's weights and quantizers, with each of `loops_in(layer)` replaced."""
    if isinstance(layer, keras.layers.RNN):
        return replace(layer)
    inner = {id(each): with_loops(each, replace) for each in _internals.sublayers(layer) if loops_in(each)}
    return _shallow_copy(layer, inner)


def with_options(layer: keras.Layer, **options: object) -> keras.Layer:
    """The same, with other values for options such as `return_state`."""
    copy = with_loops(layer, lambda loop: _shallow_copy(loop, {}))
    for each in (unwrapped(copy), *loops_in(copy)):
        for key, value in options.items():
            setattr(each, key, value)
    return copy


def _shallow_copy(layer: keras.Layer, inner: dict[int, keras.Layer]) -> keras.Layer:
    copy = _internals.blank_layer(layer)
    _internals.fill_layer(copy, layer, lambda value: inner.get(id(value), value))
    return copy

"""What depends on positions and not on tokens: rotations, position embeddings, masks and biases.

The model's own operations compute each table for one unpadded sequence of the whole length. Where the table meets the
tokens, it is read at their positions.
"""

import functools
import itertools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tfquant.caching.attention import RESHAPES
from tfquant.caching.sizes import LENGTH, Size, Sizes, as_shape
from tfquant.graph.graph_def import repeated
from tfquant.layers.fragment import ELEMENTWISE

_LOGIC = "SelectV2 Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr LogicalNot FloorDiv FloorMod"
BROADCASTING = ELEMENTWISE | frozenset(_LOGIC.split())

Places = tuple[int | None, ...]
"""For each axis of a table, the axis of the tensor that it meets. None for one of size 1."""
Roles = tuple[str | None, ...]
"""For each axis of that tensor, whose position it is."""


class Tables:
    """`positions` are by role, each with a row for each sample. `sequences` are the model's ids and its mask."""

    def __init__(self, sizes: Sizes, sequences: list[tf.Tensor], total: tf.Tensor, positions: Mapping[str, tf.Tensor]):
        self._sizes, self._total, self._positions = sizes, total, positions
        self._whole = {x.op: [tf.cast(tf.ones([1, total], tf.int32), x.dtype)] for x in sequences}
        self.has_squares = False
        """Whether some table has to be computed for every pair of positions."""
        self._read = functools.cache(self._read_once)

    def whole(self, x: tf.Tensor) -> tf.Tensor:
        """The table for one sequence of the whole length."""
        op = x.op
        if op not in self._whole:
            if op.type == "Shape" and (axes := self._sizes.of(op.inputs[0])):
                self._whole[op] = [tf.cast(as_shape(axes, 1, itertools.repeat(self._total)), x.dtype)]
            else:
                inputs = list(map(self.whole, op.inputs))
                is_same = all(new is old for new, old in zip(inputs, op.inputs, strict=True))
                self._whole[op] = op.outputs if is_same else repeated(op, inputs)
        return self._whole[op][x.value_index]

    def read(self, x: tf.Tensor, layout: list[Size], roles: Roles) -> tf.Tensor:
        """The table as it meets a tensor of this layout, whose first axis is a multiple of the batch."""
        rank = len(self._sizes.axes(x.name))
        y = self._read(x.name, tuple(range(len(roles) - rank, len(roles))), roles)
        y = y if y.shape.rank else tf.reshape(y, [1] * (len(roles) + 1))
        if layout[0].factor == 1:
            return tf.squeeze(y, 1)
        y = tf.repeat(y, layout[0].factor // y.shape[1], 1)
        return tf.reshape(y, tf.concat([[-1], tf.shape(y)[2:]], 0))

    def _read_once(self, name: str, places: Places, roles: Roles) -> tf.Tensor:
        """With a further first axis for the batch. It reads as early as it can, so that no square table is made."""
        x = self._total.graph.get_tensor_by_name(name)
        op, axes = x.op, self._sizes.of(x)
        assert axes is not None
        sources = list(op.inputs) if op.type in BROADCASTING else list(op.inputs)[:1]
        layouts = [layout for layout in map(self._sizes.of, sources) if layout is not None]
        if LENGTH not in axes or len(layouts) < len(sources):
            return self._gathered(x, axes, places, roles)
        if op.type in (*BROADCASTING, "BroadcastTo"):
            inputs = [
                self._read(source.name, places[len(places) - len(layout) :], roles)
                for source, layout in zip(sources, layouts, strict=True)
            ]
            return inputs[0] if op.type == "BroadcastTo" else repeated(op, inputs)[0]
        if op.type == "Fill":
            return self._gathered(op.inputs[1], [], (), roles)
        if op.type == "MatrixBandPart" and axes[-2:] == [LENGTH, LENGTH]:
            return self._band(op, places, roles)
        if _keeps_order(op) and _spread(layouts[0]) == _spread(axes):
            kept = (place for place, size in zip(places, axes, strict=True) if _spread([size]))
            return self._read(sources[0].name, tuple(next(kept) if _spread([s]) else None for s in layouts[0]), roles)
        return self._gathered(x, axes, places, roles)

    def _band(self, op: tf.Operation, places: Places, roles: Roles) -> tf.Tensor:
        rows, columns = (self._along(place, roles) for place in places[-2:])
        below, above = (tf.cast(self.whole(limit), tf.int32) for limit in op.inputs[1:])
        is_inside = ((below < 0) | (rows - columns <= below)) & ((above < 0) | (columns - rows <= above))
        values = self._read(op.inputs[0].name, places, roles)
        return is_inside & values if values.dtype == tf.bool else tf.cast(is_inside, values.dtype) * values

    def _along(self, place: int | None, roles: Roles) -> tf.Tensor:
        """The positions of one axis."""
        assert place is not None
        axes = (slice(None) if axis == place else None for axis in range(len(roles)))
        return self._positions[str(roles[place])][(slice(None), *axes)]

    def _gathered(self, x: tf.Tensor, axes: list[Size], places: Places, roles: Roles) -> tf.Tensor:
        factors = {place: size.factor for place, size in zip(places, axes, strict=True)}
        lengths = [axis for axis, size in enumerate(axes) if size == LENGTH]
        indexed = [place for place, size in zip(places, axes, strict=True) if size == LENGTH and place is not None]
        others = [place for place in range(len(roles)) if place not in indexed]
        shape = [factors.get(place, 1) for place in others]
        if not lengths:
            return tf.reshape(self.whole(x), [1, *shape]) if axes else self.whole(x)

        lengths_first = [*lengths, *(axis for axis in range(len(axes)) if axis not in lengths)]
        rows = tf.reshape(tf.transpose(self.whole(x), lengths_first), [-1, *shape])
        index, *second = (self._positions[str(roles[place])] for place in indexed)
        if second:
            self.has_squares = True
            index = index[:, :, None] * self._total + second[0][:, None, :]
        return tf.transpose(tf.gather(rows, index), [0, *(1 + np.argsort([*indexed, *others]))])


def _spread(axes: list[Size]) -> list[tuple[int, int]]:
    """The sizes other than 1, for one sequence."""
    return [(size.factor, size.length) for size in axes if (size.factor, size.length) != (1, 0)]


def _keeps_order(op: tf.Operation) -> bool:
    if op.type == "StridedSlice":
        return bool(np.all(tf.get_static_value(op.inputs[3]) == 1))
    return op.type in (*RESHAPES, "Slice")

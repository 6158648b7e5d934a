"""Computing once what every block of a transformer computes for itself: shapes, rotations and masks."""

import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfquant.caching.sizes import Size, Sizes, as_shape, sequences_first
from tfquant.graph.graph_def import GraphDef, Rewiring


def with_shared_tables(graph_def: GraphDef, inputs: dict[str, str], outputs: Sequence[str]) -> GraphDef:
    """Each block reads the length off a tensor of its own, which hides that their tables are the same.

    `inputs` are the model's names, by tensor.
    """
    if not any(node.op == "Range" for node in graph_def.node):  # Nothing counts positions.
        return graph_def
    rewiring = Rewiring(graph_def)
    sequence = next(iter(sequences_first(rewiring.graph, inputs)), None)
    if sequence is None:
        return graph_def
    sizes = Sizes(graph_def, list(inputs), [sequence])
    if not any(_cuts_off(op, sizes) for op in rewiring.ops):
        with rewiring.graph.as_default():
            _read_shapes_once(rewiring, sizes, sequence)
    _merge_equal_tables(rewiring, inputs)
    return rewiring.finished([*inputs, *outputs])


def _read_shapes_once(rewiring: Rewiring, sizes: Sizes, sequence: str) -> None:
    shape = tf.shape(rewiring.graph.get_tensor_by_name(sequence))
    batch, length = shape[0], shape[1]

    @functools.cache
    def shape_for(axes: tuple[Size, ...], dtype: tf.DType) -> tf.Tensor:
        return tf.cast(as_shape(axes, batch, itertools.repeat(length)), dtype)

    @functools.cache
    def value_for(size: Size, dtype: tf.DType) -> tf.Tensor:
        return shape_for((size,), dtype)[0]

    shapes: dict[tf.Operation, tuple[Size, ...]] = {}
    for op in rewiring.ops:
        if op.type == "Shape" and (axes := tuple(sizes.of(op.inputs[0]) or ())):
            shapes[op] = axes
            rewiring.replace(op.outputs[0], shape_for(axes, op.outputs[0].dtype))
        elif op.type == "StridedSlice" and op.inputs[0].op in shapes and op.outputs[0].shape.rank == 0:
            if (index := tf.get_static_value(op.inputs[1])) is not None:
                rewiring.replace(op.outputs[0], value_for(shapes[op.inputs[0].op][index[0]], op.outputs[0].dtype))
        elif op.type == "Reshape" and (axes := tuple(sizes.of(op.outputs[0]) or ())):
            if sum(size.is_open for size in axes) == 1 and all(size.factor for size in axes):
                axes = tuple(Size(-1) if size.is_open else size for size in axes)
            rewiring.feed(op, 1, shape_for(axes, op.inputs[1].dtype))


def _cuts_off(op: tf.Operation, sizes: Sizes) -> bool:
    """Whether it limits the length. Its result then seems fixed, although a short sequence gives a shorter one."""
    y = op.outputs[0]
    if y.shape.rank is None or y.shape.is_fully_defined():
        return False
    seems_fixed = [size and not size.is_open for size in sizes.axes(y.name)]
    lengths_given = max((len(sizes.length_axes(x)) for x in op.inputs), default=0)
    has_lost_length = len(sizes.length_axes(y)) < max(lengths_given if "Slice" in op.type else 0, 1)
    return has_lost_length and any(fixed and size is None for fixed, size in zip(seems_fixed, y.shape, strict=False))


def _merge_equal_tables(rewiring: Rewiring, inputs: dict[str, str]) -> None:
    """Only what depends on no weight and no real-valued input, so that every rounding stays where it is."""
    first: dict[tuple, tf.Operation] = {}
    constants: dict[str, bytes] = {}
    varying: set[str] = set()
    for op in rewiring.ops:
        read, results = rewiring.read_by(op), [y.name for y in op.outputs]
        if op.type == "IdentityN":  # All that is left of a custom gradient.
            for y, x in zip(op.outputs, op.inputs, strict=True):
                rewiring.replace(y, x)
        elif op.type == "Const":
            constants[results[0]] = _attributes(op)
        elif op.type == "Placeholder":
            varying.update(results if op.outputs[0].dtype.is_floating or results[0] not in inputs else ())
        elif op.op_def.is_stateful or not varying.isdisjoint(read):
            varying.update(results)
        else:
            key = (op.type, _attributes(op), *(constants.get(name, name) for name in read))
            for y, earlier in zip(op.outputs, first.setdefault(key, op).outputs, strict=True):
                rewiring.replace(y, earlier)


def _attributes(op: tf.Operation) -> bytes:
    return tf.compat.v1.NodeDef(attr=op.node_def.attr).SerializeToString(deterministic=True)

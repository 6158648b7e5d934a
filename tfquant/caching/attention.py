"""Finding self-attention in a traced model by its sizes alone: only scores have the sequence's length twice."""

import math
import string
from typing import NamedTuple

import tensorflow as tf

from tfquant.caching.sizes import BATCH, LENGTH, Sizes

QUERY, KEY = "query", "key"
_PRODUCTS = ("BatchMatMulV2", "Einsum")
_LOOKUPS = ("GatherV2", "GatherNd", "OneHot")
RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "StridedSlice", "Identity", "EnsureShape")
_MOVES = (*RESHAPES, "Transpose", "Tile", "BroadcastTo", "GatherV2", "Cast", "QuantizeAndDequantizeV2")


class Operand(NamedTuple):
    """The queries, keys or values of one product."""

    heads: tf.Tensor
    """As they are before any heads are repeated."""
    order: list[int]
    """The axes of `heads` for the batch, the head if there are several, the position and the channel."""
    moves: list[tf.Operation]
    """From there to the product. The first input of each is the tensor."""
    product: tf.Operation
    place: int
    """Among the product's inputs."""


class Attention(NamedTuple):
    """Two products, and the scores between them."""

    query: Operand
    key: Operand
    value: Operand
    scores: dict[tf.Operation, list[str]]
    """For each result, whose position each of its two lengths is: `QUERY` and `KEY`, in some order."""


def token_ops(ops: list[tf.Operation], ids: tf.Tensor) -> set[tf.Operation]:
    """The operations whose values depend on what is looked up for the tokens."""
    from_ids, found = {ids.op}, set[tf.Operation]()
    for op in ops:
        sources = set() if op.type == "Shape" else {x.op for x in op.inputs}
        if not found.isdisjoint(sources) or (op.type in _LOOKUPS and not from_ids.isdisjoint(sources)):
            found.add(op)
        elif not from_ids.isdisjoint(sources):
            from_ids.add(op)
    return found


def find_attention(ops: list[tf.Operation], tokens: set[tf.Operation], sizes: Sizes) -> list[Attention]:
    """In running order. One whose keys or values have an unknown layout is left out."""
    origins: dict[tf.Operation, tf.Operation] = {}
    # For each length in the scores, which operand of the first product it came from.
    sides: dict[tf.Operation, list[int]] = {}
    found = []
    for op in filter(tokens.__contains__, ops):
        scores = next((x for x in op.inputs if x.op in sides), None)
        lengths = len(sizes.length_axes(op.outputs[0]))
        multiplies_tokens = op.type in _PRODUCTS and len(op.inputs) == 2 and all(x.op in tokens for x in op.inputs)
        if scores is None and lengths == 2 and multiplies_tokens:
            origins[op], sides[op] = op, _sides_of_product(op, sizes)
        elif scores is not None and lengths == 2:
            origins[op], sides[op] = origins[scores.op], sides[scores.op]
            if op.type == "Transpose":
                order = tf.get_static_value(op.inputs[1]).tolist()
                first, second = map(order.index, sizes.length_axes(scores))
                sides[op] = sides[op][::-1] if first > second else sides[op]
        elif scores is not None and multiplies_tokens:
            place, product = int(op.inputs[1] is scores), origins[scores.op]
            key = sides[scores.op][_summed_length(op, place, sizes)]
            edges = (product, 1 - key), (product, key), (op, 1 - place)
            operands = list(filter(None, (_operand(*edge, tokens, sizes) for edge in edges)))
            between = [each for each, origin in origins.items() if origin is product]
            roles = {each: [KEY if side == key else QUERY for side in sides[each]] for each in between}
            if len(operands) == len(edges):
                found.append(Attention(operands[0], operands[1], operands[2], roles))
    return found


def _sides_of_product(product: tf.Operation, sizes: Sizes) -> list[int]:
    left, _, result = _labels(product, sizes)
    return [int(result[axis] not in left) for axis in sizes.length_axes(product.outputs[0])]


def _summed_length(product: tf.Operation, place: int, sizes: Sizes) -> int:
    """Whether the product sums over the first or the second length of its operand at this place."""
    labels = _labels(product, sizes)
    return int(labels[place][sizes.length_axes(product.inputs[place])[0]] in labels[2])


def _labels(product: tf.Operation, sizes: Sizes) -> list[str]:
    """A letter for each axis of the two operands and the result, as in an einsum."""
    if product.type == "Einsum":
        terms = product.get_attr("equation").decode().replace("->", ",").split(",")
    else:
        terms = ["...ji" if product.get_attr("adj_x") else "...ij", "...kj" if product.get_attr("adj_y") else "...jk"]
        terms.append("...ik")
    ranks = [len(sizes.axes(x.name)) for x in (*product.inputs, product.outputs[0])]
    leading = [
        string.digits[: rank - len(term.replace("...", ""))][::-1] for term, rank in zip(terms, ranks, strict=True)
    ]
    return [term.replace("...", digits) for term, digits in zip(terms, leading, strict=True)]


def _operand(product: tf.Operation, place: int, tokens: set[tf.Operation], sizes: Sizes) -> Operand | None:
    """Goes back through what only moves or scales the values, to where they are fewest and are split into heads."""
    chain = [product.inputs[place]]
    while _only_moves(chain[-1].op, tokens, sizes):
        chain.append(chain[-1].op.inputs[0])
    orders = {index: order for index, x in enumerate(chain) if (order := _order_of(x, sizes))}
    if not orders:
        return None
    best = min(orders, key=lambda index: (width_of(chain[index], sizes), -len(orders[index]), -index))
    return Operand(chain[best], orders[best], [x.op for x in reversed(chain[:best])], product, place)


def _only_moves(op: tf.Operation, tokens: set[tf.Operation], sizes: Sizes) -> bool:
    source, *others = op.inputs
    is_scaling = op.type in ("Mul", "RealDiv") and others[0].shape.rank == 0
    if not (op.type in _MOVES or is_scaling) or source.op not in tokens or any(x.op in tokens for x in others):
        return False
    return 0 < width_of(source, sizes) <= width_of(op.outputs[0], sizes)


def _order_of(x: tf.Tensor, sizes: Sizes) -> list[int] | None:
    axes = sizes.of(x) or []
    fixed = [axis for axis, size in enumerate(axes) if not size.is_open]
    if BATCH not in axes or LENGTH not in axes or not 1 <= len(fixed) == len(axes) - 2 <= 2:
        return None
    return [axes.index(BATCH), *fixed[:-1], axes.index(LENGTH), fixed[-1]]


def width_of(x: tf.Tensor, sizes: Sizes) -> int:
    """How many values a tensor has for one token, or 0 if that is unknown."""
    axes = sizes.of(x)
    return math.prod(size.factor for size in axes) if axes else 0

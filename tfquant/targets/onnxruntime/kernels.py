"""Edits that make a default onnxruntime session compute what the file says, on integers where it can.

None of them changes what the file means by ONNX's own rules.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tfquant.exporting.onnx.edits import DQ, RESHAPES, Q, add, array, find, is_constant, producer, rewire

SAFE_WEIGHT = 64
"""Without VNNI, x86 adds two uint8 × int8 products in 16 bits, where 2 × 255 × 64 still fits."""

_PRODUCTS = ("Conv", "Gemm", "MatMul")


def keep_as_written(graph: ir.Graph) -> None:
    """onnxruntime would round float weights that stand between grids, and merge two grids in a row.

    A Sum of one term hides both from it.
    """
    for node in find(graph, *_PRODUCTS, "ConvTranspose"):
        if is_constant(node.inputs[1]) and producer(_unmoved(node.inputs[0]), DQ):
            _fence(graph, node)
    for node in find(graph, Q):
        earlier = producer(_unmoved(node.inputs[0]), DQ)
        if earlier and earlier.inputs[1:] != node.inputs[1:] and producer(_unmoved(earlier.inputs[0]), Q):
            _fence(graph, node)


def unpack_on_loading(graph: ir.Graph) -> None:
    """Casts 4-bit weights to bytes. onnxruntime does that once, as it loads the file, and then has integer kernels."""
    tables = ((node, table) for node in find(graph, "Gather") if (table := _weights(node.inputs[0])))
    for reader, weights in [*tables, *_integer_products(graph)]:
        values, scale, zero_point = (*weights.inputs, None)[:3]
        if (packed := array(values).dtype.name).endswith("int4") and "block_size" not in weights.attributes:
            byte = ir.DataType.from_numpy(np.dtype(packed.replace("4", "8")))
            # A convolution's kernel needs no zero for each channel, which would cost much of what packing saves.
            is_needed = reader.op_type != "Conv" or array(zero_point).any() or not array(zero_point).ndim
            wide = [add(graph, "Cast", x, to=byte) for x in (values, zero_point)[: 1 + is_needed]]
            rewire(weights, wide[0], scale, *wide[1:])


def avoid_saturation(graph: ir.Graph) -> list[ir.Node]:
    """Stores as uint8 the weights that could saturate, for a slower kernel that cannot. Returns their products."""
    products = {product: weights for product, weights in _integer_products(graph) if _can_saturate(product, weights)}
    for weights in set(products.values()):
        _make_unsigned(weights)
    return list(products)


def match_constants(graph: ir.Graph) -> None:
    """An integer Add or Mul needs two quantized operands of one type. Any scalar is one step of its own scale."""
    for node in find(graph, "Sub", "Div"):  # Those have no integer kernel.
        if _byte_type(node.inputs[0]) and (value := array(node.inputs[1])).size == 1 and value.item():
            node.op_type, value = ("Add", -value) if node.op_type == "Sub" else ("Mul", 1 / value)
            rewire(node, node.inputs[0], value)
    for node in find(graph, "Add", "Mul"):
        x, other = sorted(node.inputs, key=lambda x: is_constant(x) or _weights(x) is not None)
        if not (dtype := _byte_type(x)):
            continue
        value, weights = array(other), _weights(other)
        if value.size == 1 and value.item() and np.isfinite(value).all():
            steps, zero_point = (1, 0) if value.item() > 0 else (0, 1)
            scale = np.float32(abs(value.item()))
            rewire(node, x, add(graph, DQ, np.full(value.shape, steps, dtype), scale, np.array(zero_point, dtype)))
        elif weights and (dtype, array(weights.inputs[0]).dtype) == (np.uint8, np.int8):
            _make_unsigned(weights)


def _can_saturate(product: ir.Node, weights: ir.Node) -> bool:
    values = array(weights.inputs[0])
    # A depthwise convolution has a kernel of its own, which widens each product.
    if product.op_type == "Conv" and values.shape[:2] == (product.attributes.get_int("group", 1), 1):
        return False
    return values.dtype == np.int8 and max(-int(values.min()), values.max()) > SAFE_WEIGHT


def _make_unsigned(weights: ir.Node) -> None:
    values, zero_point = (array(x).view(np.uint8) ^ np.uint8(128) for x in weights.inputs[::2])
    rewire(weights, values, weights.inputs[1], zero_point)


def _integer_products(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Each product of bytes with stored integers, and the DequantizeLinear of those."""
    for node in find(graph, *_PRODUCTS):
        if _byte_type(_unmoved(node.inputs[0])) and (weights := _weights(_unmoved(node.inputs[1]))):
            yield node, weights


def _byte_type(x: ir.Value | None) -> type | None:
    source = producer(x, DQ)
    dtype = array(source.inputs[2]).dtype if source and len(source.inputs) > 2 else None
    return next((byte for byte in (np.int8, np.uint8) if dtype == byte), None)


def _weights(x: ir.Value | None) -> ir.Node | None:
    source = producer(x, DQ)
    return source if source and is_constant(source.inputs[0]) and len(source.inputs) > 2 else None


def _unmoved(x: ir.Value | None) -> ir.Value | None:
    while move := producer(x, *RESHAPES):
        x = move.inputs[0]
    return x


def _fence(graph: ir.Graph, node: ir.Node) -> None:
    rewire(node, add(graph, "Sum", node.inputs[0]), *node.inputs[1:])

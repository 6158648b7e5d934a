"""Narrow weights beside float activations.

No DEQUANTIZE here has a scale for each channel, since some runtimes apply its first scale to all, without an error.
"""

import functools
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import ABSENT, Op, Operand, Subgraph, constant
from tfquant.exporting.tflite.kernels import PRODUCTS
from tfquant.exporting.tflite.storage import Weight

_GROUP = 32
"""The blockwise kernel's groups are multiples of this."""

_BLOCKWISE_VERSION = 14
"""Before 2.1, LiteRT takes version 13 even where it has only a kernel that ignores the scales. It refuses this."""

_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}

_FEWEST_HYBRID = 1024
"""A convolution with fewer weights is faster in float. The stock converter draws the same line."""

_FEWEST_HALVED = 128
"""With fewer values, a constant saves less than its DEQUANTIZE takes."""


@dataclass
class Hybrid:
    """Appends to a subgraph. A method that takes an operation returns its result, or None if it does not apply."""

    graph: Subgraph

    def dequantized(self, weight: Weight) -> Operand:
        if weight.along(None):
            return self._float(weight.stored())
        shape, counts = weight.integers.shape, weight.scale.shape
        sizes = zip(shape, counts, strict=True)
        axes = [((n, size // n), (n, 1)) if 1 < n < size else ((size,), (n,)) for size, n in sizes]
        split, broadcast = (sum(parts, ()) for parts in zip(*axes, strict=True))
        x = self._float(weight._replace(integers=weight.integers.reshape(split)).stored(scaled=False))
        if weight.zero_point.any():
            x = self._apply("SUB", x, weight.zero_point.reshape(broadcast))
        x = self._apply("MUL", x, weight.scale.reshape(broadcast))
        return x if split == shape else self.graph.reshape(x, shape)

    def lookup(self, op: Op, table: Weight) -> Operand | None:
        """Only the rows that are looked up become floats."""
        if op.kind != "GATHER" or op.options.axis or op.options.batchDims or not (rows := table.along(0)):
            return None
        ids, (y,) = op.inputs[1], op.outputs
        found = self.graph.add(
            "GATHER", [rows.stored(scaled=False), ids], y.like("int8").quantize("int8", 1), op.options, 2
        )
        scale = constant(np.broadcast_to(rows.scale, (len(rows.integers), *rows.scale.shape[1:])), f"{y.layer}/scale")
        scales = y.reshaped([*ids.signature, *scale.shape[1:]])
        self.graph.add("GATHER", [scale, ids], scales, op.options)
        return self.graph.add("MUL", [self._float(found), scales], y, schema.MulOptionsT())

    def product(self, op: Op, kernel: Weight) -> Operand | None:
        """Scales the result and not the kernel, which the runtime then unpacks only once."""
        where, (y,) = PRODUCTS[op.kind], op.outputs
        if not (channels := kernel.along(where.axis)) or not channels.axes:
            return None
        scale = channels.scale.ravel()
        bias = next((x for x in op.inputs[where.bias :] if x is not ABSENT), constant(0 * scale, y.layer))
        if bias.values is None:
            return None
        activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
        steps = constant(bias.values / scale, f"{y.layer}/bias")
        inputs = [op.inputs[0], self._float(channels.stored(scaled=False)), *op.inputs[2 : where.bias], steps]
        sums = self.graph.add(op.kind, inputs, y.like("sums"), op.options, op.version)
        return self.graph.add("MUL", [sums, constant(scale, f"{y.layer}/scale")], y, schema.MulOptionsT(activation))

    def dynamic_product(self, op: Op, x: Operand, kernel: Weight) -> Operand | None:
        """The kernel rounds each row or image of `x` to 8 bits itself, and multiplies on integers."""
        where = PRODUCTS[op.kind]
        is_grouped = op.kind == "CONV_2D" and x.shape[-1] != kernel.integers.shape[-1]
        if not where.hybrid_version or is_grouped or not (channels := kernel.along(where.axis)):
            return None
        if op.kind != "FULLY_CONNECTED" and kernel.integers.size < _FEWEST_HYBRID:
            floats = constant(np.multiply(channels.integers, channels.scale, dtype=np.float32), kernel.name)
            return self.graph.add(op.kind, [x, floats, *op.inputs[2:]], op.outputs[0], op.options, op.version)
        stored = channels.stored()
        if op.kind != "FULLY_CONNECTED":
            stored.quantize("int8", np.resize(channels.scale, stored.shape[where.axis]), axis=where.axis)
        return self.graph.add(op.kind, [x, stored, *op.inputs[2:]], op.outputs[0], op.options, where.hybrid_version)

    def grouped_dense(self, op: Op, x: Operand, kernel: Weight) -> Operand | None:
        """The same for 4-bit groups. It has no zero points, so they are a second product, with each group's sum."""
        (units, depth), groups, (y,) = kernel.integers.shape, kernel.scale.shape[1], op.outputs
        scale = np.broadcast_to(kernel.scale, (units, groups))
        if kernel.bits > 4 or depth // groups % _GROUP or not 2**-14 < scale.max() < 2**12:
            return None
        stored = kernel.stored("int4", scaled=False)
        # XNNPACK takes a scale of zero for an error.
        stored.block_scales = constant(np.maximum(scale, 2**-24).astype(np.float16), f"{y.layer}/scales")
        details = schema.BlockwiseQuantizationT(zeroPoints=-1, blockSize=depth // groups)
        stored.fields.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=details
        )
        # Before LiteRT 2.4, the built-in kernel drops a fused activation.
        activation, op.options.fusedActivationFunction = op.options.fusedActivationFunction, 0
        main = self.graph.add(op.kind, [x, stored, *op.inputs[2:]], y.like("main"), op.options, _BLOCKWISE_VERSION)
        if not kernel.zero_point.any():
            return self.graph.add(_ACTIVATIONS[activation], [main], y) if activation else main

        ones = constant(np.ones((1, depth // groups), np.float32), f"{y.layer}/ones")
        offsets = self._float(constant((-kernel.zero_point * scale).astype(np.float16), f"{y.layer}/offsets"))
        rows = int(np.prod(y.shape)) // units if y.is_static else -1
        dense = functools.partial(self.graph.add, op.kind, options=schema.FullyConnectedOptionsT())
        sums = dense([x, ones, ABSENT], y.reshaped([max(rows * groups, -1), 1]))
        shift = dense([sums, offsets, ABSENT], y.reshaped([rows, units]))
        shape = constant(np.array(y.signature, np.int32), f"{y.layer}/shape")
        if y.signature.count(-1) > 1:
            shape = self.graph.add("SHAPE", [main], Operand(shape.fields), schema.ShapeOptionsT(shape.fields.type))
        shift = self.graph.add("RESHAPE", [shift, shape], y.like("shift"))
        return self.graph.add("ADD", [main, shift], y, schema.AddOptionsT(activation))

    def _float(self, x: Operand) -> Operand:
        return self.graph.add("DEQUANTIZE", [x], x.like("float"), None, 3 if x.dtype == "float16" else 2)

    def _apply(self, kind: str, x: Operand, values: np.ndarray) -> Operand:
        options = getattr(schema, f"{kind.title()}OptionsT")()
        return self.graph.add(kind, [x, constant(values, f"{x.layer}/constant")], x.like(kind.lower()), options)


def halve_weights(graph: Subgraph) -> None:
    """Stores the float constants as float16, in place. One with a value beyond that format stays as it is."""

    @functools.cache
    def halved(x: Operand) -> Operand:
        if x.values is None or x.values.size < _FEWEST_HALVED or np.abs(x.values).max() > np.finfo(np.float16).max:
            return x
        return graph.add("DEQUANTIZE", [constant(x.values.astype(np.float16), x.fields.name)], x.like("float"), None, 3)

    def halve_inputs(op: Op) -> None:
        op.inputs = list(map(halved, op.inputs))

    graph.rewrite(halve_inputs)

"""From the float graph with its markers to integer kernels.

An operation runs on integers if TFLite has the kernel, its inputs are on grids and its output is rounded next.
Any other stays in float, between DEQUANTIZE and QUANTIZE. No range is estimated or changed here.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.errors import TfquantError
from tfquant.exporting.job import Options, type_for
from tfquant.exporting.source import Rounding
from tfquant.exporting.tflite.editor import ABSENT, Op, Operand, QuantizedType, Subgraph, constant
from tfquant.exporting.tflite.fusion import pool_to_convolution
from tfquant.exporting.tflite.hybrid import Hybrid
from tfquant.exporting.tflite.kernels import FIXED_OUTPUTS, KEEP_GRID, MOVES, PRODUCTS, version_for
from tfquant.exporting.tflite.storage import Weight, activation_type, weight_of
from tfquant.graph import Note
from tfquant.runtimes.session import to_integers

_KEEP_SAMPLES = ("RESHAPE", "EXPAND_DIMS", "PAD", "TRANSPOSE")
"""What stands between a convolution's input and its operator. None of it changes a sample's extremes."""


@dataclass
class Lowering:
    """Rewrites one subgraph in place."""

    graph: Subgraph
    markers: Mapping[Op, Rounding]
    pack: bool
    notes: list[Note] = field(default_factory=list)
    dynamic: list[str] = field(default_factory=list)
    """The layers whose kernels round their own inputs."""
    _raw: set[Operand] = field(default_factory=set)
    """The integer inputs that are not on the model's grid."""
    _targets: dict[Operand, QuantizedType | None] = field(default_factory=dict)
    _converted: dict[tuple[Operand, QuantizedType | None], Operand] = field(default_factory=dict)
    _unrounded: dict[tuple[Operand, bool], Operand] = field(default_factory=dict)
    """For each tensor that is rounded at run time, and whether a whole sample shares a scale: its source."""

    def __post_init__(self) -> None:
        self._weight, self._hybrid = functools.cache(weight_of), Hybrid(self.graph)

    def run(self, inputs: Sequence[str] = (), outputs: Sequence[str] = (), options: Options | None = None) -> None:
        """The main subgraph is given the names of its inputs and outputs, and the options that say their types."""
        graph, options = self.graph, options or Options()
        self._find_targets()
        for x, name in zip(graph.inputs, inputs, strict=False):
            dtype = type_for(name, options.input_type)
            if grid := options.input_grid(name):
                self._raw.add(x.quantize(dtype, *grid))
            elif x.is_float and dtype != "float32":
                x.quantize(*self._port(name, self._targets[x], dtype))
        graph.rewrite(self._lower)
        for index, name in enumerate(outputs or [""] * len(graph.outputs)):
            y, dtype = graph.outputs[index], type_for(name, options.output_type)
            is_integer = _is_real(y) and dtype != "float32"
            graph.outputs[index] = self._convert(y, self._port(name, y.grid, dtype) if is_integer else None)
        graph.prune()

    def _lower(self, op: Op) -> Operand | None:
        op.inputs = list(map(self._entered, op.inputs))
        x = op.inputs[0] if op.inputs else ABSENT
        if (rounding := self.markers.get(op)) and rounding.grid.scaler:
            self._unrounded[x, bool(rounding.grid.scaler.spatial)] = op.inputs[1]
            return x
        if op.kind in _KEEP_SAMPLES and (source := self._unrounded.get((x, True))):
            unrounded = op.outputs[0].like("unrounded")
            inputs = [self._convert(source, None), *op.inputs[1:]]
            self._unrounded[op.outputs[0], True] = self.graph.add(op.kind, inputs, unrounded, op.options, op.version)
        if rounding:
            return self._convert(x, activation_type(rounding))
        if op.kind == "CAST" and x in self.graph.inputs and (grid := self._targets[op.outputs[0]]):
            return self._integer_input(x, grid)
        if op.kind == "SHAPE" or (op.kind in ("ARG_MAX", "ARG_MIN") and x.dtype == "int8") or self._make_integer(op):
            return None
        return self._in_float(op)

    def _entered(self, x: Operand) -> Operand:
        """An integer input as the kernels take it: signed, and on the model's grid."""
        if x not in self._raw and not (x.grid and x.dtype == "uint8"):
            return x
        target = self._targets[x]
        # Between other types, QUANTIZE either has no kernel or a coarse multiplier.
        is_direct = target and (x.dtype, target.dtype) == ("uint8", "int8")
        return self._convert(x if is_direct or x.grid == target else self._convert(x, None), target)

    def _integer_input(self, x: Operand, grid: QuantizedType) -> Operand | None:
        """Integers, such as pixels, that are cast to float and then rounded, are on a grid with the scale 1."""
        if x.dtype not in ("uint8", "int8", "int16") or (x.dtype, grid.dtype) == ("uint8", "int16"):
            return None
        if len(self._readers[x]) > 1:
            return None
        self._targets[x] = grid
        return self._convert(x.quantize(x.dtype, 1), grid)

    def _in_float(self, op: Op) -> Operand | None:
        is_product = op.kind in PRODUCTS
        weight = self._weight(op.inputs[is_product]) if op.inputs else None
        if weight and is_product:
            op.inputs = [x if index == 1 else self._convert(x, None) for index, x in enumerate(op.inputs)]
            result = self._rounding_product(op, weight) or self._hybrid.product(op, weight)
        else:
            result = self._hybrid.lookup(op, weight) if weight else None
        op.inputs = op.inputs if result else [self._convert(x, None) for x in op.inputs]
        return result

    def _rounding_product(self, op: Op, kernel: Weight) -> Operand | None:
        """LiteRT has kernels that round a float input as it comes: by token if dense, and otherwise by sample."""
        is_dense = op.kind == "FULLY_CONNECTED"
        source = self._unrounded.get((op.inputs[0], not is_dense))
        x = self._convert(source or op.inputs[0], None)
        y = self._hybrid.dynamic_product(op, x, kernel) if source else None
        if not y and is_dense and self.pack and (rounding := op.inputs[1].rounding) and rounding.grid.is_grouped:
            y = self._hybrid.grouped_dense(op, x, kernel)
        self.dynamic += op.layers[:1] if y else []
        return y

    def _find_targets(self) -> None:
        """The grid that each tensor is rounded to before anything computes with it."""
        readers = self._readers = self.graph.readers()

        def wish(op: Op | None) -> QuantizedType | None:
            if op and (rounding := self.markers.get(op)):
                return None if rounding.grid.scaler else activation_type(rounding)
            return self._targets.get(op.outputs[0]) if op and op.kind in MOVES and len(op.outputs) == 1 else None

        for tensor in reversed([*self.graph.inputs, *(y for op in self.graph.ops for y in op.outputs)]):
            wishes = set(map(wish, readers[tensor]))
            self._targets[tensor] = wishes.pop() if len(wishes) == 1 else None

    def _make_integer(self, op: Op) -> bool:
        """False if the operation has to stay as it is."""
        operands = [x for x in op.inputs if _is_real(x)]
        if not operands or not op.outputs:
            return False
        if op.kind in MOVES:
            return self._move(op, operands)
        target = self._targets[op.outputs[0]]
        sources = [x.grid for x in operands if x.values is None]
        if not (target and sources and version_for(op.kind, target.dtype)):
            return False
        if not all(source and source.dtype == target.dtype for source in sources):
            return False

        if op.kind == "AVERAGE_POOL_2D" and sources[0] != target and op.options.padding == schema.Padding.VALID:
            pool_to_convolution(op)
        if not (self._set_weights(op, target.dtype) if op.kind in PRODUCTS else self._set_constants(op, target.dtype)):
            return False
        grid = (op.kind in KEEP_GRID and sources[0]) or target
        if op.kind in FIXED_OUTPUTS:
            grid = QuantizedType(target.dtype, *FIXED_OUTPUTS[op.kind][target.dtype])
        if grid != target:
            self._note(op, f"TFLite prescribes the output grid of {op.kind}, so it rounds to that before the model's")
        if hasattr(op.options, "potScaleInt16"):
            op.options.potScaleInt16 = False
        return self._finish(op, grid)

    def _move(self, op: Op, operands: list[Operand]) -> bool:
        stored = {x: self._stored(x, "int8") or x for x in operands}
        grids = {x.grid for x in stored.values()}
        grid = grids.pop() if len(grids) == 1 else None
        if not grid and len(op.outputs) == 1 and any(x.values is None for x in operands):
            grid = self._targets[op.outputs[0]]
        if not grid or not version_for(op.kind, grid.dtype):
            return False
        op.inputs = [self._convert(stored[x], grid) if x in stored else x for x in op.inputs]
        return self._finish(op, grid)

    def _set_weights(self, op: Op, dtype: str) -> bool:
        where, kernel = PRODUCTS[op.kind], op.inputs[1]
        source, bias = op.inputs[where.input].grid, next(iter(op.inputs[where.bias :]), ABSENT)
        packs = self.pack and where.int4_version and dtype == "int8"
        kernel = self._stored(kernel, "int4" if packs else "int8", where.axis) or kernel
        if not source or kernel.data is None or kernel.is_float or bias.data is None:
            return False
        op.inputs[1] = kernel
        if kernel.dtype == "int4":
            op.version = where.int4_version

        scale = np.float32(source.scale) * kernel.fields.quantization.scale
        steps = (np.zeros(kernel.shape[where.axis]) if bias is ABSENT else bias.data) / scale.astype(np.float64)
        bias_type, limit = ("int32", 2**31 - 1) if dtype == "int8" else ("int64", 2**47)
        whole = np.clip(np.rint(steps), -limit, limit)
        # Float32 holds a trained bias to one part in 2**24. Beside 16-bit inputs, a step is too small to matter.
        if not np.allclose(steps, whole, rtol=2**-22, atol=0.5 * (dtype == "int16")):
            self._note(op, "its bias is rounded to input scale × weight scale, as TFLite's kernel needs")
        op.inputs[where.bias :] = [constant(whole.astype(bias_type), "bias").quantize(bias_type, scale)]
        return True

    def _set_constants(self, op: Op, dtype: str) -> bool:
        """A constant operand needs a grid too: its trained one, or for a scalar, one that ends at its value."""
        stored = {}
        for x in op.inputs:
            if x.values is not None:
                weight = self._weight(x)
                fits = weight and not weight.axes and (dtype == "int8" or not weight.zero_point.any())
                stored[x] = weight.stored(dtype) if weight and fits else None
                if not stored[x] and x.values.size == 1 and np.isfinite(x.values).all():
                    scale = np.float32(abs(x.values.item()) or 1) / np.iinfo(dtype).max
                    stored[x] = self._convert(x, QuantizedType(dtype, float(scale), 0))
        if not all(stored.values()):
            return False
        op.inputs = [stored.get(x) or x for x in op.inputs]
        return True

    def _finish(self, op: Op, grid: QuantizedType) -> bool:
        op.version = max(op.version, version_for(op.kind, grid.dtype))
        for y in op.outputs:
            y.quantize(*grid)
        return True

    def _stored(self, x: Operand, dtype: str, axis: int | None = None) -> Operand | None:
        """`x` as its trained integers, if it is a weight whose scale varies along `axis` or not at all."""
        weight = (weight := self._weight(x)) and weight.along(axis)
        return weight.stored(dtype) if weight else None

    def _convert(self, x: Operand, grid: QuantizedType | None) -> Operand:
        """`x` on a grid, or in float for None."""
        weight = self._weight(x) if grid is None else None
        if x.grid == grid and not weight:
            return x
        if (x, grid) not in self._converted:
            if weight:
                y = self._hybrid.dequantized(weight)
            elif grid is None:
                y = self.graph.add("DEQUANTIZE", [x], x.like("float"), None, 3 if x.dtype == "int16" else 2)
            elif x.values is not None:
                y = constant(to_integers(x.values, grid._asdict()), x.fields.name).quantize(*grid)
            else:
                y = x.like(grid.dtype).quantize(*grid)
                self.graph.add("QUANTIZE", [x], y, None, 2 if grid.dtype == "int16" else 1)
            self._converted[x, grid] = y
        return self._converted[x, grid]

    def _port(self, name: str, grid: QuantizedType | None, dtype: str) -> QuantizedType:
        if not grid:
            raise TfquantError(f"{name!r} is not quantized, so it cannot be {dtype}. Use float32 for it.")
        if np.dtype(grid.dtype).itemsize != np.dtype(dtype).itemsize:
            raise TfquantError(f"{name!r} was trained as {grid.dtype}, and {dtype} has another width. Use its own.")
        return grid.shifted(dtype)

    def _note(self, op: Op, text: str) -> None:
        self.notes.append(Note(op.layers[0], text))


def _is_real(tensor: Operand) -> bool:
    """False for indices, shapes and masks."""
    return tensor.is_float or tensor.grid is not None

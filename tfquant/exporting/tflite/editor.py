"""A TFLite file as operations that point to their tensors."""

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from tfquant.exporting.source import Rounding

KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}

Layout = Callable[[np.ndarray], np.ndarray]


class QuantizedType(NamedTuple):
    """A grid with one scale, which spans the whole of its type."""

    dtype: str
    scale: float
    zero_point: int

    def shifted(self, dtype: str) -> "QuantizedType":
        """The same values in the signed or unsigned type of this width."""
        return QuantizedType(dtype, self.scale, self.zero_point - np.iinfo(self.dtype).min + np.iinfo(dtype).min)


@dataclass(eq=False)
class Operand:
    """One of the file's tensors."""

    fields: schema.TensorT
    data: np.ndarray | None = None
    """A constant's values. Strings and packed integers are bytes."""
    rounding: Rounding | None = None
    """The trained weight or bias that this constant is."""
    layout: Layout = np.asarray
    """Takes an array of that weight's shape to this constant's."""
    block_scales: "Operand | None" = None
    """A scale for each group of a kernel's inputs."""

    @property
    def layer(self) -> str:
        return self.fields.name.partition("/")[0]

    @property
    def is_static(self) -> bool:
        return -1 not in self.signature

    @property
    def signature(self) -> tuple[int, ...]:
        """The shape, with -1 for each open size."""
        return self.shape if self.fields.shapeSignature is None else tuple(map(int, self.fields.shapeSignature))

    @property
    def dtype(self) -> str:
        return _TYPES[self.fields.type]

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.fields.shape is None else tuple(map(int, self.fields.shape))

    @property
    def values(self) -> np.ndarray | None:
        """Those of a float constant."""
        return self.data if self.is_float else None

    @property
    def grid(self) -> QuantizedType | None:
        found = self.fields.quantization
        if found is None or found.scale is None:
            return None
        return QuantizedType(self.dtype, float(found.scale[0]), int(found.zeroPoint[0]))

    def quantize(self, dtype: str, scale: ArrayLike, zero_point: int = 0, axis: int = 0) -> "Operand":
        """Declares what the tensor's integers stand for, in place."""
        scale = np.ravel(scale).astype(np.float32)
        self.fields.type = getattr(schema.TensorType, dtype.upper())
        self.fields.quantization = schema.QuantizationParametersT(
            scale=scale, zeroPoint=np.full(scale.size, zero_point, np.int64), quantizedDimension=axis * (scale.size > 1)
        )
        return self

    def like(self, suffix: str) -> "Operand":
        """A new float tensor of this shape."""
        fields = copy.copy(self.fields)
        fields.name, fields.type, fields.quantization = f"{fields.name}/{suffix}", schema.TensorType.FLOAT32, None
        return Operand(fields)

    def reshaped(self, shape: Sequence[int]) -> "Operand":
        """A new tensor of this type. A size of -1 is open."""
        fields = copy.copy(self.fields)
        fields.shape, fields.shapeSignature = [abs(size) for size in shape], list(shape) if -1 in shape else None
        return Operand(fields)


def constant(values: np.ndarray, name: str) -> Operand:
    """A tensor that holds these values."""
    dtype = getattr(schema.TensorType, values.dtype.name.upper())
    return Operand(schema.TensorT(shape=list(values.shape), type=dtype, name=name, hasRank=True), values)


ABSENT = constant(np.zeros(0, np.uint64), "absent")
"""An optional input that is left out."""


@dataclass(eq=False)
class Op:
    """`kind` is a builtin's name, such as "CONV_2D", or a custom operation's."""

    kind: str
    inputs: list[Operand]
    outputs: list[Operand]
    version: int = 1
    fields: schema.OperatorT = field(default_factory=schema.OperatorT)
    layers: list[str] = field(default_factory=list)
    """The Keras layers that it computes."""

    @property
    def options(self) -> Any:
        """One of the schema's option classes, which have no types."""
        return self.fields.builtinOptions

    def become(self, kind: str, inputs: list[Operand], options: object = None, version: int = 1) -> None:
        """Turns into another operation with the same outputs."""
        code = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        self.kind, self.inputs, self.version = kind, inputs, version
        self.fields = schema.OperatorT(builtinOptionsType=code, builtinOptions=options)

    @property
    def is_builtin(self) -> bool:
        return hasattr(schema.BuiltinOperator, self.kind)


@dataclass
class Subgraph:
    """`ops` are in running order."""

    name: str
    inputs: list[Operand]
    outputs: list[Operand]
    ops: list[Op]

    def readers(self) -> dict[Operand, list[Op | None]]:
        """The operations that need each tensor's values. None stands for the subgraph's caller."""
        readers: dict[Operand, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for tensor in dict.fromkeys(op.inputs) if op.kind != "SHAPE" else ():
                readers[tensor].append(op)
        for tensor in self.outputs:
            readers[tensor].append(None)
        return readers

    def producers(self) -> dict[Operand, Op]:
        return {y: op for op in self.ops for y in op.outputs}

    def add(self, kind: str, inputs: list[Operand], y: Operand, options: object = None, version: int = 1) -> Operand:
        """Appends an operation that computes `y`, and returns that."""
        self.ops.append(Op(kind, inputs, [y], layers=[y.layer]))
        self.ops[-1].become(kind, inputs, options, version)
        return y

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        return self.add("RESHAPE", [x, constant(np.array(shape, np.int32), f"{x.layer}/shape")], x.reshaped(shape))

    def rewrite(self, replace: Callable[[Op], Operand | None]) -> None:
        """Visits each operation in order. `replace` may append others, and returns None or what replaces its output."""
        ops, self.ops = self.ops, []
        moved: dict[Operand, Operand] = {}
        for op in ops:
            op.inputs = [moved.get(x, x) for x in op.inputs]
            if replacement := replace(op):
                moved[op.outputs[0]] = replacement
            else:
                self.ops.append(op)
        self.outputs = [moved.get(y, y) for y in self.outputs]

    def prune(self) -> None:
        """Drops the operations whose results nothing needs."""
        needed = set(self.outputs)
        for op in reversed(self.ops):
            needed.update(op.inputs if not op.outputs or needed.intersection(op.outputs) else ())
        self.ops = [op for op in self.ops if not op.outputs or needed.intersection(op.outputs)]

"""A TFLite flatbuffer as operations that point to their tensors, and back."""

import copy
import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import ArrayLike

from tfquant.exporting.session import METADATA_KEY, Metadata
from tfquant.exporting.source import Rounding

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_LARGEST_SHORT_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES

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
        return found and QuantizedType(self.dtype, float(found.scale[0]), int(found.zeroPoint[0]))

    def quantize(self, dtype: str, scale: ArrayLike, zero_point: int = 0, axis: int = 0) -> "Operand":
        """Declares what the tensor's integers stand for, in place."""
        scale = np.ravel(scale).astype(np.float32)
        self.fields.type = getattr(schema.TensorType, dtype.upper())
        self.fields.quantization = schema.QuantizationParametersT(
            scale=scale, zeroPoint=np.full(scale.size, zero_point, np.int64), quantizedDimension=axis * (scale.size > 1)
        )
        return self

    @property
    def identity(self) -> object:
        """Equal for constants that can be stored once, such as the kernel of a layer that is called twice."""
        if self.data is None:
            return self
        grid = self.fields.quantization
        held = grid and (grid.scale.tobytes(), grid.zeroPoint.tobytes(), grid.quantizedDimension)
        return self.dtype, self.shape, held, hashlib.sha256(self.data.ravel().data).digest()

    def like(self, suffix: str) -> "Operand":
        """A new float tensor of this shape."""
        fields = copy.copy(self.fields)
        fields.name, fields.type, fields.quantization = f"{fields.name}/{suffix}", schema.TensorType.FLOAT32, None
        return Operand(fields)


def constant(values: np.ndarray, name: str) -> Operand:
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
        return self.kind in _KINDS.values()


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


def read(content: bytes) -> list[Subgraph]:
    """The main subgraph comes first. The others are the bodies of loops and branches."""
    model = schema.ModelT.InitFromPackedBuf(content, 0)

    def subgraph(fields: schema.SubGraphT) -> Subgraph:
        tensors = [Operand(tensor, model.buffers[tensor.buffer].data) for tensor in fields.tensors]
        for x in tensors:
            x.fields.name, x.fields.quantization = x.fields.name.decode(), None
            if x.data is not None and x.dtype != "string":
                x.data = x.data.view(x.dtype).reshape(x.shape)

        def pick(indices: Iterable[int] | None) -> list[Operand]:
            return [ABSENT if index < 0 else tensors[index] for index in (() if indices is None else indices)]

        ops = []
        for op in fields.operators or ():
            code = model.operatorCodes[op.opcodeIndex]
            kind = code.customCode.decode() if code.customCode else _KINDS[code.builtinCode]
            ops.append(Op(kind, pick(op.inputs), pick(op.outputs), code.version, op))
        return Subgraph(fields.name.decode(), pick(fields.inputs), pick(fields.outputs), ops)

    return list(map(subgraph, model.subgraphs))


def write(subgraphs: list[Subgraph], input_names: list[str], output_names: list[str], metadata: Metadata) -> bytes:
    """Leaves out the tensors that nothing uses, and gives the main subgraph a signature."""
    model = schema.ModelT()
    model.version, model.description, model.buffers = 3, "tfquant", [schema.BufferT()]
    codes: dict[tuple[str, int], int] = {}
    model.subgraphs = [_packed(subgraph, model.buffers, codes) for subgraph in subgraphs]
    model.operatorCodes = []
    for kind, version in codes:
        code = getattr(schema.BuiltinOperator, kind)
        model.operatorCodes.append(schema.OperatorCodeT(min(code, _LARGEST_SHORT_CODE), None, version, code))

    main, signature = model.subgraphs[0], schema.SignatureDefT(signatureKey="serving_default")
    signature.inputs = [schema.TensorMapT(*pair) for pair in zip(input_names, main.inputs, strict=True)]
    signature.outputs = [schema.TensorMapT(*pair) for pair in zip(output_names, main.outputs, strict=True)]
    model.signatureDefs = [signature]
    for port in reversed(signature.inputs + signature.outputs):
        main.tensors[port.tensorIndex].name = port.name

    model.metadata = [schema.MetadataT(METADATA_KEY, len(model.buffers))]
    model.buffers.append(schema.BufferT(np.frombuffer(metadata.to_json().encode(), np.uint8)))

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _packed(subgraph: Subgraph, buffers: list[schema.BufferT], codes: dict[tuple[str, int], int]) -> schema.SubGraphT:
    fields = schema.SubGraphT(name=subgraph.name, tensors=[], operators=[])
    indices = {ABSENT.identity: -1}

    @functools.cache
    def index(x: Operand) -> int:
        if (identity := x.identity) not in indices:
            indices[identity], x.fields.buffer = len(fields.tensors), 0 if x.data is None else len(buffers)
            fields.tensors.append(x.fields)
            buffers.extend([] if x.data is None else [_AlignedBuffer(x.data.ravel().view(np.uint8))])
        return indices[identity]

    fields.inputs = list(map(index, subgraph.inputs))
    for op in subgraph.ops:
        op.fields.inputs, op.fields.outputs = list(map(index, op.inputs)), list(map(index, op.outputs))
        op.fields.opcodeIndex = codes.setdefault((op.kind, op.version), len(codes))
        fields.operators.append(op.fields)
    fields.outputs = list(map(index, subgraph.outputs))
    return fields


class _AlignedBuffer(schema.BufferT):
    """The schema asks for 16-byte alignment, which its generated Python code does not apply."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(self.data))
        return super().Pack(builder)

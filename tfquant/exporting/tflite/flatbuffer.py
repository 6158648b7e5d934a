"""Reading and writing a TFLite file's bytes."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import ABSENT, KINDS, Op, Operand, Subgraph

_LARGEST_SHORT_CODE = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES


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
            kind = code.customCode.decode() if code.customCode else KINDS[code.builtinCode]
            ops.append(Op(kind, pick(op.inputs), pick(op.outputs), code.version, op))
        return Subgraph(fields.name.decode(), pick(fields.inputs), pick(fields.outputs), ops)

    return list(map(subgraph, model.subgraphs))


def write(
    subgraphs: list[Subgraph], input_names: list[str], output_names: list[str], entries: Mapping[str, bytes]
) -> bytes:
    """Leaves out the tensors that nothing uses, and gives the main subgraph a signature. `entries` are metadata."""
    model = schema.ModelT()
    model.version, model.description, model.buffers = 3, "tfquant", [schema.BufferT()]
    codes: dict[tuple[str, int], int] = {}
    buffers: dict[bytes, int] = {}

    def store(data: np.ndarray) -> int:
        """Equal bytes are stored once, such as a table that is also the kernel of a model's head."""
        number = buffers.setdefault(hashlib.sha256(data.ravel().data).digest(), len(model.buffers))
        if number == len(model.buffers):
            model.buffers.append(_AlignedBuffer(data))
        return number

    model.subgraphs = [_packed(subgraph, store, codes) for subgraph in subgraphs]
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

    model.metadata = [schema.MetadataT(name, store(np.frombuffer(data, np.uint8))) for name, data in entries.items()]

    builder = _SharingBuilder(sum(x.data.nbytes for x in model.buffers[1:]) + _room_for_structure(model))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(memoryview(builder.Bytes)[builder.Head() :])


def _room_for_structure(model: schema.ModelT) -> int:
    """Generous, since a builder that runs out of room doubles its memory."""
    grids = [x.quantization for subgraph in model.subgraphs for x in subgraph.tensors]
    return sum(1024 + (12 * len(grid.scale) if grid and grid.scale is not None else 0) for grid in grids)


def _packed(
    subgraph: Subgraph, store: Callable[[np.ndarray], int], codes: dict[tuple[str, int], int]
) -> schema.SubGraphT:
    fields = schema.SubGraphT(name=subgraph.name, tensors=[], operators=[])
    indices: dict[object, int] = {}

    @functools.cache
    def index(x: Operand) -> int:
        if x is ABSENT:
            return -1
        x.fields.buffer, grid = 0 if x.data is None else store(x.data), x.fields.quantization
        # A shape with open sizes is set later in the file's own bytes, so it must not be shared.
        x.fields.shape = np.array(x.shape, np.int32) if x.is_static else list(x.shape)
        held: object
        if x.block_scales:
            grid.details.scales = held = index(x.block_scales)
        else:
            held = grid and (grid.scale.tobytes(), grid.zeroPoint.tobytes(), grid.quantizedDimension)
        # Each tensor costs a microcontroller memory, so equal constants are one.
        key = (x.fields.buffer, x.dtype, x.shape, held) if x.fields.buffer else x
        if indices.setdefault(key, len(fields.tensors)) == len(fields.tensors):
            fields.tensors.append(x.fields)
        return indices[key]

    fields.inputs = list(map(index, subgraph.inputs))
    for op in subgraph.ops:
        op.fields.inputs, op.fields.outputs = list(map(index, op.inputs)), list(map(index, op.outputs))
        op.fields.opcodeIndex = codes.setdefault((op.kind, op.version), len(codes))
        fields.operators.append(op.fields)
    fields.outputs = list(map(index, subgraph.outputs))
    return fields


class _SharingBuilder(flatbuffers.Builder):
    """Equal vectors and names share one offset. Each channel of a kernel or bias has a zero point of eight bytes."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._offsets: dict[tuple[str, bytes], int] = {}

    def CreateString(self, s: str | bytes, encoding: str = "utf-8", errors: str = "strict") -> int:
        key = "", s.encode() if isinstance(s, str) else s
        if key not in self._offsets:
            self._offsets[key] = super().CreateString(s, encoding, errors)
        return self._offsets[key]

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        # `write` stores a buffer's bytes once by itself. Single scales part in training, and the file must not grow.
        if x.dtype == np.uint8 or (x.dtype == np.float32 and x.size == 1):
            return super().CreateNumpyVector(x)
        key = x.dtype.str, x.tobytes()
        if key not in self._offsets:
            self._offsets[key] = super().CreateNumpyVector(x)
        return self._offsets[key]


class _AlignedBuffer(schema.BufferT):
    """The schema asks for 16-byte alignment, which its generated Python code does not apply."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, self.data.nbytes)
        return schema.BufferT(self.data.ravel().view(np.uint8)).Pack(builder)

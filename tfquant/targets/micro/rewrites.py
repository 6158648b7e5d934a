"""Rewrites of a lowered file with static shapes into the operators that TFLite Micro and Vela take."""

import math
from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tfquant.exporting.tflite.editor import Op, Operand, Subgraph, constant
from tfquant.exporting.tflite.kernels import version_for
from tfquant.runtimes.session import to_integers
from tfquant.targets.micro.kernels import FLOAT_ONLY, MOST_CONCATENATED

_CLAMPS = {"RELU_0_TO_1": (0, 1), "RELU_N1_TO_1": (-1, 1)}
_RESIZE_FACTORS = (2, 4, 8)
"""Those that Ethos-U has."""


@dataclass
class _Rewriter:
    """Each method is given an operation, and returns None or what stands for its result."""

    graph: Subgraph

    def __post_init__(self) -> None:
        self.producers = self.graph.producers()

    def upsampling(self, op: Op) -> Operand | None:
        """Keras repeats the rows and then the columns, each by a reshape and a tile."""
        chain = [op]
        for kind in ("TILE", "RESHAPE", "TILE", "RESHAPE") if op.kind == "RESHAPE" else ():
            if (before := self.producers.get(chain[-1].inputs[0])) and before.kind == kind:
                chain.append(before)
        if len(chain) < 5 or len(chain[-1].inputs[0].shape) != 4:
            return None
        x = chain[-1].inputs[0]
        batch, height, width, channels = x.shape
        for n in _RESIZE_FACTORS:
            columns = [(batch, height * n, width, each, channels) for each in (n, 1)]
            rows = [(batch, height, each, width, channels) for each in (n, 1)]
            if [each.outputs[0].shape for each in chain] == [(batch, height * n, width * n, channels), *columns, *rows]:
                size = constant(np.array([height * n, width * n], np.int32), f"{op.layers[0]}/size")
                op.become("RESIZE_NEAREST_NEIGHBOR", [x, size], schema.ResizeNearestNeighborOptionsT(), 2)
        return None

    def tile(self, op: Op) -> Operand | None:
        if op.kind != "TILE":
            return None
        x = op.inputs[0]
        for axis, count in enumerate(np.asarray(op.inputs[1].data)):
            if count > 1:
                shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
                rows = self.graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))
                x = self.graph.reshape(concatenate(self.graph, [rows] * count, 1), shape)
        return x

    def long_concatenation(self, op: Op) -> Operand | None:
        if op.kind != "CONCATENATION" or len(op.inputs) <= MOST_CONCATENATED:
            return None
        return concatenate(self.graph, op.inputs, op.options.axis)

    def clamp(self, op: Op) -> Operand | None:
        if op.kind not in _CLAMPS:
            return None
        x, (y,) = op.inputs[0], op.outputs
        if x.grid != y.grid:
            x = self.graph.add("QUANTIZE", [x], y.reshaped(y.shape))
        for kind, limit in zip(("MAXIMUM", "MINIMUM"), np.array(_CLAMPS[op.kind], np.float32), strict=True):
            bound = constant(np.array([to_integers(limit, y.grid._asdict()) if y.grid else limit]), y.fields.name)
            x = self.graph.add(kind, [x, bound.quantize(*y.grid) if y.grid else bound], y.reshaped(y.shape), None, 2)
        return x

    def select(self, op: Op) -> Operand | None:
        if op.kind == "SELECT" and op.inputs[0].shape == op.outputs[0].shape:
            op.become("SELECT_V2", op.inputs)
        return None

    def negative_ids(self, op: Op) -> Operand | None:
        """Keras counts a negative id from the table's end, by a selection among integers that has no kernel."""
        choice = self.producers.get(op.inputs[1]) if op.kind == "GATHER" else None
        test = self.producers.get(choice.inputs[0]) if choice and choice.kind in ("SELECT", "SELECT_V2") else None
        if choice and test and test.kind == "LESS" and test.inputs[0] is choice.inputs[2]:
            is_zero = np.asarray(test.inputs[1].data).ravel().tolist() == [0]
            op.inputs[1] = choice.inputs[2] if is_zero else op.inputs[1]
        return None

    def float_kernel(self, op: Op) -> Operand | None:
        y = op.outputs[0]
        if not y.grid or op.kind not in FLOAT_ONLY.get(y.dtype, ()):
            return None
        inputs = [self.graph.add("DEQUANTIZE", [x], x.like("float"), None, 3) if x.grid else x for x in op.inputs]
        return self.graph.add("QUANTIZE", [self.graph.add(op.kind, inputs, y.like("float"), op.options)], y, None, 2)


def concatenate(graph: Subgraph, parts: list[Operand], axis: int) -> Operand:
    """In as many steps as the kernel needs."""
    while len(parts) > 1:
        joined, shape = parts[:MOST_CONCATENATED], list(parts[0].shape)
        shape[axis] = sum(x.shape[axis] for x in joined)
        version = version_for("CONCATENATION", parts[0].dtype)
        y = graph.add("CONCATENATION", joined, parts[0].reshaped(shape), schema.ConcatenationOptionsT(axis), version)
        parts = [y, *parts[MOST_CONCATENATED:]]
    return parts[0]


def adapt(graph: Subgraph) -> None:
    """Applies every rewrite, in place."""
    each = _Rewriter(graph)
    for rewrites in (
        (each.upsampling, each.negative_ids),
        (each.tile, each.long_concatenation, each.clamp, each.select, each.float_kernel),
    ):
        for rewrite in rewrites:
            graph.rewrite(rewrite)
        graph.prune()

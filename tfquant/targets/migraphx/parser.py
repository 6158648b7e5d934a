"""What MIGraphX's TensorFlow parser takes, from its source (src/tf of ROCm/AMDMIGraphX at f729a52)."""

from collections.abc import Mapping
from dataclasses import dataclass

from tfquant.exporting.job import Findings
from tfquant.graph import Note
from tfquant.graph.graph_def import GraphDef, imported

# It also accepts All and LessEqual, but as identities, so they count as missing.
PARSED_OPS = frozenset(
    {
        *("Add", "AddN", "AddV2", "ArgMax", "ArgMin", "AvgPool", "BatchMatMul", "BatchMatMulV2", "BiasAdd", "Cast"),
        *("ConcatV2", "Const", "Conv2D", "DepthwiseConv2dNative", "ExpandDims", "FusedBatchNorm", "FusedBatchNormV3"),
        *("GatherV2", "Identity", "MatMul", "MaxPool", "Mean", "Mul", "OneHot", "Pack", "Pad", "Placeholder", "Pow"),
        *("Relu", "Relu6", "Reshape", "Rsqrt", "Shape", "Sigmoid", "Slice", "Softmax", "Split", "SplitV"),
        *("SquaredDifference", "Squeeze", "StopGradient", "StridedSlice", "Sub", "Tanh", "Transpose"),
    }
)


@dataclass(frozen=True)
class MissingOps(Findings):
    """What would keep the parser from taking a frozen graph."""

    missing_in_migraphx: dict[str, list[str]]
    """Each op that the parser lacks, and the layers that use it."""

    def __str__(self) -> str:
        users = self.missing_in_migraphx.items()
        ops = (f"{op} ({', '.join(layers[:3])}{', ...' * (len(layers) > 3)})" for op, layers in users)
        return f"MIGraphX's parser lacks: {', '.join(ops) or 'nothing'}"


def missing_ops(graph_def: GraphDef, layers: Mapping[str, str]) -> MissingOps:
    """`layers` has the layer of each node."""
    users: dict[str, dict[str, None]] = {}
    for node in graph_def.node:
        if node.op not in PARSED_OPS:
            users.setdefault(node.op, {})[layers[node.name]] = None
    return MissingOps({op: list(users[op]) for op in sorted(users)})


def pitfalls(graph_def: GraphDef, layers: Mapping[str, str], interface: list[str]) -> list[Note]:
    """What the parser accepts and gets wrong."""
    graph, notes = imported(graph_def), []
    for node in graph_def.node:
        problems = {
            "drops nodes whose name holds NoOp or Assert; rename it": "NoOp" in node.name or "Assert" in node.name,
            "ignores data_format; use channels_last": "data_format" in node.attr
            and node.attr["data_format"].s == b"NCHW",
            "has this tensor as NCHW with is_nhwc=True, which convolutions need": node.name in interface
            and graph.get_operation_by_name(node.name).outputs[0].shape.rank == 4,
            "may slice it wrongly; give the inputs a fixed shape": node.op == "StridedSlice",
            "sets open dimensions to the batch size; give it map_input_dims": node.op == "Placeholder"
            and any(dimension.size < 0 for dimension in node.attr["shape"].shape.dim),
        }
        notes += [Note(layers[node.name], f"MIGraphX {text}") for text, holds in problems.items() if holds]
    return list(dict.fromkeys(notes))

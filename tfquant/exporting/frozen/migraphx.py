"""What MIGraphX's TensorFlow parser takes, from its source (src/tf of ROCm/AMDMIGraphX at f729a52)."""

from collections.abc import Mapping

from tfquant.graph import Note
from tfquant.loading.graph_def import GraphDef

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


def missing_ops(graph_def: GraphDef, layers: Mapping[str, str]) -> dict[str, list[str]]:
    """Each op that the parser lacks, and the layers that use it. `layers` has the layer of each node."""
    users: dict[str, dict[str, None]] = {}
    for node in graph_def.node:
        if node.op not in PARSED_OPS:
            users.setdefault(node.op, {})[layers[node.name]] = None
    return {op: list(users[op]) for op in sorted(users)}


def pitfalls(graph_def: GraphDef, layers: Mapping[str, str]) -> list[Note]:
    """What the parser accepts and gets wrong."""
    notes = []
    for node in graph_def.node:
        problems = {
            "drops nodes whose name holds NoOp or Assert; rename it": "NoOp" in node.name or "Assert" in node.name,
            "ignores data_format; use channels_last": "data_format" in node.attr
            and node.attr["data_format"].s == b"NCHW",
            "sets open dimensions to the batch size; give it map_input_dims": node.op == "Placeholder"
            and any(dimension.size < 0 for dimension in node.attr["shape"].shape.dim),
        }
        notes += [Note(layers[node.name], f"MIGraphX {text}") for text, holds in problems.items() if holds]
    return list(dict.fromkeys(notes))

"""Inputs of bytes, such as pixels, as the first tensor on a grid."""

from typing import Any

import keras

from tfquant.graph.graph import Graph, Node, Tensor, is_float, substitute
from tfquant.layers import Operation
from tfquant.layers.operands import FromBytes

_LAYERS = (keras.layers.Rescaling, keras.layers.Normalization, keras.layers.Resizing, keras.layers.CenterCrop)
_OPERATIONS = ("Cast", "Add", "Subtract", "Multiply", "Divide", "TrueDivide")


def cast_bytes(graph: Graph) -> None:
    """Takes the cast out of each call that starts by casting bytes, so that the rest can run on integers."""
    casts: dict[Tensor, Tensor] = {}

    def replace(node: Node) -> Any:
        kind = node.layer.kind if isinstance(node.layer, Operation) else None
        starts_with_cast = kind in _OPERATIONS or isinstance(node.layer, _LAYERS) or node.config.training_only
        if not starts_with_cast or not is_float(node.outputs[0]):
            return None
        for x in node.inputs:
            if x.dtype in ("uint8", "int8") and x not in casts:
                casts[x] = graph.add(FromBytes(x.dtype, dtype=node.outputs[0].dtype), x, of=node, part="bytes")
        if kind == "Cast":
            return casts.get(node.inputs[0])
        node.args, node.kwargs = substitute((node.args, node.kwargs), casts)
        return None

    graph.rewrite(replace)

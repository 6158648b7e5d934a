"""What every rewrite of a graph needs in order to replace one layer by others."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras

from tfquant import _internals
from tfquant.graph.graph import Graph, Node
from tfquant.layers import Operation, TiedTable


def add_operation(graph: Graph, kind: str, *args: Any, of: Node, part: str | None = None, **config: Any) -> Any:
    """Appends one of `keras.ops`, by its class name: "Matmul"."""
    layer, tensors = Operation.lift(_internals.operation_classes()[kind](**config), args, {})
    return graph.add(layer, tensors, of=of, part=part)


def tied_layers(graph: Graph) -> set[keras.Layer]:
    """The layers whose weights another layer reads too, and which therefore cannot be replaced."""
    layers = {node.layer for node in graph.nodes if not isinstance(node.layer, TiedTable)}  # It follows its head.
    readers = Counter(id(variable) for layer in layers for variable in layer.weights)
    return {layer for layer in layers if any(readers[id(variable)] > 1 for variable in layer.weights)}


def inherited(layer: keras.Layer) -> dict[str, Any]:
    """The constructor arguments that a replacement takes over."""
    return {"dtype": layer.dtype_policy, "trainable": layer.trainable}


def training_options(variable: keras.Variable | None, prefix: str) -> dict[str, Any]:
    """The constructor arguments that give a new layer's weight this variable's regularizer and constraint."""
    if variable is None:
        return {}
    return {f"{prefix}_regularizer": variable.regularizer, f"{prefix}_constraint": variable.constraint}


def copy_weights(layer: keras.Layer, sources: Sequence[keras.Variable | None]) -> None:
    """Gives the layer's weights the values of the `sources` that are not None, in order."""
    for variable, source in zip(layer.weights, (source for source in sources if source is not None), strict=True):
        variable.assign(source.numpy().reshape(variable.shape))

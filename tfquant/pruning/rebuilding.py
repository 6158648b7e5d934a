"""The user's model again, with its own structure and fewer channels."""

import keras
import numpy as np

from tfquant import _internals
from tfquant.graph import Graph, Node
from tfquant.graph.graph import tensors_in
from tfquant.pruning.channels import DEPTHWISE, PRODUCTS, Channels
from tfquant.tracing import Copier


def editable_calls(model: keras.Model, graph: Graph, copier: Copier) -> set[Node]:
    """Those that only Functional and Sequential models make. Any other code may rely on a layer's size."""
    models, layers = _reachable(model)
    makers = {graph.members[id(inner)] for inner in models}
    own = {id(layer) for layer in layers}
    made_by_models = (node for node in graph.nodes if node.member in makers)
    return {*made_by_models, *(node for node in graph.nodes if id(copier.original(node.layer)) in own)}


def rebuild(model: keras.Model, graph: Graph, copier: Copier, channels: Channels, is_kept: np.ndarray) -> keras.Model:
    """With the weights of the graph's layers, which the `copier` made."""
    rebuilder = Copier()
    for node in channels.followed:
        inputs, outputs = (is_kept[channels.of[x]] for x in (node.inputs[0], node.outputs[0]))
        original = copier.original(node.layer)
        if original is not node.layer and rebuilder.copy_of(original) is None:
            rebuilder.replace(original, _narrowed(node, original, inputs, outputs))
    for inner in _reachable(model)[0][1:]:
        given = tensors_in(graph.ports[graph.members[id(inner)]].inputs)
        sizes = [int(is_kept[channels.of[x]].sum()) for x in given]
        rebuilder.narrow_inputs(inner, sizes)
    return rebuilder(model)


def _narrowed(node: Node, original: keras.Layer, inputs: np.ndarray, outputs: np.ndarray) -> keras.Layer:
    layer, config = node.layer, original.get_config()
    if isinstance(layer, keras.layers.Reshape):
        config["target_shape"] = (*config["target_shape"][:-1], int(outputs.sum()))
    elif isinstance(layer, PRODUCTS):
        config["units" if "units" in config else "filters"] = int(outputs.sum())
    if "activation" in config:
        config["activation"] = original.activation
    narrow = type(layer).from_config(config)
    if layer.weights:
        narrow.build((*node.inputs[0].shape[:-1], int(inputs.sum())))
    for variable, source in zip(narrow.weights, layer.weights, strict=True):
        variable.assign(_cut(layer, source, inputs, outputs))
        variable.trainable = source.trainable
    return narrow


def _cut(layer: keras.Layer, variable: keras.Variable, inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    values = variable.numpy()
    if values.ndim == 1:
        return values[outputs]
    if isinstance(layer, DEPTHWISE) or variable is getattr(layer, "depthwise_kernel", None):
        return values[..., inputs, :]
    if variable is getattr(layer, "pointwise_kernel", None):
        return values[..., inputs.repeat(layer.depth_multiplier), :][..., outputs]
    is_transposed = "Transpose" in type(layer).__name__
    return values[..., outputs, :][..., inputs] if is_transposed else values[..., inputs, :][..., outputs]


def _reachable(model: keras.Model) -> tuple[list[keras.Model], list[keras.Layer]]:
    """The model and those nested in it, and their other layers."""
    models, layers = [model], []
    for layer in _internals.flat_layers(_internals.functional_of(model)):
        if _internals.functional_of(layer) is None:
            layers.append(layer)
        else:
            inner_models, inner_layers = _reachable(layer)
            models, layers = models + inner_models, layers + inner_layers
    return models, layers

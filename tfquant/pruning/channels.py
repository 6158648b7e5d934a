"""Following each channel from the layer that makes it to those that read it."""

import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass

import keras
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from tfquant.graph import Graph, Node, Tensor
from tfquant.graph.rewriting import tied_layers
from tfquant.layers import Operation
from tfquant.registry import activation_of
from tfquant.registry.activations import function_name


def _classes(*patterns: str) -> tuple[type[keras.Layer], ...]:
    names = {pattern.replace("#", rank) for pattern in patterns for rank in "123"}
    return tuple(getattr(keras.layers, name) for name in sorted(names) if hasattr(keras.layers, name))


PRODUCTS = _classes("Dense", "Conv#D", "Conv#DTranspose", "SeparableConv#D")
DEPTHWISE = _classes("DepthwiseConv#D")
_MERGES = _classes("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
_MOVES = _classes(
    *("MaxPooling#D", "AveragePooling#D", "GlobalMaxPooling#D", "GlobalAveragePooling#D", "ZeroPadding#D"),
    *("Cropping#D", "UpSampling#D", "Resizing", "SpatialDropout#D", "GaussianNoise", "GaussianDropout", "Identity"),
    *("ReLU", "LeakyReLU", "ELU"),
)
_FUNCTIONS = """
    linear relu relu6 leaky_relu elu selu gelu silu swish hard_silu hard_swish sigmoid hard_sigmoid tanh softplus
    softsign mish exponential
"""
_OPERATIONS = "Add Subtract Multiply Divide TrueDivide Maximum Minimum Gelu Elu LeakyRelu HardSigmoid HardSilu Abs"
"""With `_FUNCTIONS`, what treats each value by itself."""


@dataclass
class Channels:
    """A number for each channel, which stays or goes as a whole. Those that are added to each other have the same."""

    of: dict[Tensor, np.ndarray]
    """Along each tensor's last axis."""
    is_free: np.ndarray
    """By number, whether it can go."""
    products: list[Node]
    """The calls that read all channels and make new ones."""
    followed: list[Node]
    """Those, and all other calls that can do with fewer channels."""


def follow_channels(graph: Graph, editable: Collection[Node]) -> Channels:
    """Every channel that a call reads which is not `editable`, or not understood, stays."""
    counter, joined = itertools.count(), DisjointSet()
    numbers: dict[Tensor, np.ndarray] = {}
    first_calls: dict[keras.Layer, Node] = {}

    def fresh(tensor: Tensor) -> np.ndarray:
        made = [next(counter) for _ in range((tensor.shape[-1] or 0) if tensor.ndim > 1 else 0)]
        for number in made:
            joined.add(number)
        return np.array(made, int)

    def join(*sides: np.ndarray) -> None:
        for one, *others in zip(*sides, strict=True):
            for other in others:
                joined.merge(one, other)

    numbers |= {x: fresh(x) for x in graph.flat_inputs}
    fixed = [*graph.flat_inputs, *graph.flat_outputs, *(x for node in graph.loss_nodes for x in node.inputs)]
    products, followed, tied = [], [], tied_layers(graph)
    for node in graph.nodes:
        inputs, y = [numbers[x] for x in node.inputs], node.outputs[0]
        result = None
        if node in editable and node.layer not in tied and len(node.outputs) == 1 and all(map(len, inputs)):
            result = fresh(y) if _is_product(node) else _passed_on(node, inputs)
        if result is None:
            numbers |= {y: fresh(y) for y in node.outputs}
            fixed += [*node.inputs, *node.outputs]
            continue
        numbers[y] = result
        followed.append(node)
        if _is_product(node):
            products.append(node)
            fixed += [y] * (not _is_pointwise(node.layer.activation))
        elif _is_merge(node):
            join(*(each for each in inputs if len(each) == len(result)))
            fixed += [x for x, each in zip(node.inputs, inputs, strict=True) if len(each) != len(result)]
        first = first_calls.setdefault(node.layer, node)
        if first is not node and (node.layer.weights or isinstance(node.layer, keras.layers.Reshape)):
            join(inputs[0], numbers[first.inputs[0]])
            join(result, numbers[first.outputs[0]])

    leaders = np.array([joined[number] for number in range(len(joined))], int)
    is_free = leaders == np.arange(len(leaders))
    for tensor in filter(numbers.__contains__, fixed):
        is_free[leaders[numbers[tensor]]] = False
    return Channels({tensor: leaders[each] for tensor, each in numbers.items()}, is_free, products, followed)


def _is_product(node: Node) -> bool:
    layer = node.layer
    is_plain = getattr(layer, "groups", 1) == 1 and not getattr(layer, "lora_enabled", False)
    return _is_one_of(layer, PRODUCTS) and is_plain


def _is_merge(node: Node) -> bool:
    layer = node.layer
    if isinstance(layer, Operation):
        return layer.kind in _OPERATIONS.split() and all(x.size == 1 for x in layer.constants)
    return _is_one_of(layer, _MERGES)


def _passed_on(node: Node, inputs: list[np.ndarray]) -> np.ndarray | None:
    """The output's channels, if they are those of the inputs."""
    layer, x, y = node.layer, node.inputs[0], node.outputs[0]
    if _is_merge(node):
        return max(inputs, key=len)
    if _is_concatenation(layer, y.ndim):
        return np.concatenate(inputs)
    if len(inputs) > 1:
        return None
    if _is_one_of(layer, DEPTHWISE) and _is_pointwise(layer.activation):
        return inputs[0].repeat(layer.depth_multiplier)
    if _is_one_of(layer, (keras.layers.Flatten,)) and None not in x.shape[1:]:
        return np.tile(inputs[0], math.prod(x.shape[1:-1]))
    keeps_channels = (
        _is_one_of(layer, _MOVES)
        or (_is_one_of(layer, (keras.layers.Dropout,)) and layer.noise_shape is None)
        or (_is_one_of(layer, (keras.layers.Activation,)) and activation_of(layer) in _FUNCTIONS.split())
        or (_is_one_of(layer, (keras.layers.BatchNormalization,)) and layer.axis in (-1, x.ndim - 1))
        or (_is_one_of(layer, (keras.layers.Reshape,)) and y.ndim > 1 and y.shape[-1] == x.shape[-1])
    )
    return inputs[0] if keeps_channels else None


def _is_concatenation(layer: keras.Layer, rank: int) -> bool:
    if isinstance(layer, Operation):
        return layer.kind == "Concatenate" and layer.operation.axis in (-1, rank - 1) and not layer.constants
    return _is_one_of(layer, (keras.layers.Concatenate,)) and layer.axis in (-1, rank - 1)


def _is_one_of(layer: keras.Layer, classes: tuple[type, ...]) -> bool:
    """A subclass may have a constructor of its own, so it could not be made again."""
    return type(layer) in classes and getattr(layer, "data_format", None) != "channels_first"


def _is_pointwise(activation: object) -> bool:
    return activation is None or function_name(activation) in _FUNCTIONS.split()

"""Operators as the Ryzen AI NPU computes them."""

import math
from typing import Any

import keras
import numpy as np

from tfquant.graph.graph import Graph, Node, Tensor
from tfquant.graph.sites import sites_of
from tfquant.layers import ChannelScale, Operation
from tfquant.recipe import Recipe, resolve
from tfquant.registry import activation_of, computes_as
from tfquant.targets.ryzen_ai.layers import NpuAveragePool, NpuHardSigmoid, leaky_slope, pool_factor

_KINDS = {"HardSigmoid": "hard_sigmoid", "HardSilu": "hard_silu"}
_SIGMOID = "relu6(x + 3) * 2731/16384"


def use_npu_operators(graph: Graph, recipe: Recipe) -> None:
    """Replaces average pools, sigmoids and leaky ReLUs, except those that the recipe leaves in float."""
    sites = sites_of(graph)
    quantized = {node for node in graph.nodes if resolve(recipe, sites[node]).get("activation")}
    spelled_out = {last: parts for last, parts in _spelled_out_sigmoids(graph).items() if quantized >= {last, *parts}}

    def replace(node: Node) -> Any:
        if node not in quantized:
            return None
        # Rules must still find the replacement by the family of what it replaces.
        node.site = sites[node]
        if node in spelled_out:
            for part in spelled_out[node]:
                graph.nodes.remove(part)
                node.site |= part.site
            graph.note(node.name, f"its hard sigmoid is the NPU's, {_SIGMOID}")
            return _add(graph, NpuHardSigmoid, spelled_out[node][0].inputs[0], of=node)
        results = (rewrite(graph, node) for rewrite in (_pool, _sigmoid, _leaky_relu))
        return next((y for y in results if y is not None), None)

    graph.rewrite(replace)
    _free_joined_gates(graph, set(sites) - quantized)


def _add(graph: Graph, cls: Any, x: Tensor, *settings: Any, of: Node) -> Tensor:
    layer = cls(*settings, activity_regularizer=of.layer.activity_regularizer, dtype=of.layer.dtype_policy)
    return graph.add(layer, x, of=of, part="npu" if _is_taken(graph, of) else None)


def _is_taken(graph: Graph, node: Node) -> bool:
    """Each call of a shared layer gets its own replacement, and only the first can have the name."""
    return graph.names.get(node.name, node.layer) is not node.layer


def _pool(graph: Graph, node: Node) -> Tensor | None:
    pool = node.layer
    if _kind(node) == "Mean" and node.inputs[0].ndim == 4 and np.ravel(pool.operation.axis).tolist() == [1, 2]:
        pool = keras.layers.GlobalAveragePooling2D("channels_last", pool.operation.keepdims, name=node.name)
    if computes_as(pool, keras.layers.AveragePooling2D):
        window = pool.pool_size
    elif computes_as(pool, keras.layers.GlobalAveragePooling2D):
        shape = node.inputs[0].shape
        window = shape[1:3] if pool.data_format == "channels_last" else shape[2:]
    else:
        return None
    factor = 1.0 if None in window else pool_factor(*window)
    if None in window:
        graph.note(
            node.name, "its window's size is unknown, so the NPU's average is not simulated. Fix the input shape"
        )
    elif factor != 1:
        size = math.prod(window)
        numerator, denominator = (factor / size).as_integer_ratio()
        graph.note(node.name, f"its average is the NPU's, which multiplies by {numerator}/{denominator} for 1/{size}")
    inner = pool.from_config({**pool.get_config(), "name": "pool", "activity_regularizer": None})
    return _add(graph, NpuAveragePool, node.inputs[0], inner, factor, of=node)


def _sigmoid(graph: Graph, node: Node) -> Tensor | None:
    function = activation_of(node.layer) or _KINDS.get(_kind(node))
    if function not in ("sigmoid", "hard_sigmoid", "hard_silu"):
        return None
    (x,) = node.inputs
    if function == "sigmoid":
        advice = "Fine-tune, or keep it in float with Rule(layer='sigmoid', skip=True)"
        graph.note(node.name, f"the sigmoid becomes the NPU's hard sigmoid, {_SIGMOID}. {advice}")
    else:
        graph.note(node.name, f"its hard sigmoid is the NPU's, {_SIGMOID}")
    if function != "hard_silu":
        return _add(graph, NpuHardSigmoid, x, of=node)
    gate = graph.add(NpuHardSigmoid(dtype=node.layer.dtype_policy), x, of=node, part="hard_sigmoid")
    return _add(graph, keras.layers.Multiply, [x, gate], of=node)


def _leaky_relu(graph: Graph, node: Node) -> Tensor | None:
    layer = node.layer
    is_unbounded_relu = computes_as(layer, keras.layers.ReLU) and layer.max_value is None and not layer.threshold
    if is_unbounded_relu or computes_as(layer, keras.layers.LeakyReLU):
        slope = layer.negative_slope
    elif _kind(node) == "LeakyRelu":
        slope = layer.operation.negative_slope
    else:
        slope = 0.2 if activation_of(layer) == "leaky_relu" else 0
    if not slope:
        return None
    if (rounded := leaky_slope(float(slope))) != slope:
        graph.note(node.name, f"its slope is the NPU's, {rounded * 256:g}/256")
    return _add(graph, keras.layers.LeakyReLU, node.inputs[0], rounded, of=node)


def _spelled_out_sigmoids(graph: Graph) -> dict[Node, tuple[Node, Node]]:
    """Finds `relu6(x + 3) / 6`, as MobileNetV3 writes it. Maps its last node to the two before."""
    followers, found = graph.followers(), {}
    for shift, clip in followers.items():
        if _applies(shift, "Add", 3) and activation_of(clip.layer) == "relu6" and (last := followers.get(clip)):
            divides = _applies(last, "Divide", 6) or _applies(last, "TrueDivide", 6)
            if divides or _applies(last, "Multiply", 1 / 6):
                found[last] = (shift, clip)
    return found


def _applies(node: Node, kind: str, constant: float) -> bool:
    """Whether the node is that operation between one tensor and that number."""
    if _kind(node) != kind or len(node.inputs) != 1:
        return False
    args, _ = node.layer.arguments([None])
    given = args[1:] if "Divide" in kind else args
    return any(x is not None and np.ndim(x) == 0 and math.isclose(x, constant, rel_tol=1e-4) for x in given)


def _free_joined_gates(graph: Graph, skipped: set[Node]) -> None:
    """A fixed range, such as a sigmoid's, reaches the range of a concatenation through a layer that scales by 1."""
    gates: set[Tensor] = set()

    def free(node: Node) -> None:
        if node in skipped:
            return
        moves = node.config.output in ("same", "shared")
        if isinstance(node.config.output, tuple) or (moves and gates.issuperset(node.inputs)):
            gates.update(node.outputs)
        elif moves and not gates.isdisjoint(node.inputs):
            graph.note(
                node.name, "a 1×1 depthwise convolution brings each input with a fixed range to the common range"
            )
            node.args = keras.tree.map_structure(lambda x: copy(x, node) if x in gates else x, node.args)

    def copy(x: Tensor, node: Node) -> Tensor:
        return graph.add(ChannelScale(dtype=node.layer.dtype_policy), x, of=node, part="align")

    graph.rewrite(free)


def _kind(node: Node) -> str:
    return node.layer.kind if isinstance(node.layer, Operation) else ""

"""Running a quantized graph with each call either as it is, or as the float model has it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.graph import Graph, Node, Tensor, quantizers_in
from tfquant.graph.walking import with_mask
from tfquant.layers import Quantizer, QuantizeWrapper, Smoothing, TiedTable, intercept, unwrapped
from tfquant.layers.operands import WithConstant
from tfquant.passes import prepare
from tfquant.recipe import Recipe


class Twins:
    """Pairs each call of a quantized graph with the float model's.

    Equalization scales channels between two layers. `exact` and `alone` both take and give unscaled values.
    """

    def __init__(self, graph: Graph, recipe: Recipe | None, model: keras.Model, example: Any) -> None:
        self.graph = graph
        self.float_graph = prepare(model, recipe, example) if recipe else None
        self._twins = _match(graph, self.float_graph) if self.float_graph else {}
        # Quantizers that were placed by hand have no twin, and are switched off instead.
        self._untwinned = {node for node in graph.nodes if node not in self._twins and quantizers_in(node.layer)}
        quantizers = (node for node in graph.nodes if isinstance(node.layer, Quantizer))
        self._scales = {node: node.layer.grid().scale for node in quantizers if len(node.outputs) > 1}
        self._gains: dict[Tensor, np.ndarray] = {}
        for node in graph.nodes:
            if node.name in graph.gains:
                self._gains[node.outputs[0]] = np.array(graph.gains[node.name], np.float32)
            elif node.inputs and node.inputs[0] in self._gains and not isinstance(node.layer, QuantizeWrapper):
                self._gains[node.outputs[0]] = self._gains[node.inputs[0]]

    def differs(self, node: Node) -> bool:
        """Whether the quantized model rounds anything in this call."""
        return any(quantizer.precision for quantizer in quantizers_in(node.layer))

    def exact(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The call as the float model makes it."""
        if isinstance(node.layer, Quantizer):
            y = with_mask(node.layer.activate(args[0]), args[0])
            return (y, self._scales[node]) if node in self._scales else y
        if isinstance(node.layer, Smoothing):
            return args[0]
        if node in self._twins:
            return self._twins[node].run(args, {key: x for key, x in kwargs.items() if key != "input_scale"})
        if node in self._untwinned:
            with intercept(lambda quantizer, x, grid, site: quantizer.activate(x)):
                return node.run(args, kwargs)
        return node.run(args, kwargs)

    def alone(self, node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The call as the quantized model makes it, among float ones."""
        outputs = node.run((self.scaled(node.inputs[0], args[0]), *args[1:]), kwargs)
        if node.name in self.graph.shifts:  # It cancels the drift from earlier calls, and without them is an error.
            outputs = with_mask(outputs - tf.cast(self.graph.shifts[node.name], outputs.dtype), outputs)
        if node.outputs[0] not in self._gains:
            return outputs
        first, *rest = keras.tree.flatten(outputs)
        return [self.unscaled(node.outputs[0], first), *rest]

    def scaled(self, tensor: Tensor, x: tf.Tensor) -> Any:
        return with_mask(x * self._gains[tensor], x) if tensor in self._gains else x

    def unscaled(self, tensor: Tensor, x: tf.Tensor) -> Any:
        return with_mask(x / self._gains[tensor], x) if tensor in self._gains else x


def _match(graph: Graph, float_graph: Graph) -> dict[Node, Node]:
    """By name. A layer without variables is its own twin."""
    by_name, twins = {node.name: node for node in float_graph.nodes}, {}
    for node in graph.nodes:
        layer = unwrapped(node.layer)
        if isinstance(layer, Quantizer | Smoothing | WithConstant) or not layer.weights:
            continue
        twin = by_name.get(node.name)
        if twin is None or not (isinstance(layer, TiedTable) or _shapes(twin.layer) == _shapes(layer)):
            raise TfquantError(
                f"The float model has no layer like the quantized model's {node.name!r}. "
                "Pass the model that it was made from."
            )
        twins[node] = twin
    return twins


def _shapes(layer: keras.Layer) -> list[tuple[int, ...]]:
    """Those of its weights, without the ranges of any quantizers in its cells."""
    ranges = {id(weight) for quantizer in quantizers_in(layer) for weight in quantizer.weights}
    return [weight.shape for weight in layer.weights if id(weight) not in ranges]

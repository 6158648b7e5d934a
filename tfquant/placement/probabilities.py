"""Finding the probabilities that a loss will read, which training must not round to zero."""

from tfquant.graph.graph import Graph, Node, Tensor
from tfquant.layers import Quantizer, unwrapped
from tfquant.registry import weights_of


def mark_probabilities(graph: Graph) -> None:
    """Tells each quantizer between a softmax or sigmoid and the model's outputs that it rounds probabilities."""
    raw = set(graph.flat_inputs)
    probabilities: set[Tensor] = set()
    for node in graph.nodes:
        if raw.issuperset(node.operands) and (_is_quantizer(node) or not node.layer.weights):
            raw.update(node.outputs)
        if node.config.family in ("softmax", "sigmoid") or _passes_on(node, probabilities, raw):
            probabilities.update(node.outputs)

    for_loss = probabilities.intersection(graph.flat_outputs)
    for node in reversed(graph.nodes):
        if for_loss.isdisjoint(node.outputs) or node.config.family in ("softmax", "sigmoid"):
            continue
        for_loss.update(probabilities.intersection(node.operands))
        if _is_quantizer(node):
            node.layer.probabilities = tuple(sorted({*node.layer.probabilities, node.kwargs.get("site", 0)}))


def _is_quantizer(node: Node) -> bool:
    return isinstance(node.layer, Quantizer)


def _passes_on(node: Node, probabilities: set[Tensor], raw: set[Tensor]) -> bool:
    """Whether the call moves probabilities, or computes from nothing but those and the model's inputs, such as a mask.

    A gate's product with features is a feature, and so is what a kernel with both signs makes.
    """
    if probabilities.isdisjoint(node.operands):
        return False
    if node.config.output == "same":
        return True
    layer = unwrapped(node.layer)
    has_both_signs = any(weight.variable.numpy().min() < 0 for weight in weights_of(layer))
    return not has_both_signs and all(x in probabilities or x in raw for x in node.operands)

"""Token tables that are tied to a head. Tracing gives the head a copy, and this makes the table read that copy."""

import keras
import numpy as np

from tfquant import _internals
from tfquant.graph.graph import Graph, Node
from tfquant.graph.target import TARGETS
from tfquant.layers import QuantizeWrapper, TiedTable, unwrapped
from tfquant.recipe import Precision, Recipe
from tfquant.registry import computes_as, with_lora

# A head with as many bits serves the table as well as eight of its own would.
_ENOUGH_BITS = 7
# Rows that are compared, since a table may take gigabytes.
_ROWS = 256


def find_ties(graph: Graph, model: keras.Model) -> dict[Node, Node]:
    """For each lookup in the float graph, the call of its head: a dense layer whose kernel `model` does not have."""
    ties, heads = {}, [node for node in graph.nodes if computes_as(node.layer, keras.layers.Dense)]
    adapted = [layer for layer in with_lora(model) if isinstance(layer, keras.layers.Embedding)]
    for node in (node for node in graph.nodes if computes_as(node.layer, keras.layers.Embedding)):
        table = _sample(node.layer.embeddings)

        def is_table(variable: keras.Variable, node: Node = node, table: np.ndarray = table) -> bool:
            shape = node.layer.embeddings.shape
            as_rows = variable.shape == shape and np.array_equal(_sample(variable), table)
            return as_rows or (variable.shape == shape[::-1] and np.array_equal(_sample(variable, 1), table))

        head = next((head for head in heads if is_table(head.layer.kernel)), None)
        if head and any(is_table(layer.embeddings) for layer in adapted):
            graph.note(node.name, f"it is no longer tied to {head.name}, since it has LoRA: both train apart")
        elif head and sum(map(is_table, model.weights)) == 1:
            ties[node] = head
    return ties


def tie_tables(graph: Graph, ties: dict[Node, Node], recipe: Recipe) -> None:
    """Call it once the head has its wrapper, and its kernel has been rescaled."""
    made: dict[keras.Layer, TiedTable] = {}
    for node, head in ties.items():
        table, dense = unwrapped(node.layer), unwrapped(head.layer)
        rows, columns = _sample(table.embeddings), _sample(dense.kernel, 1)
        energy = np.square(columns).sum(0)
        gain = np.divide((rows * columns).sum(0), energy, out=np.ones_like(energy), where=energy > 0)
        is_changed = head.norm or table.embeddings.constraint or not np.allclose(columns * gain, rows, rtol=1e-2)
        if is_changed or _is_named(node, head, recipe) or not _serves(head, node, recipe):
            graph.note(node.name, f"it is no longer tied to {head.name}, which is rounded otherwise: both train apart")
            continue
        if node.layer not in made:
            tied = made[node.layer] = TiedTable(head.layer, table.mask_zero, table.compute_dtype, name=node.name)
            tied.build()
            tied.gain.assign(gain.astype(tied.gain.dtype))
            _internals.set_own_trainable(tied, table.trainable)
            dense.kernel.regularizer = dense.kernel_regularizer = table.embeddings.regularizer
        graph.names[node.name] = node.layer = made[node.layer]


def _is_named(lookup: Node, head: Node, recipe: Recipe) -> bool:
    """Whether a rule gives the table, by its name, other weights than the head's."""
    is_chosen = any(rule.name and rule.weight and rule.selects(lookup.site) for rule in recipe.rules)
    return is_chosen and _precision(lookup.layer) != _precision(head.layer)


def _serves(head: Node, lookup: Node, recipe: Recipe) -> bool:
    """Whether the head's grid is about as fine as the one that the recipe gives the table."""
    own, wanted = map(_precision, (head.layer, lookup.layer))
    if own is None or wanted is None:
        return own is None
    # A scale for each row takes a multiplication in float.
    can_scale = TARGETS[recipe.target].has_float or own.granularity == wanted.granularity == "tensor"
    return can_scale and own.element.bits >= min(wanted.element.bits, _ENOUGH_BITS)


def _precision(layer: keras.Layer) -> Precision | None:
    return layer.weight_precision if isinstance(layer, QuantizeWrapper) else None


def _sample(variable: keras.Variable, axis: int = 0) -> np.ndarray:
    """Some rows or columns, evenly spread, as rows."""
    places = np.linspace(0, variable.shape[axis] - 1, _ROWS).astype(int)
    return np.moveaxis(np.asarray(keras.ops.take(variable, places, axis), np.float32), axis, 0)

"""Quantizers inside recurrent layers, which a graph cannot open because they loop."""

import keras

from tfquant import _internals
from tfquant.graph.graph import Graph, Node
from tfquant.graph.roles import Roles, is_named, roles_for
from tfquant.layers.cells import CELL_FAMILIES, Families, QuantizedCell, operations_in
from tfquant.recipe import Recipe, SettingsLike, Site
from tfquant.registry import computes_as

_LOOPS = (keras.layers.RNN, keras.layers.SimpleRNN, keras.layers.LSTM, keras.layers.GRU)
_LOOP_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")


def inner_sites(node: Node, site: Site) -> dict[str, Site]:
    """For a recurrent layer, what rules select each family of its cells' operations by."""
    if node.config.family != "recurrent":
        return {}
    found = {family for layer in _internals.all_layers(node.layer) for family in operations_in(layer).values()}
    families = [family for family in CELL_FAMILIES if family in found or not found]
    return {family: site | Site(kinds=frozenset([family])) for family in families}


def quantize_cells(
    graph: Graph, recipe: Recipe, node: Node, site: Site, roles: Roles, done: dict[keras.Layer, keras.Layer]
) -> Roles:
    """Gives a recurrent node cells that round, if a rule asks for that. Returns the roles that are left to place.

    `done` has the layers that were replaced before, so that a shared layer stays shared.
    """
    sites = inner_sites(node, site)
    if not sites:
        return roles
    families = {family: _settings(recipe, node, inner, family) for family, inner in sites.items()}
    products = roles_for(recipe, node, sites["matmul"])
    roles = roles | {role: products[role] for role in ("weight", "weight_gradient") if role in products}
    if not any(families.values()):
        return roles
    if not _has_known_cells(node.layer):
        graph.note(node.name, "the operations inside its cell stay float, since it is no SimpleRNN, LSTM or GRU")
        return roles
    if node.layer not in done:
        done[node.layer] = _with_quantized_cells(node.layer, node.name, families, node.inputs[0].shape)
    node.layer = graph.names[node.name] = done[node.layer]
    # The first product rounds the layer's input.
    return roles | {"input": None} if "input" in families["matmul"] else roles


def _settings(recipe: Recipe, node: Node, site: Site, family: str) -> dict[str, SettingsLike]:
    roles = roles_for(recipe, node, site)
    # No runtime has integers inside a cell, so those that a recipe gives to all layers stop at its door.
    if (precision := roles.get("input")) and precision.is_integer and not is_named(recipe, site, family, "input"):
        del roles["input"]
    return {role: given.to_dict() for role in ("input", "gradient") if (given := roles.get(role))}


def _has_known_cells(layer: keras.Layer) -> bool:
    if computes_as(layer, keras.layers.Bidirectional):
        return _has_known_cells(layer.forward_layer) and _has_known_cells(layer.backward_layer)
    if not any(computes_as(layer, cls) for cls in _LOOPS):
        return False
    is_stack = computes_as(layer.cell, keras.layers.StackedRNNCells)
    return all(map(operations_in, layer.cell.cells if is_stack else [layer.cell]))


def _with_quantized_cells(layer: keras.Layer, name: str, families: Families, shape: tuple) -> keras.Layer:
    """A layer that has this one's weights. It is a plain `RNN`, since an `LSTM` or `GRU` may bypass its cell."""
    if isinstance(layer, keras.layers.Bidirectional):
        halves = {
            id(half): _with_quantized_cells(half, f"{direction}_{name}", families, shape)
            for direction, half in (("forward", layer.forward_layer), ("backward", layer.backward_layer))
        }
        copy = _internals.blank_layer(layer)
        _internals.fill_layer(copy, layer, lambda value: halves.get(id(value), value))
        return copy
    if isinstance(layer.cell, keras.layers.StackedRNNCells):
        cells = [QuantizedCell(cell, families, name=f"{name}_cell{i}") for i, cell in enumerate(layer.cell.cells)]
        cell = keras.layers.StackedRNNCells(cells, dtype=layer.cell.dtype_policy)
    else:
        cell = QuantizedCell(layer.cell, families, name=f"{name}_cell")
    options = {key: getattr(layer, key) for key in (*_LOOP_OPTIONS, "activity_regularizer")}
    loop = keras.layers.RNN(cell, name=name, dtype=layer.dtype_policy, **options)
    loop.build(shape)
    if not layer.trainable:
        loop.trainable = False
    for state, source in zip(*(keras.tree.flatten(each.states or []) for each in (loop, layer)), strict=True):
        state.assign(source)
    return loop

"""Quantizers inside recurrent layers, which a graph cannot open because they loop."""

from dataclasses import replace

import keras

from tfquant.graph.graph import Graph, Node
from tfquant.graph.roles import Roles, cell_precision, is_named, roles_for
from tfquant.graph.sites import inner_sites
from tfquant.layers.cells import Families, QuantizedCell, operations_in
from tfquant.layers.loops import cells_of, is_plain, loop_options, loops_in, with_loops
from tfquant.recipe import Recipe, SettingsLike, Site
from tfquant.registry import computes_as
from tfquant.streaming.carry import state_variables


def quantize_cells(
    graph: Graph, recipe: Recipe, node: Node, site: Site, roles: Roles, done: dict[keras.Layer, keras.Layer]
) -> Roles:
    """Gives a recurrent node cells that round, if a rule or the target asks for that. Returns the roles left to place.

    `done` has the layers that were replaced before, so that a shared layer stays shared.
    """
    sites = inner_sites(node, site)
    if not sites:
        return roles
    results = cell_precision(recipe, node, sites.pop("cell"))
    families = {family: _settings(recipe, node, inner, family) for family, inner in sites.items()}
    families |= {"cell": {"activation": results.to_dict()}} if results else {}
    products = roles_for(recipe, node, sites["matmul"])
    roles = roles | {role: products[role] for role in ("weight", "weight_gradient") if role in products}
    if not any(families.values()):
        return roles
    if not _has_known_cells(node.layer):
        graph.note(node.name, "the operations inside its cell stay float, since it is no SimpleRNN, LSTM or GRU")
        return roles
    if node.layer not in done:
        done[node.layer] = _with_quantized_cells(node, families)
    node.layer = graph.names[node.name] = done[node.layer]
    if results and results.format.bits > 8 and (weight := roles.get("weight")) and weight.format.bits > 6:
        # CMSIS-NN has no 16-bit product with a scale for each channel, and those scales would be much of the arena.
        roles["weight"] = replace(weight, granularity="tensor") if weight.granularity == "channel" else weight
    # The first product rounds the layer's input.
    return roles | {"input": None} if "input" in families["matmul"] else roles


def _settings(recipe: Recipe, node: Node, site: Site, family: str) -> dict[str, SettingsLike]:
    roles = roles_for(recipe, node, site)
    # Integers that a recipe gives to the inputs of all layers stop at the cell's door.
    if (precision := roles.get("input")) and precision.is_integer and not is_named(recipe, site, family, "input"):
        del roles["input"]
    return {role: given.to_dict() for role in ("input", "gradient") if (given := roles.get(role))}


def _has_known_cells(layer: keras.Layer) -> bool:
    loops = loops_in(layer)
    cells = [each for cell in [loop.cell for loop in loops] or [layer] for each in cells_of(cell)]
    return all(map(is_plain, loops)) and all(map(operations_in, cells))


def _with_quantized_cells(node: Node, families: Families) -> keras.Layer:
    """A layer that has the node's weights. Its loops are plain `RNN`s, since an `LSTM` or `GRU` may bypass its cell."""

    def quantized(cell: keras.Layer, name: str) -> keras.Layer:
        if not computes_as(cell, keras.layers.StackedRNNCells):
            return QuantizedCell(cell, families, name=name)
        cells = [QuantizedCell(each, families, name=f"{name}{index}") for index, each in enumerate(cell.cells)]
        return keras.layers.StackedRNNCells(cells, dtype=cell.dtype_policy)

    def rebuilt(source: keras.layers.RNN) -> keras.layers.RNN:
        direction = "forward" if source is loops_in(node.layer)[0] else "backward"
        name = node.name if source is node.layer else f"{direction}_{node.name}"
        options = {**loop_options(source), "activity_regularizer": source.activity_regularizer}
        loop, states = (
            keras.layers.RNN(quantized(source.cell, f"{name}_cell"), name=name, **options),
            state_variables(source),
        )
        loop.build((states[0].shape[0] if states else None, *shape[1:]))
        if not source.trainable:
            loop.trainable = False
        for state, value in zip(state_variables(loop), states, strict=True):
            state.assign(value)
        return loop

    shape = node.inputs[0].shape
    if loops_in(node.layer):
        return with_loops(node.layer, rebuilt)
    cell = quantized(node.layer, node.name)
    cell.build(shape)
    return cell

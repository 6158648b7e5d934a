"""What a recipe's roles mean for one node: blocks follow its channels, and a matmul has a right operand."""

from dataclasses import replace

import keras

from tfquant.graph.graph import Node
from tfquant.graph.target import TARGETS
from tfquant.recipe import Precision, Recipe, Site, complete, resolve

Roles = dict[str, Precision | None]


def roles_for(recipe: Recipe, node: Node, site: Site) -> Roles:
    """The precision of each role, with any blocks along the layer's channels."""
    roles, axis = resolve(recipe, site), _channel_axis(node.layer)
    flowing = [role for role in ("input", "activation", "gradient") if role in roles]
    return roles | {role: (precision := roles[role]) and precision.along(axis) for role in flowing}


def right_operand_roles(recipe: Recipe, node: Node, site: Site, roles: Roles) -> Roles:
    """In a product of two activations, a `weight` without a stored range that a "matmul" rule gives is the right's."""
    if node.config.family != "matmul":
        return roles
    weight, precision = roles.get("weight"), roles.get("input")
    if is_named(recipe, site, "matmul", "weight") and not (weight and weight.is_calibrated):
        precision = weight and replace(weight, granularity="tensor")
    elif precision is None:
        return roles
    summed_axis = -2 if getattr(node.layer, "kind", None) == "Matmul" else -1
    return roles | {"input": precision and precision.along(summed_axis)}


def is_named(recipe: Recipe, site: Site, family: str, role: str) -> bool:
    """Whether a rule sets this role for the family by name, and not as one of all layers."""
    rules = (rule for rule in recipe.rules if rule.selects(site) and getattr(rule, role) is not None)
    return any(family in (rule.layer or ()) for rule in rules)  # type: ignore[operator]


def is_singled_out(recipe: Recipe, site: Site) -> bool:
    """Whether a rule picks this layer by its name or kind to say how its input or output is rounded."""
    return any(
        (rule.name or rule.layer) and (rule.activation or rule.input) and rule.selects(site) for rule in recipe.rules
    )


def _channel_axis(layer: keras.Layer) -> int:
    if isinstance(layer, keras.layers.BatchNormalization):
        return layer.axis
    return 1 if getattr(layer, "data_format", None) == "channels_first" else -1


def cell_precision(recipe: Recipe, node: Node, site: Site) -> Precision | None:
    """That of every result inside the cell: what a rule for "cell" says, or else what the target needs."""
    precision, needed = roles_for(recipe, node, site).get("activation"), TARGETS[recipe.target].cell_format
    if precision and not is_named(recipe, site, "cell", "activation"):
        precision = complete(needed, "activation") if precision.is_integer else None
    # A clipped state stays wrong, however seldom that happens.
    return precision and replace(precision, calibration="minmax", update="auto")

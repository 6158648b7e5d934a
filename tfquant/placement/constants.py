"""Constant tensors, such as a detector's anchors, in the sums and products that run on integers."""

import numpy as np

from tfquant.graph.graph import Node
from tfquant.graph.roles import Roles
from tfquant.layers import Operation
from tfquant.layers.operands import WithConstant
from tfquant.recipe import complete

_FORMS = {
    "Add": ("Add", np.positive),
    "Subtract": ("Add", np.negative),
    "Multiply": ("Multiply", np.positive),
    "Divide": ("Multiply", np.reciprocal),
    "TrueDivide": ("Multiply", np.reciprocal),
}


def round_constant(node: Node, roles: Roles) -> Roles:
    """An integer kernel needs both operands on grids, so the constant becomes a weight as fine as the activations."""
    layer, activation = node.layer, roles.get("activation")
    if not (isinstance(layer, Operation) and layer.kind in _FORMS and activation and activation.is_integer):
        return roles
    (kind, convert), constants = _FORMS[layer.kind], layer.constants
    is_second = layer.arguments([None, None])[0][0] is None
    if len(constants) != 1 or constants[0].size == 1 or not (is_second or kind == layer.kind):
        return roles
    if not activation.is_calibrated or not np.isfinite(values := convert(constants[0])).all():
        return roles
    (x,) = node.inputs
    node.layer, node.args, node.kwargs = WithConstant(kind, values.shape, dtype=x.dtype), (x,), {}
    node.layer.constant.assign(values)
    bits = max(activation.format.bits, 8)
    # Anchors are all positive, so a symmetric grid would waste one bit.
    format = "uint8" if activation.zero_point and bits == 8 else f"int{bits}_narrow"
    settings = {"format": format, "scale": activation.scale, "granularity": "tensor", "calibration": "minmax"}
    return {**roles, "weight": complete(settings, "weight")}

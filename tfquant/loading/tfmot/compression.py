"""Layers that tfmot has wrapped for pruning or clustering, as plain layers with the weights that they compute with."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tfquant.errors import warn
from tfquant.loading.keras2.layers import built_like
from tfquant.loading.types import Context, OldLayer


def _pruned_weights(wrapper: OldLayer) -> list[np.ndarray]:
    masks = {id(weight): mask.numpy() for weight, mask, _ in wrapper.pruning_vars}
    return [weight.numpy() * masks.get(id(weight), 1) for weight in wrapper.layer.weights]


def _clustered_weights(wrapper: OldLayer) -> list[np.ndarray]:
    wrapper.update_clustered_weights_associations()
    # The wrapper has taken the variables that it clusters out of the layer.
    weights = wrapper.layer.get_weights()
    for position, name in sorted(wrapper.position_original_weights.items()):
        weights.insert(position, np.asarray(wrapper.get_weight_from_layer(name)))
    return weights


def _unwrapping(weights_of: Callable[[OldLayer], list[np.ndarray]], remark: str) -> Callable:
    def convert(wrapper: OldLayer, conversion: Context) -> Callable:
        made: list[Callable] = []

        def apply(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            if not made:  # the twin can be built only now that its input is known
                twin = built_like(wrapper.layer, inputs)
                twin.set_weights(weights_of(wrapper))
                made.append(conversion.layer(twin, inputs))
            return made[0](inputs, *args, **kwargs)

        if remark not in conversion.remarks:
            conversion.remarks.add(remark)
            warn(remark)
        return apply

    return convert


_PRUNED = "tfmot's pruning wrappers were removed, and the pruned weights are zero. A quantized model keeps them so."
_CLUSTERED = (
    "tfmot's clustering wrappers were removed, and each weight has its cluster's value. "
    "Quantizing and training do not keep the clusters."
)
COMPRESSION_CONVERTERS = {
    "PruneLowMagnitude": _unwrapping(_pruned_weights, _PRUNED),
    **dict.fromkeys(("ClusterWeights", "ClusterWeightsRNN"), _unwrapping(_clustered_weights, _CLUSTERED)),
}

"""Changing what a wrapped linear layer computes, whether or not a batch norm is folded into it."""

from typing import Any

import numpy as np

from tfquant.layers import QuantizeWrapper
from tfquant.layers.wrapper import channel_shape
from tfquant.registry import bias_of, weights_of


def assign_folded_kernel(wrapper: QuantizeWrapper, folded: np.ndarray) -> None:
    """Sets the kernel so that it has these values once the batch norm is folded in."""
    kernel = weights_of(wrapper.layer)[0].variable
    if wrapper.norm:
        factor = wrapper.fold_factor().numpy()
        folded = np.divide(folded, factor, out=kernel.numpy(), where=factor != 0)
    kernel.assign(folded)


def has_offset(wrapper: QuantizeWrapper) -> bool:
    """Whether there is a variable for `shift_outputs` to change."""
    return _offset(wrapper) is not None


def shift_outputs(wrapper: QuantizeWrapper, shift: np.ndarray) -> None:
    """Adds a value to each output channel."""
    _offset(wrapper).assign_add(shift)


def scale_outputs(wrapper: QuantizeWrapper, gain: np.ndarray) -> None:
    """Multiplies each output channel by its gain."""
    norm, weight, gain = wrapper.norm, weights_of(wrapper.layer)[0], gain.astype(np.float32)
    if norm and norm.scale:
        variables = [norm.gamma, norm.beta]
    else:
        weight.variable.assign(weight.variable * gain.reshape(channel_shape(weight)))
        variables = [bias_of(wrapper.layer), *([norm.moving_mean, norm.beta] if norm else [])]
    for variable in variables:
        if variable is not None:
            variable.assign(variable * gain)


def _offset(wrapper: QuantizeWrapper) -> Any:
    return wrapper.norm.beta if wrapper.norm else bias_of(wrapper.layer)

"""Keeping weights of few bits from flipping between two levels in every step.

A weight whose best value lies between two levels is pushed onto the boundary and stays there, however small the
learning rate. Which side it ends on is then chance, and at 2 bits that chance can cost all the accuracy. So a weight
that crosses a boundary is moved a little further. As the learning rate decays, the integers come to rest, and the
biases and scales adapt to those that will ship.
"""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.registry import weights_of

# In steps of the grid. A flip back then takes many steps only once the learning rate is a small share of a grid step.
# A tenth of a step would lock weights in too early, and cost accuracy.
_PUSH = 0.003
# With more bits, a flip is too small to matter.
_MOST_BITS = 6


@contextlib.contextmanager
def hysteresis(model: keras.Model) -> Iterator[None]:
    """To put around one training step of a quantized model."""
    wrappers = [layer for layer in _internals.all_layers(model) if has_few_bits(layer)]
    before = [_levels(wrapper) for wrapper in wrappers]
    yield
    for wrapper, earlier in zip(wrappers, before, strict=True):
        if wrapper.is_live:  # Its new statistics have scaled the folded kernel.
            wrapper.follow_weights()
        parts = zip(weights_of(wrapper.layer), wrapper.weight_quantizers, earlier, _levels(wrapper), strict=True)
        for weight, quantizer, old, new in parts:
            if weight.variable.trainable:
                push = _PUSH * tf.sign(new - old) * _step_of(wrapper, quantizer, weight.variable)
                weight.variable.assign(weight.variable + tf.cast(push, weight.variable.dtype))


def has_few_bits(layer: keras.Layer) -> bool:
    """Whether the layer trains weights whose flips between levels matter."""
    precision = layer.weight_precision if isinstance(layer, QuantizeWrapper) and layer.layer.trainable else None
    return bool(precision and precision.is_integer and precision.is_calibrated and precision.format.bits <= _MOST_BITS)


def _levels(wrapper: QuantizeWrapper) -> list[tf.Tensor]:
    """How many steps from zero each weight is rounded to."""
    levels = []
    for quantizer, values in zip(wrapper.weight_quantizers, wrapper.folded_kernels(), strict=True):
        grid = quantizer.grid().expanded(values)
        levels.append(tf.math.rint(grid.round(values) / grid.scale))
    return levels


def _step_of(wrapper: QuantizeWrapper, quantizer: Quantizer, variable: keras.Variable) -> tf.Tensor:
    """What to add to the variable for one step up, before any batch norm is folded in."""
    scale = quantizer.grid().expanded(variable).scale
    return tf.math.divide_no_nan(scale, wrapper.fold_factor()) if wrapper.norm else scale

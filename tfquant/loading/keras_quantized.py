"""A model that Keras's own `model.quantize` has quantized, as a float model again.

How Keras packs and scales the weights depends on the mode and on its version. So they are not read but measured: a
layer's answer to one-hot inputs is its kernel.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError, warn
from tfquant.tracing import Copier


def as_float(model: keras.Model) -> keras.Model:
    """A float copy that holds the rounded weights. A model without such layers is returned as it is."""
    quantized = [layer for layer in _internals.all_layers(model) if layer.quantization_mode and layer.built]
    twins = {id(layer): _float_twin(layer) for layer in quantized if not _internals.sublayers(layer)}
    if not twins:
        return model

    class Replacing(Copier):
        def __call__(self, value: Any) -> Any:
            return twins[id(value)] if id(value) in twins else super().__call__(value)

    warn(
        f"Keras's model.quantize has rounded the weights of {model.name!r}. They were turned back into floats and "
        "keep that rounding error, so the original float model would give a better result."
    )
    return Replacing()(model)


def _float_twin(layer: keras.Layer) -> keras.Layer:
    is_table = isinstance(layer, keras.layers.Embedding) and getattr(layer, "tie_weights", True)
    if not (is_table or isinstance(layer, keras.layers.Dense | keras.layers.EinsumDense)):
        raise TfquantError(
            f"Keras's model.quantize has rounded {layer.name!r} ({type(layer).__name__}), whose float weights cannot "
            "be recovered. Pass the model as it was before that call."
        )
    config = layer.get_config() | {"dtype": layer.dtype_policy.name.partition("_from_")[2]}
    twin = type(layer).from_config({k: v for k, v in config.items() if not k.startswith(("quantization", "lora"))})
    twin.build_from_config(layer.get_build_config() or {"input_shape": None})
    if is_table:
        twin.set_weights([layer(np.arange(layer.input_dim))])
    elif layer.quantization_mode == "float8":  # It keeps its float kernel, and rounds in each call.
        twin.set_weights([variable.numpy() for variable in (layer.kernel, layer.bias) if variable is not None])
    else:
        twin.set_weights([_kernel(layer, twin), *([] if layer.bias is None else [layer.bias.numpy()])])
    return twin


def _kernel(layer: keras.Layer, twin: keras.Layer) -> np.ndarray:
    equation = getattr(layer, "equation", "...i,io->...o")
    inputs, kernel = equation.partition("->")[0].split(",")
    shape = layer.get_build_config()["input_shape"]
    axes = inputs.replace("...", "_" * (len(shape) + 3 - len(inputs)))
    sizes = [size if axis in kernel else 1 for axis, size in zip(axes[1:], shape[1:], strict=True)]
    one_hot = tf.reshape(tf.eye(math.prod(sizes)), [-1, *sizes])

    bare = Copier()(layer)
    bare.activation = bare.bias = None
    ones = tf.ones(twin.kernel.shape)
    with tf.GradientTape() as tape:
        tape.watch(ones)
        products = tf.einsum(equation, one_hot, ones)
    # The gradient carries each output back to the place of the weight that made it.
    return tape.gradient(products, ones, tf.cast(bare(one_hot), tf.float32)).numpy()

"""Seeing the tensors of one training step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.models import as_if_trained, normal
from tfquant import Quantizer, QuantizeWrapper
from tfquant.tracing import trace


def every_family():
    """Each layer is named after its family. `stem` is the first convolution."""
    image = keras.Input((4, 4, 3))
    x = layers.Conv2D(8, 3, padding="same", name="convolution")(layers.Conv2D(8, 1, name="stem")(image))
    x = layers.Reshape((16, 8))(layers.BatchNormalization(name="batch_norm")(x))
    gate = layers.Activation("sigmoid", name="sigmoid")(x)
    y = layers.Multiply(name="multiply")([gate, layers.Activation("tanh", name="tanh")(x)])
    y = layers.Dense(4, name="dense")(layers.Dot(1, name="matmul")([y, x]))
    return as_if_trained(keras.Model(image, layers.Flatten()(y)))


def training_step(quantized):
    """A function from a batch to what each layer computes with, and the gradients that reach it, by name and role."""
    graph = trace(quantized)

    def step(x):
        seen, sources = {}, {}

        def run(node, args, kwargs):
            y = node.layer(*args, **kwargs, training=True)
            if not isinstance(node.layer, Quantizer | layers.Identity):
                operands = keras.tree.flatten(args)
                seen[node.name, "input"], seen[node.name, "right"] = operands[0], operands[-1]
                sources[node.name, "gradient"] = y
            if isinstance(node.layer, QuantizeWrapper):
                seen[node.name, "weight"] = node.layer.quantized_weights(None, False)[0][0]
                sources[node.name, "weight_gradient"] = node.layer.trainable_weights[0].value
            return y

        with tf.GradientTape() as tape:
            tape.watch(x := tf.convert_to_tensor(x))
            (y,) = graph.run([x], run)
            loss = tf.reduce_sum(y * normal(*y.shape, seed=1))
        return seen | tape.gradient(loss, sources)

    return step


def mantissa_bits(values):
    """The fewest that hold every value."""
    fraction = np.frexp(np.asarray(values, "float64"))[0]
    return next(bits for bits in range(24) if not np.any(fraction * 2 ** (bits + 1) % 1))

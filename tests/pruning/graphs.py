"""Seeded random convolutional models, in which some channels are dead."""

import keras
import numpy as np
from keras import layers as L

from tests.models import as_if_trained

WIDTH = 8


def random_network(seed):
    """In every layer whose channels could go, the same half gives zeros after its ReLU, and is read with weights."""
    keras.utils.set_random_seed(seed)
    random, killers = np.random.default_rng(seed), []
    dead = random.permutation(WIDTH) < WIDTH // 2

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def killed(layer, y):
        killers.append(layer)
        return L.ReLU()(layer(y))

    def unit(y):
        if random.random() < 0.5:
            return killed(L.BatchNormalization(), L.Conv2D(WIDTH, pick(1, 3), padding="same", use_bias=False)(y))
        return killed(pick(L.Conv2D, L.SeparableConv2D, L.Conv2DTranspose)(WIDTH, 3, padding="same"), y)

    def nested(y):
        inner = keras.Input(y.shape[1:])
        return keras.Model(inner, unit(inner))(y)

    def gated(y):
        squeezed = L.Reshape((1, 1, WIDTH))(L.GlobalAveragePooling2D()(y))
        return y * killed(L.Dense(WIDTH), squeezed)

    def shared(y):
        killers.append(layer := L.Conv2D(WIDTH, 1, activation="relu"))
        return layer(layer(y))

    steps = [
        unit,
        nested,
        gated,
        shared,
        lambda y: L.Add()([y, unit(unit(y))]),
        lambda y: unit(L.Concatenate()([y, unit(y)])),
        lambda y: unit(L.DepthwiseConv2D(3, padding="same", depth_multiplier=pick(1, 2), use_bias=False)(y)),
        lambda y: L.UpSampling2D()(L.Dropout(0.1)(L.MaxPooling2D()(y))),
    ]
    y = unit(x := keras.Input((8, 8, 2)))
    for _ in range(random.integers(2, 5)):
        y = pick(*steps)(y)
    model = as_if_trained(keras.Model(x, L.Dense(3)(pick(L.Flatten, L.GlobalAveragePooling2D)()(y))))
    for layer in killers:
        offset = layer.beta if isinstance(layer, L.BatchNormalization) else layer.bias
        offset.assign(np.where(dead, -1e3, 0.3))
    return model

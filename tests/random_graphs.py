"""Seeded random models, with the awkward parts that real ones have."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

STEPS, WIDTH = 6, 8


def random_graph(seed):
    """A model on sequences, and a function from a seed to its inputs."""
    keras.utils.set_random_seed(seed)
    random = np.random.default_rng(seed)
    units = np.float32(10 ** random.uniform(-2, 3, WIDTH) if random.random() < 0.3 else np.ones(WIDTH))
    offsets = np.float32(units * random.normal(size=WIDTH) * random.choice([0, 0, 5, 100]))
    x, visible, shared = keras.Input((STEPS, WIDTH)), keras.Input((STEPS,)), L.Dense(WIDTH)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def attention(y):
        scores = ops.matmul(L.Dense(4)(y), ops.swapaxes(L.Dense(4)(y), 1, 2))
        hidden = pick((1 - visible[:, None]) * -1e9, np.triu(np.full((STEPS, STEPS), -1e4, "float32"), 1))
        return ops.matmul(ops.softmax(scores + hidden), y)

    steps = [
        lambda y: L.Dense(WIDTH, pick(None, "relu", "tanh", "sigmoid", "gelu", "softplus", "swish"))(y),
        lambda y: L.ReLU()(L.BatchNormalization()(L.Conv1D(WIDTH, 3, padding="same")(y))),
        lambda y: L.BatchNormalization()(L.DepthwiseConv1D(3, padding="same")(y)),
        lambda y: pick(L.BatchNormalization, L.LayerNormalization, L.UnitNormalization)()(y),
        lambda y: pick(L.Add, L.Multiply, L.Subtract, L.Maximum)()([y, pick(*tensors)]),
        lambda y: L.Dense(WIDTH)(L.Concatenate()([y, pick(*tensors)])),
        lambda y: y * float(10 ** random.uniform(-3, 3)) + float(random.normal()),
        lambda y: pick(ops.log, ops.sqrt, ops.reciprocal)(ops.square(y) + 1e-3),
        lambda y: ops.log(ops.softmax(ops.tanh(y) * 8)),
        lambda y: y * visible[..., None],
        lambda y: L.MultiHeadAttention(2, 4)(y, y),
        attention,
        shared,
    ]
    tensors = [(x - offsets) / units if random.random() < 0.6 else x]
    for _ in range(random.integers(2, 8)):
        tensors.append(pick(*steps)(tensors[-1]))
    pooled = L.GlobalAveragePooling1D()(tensors[-1] * visible[..., None])
    model = keras.Model([x, visible], L.Dense(*pick((3,), (5, "softmax"), (300, "softmax"), (1, "sigmoid")))(pooled))
    _make_it_look_trained(model, random)

    def inputs(seed):
        random = np.random.default_rng(seed)
        lengths = random.integers(1, STEPS + 1, (128, 1))
        return [
            np.float32(random.normal(size=(128, STEPS, WIDTH)) * units + offsets),
            np.float32(np.arange(STEPS) < lengths),
        ]

    return model, inputs


def _make_it_look_trained(model, random):
    for variable in model.weights:
        if variable.name == "gamma":
            variable.assign(random.choice([0, -1, 1, 1, 1], variable.shape) * random.uniform(0.05, 2, variable.shape))
        elif variable.name == "moving_variance":
            variable.assign(10 ** random.uniform(-2, 1, variable.shape))
        elif variable.name in ("bias", "beta", "moving_mean"):
            variable.assign(random.normal(0, 0.3, variable.shape))

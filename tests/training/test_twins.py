"""Random small models, trained beside their float twins on awkward data, end about as good."""

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.layer_cases import slow

OPTIMIZERS = [
    lambda: keras.optimizers.SGD(0.05),
    lambda: keras.optimizers.SGD(0.01, momentum=0.9, weight_decay=0.01),
    lambda: keras.optimizers.Adam(1e-5),
    lambda: keras.optimizers.Adam(3e-3),
    lambda: keras.optimizers.AdamW(3e-3, weight_decay=0.1),
    lambda: keras.optimizers.RMSprop(1e-3),
]
# The head's activation, and the loss.
TASKS = [
    (None, "mse"),
    (None, "huber"),
    ("softmax", "categorical_crossentropy"),
    ("softmax", "categorical_focal_crossentropy"),
    ("softmax", "kl_divergence"),
    ("sigmoid", "binary_crossentropy"),
]


def random_model(random, activation):
    x = y = keras.Input((8, 2))
    for _ in range(random.integers(1, 3)):
        y = L.Conv1D(8, 3, padding="same")(y) if random.random() < 0.5 else L.Dense(8)(y)
        y = L.BatchNormalization(momentum=0.9)(y) if random.random() < 0.3 else y
        y = L.Activation(str(random.choice(["relu", "relu6", "tanh", "silu"])))(y)
    initializer = "zeros" if random.random() < 0.25 else "glorot_uniform"
    return keras.Model(x, L.Dense(3, activation, kernel_initializer=initializer)(L.Flatten()(y)))


def samples(random, count, activation, shares):
    """Class 0 is quiet noise. The others add a pattern of their own."""
    classes = random.choice(3, count, p=shares)
    patterns = np.random.default_rng(0).normal(size=(3, 8, 2)) * np.reshape([0, 1, 2], (3, 1, 1))
    x = (patterns[classes] + random.normal(0, 0.3, (count, 8, 2))).astype("float32")
    return x, np.eye(3, dtype="float32")[classes] * (1 if activation else 3)


def awkward(random, x, y):
    """Each stretch of 256 rows is sorted by class, or one row is a hundred times too large, or both."""
    is_sorted, is_dirty = [(True, False), (False, True), (True, True)][random.integers(3)]
    order = np.lexsort((-y.argmax(-1), np.arange(len(y)) // 256)) if is_sorted else np.arange(len(y))
    x, y = x[order], y[order]
    x[random.integers(len(x))] *= 100 if is_dirty else 1
    return x, y


@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # An untrained model may check poorly.
@pytest.mark.parametrize("seed", [*range(6), *map(slow, range(6, 72))])
def test_the_quantized_twin_ends_close_to_the_float_one(seed):
    random = np.random.default_rng(seed)
    optimizer, (activation, loss) = OPTIMIZERS[seed % 6], TASKS[(seed + seed // 6) % 6]
    model, balanced = random_model(random, activation), samples(random, 256, activation, [1 / 3] * 3)
    if random.random() < 0.6:
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(*balanced, epochs=10, verbose=0)
    quantized = tfquant.quantize(model, balanced[0] if random.random() < 0.75 else None)
    x, y = awkward(random, *samples(random, 1024, activation, [0.9, 0.08, 0.02]))

    errors = []
    for each in model, quantized:
        each.compile(optimizer(), loss)
        each.fit(x, y, epochs=6, shuffle=False, verbose=0)
        # On all classes alike, and as a share of the error that guessing the mean leaves.
        errors.append(np.mean(np.square(each(balanced[0]) - balanced[1])) / np.var(balanced[1]))
    assert np.isfinite(errors[1])
    assert errors[1] < 1.25 * np.nan_to_num(errors[0], nan=np.inf) + 0.03

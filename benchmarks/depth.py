"""How the time of `compare` and `search` grows from 20 layers to 200."""

import functools
import warnings

import keras
import numpy as np
from common import print_table, seconds

import tfquant

DEPTHS, WIDTH = (20, 200), 32


def residual_stack(depth: int) -> keras.Model:
    inputs = x = keras.Input((8, 8, WIDTH))
    for _ in range(depth // 2):
        y = keras.layers.Conv2D(WIDTH, 1, activation="relu", bias_initializer="random_normal")(x)
        x = x + keras.layers.Conv2D(WIDTH, 1, kernel_initializer="random_normal", bias_initializer="random_normal")(y)
    return keras.Model(inputs, keras.layers.GlobalAveragePooling2D()(x))


def measure(depth: int, x: np.ndarray) -> dict[str, float]:
    model = residual_stack(depth)
    works = {
        "`compare`": functools.partial(tfquant.compare, model, tfquant.quantize(model, x), x),
        "`search`": functools.partial(tfquant.search, model, x, average_bits=5),
    }
    return {name: seconds(work) for name, work in works.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore", tfquant.TfquantWarning)
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(128, 8, 8, WIDTH)).astype("float32")
    measure(2, x)  # What happens once in a process is not counted.
    shallow, deep = (measure(depth, x) for depth in DEPTHS)
    print_table(
        {
            f"{DEPTHS[0]} layers": {name: f"{time:.1f} s" for name, time in shallow.items()},
            f"{DEPTHS[1]} layers": {
                name: f"{time:.1f} s ({time / shallow[name]:.1f} ×)" for name, time in deep.items()
            },
        }
    )

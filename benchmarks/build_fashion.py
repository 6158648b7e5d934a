"""Builds a convolutional case from public data: trains a small network of inverted residuals on Fashion-MNIST."""

import argparse
import runpy
from pathlib import Path

import keras
import numpy as np
from keras import layers

load_digits = runpy.run_path(str(Path(__file__).parents[1] / "tutorials/digits.py"))["load_digits"]

BATCH_SIZE = 128
CALIBRATION_SAMPLES = 512


def with_norm(x: keras.KerasTensor, convolution: keras.Layer, *, relu: bool = True) -> keras.KerasTensor:
    x = layers.BatchNormalization(momentum=0.9)(convolution(x))
    return layers.ReLU(6)(x) if relu else x


def network() -> keras.Model:
    image = keras.Input((28, 28, 1), name="image")
    x = with_norm(image, layers.Conv2D(16, 3, 2, "same", use_bias=False))
    for channels, stride in (16, 1), (32, 2), (32, 1), (48, 1):
        y = with_norm(x, layers.Conv2D(3 * x.shape[-1], 1, use_bias=False))
        y = with_norm(y, layers.DepthwiseConv2D(3, stride, "same", use_bias=False))
        y = with_norm(y, layers.Conv2D(channels, 1, use_bias=False), relu=False)
        x = layers.Add()([x, y]) if x.shape == y.shape else y
    x = layers.GlobalAveragePooling2D()(with_norm(x, layers.Conv2D(128, 1, use_bias=False)))
    return keras.Model(image, layers.Dense(10, name="logits")(x), name="fashion")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="where to write model.keras and data.npz")
parser.add_argument("--data", default="fashion", help="a folder of IDX files, in place of the download")
parser.add_argument("--epochs", type=int, default=2)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
(images, labels), (x, y) = ((x[..., None], y) for x, y in load_digits(arguments.data))
model = network()
schedule = keras.optimizers.schedules.CosineDecay(5e-3, arguments.epochs * len(images) // BATCH_SIZE)
model.compile(
    keras.optimizers.Adam(schedule), keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
)
model.fit(images, labels, BATCH_SIZE, arguments.epochs, verbose=2, validation_data=(x, y))

arguments.folder.mkdir(parents=True, exist_ok=True)
model.save(arguments.folder / "model.keras")
calibration, x = (np.rint(255 * part).astype("uint8") for part in (images[:CALIBRATION_SAMPLES], x))
np.savez_compressed(arguments.folder / "data.npz", calibration=calibration, x=x, y=y, scale=1 / 255, offset=0.0)
print(f"Wrote {arguments.folder}.")

"""The small network that the MNIST tutorials share."""

import argparse
import logging

import keras
import numpy as np
from digits import DATA_HELP, Split
from keras import layers

logging.getLogger("absl").setLevel(logging.ERROR)  # Or Keras calls each .h5 file a legacy format.


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", default="sample", help=DATA_HELP)
    parser.add_argument("--epochs", type=int, default=3, help="epochs of float training")
    return parser.parse_args()


def train_float_model(train: Split, epochs: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    image = keras.Input((28, 28), name="image")
    x = layers.Reshape((28, 28, 1))(image)
    for convolution in (layers.Conv2D(32, 3), layers.DepthwiseConv2D(3)):
        # With the default momentum, the statistics would need more steps than this short training has.
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(convolution(x)))
    x = layers.Dropout(0.1)(layers.Flatten()(x))
    model = keras.Model(image, layers.Dense(10, name="logits")(x))
    fit(model, train, epochs, learning_rate=1e-3)
    return model


def fit(model: keras.Model, train: Split, epochs: int, learning_rate: float) -> None:
    schedule = keras.optimizers.schedules.CosineDecay(learning_rate, epochs * len(train[0]) // 32)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss, metrics=["accuracy"])
    model.fit(*train, batch_size=32, epochs=epochs, verbose=2)


def accuracy(model: keras.Model, test: Split) -> float:
    return float(np.mean(model.predict(test[0], batch_size=500, verbose=0).argmax(-1) == test[1]))

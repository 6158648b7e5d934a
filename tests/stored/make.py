"""Writes the fixtures of the current format version, once: python -m tests.stored.make"""

import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, small_cnn
from tfquant import Recipe, Rule
from tfquant.layers.base import FORMAT_VERSION
from tfquant.recipe.presets import PRESETS

RECIPE = Recipe.preset("w4a4").with_rules(Rule(name="depth*", weight={"format": "uint5", "granularity": "tensor"}))


def attention():
    x = keras.Input((4, 3), name="steps")
    y = L.BatchNormalization()(L.MultiHeadAttention(1, 2)(x, x) + x)
    return as_if_trained(keras.Model(x, L.TimeDistributed(L.Dense(2))(y)))


def pixels():
    x = keras.Input((4, 4, 3), dtype="uint8")
    return keras.Model(x, L.Conv2D(2, 1)(L.Rescaling(1 / 255)(x)) + normal(4, 4, 2))


def recurrent():
    return keras.Sequential([keras.Input((4, 3)), L.GRU(2)])


def npu():
    return keras.Sequential([keras.Input((6, 6, 1)), L.Conv2D(2, 1, activation="hard_sigmoid"), L.AveragePooling2D(3)])


def keras2():
    x = tf_keras.Input((4, 4, 1))
    return tf_keras.Model(x, tf.nn.space_to_depth(tf_keras.layers.Conv2D(1, 1, activation="hard_sigmoid")(x), 2))


class Block(keras.Layer):
    def build(self, shape):
        self.positions, self.dense = self.add_weight(shape=(4, 3)), L.Dense(3)
        self.supports_masking = True

    def call(self, x):
        return self.dense(x + self.positions[: keras.ops.shape(x)[1]])


def task():
    """An opened block with a mask, in a model that looks like one of KerasHub's tasks."""
    x = keras.Input((4, 3))
    model = keras.Model(x, L.GlobalAveragePooling1D()(Block()(L.Masking()(x))))
    model.preprocessor, model.preprocess_samples = L.Rescaling(0.5), None
    return model


def tokens():
    """One channel is far wider than the others, and no layer before it can take SmoothQuant's factors."""
    x, dense, skew = keras.Input((4, 40)), L.Dense(8), np.float32([50] + [1] * 39)
    model = keras.Model(x, L.Dense(3)(dense(keras.ops.sin(x) * skew)))
    dense.kernel.assign(dense.kernel / skew[:, None] / 4)
    return as_if_trained(model)


class Penalized(keras.Layer):
    def build(self, shape):
        self.dense = L.Dense(3)

    def call(self, x):
        y = self.dense(x)
        self.add_loss(keras.ops.mean(keras.ops.square(y)))
        return y


def losses():
    return keras.Sequential([keras.Input((4,)), Penalized(), L.Dense(2)])


def tied():
    ids, table = keras.Input((5,), dtype="int32"), L.ReversibleEmbedding(12, 8)
    return as_if_trained(keras.Model(ids, table(L.LayerNormalization()(table(ids)), reverse=True)))


MODELS = {
    "losses.keras": (losses, "int8"),
    "dynamic.keras": (tokens, "int8-dynamic"),
    "groups.h5": (tokens, "int4-groups"),
    "cell.keras": (recurrent, "tflite-micro"),
    "task.keras": (task, "int8"),
    "tied.h5": (tied, "int8-dynamic"),
    "int8.h5": (small_cnn, "int8"),
    "w4a4.keras": (small_cnn, RECIPE),
    "attention.keras": (attention, "int8"),
    "pixels.h5": (pixels, "int8"),
    "fp8.h5": (recurrent, "fp8"),
    "ryzen-ai.keras": (npu, "ryzen-ai"),
    "keras2.keras": (keras2, "int8"),
}

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"version{FORMAT_VERSION}")
    folder.mkdir()
    keras.utils.set_random_seed(0)
    arrays = {}
    for name, (build, recipe) in MODELS.items():
        model = build()
        inputs = normal(32, *model.input_shape[1:])
        inputs = (abs(inputs) * 50).astype("uint8") if build is pixels else inputs
        inputs = (abs(inputs) * 50).astype("int32") % 12 if build is tied else inputs
        quantized = tfquant.quantize(model, inputs, recipe)
        quantized.save(folder / name)
        arrays |= {f"{name} inputs": inputs[:4], f"{name} outputs": quantized(inputs[:4])}
    np.savez_compressed(folder / "outputs.npz", **arrays)
    RECIPE.save(folder / "recipe.json")
    presets = {name: json.loads(Recipe.preset(name).to_json()) for name in PRESETS}
    (folder / "presets.json").write_text(json.dumps(presets))

"""Causal models as people write them by hand."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

WORDS, WIDTH = 40, 32


class Positions(keras.Layer):
    def build(self, shape):
        self.table = self.add_weight(name="table", shape=(64, WIDTH))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


class OneHead(keras.Layer):
    """No axis for heads, the queries, keys and values from one product, and a mask from a triangle."""

    def build(self, shape):
        self.project = L.Dense(3 * WIDTH)

    def call(self, x):
        queries, keys, values = ops.split(self.project(x), 3, -1)
        scores = ops.matmul(queries, ops.transpose(keys, (0, 2, 1))) / 4
        length = ops.shape(x)[1]
        is_visible = ops.arange(length)[:, None] >= ops.arange(length)
        return ops.matmul(ops.softmax(ops.where(is_visible, scores, -1e9)), values)


class TiedHead(keras.Layer):
    def __init__(self, table, **kwargs):
        super().__init__(**kwargs)
        self.table = table

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.table.embeddings))


def attend(x):
    return L.MultiHeadAttention(2, 16)(x, x, use_causal_mask=True)


def decoder(mix=attend, length=None, tied=False, **options):
    keras.utils.set_random_seed(0)
    ids, table = keras.Input((length,), dtype="int32", name="ids"), L.Embedding(WORDS, WIDTH, name="words", **options)
    x = table(ids) if options.get("mask_zero") else Positions()(table(ids))
    for _ in range(2):
        x = L.LayerNormalization()(x + mix(x))
    model = keras.Model(ids, (TiedHead(table, name="head") if tied else L.Dense(WORDS, name="head"))(x), name="decoder")
    random = np.random.default_rng(0)
    for variable in (variable for variable in model.weights if variable.ndim > 1):
        variable.assign(random.normal(0, 0.3, variable.shape))
    return model


def tokens(count=16, length=12):
    return np.random.default_rng(0).integers(1, WORDS, (count, length), "int32")

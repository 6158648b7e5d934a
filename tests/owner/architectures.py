"""Odd models, each with its data, whose names and parts the quantized model must keep."""

import keras
import numpy as np
from keras import layers as L
from keras import ops

from tests.models import normal


def stack(*layers, shape, name=None):
    return keras.Sequential([keras.Input(shape), *layers], name=name)


def folded_and_fused():
    block = [L.Conv2D(6, 3), L.BatchNormalization(), L.ReLU(), L.DepthwiseConv2D(2), L.BatchNormalization(scale=False)]
    return stack(*block, L.ReLU(6), L.GlobalAveragePooling2D(), L.Dense(3, "softmax"), shape=(6, 6, 2))


def equalized():
    model = stack(L.Dense(8, "relu"), L.Dropout(0.1), L.Dense(8), L.ReLU(), L.Dense(2), shape=(4,))
    skew = np.float32([9] + [1] * 7)
    model.layers[0].kernel.assign(model.layers[0].kernel * skew)
    model.layers[2].kernel.assign(model.layers[2].kernel / skew[:, None])
    return model


def split():
    layers = [L.Rescaling(6, 1), L.SeparableConv2D(4, 2, activation="swish"), L.AveragePooling2D(3)]
    return stack(*layers, L.Flatten(), L.BatchNormalization(), L.Dense(2), shape=(4, 4, 3))


def attention():
    x = keras.Input((5, 8))
    y = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 3)(x, x)]))
    return keras.Model(x, L.EinsumDense("abc,cde->abde", (5, 2, 3), bias_axes="de")(y))


def nested_twice():
    inner = stack(L.Dense(6, name="same"), L.BatchNormalization(), shape=(6,), name="inner")
    middle = stack(L.Dense(6, "relu", name="same"), inner, L.ReLU(), shape=(4,), name="middle")
    return stack(middle, L.Dense(2, name="same"), shape=(4,))


def frozen_base():
    base = stack(L.Conv1D(4, 2), L.BatchNormalization(), L.ReLU(), shape=(5, 3), name="base")
    base.trainable = False
    x = keras.Input((5, 3))
    return keras.Model(x, L.Dense(2)(L.GlobalMaxPooling1D()(base(x, training=False))))


def siamese():
    tower, pair = (
        stack(L.Dense(6, "tanh"), L.Dense(3), shape=(4,), name="tower"),
        [keras.Input((4,)), keras.Input((4,))],
    )
    return keras.Model(pair, L.Dense(1)(L.Subtract()([tower(pair[0]), tower(pair[1])])))


def dicts():
    inputs = {name: keras.Input((3,), name=name) for name in "ab"}
    joined = L.Concatenate()([L.Dense(2)(inputs["a"]), L.Dense(2)(inputs["b"])])
    inner = keras.Model(inputs, {"sum": L.Dense(2)(joined), "all": joined}, name="inner")
    outer = {name: keras.Input((3,), name=name) for name in "ab"}
    results = inner(outer)
    return keras.Model(outer, [L.Average()([results["sum"], L.Dense(2)(results["all"])]), results["sum"]])


def recurrent():
    layers = [L.Bidirectional(L.GRU(3, return_sequences=True)), L.TimeDistributed(L.Dense(4, "relu")), L.LSTM(3)]
    return stack(*layers, shape=(4, 3))


class Residual(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(6,), initializer="ones", name="gain")
        self.first, self.norm = L.Dense(6, "relu"), L.LayerNormalization()

    def call(self, x):
        return self.norm(x + self.first(x) * self.gain)


def custom_block():
    return stack(L.Dense(6), Residual(), L.Dense(2), shape=(4,))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = stack(L.Dense(6, "relu"), shape=(4,), name="encoder")
        self.heads = [L.Dense(2), L.Dense(2, "tanh")]

    def call(self, x):
        code = self.encoder(x)
        return self.heads[0](code) * ops.square(self.heads[1](code))


def subclassed():
    model = Subclassed()
    model(normal(1, 4))
    return model


def operations():
    x = keras.Input((6,))
    y = L.Lambda(ops.abs)(L.Dense(6)(x)[:, :4] * 2)
    return keras.Model(x, L.Activation("sigmoid")(L.Dense(2)(L.PReLU()(y))))


ARCHITECTURES = [folded_and_fused, equalized, split, attention, nested_twice, frozen_base, siamese, dicts, recurrent]
ARCHITECTURES += [custom_block, subclassed, operations]


def data_for(model):
    specs = model.input if hasattr(model, "_inputs_struct") else model.inputs[0] if hasattr(model, "inputs") else None
    seeds = iter(range(9))
    return keras.tree.map_structure(
        lambda x: normal(128, *x.shape[1:], seed=next(seeds)), keras.Input((4,)) if specs is None else specs
    )

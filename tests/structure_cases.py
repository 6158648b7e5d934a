"""One small model, with data, for each way of putting a Keras model together."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from tests.models import normal, small_cnn

serializable = keras.saving.register_keras_serializable("tests")


@serializable
class TiedDecoder(keras.Layer):
    def __init__(self, encoder, **kwargs):
        super().__init__(**kwargs)
        self.encoder = encoder

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.encoder.kernel))

    def get_config(self):
        return {**super().get_config(), "encoder": keras.saving.serialize_keras_object(self.encoder)}

    @classmethod
    def from_config(cls, config):
        return cls(keras.layers.deserialize(config.pop("encoder")), **config)


@serializable
class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="random_normal")

    def call(self, x):
        return x * (1 + self.gain)


class Block(keras.Layer):
    """Takes an argument that has no config, as blocks often do."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm, self.dropout = inner, L.BatchNormalization(), L.Dropout(0.5)

    def call(self, x, training=None):
        return x + self.dropout(keras.ops.relu(self.norm(self.inner(x), training=training)), training=training)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(L.Dense(6)), L.Dense(3)

    def call(self, x, training=None):
        return self.head(self.block(x, training=training))


@serializable
class RawTensorFlow(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = L.Dense(6, name="first"), L.Dense(3, name="second")

    def call(self, x):
        return self.second(tf.nn.relu(self.first(x)))


def tokens(*shape):
    ids = np.random.default_rng(0).integers(1, 20, shape)
    ids[::2, -2:] = 0
    return ids.astype("int32")


def called(model, data):
    model(data)
    return model, data


def sequential():
    return keras.Sequential([keras.Input((6,)), L.Dense(8, "relu"), L.Dense(3, "softmax")]), normal(16, 6)


def nested():
    inner = keras.Sequential([keras.Input((8, 8, 1)), small_cnn(), L.Dense(5, name="classifier")], name="base")
    image = keras.Input((8, 8, 1))
    return keras.Model(image, L.Dense(3, name="conv1")(inner(image, training=False))), normal(16, 8, 8, 1)


def shared_layers():
    left, right = keras.Input((6,), name="left"), keras.Input((6,), name="right")
    tower = keras.Sequential([keras.Input((6,)), L.Dense(6, name="shared"), L.BatchNormalization(), L.ReLU()])
    y = L.Dense(2)(L.Concatenate()([tower(left), tower(right)]))
    return keras.Model([left, right], y), [normal(16, 6), 2 * normal(16, 6, seed=1)]


def tied_weights():
    x, encoder = keras.Input((6,)), L.Dense(4, name="encoder")
    return keras.Model(x, TiedDecoder(encoder, name="decoder")(encoder(x))), normal(16, 6)


def lists():
    z, a = keras.Input((6,), name="z"), keras.Input((4,), name="a")
    joined = L.Concatenate(name="joined")([L.Dense(3)(z), L.Dense(3)(a)])
    outputs = [L.Dense(2, "sigmoid", name="y")(joined), L.Dense(5, name="b")(joined), joined]
    return keras.Model([z, a], outputs), [normal(16, 6), normal(16, 4)]


def dicts():
    inputs = {"z": keras.Input((6,), name="z"), "a": keras.Input((4,), name="a")}
    x = L.Add()([L.Dense(3)(inputs["z"]), L.Dense(3)(inputs["a"])])
    return keras.Model(inputs, {"y": L.Dense(2)(x), "b": L.Dense(5)(x)}), {"z": normal(16, 6), "a": normal(16, 4)}


def masked_recurrent():
    ids = keras.Input((None,), dtype="int32")
    x = L.Dense(4, "relu")(L.Embedding(20, 4, mask_zero=True)(ids))
    return keras.Model(ids, L.Dense(3)(L.LSTM(4)(x))), tokens(16, 7)


def masked_attention():
    ids = keras.Input((None,), dtype="int32")
    # Values far above the norm's epsilon, which OpenVINO drops after a sum.
    x = L.Embedding(20, 4, mask_zero=True, embeddings_initializer=keras.initializers.RandomNormal(stddev=1))(ids)
    x = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 3)(x, x)]))
    return keras.Model(ids, L.Dense(3)(L.GlobalAveragePooling1D()(x))), tokens(16, 7)


def float_ids():
    model = keras.Sequential([keras.Input((7,)), L.Embedding(20, 4), L.Flatten(), L.Dense(3)])
    return model, tokens(16, 7).astype("float32")


def reversible_embedding():
    ids, table = keras.Input((7,), dtype="int32"), L.ReversibleEmbedding(20, 4)
    return keras.Model(ids, table(L.Dense(4)(table(ids)), reverse=True)), tokens(16, 7)


def recurrent_state():
    x = keras.Input((5, 3))
    _, *state = L.LSTM(4, return_state=True)(x)
    return keras.Model(x, L.Dense(2)(L.LSTM(4)(x, initial_state=state))), normal(16, 5, 3)


def unknown_size():
    image = keras.Input((None, None, 3))
    x = L.UpSampling2D()(L.MaxPooling2D()(L.Conv2D(4, 3, 2, "same", activation="relu")(image)))
    return keras.Model(image, L.Dense(3)(L.GlobalAveragePooling2D()(x))), normal(16, 12, 16, 3)


def fixed_batch():
    x = keras.Input((6,), batch_size=16)
    return keras.Model(x, L.Dense(3)(L.Dense(4)(x))), normal(16, 6)


def custom_layer():
    return keras.Sequential([keras.Input((6,)), L.Dense(4), Gain(name="gain"), L.Dense(3)]), normal(16, 6)


def subclassed():
    return called(Subclassed(), normal(16, 6))


def subclassed_opaque():
    return called(RawTensorFlow(name="raw"), normal(16, 6))


def branch_read_twice():
    """Three branches share a range, and only the middle one also feeds a layer with a bias."""
    x = keras.Input((6, 6, 3))
    branches = [L.Conv2D(4, 1)(x) for _ in range(3)]
    return keras.Model(x, [L.Conv2D(4, 1)(branches[1]), L.Concatenate()(branches)]), normal(16, 6, 6, 3)


def mixed_precision():
    policy = {"dtype": "mixed_float16"}
    layers = [L.Conv2D(4, 3, **policy), L.BatchNormalization(**policy), L.ReLU(**policy), L.Flatten(**policy)]
    return keras.Sequential([keras.Input((6, 6, 3)), *layers, L.Dense(3)]), normal(16, 6, 6, 3)


STRUCTURES = [
    *(sequential, nested, shared_layers, tied_weights, lists, dicts, masked_recurrent, masked_attention, float_ids),
    *(reversible_embedding, recurrent_state, unknown_size, fixed_batch, custom_layer, subclassed, subclassed_opaque),
    *(branch_read_twice, mixed_precision),
]

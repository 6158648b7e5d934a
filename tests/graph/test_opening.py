"""Hand-written transformer blocks open, and what comes out is made of stock and tfquant layers alone."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tests.structure_cases import tokens
from tfquant import Recipe, TfquantError, TfquantWarning
from tfquant._internals import all_layers
from tfquant.graph.replaying import to_model
from tfquant.layers.fragment import Fragment
from tfquant.passes import prepare


class Positions(keras.Layer):
    """The embedding of Keras's tutorials, which makes its mask itself."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.tokens, self.positions = L.Embedding(20, 16, **kwargs), L.Embedding(16, 16, **kwargs)

    def call(self, ids):
        return self.tokens(ids) + self.positions(ops.arange(ops.shape(ids)[-1]))

    def compute_mask(self, ids, mask=None):
        return ops.not_equal(ids, 0)


class Encoder(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = L.MultiHeadAttention(2, 8, dropout=0.1), L.LayerNormalization()
        self.mlp = keras.Sequential([L.Dense(32, "gelu"), L.Dense(16)])
        self.supports_masking = True

    def build(self, shape):
        self.attention.build(shape, shape)
        self.norm.build(shape)
        self.mlp.build(shape)

    def call(self, x, mask=None):
        x = self.norm(x + self.attention(x, x, attention_mask=ops.cast(mask[:, None, :], "int32")))
        return x + self.mlp(x)


class RmsNorm(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + 1e-3) * self.gain


class Decoder(keras.Layer):
    """Rotary positions, grouped queries, a causal mask and kernels of its own, partly in plain TensorFlow."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norm, self._self_query, self.pairs = RmsNorm(**kwargs), L.Dense(16, **kwargs), L.Dense(16, **kwargs)
        self.up = self.add_weight(name="up", shape=(16, 24), regularizer="l2")
        self.up_bias = self.add_weight(name="up_bias", shape=(24,))
        self.down = self.add_weight(name="down", shape=(16, 24))

    def rotate(self, x):
        angles = ops.outer(ops.arange(ops.shape(x)[1], dtype="float32"), np.float32([1, 0.1]))[:, None]
        (a, b), cos, sin = ops.split(x, 2, -1), ops.cast(ops.cos(angles), x.dtype), ops.cast(ops.sin(angles), x.dtype)
        return ops.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    def call(self, x):
        batch, length, _ = ops.shape(x)
        h = self.norm(x)
        query = self.rotate(ops.reshape(self._self_query(h), (batch, length, 4, 4)))
        key, value = ops.unstack(ops.reshape(self.pairs(h), (batch, length, 2, 2, 4)), axis=2)
        key = self.rotate(key)
        scores = tf.einsum("btkgh,bskh->bkgts", tf.reshape(query, (batch, length, 2, 2, 4)), key) / 2
        weights = tf.nn.softmax(ops.where(ops.arange(length)[:, None] >= ops.arange(length), scores, -1e4))
        x += ops.reshape(tf.einsum("bkgts,bskh->btkgh", weights, value), (batch, length, 16))
        h = ops.matmul(x, self.up) + self.up_bias
        h = 0.5 * h * (1 + ops.tanh(np.sqrt(2 / np.pi).item() * (h + 0.044715 * h**3)))
        return x + ops.matmul(h, ops.transpose(self.down))


class TiedHead(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.table.embeddings))


class Patches(keras.Layer):
    """A class token, a table of positions and a layer scale."""

    def build(self, shape):
        self.project = L.Conv2D(16, 4, 4)
        self.token = self.add_weight(name="token", shape=(1, 1, 16))
        self.positions = self.add_weight(name="positions", shape=(1, 5, 16))
        self.scale = self.add_weight(name="scale", shape=(16,))

    def call(self, images):
        x = ops.reshape(self.project(images), (ops.shape(images)[0], 4, 16)) * self.scale
        return ops.concatenate([ops.tile(self.token, (ops.shape(x)[0], 1, 1)), x], 1) + self.positions


class Experts(keras.Layer):
    def build(self, shape):
        self.router = L.Dense(3, "softmax")
        self.up = self.add_weight(name="up", shape=(3, 16, 8))
        self.down = self.add_weight(name="down", shape=(3, 8, 16))

    def call(self, x):
        rows = ops.reshape(x, (-1, 16))
        results = ops.einsum("eti,eih->eth", ops.relu(ops.einsum("th,ehi->eti", rows, self.up)), self.down)
        return ops.reshape(ops.sum(results * ops.transpose(self.router(rows))[..., None], 0), ops.shape(x))


def masked_encoder():
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, L.GlobalAveragePooling1D()(Encoder()(Positions()(ids)))), tokens(16, 7), 6


def tied_decoder(**policy):
    ids, table, block = keras.Input((None,), dtype="int32"), L.Embedding(20, 16, "normal", **policy), Decoder(**policy)
    return keras.Model(ids, TiedHead(table)(block(block(table(ids))))), tokens(16, 7), 5


def vision():
    x = Patches()(image := keras.Input((8, 8, 3)))
    return keras.Model(image, L.GroupQueryAttention(4, 4, 2)(x, x)), normal(16, 8, 8, 3), 5


def experts():
    return keras.Sequential([keras.Input((None, 16)), Experts()]), normal(16, 7, 16), 5


def nested_with_dicts():
    def inputs():
        return {"x": keras.Input((None, 16), name="x"), "gate": keras.Input((None, 1), name="gate")}

    inner, outer = inputs(), inputs()
    backbone = keras.Model(inner, L.Dense(4)(inner["x"]) * inner["gate"])
    return keras.Model(outer, backbone(outer)), {"x": normal(16, 7, 16), "gate": normal(16, 7, 1)}, 1


BLOCKS = [masked_encoder, tied_decoder, vision, experts, nested_with_dicts]


def kernels_of(quantized):
    wrappers = [layer for layer in quantized.operations if isinstance(layer, tfquant.QuantizeWrapper)]
    return [wrapper for wrapper in wrappers if type(wrapper.layer) in (L.Dense, L.Conv2D)]


@pytest.mark.parametrize("build", BLOCKS)
def test_the_opened_model_computes_the_same_at_any_length(build):
    model, data, _ = build()
    graph = prepare(as_if_trained(model), Recipe())
    assert graph.notes == []
    data = data if build is vision else keras.tree.map_structure(lambda x: x[:3, 2:], data)
    np.testing.assert_allclose(to_model(graph)(data), model(data), atol=1e-5)


@pytest.mark.parametrize("build", BLOCKS)
def test_every_product_gets_four_bits_and_the_file_needs_no_custom_class(build, tmp_path):
    model, data, products = build()
    quantized = tfquant.quantize(as_if_trained(model), data, Recipe(rules=[tfquant.Rule(weight="int4")]))
    assert [wrapper.weight_precision.format.bits for wrapper in kernels_of(quantized)] == [4] * products
    assert sqnr(model(data), quantized(data)) > 10
    for name in ("model.keras", "model.h5"):
        quantized.save(tmp_path / name)
        np.testing.assert_array_equal(tfquant.load(tmp_path / name)(data), quantized(data))


def test_a_blocks_own_weights_still_train():
    model, data, _ = vision()
    quantized = tfquant.quantize(model, data)
    owned = [v for layer in all_layers(quantized) if isinstance(layer, Fragment) for v in layer.weights]
    with tf.GradientTape() as tape:
        loss = ops.sum(ops.square(quantized(data, training=True)))
    assert [np.any(gradient) for gradient in tape.gradient(loss, owned)] == [True] * 3


def test_a_blocks_gelu_and_regularizer_are_kept():
    model, _, _ = tied_decoder()
    opened = to_model(prepare(model, Recipe()))
    assert [layer.operation.approximate for layer in opened.layers if getattr(layer, "kind", "") == "Gelu"] == [
        True
    ] * 2
    np.testing.assert_allclose(opened.losses, model.losses, rtol=1e-6)


@pytest.mark.slow
def test_a_block_in_mixed_precision_opens_and_exports(tmp_path):
    model, data, products = tied_decoder(dtype="mixed_float16")
    quantized = tfquant.quantize(model, data)
    assert len(kernels_of(quantized)) == products
    (gap,) = tfquant.export(quantized, tmp_path / "model.onnx", data).gaps.values()
    assert gap.sqnr > 35


class Rounded(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.dense = L.Dense(3)

    def call(self, x):
        return self.dense(tf.custom_gradient(lambda x: (tf.round(x), lambda dy: dy))(x))


class Counting(Rounded):
    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign(self.calls + 1)
        return self.dense(x)


class Noisy(Rounded):
    def call(self, x):
        return self.dense(x + tf.random.normal(tf.shape(x), stddev=1e-3))


@pytest.mark.parametrize(
    ("block", "reason"), [(Rounded, "custom gradient"), (Counting, "updates its weights"), (Noisy, "random numbers")]
)
def test_a_block_that_a_graph_would_change_stays_whole_and_follows_the_rules(block, reason):
    model = keras.Sequential([keras.Input((6,)), L.Dense(6), block(), L.Dense(2)])
    with pytest.warns(TfquantWarning, match=f"only the weights.*{reason}"):
        quantized = tfquant.quantize(model, normal(32, 6), "w4a8")
    assert quantized.get_layer("block").weight_precision.format.bits == 4


def test_a_stored_fragment_runs_only_arithmetic():
    spec = {"weights": [], "steps": [["ReadFile", {"filename": "notes.txt"}]], "outputs": [], "moved": 0}
    with pytest.raises(TfquantError, match="may not run ReadFile"):
        Fragment.from_config({"spec": json.dumps(spec)})


class Stacking(keras.Layer):
    """Collects its results as some encoders do, starting from none."""

    def __init__(self):
        super().__init__()
        self.dense, self.skip = L.Dense(4), L.Identity(dtype=keras.DTypePolicy("float32"))

    def call(self, x):
        return ops.reshape(ops.concatenate([ops.zeros((0, 4)), self.skip(self.dense(x))]), (ops.shape(x)[0], 4))


class Padder(keras.Layer):
    def call(self, x):
        return ops.pad(x, [[0, 0], [1, 1]])


class Backbone(keras.Model):
    def __init__(self):
        x = keras.Input((6,))
        super().__init__(x, Stacking()(Padder()(x)))


def test_a_model_that_makes_its_own_layers_loads_without_their_classes(tmp_path):
    model, x = Backbone(), normal(32, 6)
    tfquant.quantize(model, x).save(tmp_path / "model.keras")
    assert sqnr(model(x), tfquant.load(tmp_path / "model.keras")(x)) > 30


def test_a_block_whose_recording_computes_something_else_stays_whole():
    class TwoFaced(keras.Layer):
        def build(self, shape):
            self.gain, self.dense = self.add_weight(shape=(), initializer="ones"), keras.layers.Dense(3)

        def call(self, x):
            return self.dense(x * self.gain) * (2.0 if tf.executing_eagerly() else 1.0)

    model, x = keras.Sequential([keras.Input((4,)), TwoFaced()]), normal(32, 4)
    with pytest.warns(tfquant.TfquantWarning, match="its trace gave other outputs"):
        quantized = tfquant.quantize(model, x)
    assert sqnr(model(x), quantized(x)) > 30

"""Keras 2 models give the outputs that tf_keras gives, on other inputs than those of the built-in check."""

import json
import os
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers as L

import tfquant
from tfquant import TfquantError, TfquantWarning
from tfquant.loading import as_model, load
from tfquant.loading.keras2 import layers
from tfquant.loading.registered import TensorFlowFunction

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model", "ignore:.*does not support masking")
FORMATS = ["model.h5", "model.keras", "folder"]
slow = pytest.mark.slow


def randomized(model):
    random = np.random.default_rng(1)
    for weight in model.weights:
        if weight.dtype.is_floating:
            weight.assign(random.uniform(0.1 if "variance" in weight.name else -0.6, 0.6, weight.shape))
    for layer in model.layers:
        layer.finalize_state()
    return model


def sample(model):
    random = np.random.default_rng(2)

    def make(tensor):
        shape = [size or (5 if axis else 3) for axis, size in enumerate(tensor.shape)]
        if "tokens" in tensor.name:
            return (random.integers(1, 6, shape) * (np.arange(shape[1]) < 3)).astype(tensor.dtype.name)
        return random.normal(size=shape).astype("float32")

    return tf.nest.map_structure(make, model.input)


def assert_same(old, new, inputs=None):
    inputs = sample(old) if inputs is None else inputs
    assert isinstance(new, keras.Model)
    expected, actual = old(inputs, training=False), new(inputs, training=False)
    for want, got in zip(tf.nest.flatten(expected), tf.nest.flatten(actual), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


def save(model, path):
    model.save(str(path), **({} if path.suffix else {"save_traces": False}))
    return path


def branches(shape, *functions):
    x = tf_keras.Input(shape)
    return tf_keras.Model(x, [function(x) for function in functions])


def convolutions():
    return branches(
        (6, 6, 4),
        L.DepthwiseConv2D(3, depth_multiplier=2, activation="hard_sigmoid", name="block/depthwise"),
        L.SeparableConv2D(3, 3, activation="swish"),
        L.Conv2DTranspose(3, 3, strides=2, activation=tf.nn.relu6),
        L.SpatialDropout2D(0.5),
        L.LayerNormalization(axis=[1, 2, 3]),
        L.BatchNormalization(),
        L.Activation("hard_sigmoid"),
        L.LeakyReLU(0.1),
        L.ReLU(0.5, 0.1),
        tf_keras.Sequential([L.Conv2D(2, 1), tf_keras.Sequential([L.Flatten(), L.Dense(2)])]),
    )


def sequences():
    tokens, other = tf_keras.Input((None,), name="tokens"), tf_keras.Input((4, 3))
    x = L.Embedding(6, 4, mask_zero=True)(tokens)
    x, state = L.GRU(3, return_sequences=True, return_state=True, recurrent_activation="hard_sigmoid")(x)
    attended = L.MultiHeadAttention(2, 3)(other, other, use_causal_mask=True)
    major = L.SimpleRNN(2, time_major=True, return_sequences=True)(tf.transpose(other, [1, 0, 2]))
    outputs = [L.SimpleRNN(3)(x, initial_state=state), attended, tf.transpose(major, [1, 0, 2])]
    return tf_keras.Model([tokens, other], outputs)


def operations():
    return branches(
        (4, 4, 4),
        lambda x: L.Add(name="add")([x, 2 - x * [1.0, 2, 3, 4]]) + x / 3,
        lambda x: x[:, 1:, ::2, 0],
        lambda x: x[:, None, -1],
        lambda x: tf.concat(tf.split(x, [1, -1], axis=-1)[::-1], 3),
        lambda x: tf.reduce_mean(tf.nn.relu6(x), [1, 2], keepdims=True),
        lambda x: tf.reshape(x, [tf.shape(x)[0], 16, 4]),
        lambda x: tf.matmul(x, x, transpose_b=True),
        lambda x: tf.nn.space_to_depth(x, 2),
    )


def more_operations():
    return branches(
        (4, 4, 4),
        *(tf.abs, tf.exp, tf.tanh, tf.sigmoid, tf.square, tf.nn.softmax, tf.nn.gelu, tf.nn.silu, tf.nn.leaky_relu),
        *(tf.round, tf.math.erf, tf.nn.elu, tf.nn.log_softmax, tf.stop_gradient, tf.identity, tf.zeros_like),
        lambda x: -(x**2),
        lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"),
        lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=2),
        lambda x: tf.squeeze(tf.expand_dims(x, 1), 1),
        lambda x: tf.stack(tf.unstack(x, axis=1), 2),
        lambda x: tf.where(x > 0, x, tf.cast(x < -1, tf.float32)),
        lambda x: tf.clip_by_value(x, -0.5, 1),
        lambda x: tf.tile(x, [1, 2, 1, 1]),
        lambda x: x @ np.ones((4, 2), "float32"),
        lambda x: tf.image.resize(x, (6, 6)),
        lambda x: tf.gather(x, [3, 0], axis=2),
        lambda x: tf.nn.top_k(x, 2)[0],
        lambda x: tf.argmax(x, -1),
        lambda x: tf.math.l2_normalize(x, -1),
        lambda x: x[: tf.shape(x)[0] - 1],
        lambda x: tf.reshape(x, [tf.shape(x)[0], -1]),
    )


def more_layers():
    return branches(
        (4, 4, 4),
        *(L.PReLU(shared_axes=[1, 2]), L.ELU(), L.ThresholdedReLU(0.3), L.Softmax(axis=[1, 2]), L.Dropout(0.5)),
        *(L.GroupNormalization(2), L.UnitNormalization(), L.Normalization(), L.Rescaling(2.0, 1.0), L.Resizing(6, 6)),
        L.Normalization(mean=[1.0, 2, 3, 4], variance=[1.0, 2, 3, 4]),
        *(L.ZeroPadding2D(((1, 0), (0, 2))), L.Cropping2D(1), L.UpSampling2D(interpolation="bilinear")),
        *(L.MaxPooling2D(), L.AveragePooling2D(3, padding="same"), L.GlobalMaxPooling2D(), L.Permute((2, 1, 3))),
        *(L.Reshape((-1, 2)), L.GaussianNoise(1.0), L.RandomFlip(), L.RandomRotation(0.1), L.CenterCrop(2, 2)),
        L.Conv2D(4, 3, groups=2, dilation_rate=2, padding="same", activation=L.LeakyReLU(0.1)),
        L.EinsumDense("abcd,de->abce", (4, 4, 3), bias_axes="e", activation="gelu"),
        L.TimeDistributed(L.Conv1D(2, 2, padding="causal")),
        L.TimeDistributed(tf_keras.Sequential([L.Flatten(), L.Dense(2)])),
        L.TimeDistributed(L.LSTM(2)),
        L.ConvLSTM1D(2, 2),
        lambda x: L.Concatenate(1)([x, L.Multiply()([x, x])]),
    )


def more_sequences():
    return branches(
        (None, 3),
        lambda x: L.Bidirectional(L.LSTM(2, recurrent_activation="hard_sigmoid"))(L.Masking()(x)),
        L.Bidirectional(L.GRU(2, reset_after=False, return_sequences=True), merge_mode=None),
        L.Bidirectional(L.RNN(L.GRUCell(2))),
        L.RNN([L.LSTMCell(2), L.GRUCell(3)]),
        L.LSTM(2, go_backwards=True, return_state=True),
        lambda x: L.Attention(use_scale=True)([x, x]),
        lambda x: L.AdditiveAttention()([x, x]),
        *(L.SeparableConv1D(2, 2), L.DepthwiseConv1D(2), L.Conv1DTranspose(2, 2), L.SpatialDropout1D(0.5)),
    )


def masked_attention():
    tokens = tf_keras.Input((5,), dtype="int32", name="tokens")
    x = tf_keras.Sequential([L.Embedding(6, 4, mask_zero=True), L.Dense(4)])(tokens)
    x = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)]))
    return tf_keras.Model(tokens, tf_keras.Sequential([L.GlobalAveragePooling1D(), L.Dense(2)])(x))


def flat_masks():
    tokens, extra = tf_keras.Input((5,), dtype="int32", name="tokens"), tf_keras.Input((5, 4))
    x = L.Add()([L.Embedding(6, 4, mask_zero=True)(tokens), extra])
    x = L.Concatenate()([x, L.MultiHeadAttention(2, 2)(x, x)])
    x = L.TimeDistributed(L.Dense(3))(L.Bidirectional(L.SimpleRNN(2, return_sequences=True))(x))
    return tf_keras.Model([tokens, extra], L.GlobalAveragePooling1D()(L.Attention()([x, L.BatchNormalization()(x)])))


QUICK = [convolutions, sequences, operations, flat_masks]
SLOW = [more_operations, more_layers, more_sequences, masked_attention]


@pytest.mark.parametrize(
    ("build", "name"),
    [
        pytest.param(build, name, marks=[] if build in QUICK and name == "model.h5" else [slow])
        for build in QUICK + SLOW
        for name in FORMATS
    ],
)
def test_loads_with_the_same_outputs_and_survives_saving(build, name, tmp_path):
    old = randomized(build())
    new = load(save(old, tmp_path / name))
    assert_same(old, new)
    for again in {"model.h5": ["again.h5"], "model.keras": ["again.keras"], "folder": []}[name]:
        new.save(tmp_path / again)
        assert_same(old, load(tmp_path / again))


@pytest.mark.parametrize("name", ["model.keras", "folder", "Modèle ancien.HDF5", "Modèle.KERAS"])
def test_formats_and_names(name, tmp_path):
    old = randomized(branches((3,), lambda x: L.Dense(2, "hard_sigmoid")(x) * 2))
    old.compile("adam", lambda truth, guess: guess)
    kind = {".HDF5": "model.h5", ".KERAS": "model.keras"}.get((tmp_path / name).suffix, name)
    if kind == "model.keras":
        old.compile("adam", "mse")
    new = load(save(old, tmp_path / kind).rename(tmp_path / name))
    new.save(tmp_path / "again.keras")
    assert_same(old, keras.saving.load_model(tmp_path / "again.keras"))


def test_operations_become_keras_ops_where_there_is_one():
    # tf_keras cannot save, or cannot load again, an ellipsis or an einsum.
    old = branches((4, 4, 4), operations(), lambda x: tf.einsum("bijk,bilk->bijl", x, x)[..., None, -1])
    outer = as_model(old)
    assert_same(old, outer)
    (new,) = outer.layers[1:]
    functions = [op.function for op in new.operations if isinstance(op, TensorFlowFunction)]
    assert functions == ["tf.nn.space_to_depth"]


def test_structure_and_training_settings_are_kept():
    shared = L.Dense(
        3,
        name="tower/shared",
        kernel_regularizer=tf_keras.regularizers.L2(0.5),
        kernel_constraint=tf_keras.constraints.MaxNorm(0.25),
    )
    inner = tf_keras.Sequential([L.Input((3,)), shared, L.Dropout(0.5), L.Dense(2, name="head")], name="inner")
    inner.get_layer("head").trainable = False
    b, a = tf_keras.Input((3,), name="b"), tf_keras.Input((3,), name="a")
    old = tf_keras.Model([b, a], {"z": inner(a), "y": shared(b) + 1}, name="outer")
    new = as_model(randomized(old))
    assert_same(old, new)
    assert (new.name, [x.name for x in new.inputs], new.output_names) == ("outer", ["b", "a"], old.output_names)
    assert set(new.output) == {"z", "y"}
    twin = new.get_layer("tower_shared")
    assert new.get_layer("inner").get_layer("tower_shared") is twin
    assert [w.shape for w in new.trainable_weights] == [(3, 3), (3,)]
    assert twin.kernel.constraint.max_value == 0.25
    np.testing.assert_allclose(sum(new.losses), sum(old.losses), rtol=1e-6)
    batch = [np.ones((32, 3), "float32")] * 2
    assert not np.allclose(new(batch, training=True)["z"], new(batch)["z"])


def test_activity_regularizers_cost_the_same():
    regularizer = tf_keras.regularizers.L1(0.5)
    old = branches((3,), L.Dense(2, activity_regularizer=regularizer), L.ActivityRegularization(l2=0.1))
    new = as_model(old)
    assert_same(old, new)
    np.testing.assert_allclose(sum(new.losses), sum(old.losses), rtol=1e-5)


@pytest.mark.parametrize("form", ["once", "deeper", "also_unmasked", "goes_on"])
def test_masks_reach_stacked_recurrent_layers_in_a_nested_model(form, tmp_path):
    tokens = tf_keras.Input((5,), name="tokens")
    cells = [L.SimpleRNN(2, return_sequences=True), L.SimpleRNN(2, return_sequences=form == "goes_on")]
    stack = tf_keras.Sequential(cells, name="stack")
    stack = tf_keras.Sequential([L.Dense(2), stack], name="outer") if form == "deeper" else stack
    y = stack(L.Embedding(6, 2, mask_zero=True)(tokens))
    y = L.Add()([stack(L.Embedding(6, 2)(tokens)), y]) if form == "also_unmasked" else y
    old = randomized(tf_keras.Model(tokens, L.GRU(2)(y) if form == "goes_on" else y))
    padded = np.float32([[1, 2, 0, 0, 0], [3, 0, 4, 5, 0]])
    new = as_model(old)
    assert new.get_layer(stack.name).layers

    for each in new, tfquant.quantize(new, padded, tfquant.Recipe([tfquant.Rule(weight="int16")])):
        each.save(tmp_path / "saved.keras")
        np.testing.assert_allclose(tfquant.load(tmp_path / "saved.keras")(padded), old(padded), atol=1e-3)


def test_frozen_layers_stay_frozen():
    frozen = [L.MultiHeadAttention(1, 2), L.Bidirectional(L.SimpleRNN(2)), L.TimeDistributed(L.Dense(2))]
    old = branches((3, 2), lambda x: frozen[0](x, x), *frozen[1:], L.BatchNormalization(trainable=False), L.Dense(5))
    for layer in frozen:
        layer.trainable = False
    assert [weight.shape for weight in as_model(old).trainable_weights] == [(2, 5), (5,)]


@slow
def test_mixed_precision():
    old = branches((4,), lambda x: L.Dense(2, dtype="float32")(L.Dense(8, dtype="mixed_float16", name="half")(x)))
    assert as_model(old).get_layer("half").dtype_policy.name == "mixed_float16"


@slow
@pytest.mark.parametrize("family", ["MobileNetV3Small", "EfficientNetB0"])
def test_applications(family, tmp_path):
    old = getattr(tf_keras.applications, family)(input_shape=(32, 32, 3), weights=None, include_top=False)
    new = load(save(old, tmp_path / "model.h5"))
    assert not [layer for layer in new.layers if isinstance(layer, TensorFlowFunction)]
    expected = old(sample(old))  # tiny, as the model is untrained
    np.testing.assert_allclose(new(sample(old)), expected, atol=1e-4 * np.abs(expected).max())


def test_a_live_stateful_model_keeps_its_state():
    old = tf_keras.Sequential([L.SimpleRNN(2, stateful=True, batch_input_shape=(1, 3, 2))])
    old(np.ones((1, 3, 2)))
    before = old.layers[0].states[0].numpy()
    new = as_model(old)
    np.testing.assert_array_equal(old.layers[0].states[0], before)
    old.reset_states()
    assert_same(old, new)


def test_a_wrong_conversion_names_the_first_layer_that_differs(monkeypatch):
    monkeypatch.setattr(layers, "hard_sigmoid_v2", keras.activations.hard_sigmoid)
    inner = tf_keras.Sequential([L.Dense(3), L.Activation("hard_sigmoid", name="gate"), L.Dense(2)])
    with pytest.raises(TfquantError, match="first at layer 'gate'"):
        as_model(randomized(branches((3,), lambda x: inner(L.Dense(3)(x)))))


def test_what_cannot_be_kept_or_checked_is_reported():
    old = branches((30,), lambda x: L.Dropout(0.5)(x, training=True))
    old.add_loss(tf.reduce_sum(old.output))
    with pytest.warns(TfquantWarning) as caught:
        as_model(old)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "add_loss" in messages and "outputs are random" in messages
    with pytest.raises(TfquantError, match=r"'local'.*no such layer"):
        as_model(branches((4, 2), L.LocallyConnected1D(2, 2, name="local")))


def test_tensorflow_op_layers_of_old_files(tmp_path):
    def op(name, inputs, constants, **attributes):
        slots = [f"in{index}" for index in range(len(inputs) + len(constants))]
        node = {"name": name, "op": name, "input": slots, "attr": {"T": {"type": "DT_FLOAT"}, **attributes}}
        return {
            "class_name": "TensorFlowOpLayer",
            "name": f"tf_op_layer_{name}",
            "config": {"name": name, "trainable": True, "dtype": "float32", "node_def": node, "constants": constants},
            "inbound_nodes": [[[source if source == "x" else f"tf_op_layer_{source}", 0, 0, {}] for source in inputs]],
        }

    start = {"class_name": "InputLayer", "name": "x", "config": {"batch_input_shape": [None, 4], "name": "x"}}
    masks = {"begin_mask": {"i": "1"}, "end_mask": {"i": "3"}, "Index": {"type": "DT_INT32"}}
    graph = [
        {**start, "inbound_nodes": []},
        op("Mul", ["x"], {"0": 3.0}),
        op("StridedSlice", ["Mul"], {"1": [0, 1], "2": [0, 0], "3": [1, 1]}, **masks),
        op("ConcatV2", ["x", "StridedSlice"], {"2": 1}, N={"i": "2"}),
        op("Cumsum", ["ConcatV2"], {"1": 1}, reverse={"b": True}),
    ]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["tf_op_layer_Cumsum", 0, 0]]}
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["keras_version"] = np.bytes_("2.4.0")
        file.attrs["model_config"] = json.dumps(
            {"class_name": "Model", "config": {"name": "m", "layers": graph, **ends}}
        )
        file.create_group("model_weights").attrs["layer_names"] = []
    new = load(tmp_path / "old.h5")
    np.testing.assert_allclose(new(np.array([[1.0, 2, 3, 4]])), [[37, 36, 34, 31, 27, 21, 12]])
    assert [layer.function for layer in new.layers[1:]] == ["tf.raw_ops.Cumsum"]


def scale_class(framework):
    class Scale(framework.layers.Layer):
        def __init__(self, power=1, **kwargs):
            super().__init__(**kwargs)
            self.power = power
            self.inner = framework.layers.Dense(3)

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=(3,))

        def call(self, x):
            return self.inner(x) * self.gain**self.power

        def get_config(self):
            return {**super().get_config(), "power": self.power}

    return Scale


@pytest.mark.parametrize("name", FORMATS)
def test_a_custom_layer_given_as_a_keras3_class(name, tmp_path):
    old = randomized(tf_keras.Sequential([scale_class(tf_keras)(2, input_shape=(4,)), L.Dense(2)]))
    path = save(old, tmp_path / name)
    new = load(path, {"Scale": scale_class(keras)})
    assert_same(old, new)
    assert len(new.trainable_weights) == 5
    with pytest.raises(TfquantError, match="Write Scale for Keras 3"):
        load(path, {"Scale": scale_class(tf_keras)})


class Block(L.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.dropout = L.Dense(4), L.Dropout(0.5)

    def call(self, x, training=None):
        return x + self.dropout(tf.nn.relu(self.dense(x)), training=training)


class Network(tf_keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.block, self.head = Block(), L.Dense(2)

    def call(self, x):
        return self.head(self.block(x))


@pytest.mark.parametrize("name", [None, "model.keras", "folder"])
def test_subclassed_models_and_composite_layers_are_traced(name, tmp_path):
    old, inputs = Network(), np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
    old(inputs)
    randomized(old)
    with pytest.warns(TfquantWarning, match="was rebuilt"):
        new = load(save(old, tmp_path / name), {"Network": Network}) if name else as_model(old)
    assert_same(old, new, inputs)
    assert not np.allclose(new(inputs, training=True), new(inputs))


def test_a_model_that_was_never_called_is_refused():
    with pytest.raises(TfquantError, match="Call it on a batch"):
        as_model(Network())


def test_missing_custom_objects_are_listed_at_once(tmp_path):
    def wobble(x):
        return x

    old = branches((4,), scale_class(tf_keras)(), tf_keras.Sequential([Block()]), L.Dense(2, wobble))
    with pytest.raises(TfquantError, match=r"Scale, Block, wobble.*custom_objects"):
        load(save(old, tmp_path / "model.h5"))


@slow
def test_text_models():
    old = tf_keras.Sequential(
        [L.Input((1,), dtype="string"), L.TextVectorization(vocabulary=["a", "b"]), L.Embedding(4, 2)]
    )
    assert_same(old, as_model(old), tf.constant([["b a c"]]))


@slow
def test_keras2_is_imported_only_when_needed_and_leaves_keras3_in_place(tmp_path):
    old = save(branches((3,), L.Dense(2, "hard_sigmoid")), tmp_path / "old.h5")
    load(old).save(tmp_path / "new.h5")
    script = """
import os, sys, tensorflow as tf
from tfquant.loading import load
load("new.h5")
assert "tf_keras" not in sys.modules
load("old.h5")
assert "TF_USE_LEGACY_KERAS" not in os.environ and tf.keras.__version__.startswith("3")
"""
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)

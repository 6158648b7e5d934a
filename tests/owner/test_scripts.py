"""Scripts in the usual Keras style, which change only by the `quantize` line."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

import tfquant
from tests.models import as_if_trained, normal, run_onnx, sqnr
from tests.owner.architectures import stack
from tfquant import TfquantError, TfquantWarning

X = np.tanh(normal(256, 2) @ normal(2, 8, seed=1))


class Sampling(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, inputs):
        mean, log_variance = inputs
        return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)


class VAE(keras.Model):
    def __init__(self, beta=0.01, **options):
        super().__init__(**options)
        hidden = L.Dense(16, "relu")(x := keras.Input((8,)))
        self.encoder = keras.Model(x, [L.Dense(2)(hidden), L.Dense(2)(hidden)], name="encoder")
        self.decoder = stack(L.Dense(16, "relu"), L.Dense(8), shape=(2,), name="decoder")
        self.sampling, self.beta, self.tracker = Sampling(), beta, keras.metrics.Mean(name="total")

    @property
    def metrics(self):
        return [self.tracker]

    def call(self, x):
        return self.decoder(self.encoder(x)[0])

    def train_step(self, x):
        with tf.GradientTape() as tape:
            mean, log_variance = self.encoder(x, training=True)
            error = ops.mean(ops.square(self.decoder(self.sampling([mean, log_variance]), training=True) - x))
            total = error + self.beta * ops.mean(ops.square(mean) + ops.exp(log_variance) - log_variance)
        self.optimizer.apply(tape.gradient(total, self.trainable_weights), self.trainable_weights)
        self.tracker.update_state(total)
        return {"total": self.tracker.result()}


def test_a_vae_trains_by_its_own_step_and_its_file_opens_with_or_without_the_class(tmp_path):
    vae = VAE(beta=0.02)
    vae.compile(keras.optimizers.Adam(0.02))
    vae.fit(X, epochs=3, verbose=0)
    vae = tfquant.quantize(vae, X)
    totals = vae.fit(X, epochs=12, verbose=0).history["total"]
    assert totals[-1] < 0.7 * totals[0] and isinstance(vae, VAE)

    vae.save(tmp_path / "vae.keras")
    bare = tfquant.load(tmp_path / "vae.keras")
    np.testing.assert_array_equal(bare.decoder(bare.encoder(X)[0]), vae(X))
    assert not tfquant.export(bare.decoder, tmp_path / "decoder.onnx").float_ops and not isinstance(bare, VAE)
    whole = tfquant.load(tmp_path / "vae.keras", {"VAE": VAE, "Sampling": Sampling})
    assert whole.beta == 0.02 and whole.fit(X, verbose=0).history["total"][0] == pytest.approx(totals[-1], rel=0.3)


class GAN(keras.Model):
    def __init__(self, generator, discriminator):
        super().__init__()
        self.generator, self.discriminator, self.seeds = generator, discriminator, keras.random.SeedGenerator(0)

    def compile(self, for_generator, for_discriminator):
        super().compile()
        self.optimizers = {"generator": for_generator, "discriminator": for_discriminator}

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 3), seed=self.seeds)
        with tf.GradientTape(persistent=True) as tape:
            scores = [self.discriminator(x, training=True) for x in (real, self.generator(noise, training=True))]
            losses = {"discriminator": ops.mean(ops.softplus(-scores[0]) + ops.softplus(scores[1]))}
            losses["generator"] = ops.mean(ops.softplus(-scores[1]))
        for name, loss in losses.items():
            weights = getattr(self, name).trainable_weights
            self.optimizers[name].apply(tape.gradient(loss, weights), weights)
        return losses


def test_a_gan_learns_where_the_data_lies(tmp_path):
    real = normal(512, 2) / 2 + np.float32([3, -2])
    generator = stack(L.Dense(8, "relu"), L.Dense(2), shape=(3,), name="generator")
    gan = GAN(generator, stack(L.Dense(16, "relu"), L.Dense(1), shape=(2,), name="discriminator"))
    before = gan.get_weights()
    with pytest.warns(TfquantWarning, match="'generator' does not take this data"):
        quantized = tfquant.quantize(gan, iter(real))
    quantized.compile(keras.optimizers.Adam(2e-3, 0.5), keras.optimizers.Adam(1e-2, 0.5))
    quantized.fit(real, epochs=40, verbose=0)
    path = tfquant.export(quantized.generator, tmp_path / "generator.onnx", allow_float=False).path
    np.testing.assert_allclose(run_onnx(path, normal(256, 3))[0].mean(0), [3, -2], atol=0.6)
    assert all(map(np.array_equal, before, gan.get_weights()))
    with pytest.raises(TfquantError, match="Export one of the models that it holds"):
        tfquant.export(quantized, tmp_path / "gan.onnx")


class CTC(keras.Layer):
    def call(self, labels, probabilities):
        count = ops.shape(labels)[0]
        lengths = ops.full((count,), 2, "int32"), ops.full((count,), 6, "int32")
        self.add_loss(ops.mean(ops.ctc_loss(labels, ops.log(probabilities), *lengths)))
        return probabilities


def test_a_ctc_model_is_cut_at_its_softmax(tmp_path):
    labels = np.random.default_rng(0).integers(1, 4, (256, 2), "int32")
    frames = np.eye(4, dtype="float32")[np.pad(labels[..., None], [(0, 0), (0, 0), (1, 1)]).reshape(-1, 6)]
    inputs = [keras.Input((6, 4), name="frames"), keras.Input((2,), dtype="int32", name="labels")]
    probabilities = L.Dense(4, "softmax", name="characters")(L.Conv1D(8, 1, activation="relu")(inputs[0]))
    model = keras.Model(inputs, CTC()(inputs[1], probabilities))
    with pytest.warns(TfquantWarning, match="ctc: stays float"):
        model = tfquant.quantize(model, [frames, labels])
    model.compile(keras.optimizers.Adam(0.05))
    model.fit({"frames": frames, "labels": labels}, epochs=8, verbose=0)

    reader = keras.Model(model.get_layer("frames").output, model.get_layer("characters").output)
    (found,) = run_onnx(tfquant.export(reader, tmp_path / "reader.onnx", frames).path, frames)
    np.testing.assert_array_equal(found.argmax(-1)[:, [1, 4]], labels)


def test_a_stateful_forecaster_resets_its_state():
    wave = np.sin(np.arange(65, dtype="float32") / 3)[:, None, None]
    model = keras.Sequential([keras.Input((1, 1), batch_size=1), L.LSTM(8, stateful=True, name="lstm"), L.Dense(1)])
    model = tfquant.quantize(model, wave[:-1])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.02, 8 * 64)), "mse")
    for _ in range(8):
        model.fit(wave[:-1], wave[1:, 0], batch_size=1, shuffle=False, verbose=0)
        model.get_layer("lstm").reset_state()
    forecast = model.predict(wave[:-1], batch_size=1, verbose=0)
    assert model.get_layer("lstm").states[0].numpy().any() and sqnr(wave[1:, 0], forecast) > 12
    model.get_layer("lstm").reset_states()
    np.testing.assert_array_equal(model.predict(wave[:-1], batch_size=1, verbose=0), forecast)


def test_a_functional_subclass_keeps_its_steps_its_compile_arguments_and_what_only_training_uses(tmp_path):
    class Scorer(keras.Model):
        def __init__(self):
            super().__init__(x := keras.Input((8,)), L.Dense(2)(x))
            self.critic = stack(L.Dense(1), shape=(2,), name="critic")

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight, training) + ops.mean(self.critic(y_pred) ** 2)

        def predict_step(self, data):
            return ops.argmax(super().predict_step(data), -1)

    model = as_if_trained(Scorer())
    model.compile(keras.optimizers.SGD(0.1), "mae", metrics=[keras.metrics.MeanSquaredError(name="squares")])
    with pytest.warns(TfquantWarning, match="critic: stays float"):
        quantized = tfquant.quantize(model, X)
    expected, actual = (each.evaluate(X, X[:, :2], return_dict=True, verbose=0) for each in (model, quantized))
    assert actual == pytest.approx(expected, rel=0.03) and "squares" in actual
    assert np.mean(quantized.predict(X, verbose=0) == model.predict(X, verbose=0)) > 0.97

    quantized.fit(X, X[:, :2], verbose=0)
    assert int(model.optimizer.iterations) == 0 and sqnr(model.critic.weights[0], quantized.critic.weights[0]) < 40
    quantized.save(tmp_path / "model.keras")
    loaded = tfquant.load(tmp_path / "model.keras", {"Scorer": Scorer})
    np.testing.assert_array_equal(loaded.critic.weights[0], quantized.critic.weights[0])
    np.testing.assert_array_equal(tfquant.load(tmp_path / "model.keras")(X), quantized(X))
    with pytest.raises(TfquantError, match=r"Save as \.keras"):
        quantized.save(tmp_path / "model.h5")


class Balanced(keras.Layer):
    """As a mixture of experts does, it adds a loss on its router's choices, and only in training."""

    def build(self, shape):
        self.router, self.dense = self.add_weight(shape=(8, 4), name="router"), L.Dense(4, "relu")

    def call(self, x, training=None):
        shares = ops.softmax(x @ self.router)
        if training:
            self.add_loss(10 * ops.sum(ops.square(ops.mean(shares, 0))))
        return shares * self.dense(x)


class Sparse(keras.Layer):
    def build(self, shape):
        self.dense, self.norm = L.Dense(8), L.BatchNormalization()

    def call(self, x):
        raw = self.dense(x)
        self.add_loss(ops.mean(ops.abs(raw)))
        return ops.relu(self.norm(raw, training=False))


@pytest.mark.parametrize("block", [Balanced, Sparse, "regularized"])
def test_a_blocks_loss_is_kept_and_leaves_nothing_in_float(block, tmp_path):
    if block == "regularized":
        layer = stack(L.Dense(8, "relu"), shape=(8,))
        layer.activity_regularizer = keras.regularizers.L1(0.01)
    model = as_if_trained(stack(L.Dense(8), layer if block == "regularized" else block(), L.Dense(2), shape=(8,)))
    tfquant.quantize(model, X).save(tmp_path / "model.h5")
    quantized = tfquant.load(tmp_path / "model.h5")
    for training in False, True:
        totals = []
        for each in model, quantized:
            with tf.GradientTape() as tape:
                each(X, training=training)
                totals.append(sum(each.losses, tf.zeros(())))
        assert float(totals[1]) == pytest.approx(float(totals[0]), rel=0.03)
    assert np.any(tape.gradient(totals[1], quantized.layers[0].kernel))
    tfquant.export(quantized, tmp_path / "model.onnx", X, allow_float=False)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("preset", ["int8", "int4-groups"])
def test_lora_trains_only_the_adapters_and_the_file_has_none(when, preset, tmp_path):
    layers = [L.Embedding(50, 32), L.EinsumDense("abc,cde->abde", (4, 2, 16)), L.Reshape((4, 32)), L.Dense(32)]
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *layers])
    ids = np.random.default_rng(0).integers(0, 50, (128, 4), "int32")

    def adapt(model):
        for layer in model.layers:
            if hasattr(layer, "enable_lora"):
                layer.enable_lora(2)

    if when == "before":
        adapt(model)
        layers[-1].lora_kernel_b.assign(normal(2, 32))
    quantized = tfquant.quantize(model, ids, preset)
    assert sqnr(model(ids), quantized(ids)) > 15
    if when == "after":
        adapt(quantized)
    kernels = [x for x in quantized.weights if x.name in ("kernel", "embeddings")]
    before = [x.numpy() for x in kernels]
    quantized.compile(keras.optimizers.Adam(0.01), "mse")
    losses = quantized.fit(ids, np.tile(normal(4, 32), (128, 1, 1)) / 10, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.85 * losses[0] and len(kernels) == 3 and all(map(np.array_equal, before, kernels))

    quantized.save(tmp_path / "model.keras")
    loaded = tfquant.load(tmp_path / "model.keras")
    assert sqnr(quantized(ids), loaded(ids)) > 60 and loaded.layers[-1].lora_rank == 2
    report = tfquant.export(quantized, tmp_path / "model.onnx", ids)
    assert sqnr(quantized(ids), run_onnx(report.path, ids)[0]) > 30
    stored = onnx.load(report.path).graph.initializer
    assert not [x.dims for x in stored if x.data_type == onnx.TensorProto.FLOAT and np.prod(x.dims) >= 64]

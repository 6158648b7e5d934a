import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn
from tfquant import TfquantError, TfquantWarning
from tfquant.compat import tfmot
from tfquant.graph import quantizers_in, read_record
from tfquant.registry.config import REGISTRY

api = tfmot.quantization.keras
quantizers = api.quantizers
annotate = api.quantize_annotate_layer

X = normal(64, 6)
FOUR_BITS = quantizers.LastValueQuantizer(num_bits=4, symmetric=True, narrow_range=False, per_axis=False)
AVERAGED = quantizers.MovingAverageQuantizer(num_bits=4, symmetric=False, narrow_range=False, per_axis=False)


class Config(api.QuantizeConfig):
    """As tfmot's guide writes one."""

    def __init__(self, activation=AVERAGED, output=None, **weights):
        self.activation, self.output, self.weights = activation, output, weights

    def get_weights_and_quantizers(self, layer):
        return [(getattr(layer, name), quantizer) for name, quantizer in self.weights.items()]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, self.activation)] if self.activation else []

    def set_quantize_weights(self, layer, quantize_weights):
        layer.kernel = quantize_weights[0]

    def set_quantize_activations(self, layer, quantize_activations):
        layer.activation = quantize_activations[0]

    def get_output_quantizers(self, layer):
        return [self.output] if self.output else []


def applied(*stack):
    """Quantized, and with ranges from one training step."""
    model = api.quantize_apply(as_if_trained(keras.Sequential([keras.Input((6,), name="x"), *stack])))
    model(X, training=True)
    return model


def formats(model):
    return {q.sources[0][-1]: q.precision.format.name for q in quantizers_in(model) if q.role == "activation"}


def kernel(model, name):
    return model.get_layer(name).quantized_weights(None, False)[0][0].numpy()


def test_tfmots_basic_script(tmp_path):
    images, labels = normal(64, 8, 8, 1), np.arange(64) % 2
    model = small_cnn()
    before = model(images)
    quantized = api.quantize_model(model)
    quantized.compile(keras.optimizers.Adam(0.02), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    losses = quantized.fit(images, labels, epochs=8, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    np.testing.assert_array_equal(model(images), before)

    quantized.save(tmp_path / "model.keras")
    with api.quantize_scope():
        loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(images), quantized(images))
    assert tfquant.export(loaded, tmp_path / "model.onnx", images, allow_float=False).gaps["classifier"].sqnr > 35


def test_only_annotated_layers_are_quantized():
    stack = [layers.Dense(5, name="first"), layers.Dense(4, "relu", name="second"), layers.Dense(3, name="third")]
    base = keras.Sequential([keras.Input((6,)), *stack])
    annotated = keras.models.clone_model(base, clone_function=lambda x: annotate(x) if x.name == "second" else x)
    np.testing.assert_array_equal(annotated(X), base(X))
    quantized = api.quantize_apply(annotated)
    assert [layer.name for layer in quantized.operations if isinstance(layer, tfquant.QuantizeWrapper)] == ["second"]
    assert formats(quantized) == {"first": "uint8", "second_relu": "uint8"}
    np.testing.assert_array_equal(quantized.get_layer("second").layer.kernel, stack[1].kernel)


def test_an_annotated_model_equals_quantize_model():
    x = keras.Input((6,), name="x")
    inner = keras.Sequential([keras.Input((6,)), layers.Dense(6, name="inner"), layers.Dropout(0.5)])
    model = keras.Model(x, layers.Dense(2, name="outer")(layers.Add(name="sum")([inner(x), x]) * 2))
    direct, staged = api.quantize_model(model), api.quantize_apply(api.quantize_annotate_model(model))
    assert len(formats(direct)) == len(formats(staged)) == 5
    for each in (direct, staged):
        tfquant.calibrate(each, X)
    np.testing.assert_array_equal(direct(X), staged(X))


def test_input_shape_on_the_annotated_first_layer(tmp_path):
    with pytest.warns(UserWarning, match="input_shape"):
        model = keras.Sequential([annotate(layers.Dense(3, input_shape=(6,), name="dense")), layers.Flatten()])
    model.save(tmp_path / "annotated.keras")
    assert "dense" in formats(api.quantize_apply(tfquant.load(tmp_path / "annotated.keras")))


def test_a_config_sets_the_bits():
    model = applied(annotate(layers.Dense(40, "relu", name="dense"), Config(kernel=FOUR_BITS)), layers.Flatten())
    assert formats(model) == {"x": "uint8", "dense_relu": "uint4"}
    assert 8 < len(np.unique(kernel(model, "dense"))) <= 16
    assert 8 < len(np.unique(model(X))) <= 16


def test_a_config_rounds_the_logits_and_not_the_probabilities():
    model = applied(annotate(layers.Dense(4, "softmax", name="dense"), Config(kernel=FOUR_BITS)))
    assert formats(model) == {"x": "uint8", "dense": "uint4", "dense_softmax": "uint8"}


def test_layers_that_round_once_take_the_config_that_asks():
    model = applied(
        annotate(layers.Dense(40, name="dense"), Config(None, kernel=FOUR_BITS)),
        annotate(layers.BatchNormalization()),
        annotate(layers.ReLU(name="relu"), Config(None)),
    )
    assert formats(model) == {"x": "uint8", "relu": "uint8"}
    assert len(np.unique(kernel(model, "dense"))) <= 16


@pytest.mark.filterwarnings("ignore:(?s).*its fixed range clips")
def test_fixed_ranges_are_fake_quants():
    weight, output = quantizers.FixedQuantizer(4, -0.3, 0.5, True), quantizers.FixedQuantizer(6, -0.7, 1.1, False)
    dense = layers.Dense(8, use_bias=False, name="dense")
    model = applied(annotate(dense, Config(output, kernel=weight)), layers.Flatten())
    fake_quant = tf.quantization.fake_quant_with_min_max_args
    expected = fake_quant(dense.kernel, -0.3, 0.5, 4, narrow_range=True).numpy()
    np.testing.assert_allclose(kernel(model, "dense"), expected, atol=1e-6)
    rounded = model.get_layer("x_quantizer")(X).numpy()
    np.testing.assert_allclose(model(X), fake_quant(rounded @ expected, -0.7, 1.1, 6), atol=1e-6)


def test_a_config_describes_a_custom_layer(request):
    class Projection(keras.Layer):
        def build(self, shape):
            self.matrix = self.add_weight((shape[-1], 40))

        def call(self, x):
            return x @ self.matrix

    request.addfinalizer(lambda: REGISTRY.pop(Projection, None))
    model = applied(annotate(Projection(name="own"), Config(None, AVERAGED, matrix=FOUR_BITS)), layers.Flatten())
    assert len(np.unique(kernel(model, "own"))) <= 16 and len(np.unique(model(X))) <= 16


def test_what_differs_from_tfmot_is_said():
    everything = quantizers.AllValuesQuantizer(num_bits=8, per_axis=False, symmetric=True, narrow_range=True)
    with pytest.warns(TfquantWarning, match="in place of AllValuesQuantizer"):
        assert formats(applied(annotate(layers.Dense(2, name="dense"), Config(everything))))["dense"] == "int8_narrow"
    with pytest.warns(TfquantWarning, match="output quantizer of layer 'flat' is not used"):
        applied(annotate(layers.Dense(2)), annotate(layers.Flatten(name="flat"), Config(None, AVERAGED)))


def test_refusals():
    class Clipping(quantizers.Quantizer):
        def __call__(self, inputs, training, weights, **kwargs):
            return inputs

    for config, message in [
        (Config(kernel=Clipping()), "quantizer Clipping"),
        (Config(AVERAGED, quantizers.FixedQuantizer(8, 0, 1, False)), "different quantizers"),
        (Config(quantizers.FixedQuantizer(8, 1, 1, False)), "empty range"),
        (Config(quantizers.FixedQuantizer(8, -1, 1, False)), "follows a ReLU"),
    ]:
        with pytest.raises(TfquantError, match=message):
            applied(annotate(layers.Dense(2, "relu"), config))
    with pytest.raises(TfquantError, match="no annotated layer"):
        applied(layers.Dense(2))
    with pytest.raises(TfquantError, match="that is built"):
        api.quantize_apply(keras.Sequential([annotate(layers.Dense(2))]))
    with pytest.raises(TfquantError, match="takes a Keras 3 layer"):
        annotate(small_cnn())
    with pytest.raises(TfquantError, match="instance of a subclass"):
        annotate(layers.Dense(2), Config)


@pytest.mark.filterwarnings("ignore:(?s).*its fixed range clips")
def test_input_and_output_ranges_can_be_fixed_or_removed(tmp_path):
    x = 3 * np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    stack = [keras.layers.Dense(8, "relu"), keras.layers.Dense(4), keras.layers.Reshape((2, 2))]
    quantized = tfmot.quantize_model(keras.Sequential([keras.Input((4,)), *stack]))
    tfquant.calibrate(quantized, x)
    before = quantized(x)

    fixed = tfmot.quantization.keras.fix_input_output_range(quantized, 4, 0, 15, -2, 1.75)
    fixed.compile("sgd", "mse")
    fixed.fit(x, np.zeros((64, 2, 2)), verbose=0)
    np.testing.assert_array_equal(fixed(x), fixed(np.clip(np.rint(x), 0, 15)))
    assert {-0.25, 0.25} <= set(np.unique(fixed(x))) <= set(np.arange(-2, 2, 0.25))
    ports = tfquant.export(fixed, tmp_path / "m.onnx", x, input_type="uint8", pack=False).interface
    assert [(port["scale"], port["zero_point"]) for port in ports.values()] == [(1, 0)]

    tfmot.remove_input_range(quantized).save(tmp_path / "open.keras")
    unrounded = tfquant.load(tmp_path / "open.keras")
    assert len(unrounded.operations) == len(quantized.operations) - 1
    assert read_record(unrounded).recipe == read_record(fixed).recipe == read_record(quantized).recipe
    np.testing.assert_allclose(unrounded(x), before, atol=0.2)
    np.testing.assert_array_equal(quantized(x), before)

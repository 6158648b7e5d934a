import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tf_keras
from tf_keras import layers

import tfquant
from tests.models import normal, sqnr
from tfquant import TfquantError, TfquantWarning
from tfquant.graph import read_record
from tfquant.layers import intercept
from tfquant.loading import as_model
from tfquant.loading.tfmot.layers import tfmot_objects
from tfquant.loading.tfmot.ranges import FakeQuant

tfmot_objects()  # imports tfmot without its effect on tf.keras
tfmot = sys.modules["tensorflow_model_optimization"].quantization.keras
quantizers = tfmot.quantizers

IMAGES = normal(32, 8, 8, 2)


def settled(model, x=IMAGES):
    """Stands in for training: random vectors, and the ranges that tfmot's averages would approach."""
    random = np.random.default_rng(0)
    for variable in model.weights:
        name = variable.name.rpartition("/")[2][:-2]
        if name in ("bias", "beta", "moving_mean"):
            variable.assign(random.uniform(-0.3, 0.3, variable.shape))
        elif name == "gamma":
            variable.assign(random.uniform(0.5, 1.5, variable.shape) * np.resize([1, -1, 1, 1, 0], variable.shape))
        elif name.endswith(("_min", "_max")):
            variable.assign(variable * random.uniform(0.4, 0.7))
    model(x, training=True)
    return model


def cnn():
    image = tf_keras.Input((8, 8, 2), name="image")
    x = layers.Conv2D(8, 3, padding="same", use_bias=False, name="conv")(image)
    x = layers.ReLU(name="relu")(layers.BatchNormalization(name="bn")(x))
    y = layers.BatchNormalization(name="bn2")(layers.DepthwiseConv2D(3, padding="same", name="depthwise")(x))
    x = layers.MaxPooling2D()(layers.ReLU(6.0)(layers.Add()([x, y])))
    branches = [layers.ReLU(name="left")(layers.Conv2D(4, 1, name="bare")(x)), layers.Conv2D(4, 1, name="right")(x)]
    x = layers.GlobalAveragePooling2D()(layers.Concatenate(name="join")(branches))
    x = layers.Dense(8, activation="relu", name="hidden")(layers.Dropout(0.1)(x))
    return tf_keras.Model(image, layers.Dense(5, activation="softmax", name="classes")(x))


@pytest.fixture(scope="module")
def trained():
    tf_keras.utils.set_random_seed(0)
    old = settled(tfmot.quantize_model(cnn()))
    with pytest.warns(TfquantWarning, match="tfmot has no range"):
        return old, as_model(old)


def variables(old, layer):
    return {v.name.rpartition("/")[2][:-2]: v.numpy() for v in old.get_layer(layer).weights}


def as_tfmot_rounds(model, x):
    """The model without the roundings that tfmot lacks: of biases, probabilities and the kernel of "bare"."""
    bare = [q for layer in model.layers if layer.name == "bare" for q in layer.weight_quantizers]

    def interceptor(quantizer, x, grid, site):
        return x if quantizer.role == "bias" or quantizer.fixed_range or quantizer in bare else grid.round(x)

    with intercept(interceptor):
        return model(x).numpy()


def assert_same(old, new, x=IMAGES):
    same = np.isclose(old(x), as_tfmot_rounds(new, x), atol=1e-5).reshape(len(x), -1)
    assert same.mean() > 0.95


class Config(tfmot.QuantizeConfig):
    """As tfmot's guide writes one."""

    def __init__(self, weight=None, activation=None, attribute="kernel"):
        self.weight = weight or quantizers.LastValueQuantizer(4, per_axis=False, symmetric=False, narrow_range=False)
        self.activation = activation or quantizers.FixedQuantizer(8, -1.0, 3.0, narrow_range=True)
        self.attribute = attribute

    def get_weights_and_quantizers(self, layer):
        return [(getattr(layer, self.attribute), self.weight)]

    def get_activations_and_quantizers(self, layer):
        return [(layer.activation, self.activation)]

    def set_quantize_weights(self, layer, quantize_weights):
        setattr(layer, self.attribute, quantize_weights[0])

    def set_quantize_activations(self, layer, quantize_activations):
        layer.activation = quantize_activations[0]

    def get_output_quantizers(self, layer):
        return []

    def get_config(self):
        return {}


def with_config(cls):
    model = tf_keras.Sequential(
        [
            tf_keras.Input((8, 8, 2)),
            tfmot.quantize_annotate_layer(layers.Conv2D(4, 3, name="custom"), cls()),
            layers.BatchNormalization(name="bn"),
            layers.Flatten(),
            layers.Dense(3, name="plain"),
        ]
    )
    with tfmot.quantize_scope({cls.__name__: cls}):
        return settled(tfmot.quantize_apply(model))


def test_outputs_and_interface_are_tfmots(trained):
    old, new = trained
    assert_same(old, new)
    assert sqnr(old(IMAGES), new(IMAGES)) > 30
    assert (new.input.name, list(new.output_names)) == ("image", ["quant_classes"])
    assert [note.layer for note in read_record(new).notes] == ["classes_softmax", "bare"]


def test_activation_ranges_are_nudged_as_fake_quant_does(trained):
    old, new = trained
    for layer, names in (("quant_relu", ["relu"]), ("quant_join", ["join", "left"])):
        low, high = (variables(old, layer)[f"output_{end}"] for end in ("min", "max"))
        for name in names:
            grid = new.get_layer(f"{name}_quantizer").grid()
            assert float(grid.scale) == pytest.approx((high - low) / 255)
            assert float(grid.zero_point) == round(-low * 255 / (high - low)) > 0


def test_a_folded_kernel_keeps_tfmots_integers(trained):
    old, new = trained
    given, gamma = variables(old, "quant_conv"), variables(old, "quant_bn")["gamma"]
    wrapper = new.get_layer("conv")
    integers = wrapper.weight_quantizers[0].grid().integers(wrapper.quantized_weights(None, False)[0][0])
    assert set(np.sign(gamma)) == {-1, 0, 1}
    np.testing.assert_array_equal(integers, np.rint(given["kernel"] * 127 / given["kernel_max"]) * np.sign(gamma))


def test_it_exports_on_integer_kernels(trained, tmp_path):
    report = tfquant.export(trained[1], tmp_path / "model.onnx", IMAGES, allow_float=False)
    assert report.gaps["quant_classes"].sqnr > 30


@pytest.mark.slow
def test_it_trains_further_and_saves(trained, tmp_path):
    trained[1].save(tmp_path / "model.keras")
    model, labels = tfquant.load(tmp_path / "model.keras"), np.arange(32) % 2
    np.testing.assert_array_equal(model(IMAGES), trained[1](IMAGES))
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    losses = model.fit(IMAGES, labels, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "folder"])
def test_files(tmp_path, name):
    stack = [layers.Conv2D(4, 3, input_shape=(8, 8, 2)), layers.BatchNormalization(), layers.Flatten()]
    old = settled(tfmot.quantize_model(tf_keras.Sequential([*stack, layers.Dense(3, activation="relu")])))
    old.save(tmp_path / name, **({"save_traces": False} if name == "folder" else {}))
    assert_same(old, tfquant.load(tmp_path / name))


def test_a_custom_config_and_float_layers(tmp_path):
    old = with_config(Config)
    old.save(tmp_path / "model.h5")
    with pytest.raises(TfquantError, match="needs custom layers or functions: Config"):
        tfquant.load(tmp_path / "model.h5")
    with pytest.warns(TfquantWarning, match="plain: tfmot has no range(.|\n)*plain: the weights stay float"):
        new = tfquant.load(tmp_path / "model.h5", {"Config": Config})
    assert_same(old, new)
    assert len(np.unique(new.get_layer("custom").quantized_weights(None, False)[0][0])) <= 16


@pytest.mark.filterwarnings("ignore:(?s).*tfmot has no range")
def test_nested_shared_and_transposed_layers():
    shared = layers.Conv2D(2, 1, name="conv")
    x = tf_keras.Input((8, 8, 2))
    y = layers.Conv2DTranspose(2, 2, strides=2)(layers.AveragePooling2D()(layers.SeparableConv2D(2, 3)(x)))
    inner = tfmot.quantize_model(tf_keras.Model(x, layers.UpSampling2D()(layers.Activation("sigmoid")(y))))
    x = tf_keras.Input((8, 8, 2))
    old = settled(tf_keras.Model(x, shared(shared(inner(x)))))
    assert_same(old, as_model(old))


def test_what_cannot_be_kept_is_refused():
    class Halving(quantizers.LastValueQuantizer):
        def __call__(self, inputs, training, weights, **kwargs):
            return inputs / 2

    class CustomQuantizer(Config):
        def __init__(self):
            super().__init__(Halving(8, False, True, True))

    class BiasOnly(Config):
        def __init__(self):
            super().__init__(attribute="bias")

    with pytest.raises(TfquantError, match="'custom' uses the custom quantizer Halving"):
        as_model(with_config(CustomQuantizer))
    with pytest.raises(TfquantError, match="quantizes bias in layer 'custom'"):
        as_model(with_config(BiasOnly))


def test_the_check_finds_a_wrong_grid(trained, monkeypatch):
    exact = FakeQuant.scale.fget
    wrong = property(lambda range: exact(range) * np.float32(0.9 if range.low.size == 8 else 1))
    monkeypatch.setattr(FakeQuant, "scale", wrong)
    with pytest.raises(TfquantError, match=r"differs from tfmot's in .* after 'relu'"):
        as_model(trained[0])


def test_untrained_and_annotated_models_say_so():
    model = tf_keras.Sequential([layers.Dense(2, input_shape=(3,), name="dense")])
    with pytest.warns(TfquantWarning, match="dense: the range is still tfmot's initial"):
        as_model(tfmot.quantize_model(model))
    with pytest.warns(TfquantWarning, match="never quantized"):
        new = as_model(tfmot.quantize_annotate_model(model))
    np.testing.assert_allclose(new(normal(2, 3)), model(normal(2, 3)), atol=1e-6)


@pytest.mark.slow
def test_tf_keras_stays_keras_3(trained, tmp_path):
    trained[0].save(tmp_path / "model.h5")
    script = (
        "import os, sys, tfquant, keras, tensorflow as tf\n"
        "from tfquant.compat import tfmot\n"
        "assert 'tensorflow_model_optimization' not in sys.modules\n"
        "tfquant.load(sys.argv[1])\n"
        "assert 'TF_USE_LEGACY_KERAS' not in os.environ\n"
        "assert tf.keras.Model is keras.Model and tf.optimizers.Adam is keras.optimizers.Adam\n"
    )
    environment = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.h5"], env=environment, check=True)

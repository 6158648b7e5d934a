"""Models that tf2onnx alone gets wrong, or converts to float operations."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import Input, Model, Sequential, ops
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, run_onnx, sqnr


def exported(model, x, folder, **options):
    """The file agrees with the quantized model in a default session. Returns the report."""
    quantized = tfquant.quantize(as_if_trained(model), x)
    report = tfquant.export(quantized, folder / "model.onnx", x, **options)
    assert sqnr(quantized(x), run_onnx(report.path, x)[0]) > 40
    return report


@pytest.mark.parametrize(
    ("choose", "options"), [(ops.argmax, {"axis": -1}), (ops.argmin, {"axis": 1, "keepdims": True})]
)
def test_the_chosen_class_is_found_on_integers(choose, options, tmp_path):
    x = Input((6,))
    exported(Model(x, choose(L.Dense(4)(x), **options)), normal(32, 6), tmp_path, allow_float=False)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: L.Conv2DTranspose(2, 3, strides=2, output_padding=1), (4, 4, 3)),
        (lambda: L.Conv2DTranspose(2, (1, 3), strides=(4, 2)), (4, 4, 3)),
        (lambda: L.Conv1DTranspose(2, 2, strides=5, padding="same"), (4, 3)),
        (lambda: L.Conv2DTranspose(2, 2, strides=3), (None, None, 3)),
    ],
)
def test_transposed_convolutions_that_reach_past_their_kernel(layer, shape, tmp_path):
    exported(Sequential([Input(shape), layer()]), normal(8, *(size or 4 for size in shape)), tmp_path)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (
            lambda: [L.Conv1D(4, 4, dilation_rate=3, padding=padding) for padding in ("same", "causal", "valid")],
            (17, 4),
        ),
        (
            lambda: [L.Conv2D(4, 3, dilation_rate=(2, 3), padding="same"), L.DepthwiseConv2D(2, dilation_rate=2)],
            (7, 9, 2),
        ),
    ],
)
def test_dilation_with_open_sizes_runs_on_integers(layers, shape, tmp_path):
    model = Sequential([Input((*[None] * (len(shape) - 1), shape[-1])), *layers()])
    exported(model, normal(8, *shape), tmp_path, allow_float=False)


@pytest.mark.parametrize("scale", [L.Rescaling(1 / 127.5, -1), lambda x: ops.cast(x, "float32") / 255 - 0.5])
@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_pixels_as_bytes_go_straight_into_integer_kernels(scale, suffix, tmp_path):
    x, pixels = Input((4, 4, 3), dtype="uint8"), np.random.default_rng(0).integers(0, 256, (16, 4, 4, 3), "uint8")
    model = Model(x, L.Conv2D(4, 3)(scale(x)))
    quantized = tfquant.quantize(model, pixels)
    assert sqnr(model(pixels), quantized(pixels)) > 32
    (gap,) = tfquant.export(quantized, tmp_path / f"model{suffix}", pixels, allow_float=False).gaps.values()
    assert gap.sqnr > 40


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_constant_tensors_get_grids_of_their_own(suffix, tmp_path):
    x, anchors, data = Input((4, 4, 3)), np.float32(np.mgrid[:4, :4].T), normal(32, 4, 4, 3)
    boxes = ops.add(anchors, L.Conv2D(2, 1, activation="sigmoid")(x)) * np.float32([16, 12]) - anchors
    model = Model(x, boxes / np.float32([64, 48]))
    quantized = tfquant.quantize(model, data)
    assert sqnr(model(data), quantized(data)) > 38
    quantized.save(tmp_path / "model.h5")
    (gap,) = tfquant.export(tmp_path / "model.h5", tmp_path / f"model{suffix}", data, allow_float=False).gaps.values()
    assert gap.sqnr > 45


def test_an_integer_vocabulary(tmp_path):
    x = Input((2,), dtype="int64")
    indices = L.IntegerLookup(vocabulary=[10, -20, 30], num_oov_indices=2)(x)
    model = Model(x, L.Dense(2)(L.Embedding(5, 4)(indices)))
    exported(model, np.array([[10, 7], [-20, 8], [30, 30]]), tmp_path)


def test_a_vocabulary_of_words(tmp_path):
    x = Input((1,), dtype="string")
    model = Model(x, L.Dense(2)(L.Embedding(4, 4)(L.StringLookup(vocabulary=["one", "two", "trés"])(x))))
    exported(model, np.array([["two"], ["trés"], ["unknown"], ["one"]], object), tmp_path)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: L.MelSpectrogram(fft_length=48, sequence_stride=20, sequence_length=40, num_mel_bins=8),
        lambda: Sequential([L.Reshape((-1, 1)), L.STFTSpectrogram(frame_length=32, frame_step=16)]),
    ],
)
@pytest.mark.filterwarnings("ignore:(?s).*is preprocessing")
def test_spectrograms(layer, tmp_path):
    exported(Sequential([Input((200,)), layer(), L.Flatten(), L.Dense(2)]), normal(8, 200), tmp_path)


class Sampling(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seeds = keras.random.SeedGenerator(1)

    def call(self, mean):
        return mean + 3 * keras.random.normal(ops.shape(mean), seed=self.seeds)


def test_a_sampling_layer_draws_new_numbers_in_each_run(tmp_path):
    model = Sequential([Input((4,)), L.Dense(4), Sampling(name="sampling")])
    x, seeds = np.zeros((500, 4), "float32"), model.layers[-1].seeds.state.numpy()
    report = tfquant.export(model, tmp_path / "model.onnx", x)
    (drawn,) = run_onnx(report.path, x)
    assert "draws random numbers" in str(report)
    assert abs(drawn.mean()) < 0.4 and 2.7 < drawn.std() < 3.3 and len(np.unique(drawn)) > 1900
    np.testing.assert_array_equal(model.layers[-1].seeds.state, seeds)
    with pytest.raises(tfquant.TfquantError, match=r"sampling .* random numbers.*export to .onnx"):
        tfquant.export(model, tmp_path / "model.tflite", x)


def test_names_with_spaces_and_accents(tmp_path):
    model = Sequential([Input((8,), name="my input"), L.Dense(4, name="première couche")])
    report = exported(model, normal(8, 8), tmp_path)
    assert (report.inputs, report.outputs) == (["my input"], ["première couche"])


def test_large_float_weights_are_stored_once_in_their_final_layout(tmp_path):
    x, shared = Input((4, 4, 64)), L.Dense(256)
    y = shared(shared(L.BatchNormalization()(L.Conv2D(256, 3)(x))))
    model, data = as_if_trained(Model(x, y)), normal(2, 4, 4, 64)
    report = tfquant.export(model, tmp_path / "model.onnx")
    assert report.size < 4.05 * model.count_params()
    assert sqnr(model(data), run_onnx(report.path, data)[0]) > 100


def test_strings_from_a_dataset_are_checked_as_text(tmp_path):
    city = keras.Input((1,), dtype="string")
    ids = keras.layers.StringLookup(vocabulary=["Oslo", "Łódź"])(city)
    model, names = keras.Model(city, keras.layers.Embedding(3, 4)(ids)), [["Oslo"], ["Łódź"], ["Lima"]]
    path = tfquant.export(model, tmp_path / "model.onnx", tf.data.Dataset.from_tensors(names)).path
    np.testing.assert_array_equal(tfquant.run(path, tf.constant(names)), model(tf.constant(names)))

"""What an app needs of a file: metadata, a camera's bytes, half the size, and the operators of ordinary models."""

import json
import os
import subprocess
import sys
import zipfile

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.flatbuffer import File, type_of
from tests.models import as_if_trained, normal, run_onnx, sqnr
from tfquant import TfquantError
from tfquant.cli import main

PIXELS = np.random.default_rng(0).integers(20, 174, (32, 6, 6, 3)).astype("uint8")
NAMES = ["cat", "größer, dog", "猫"]

# The TFLite Support library's own parser, which needs an older NumPy.
READER = """
import json, sys
from tensorflow_lite_support.metadata.python import metadata
shown = metadata.MetadataDisplayer.with_model_file(sys.argv[1])
files = {name: shown.get_associated_file_buffer(name).decode() for name in shown.get_packed_associated_file_list()}
print(json.dumps([json.loads(shown.get_metadata_json()), files]))
"""


def classifier(*first):
    layers = [L.Conv2D(8, 3, activation="relu"), L.GlobalAveragePooling2D(), L.Dense(3, name="scores")]
    return as_if_trained(keras.Sequential([keras.Input((6, 6, 3), name="image"), *first, *layers]))


@pytest.fixture(scope="module")
def unit():
    """It takes pixels / 255."""
    keras.utils.set_random_seed(0)
    return tfquant.quantize(classifier(), PIXELS / 255, "w8a8")


def packed_labels(path):
    with zipfile.ZipFile(path) as archive:
        assert {each.compress_type for each in archive.infolist()} == {zipfile.ZIP_STORED}
        return archive.read("labels.txt").decode().splitlines()


@pytest.mark.slow
def test_the_loaders_own_parser_reads_the_metadata(tmp_path):
    x, extra = keras.Input((None, None, 3), name="image"), keras.Input((2,), name="extra")
    pooled = L.Concatenate()([L.GlobalAveragePooling2D()(x), extra])
    model = keras.Model([x, extra], [L.Dense(2, name="size")(pooled), L.Dense(3, name="kind")(pooled)])
    path = tfquant.export(model, tmp_path / "m.tflite", labels=NAMES, mean=[1, 2, 3], std=4).path

    install = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps", "--target"]
    subprocess.run([*install, tmp_path / "parser", "tflite-support==0.4.4", "numpy==1.26.4"], check=True)
    variables = {**os.environ, "PYTHONPATH": str(tmp_path / "parser")}
    line = [sys.executable, "-c", "import sys; sys.modules['tensorflow'] = None" + READER, path]
    described, files = json.loads(subprocess.run(line, env=variables, check=True, stdout=subprocess.PIPE).stdout)
    (graph,) = described["subgraph_metadata"]
    (image, other), (size, kind) = graph["input_tensor_metadata"], graph["output_tensor_metadata"]
    assert image["content"] == {
        "content_properties_type": "ImageProperties",
        "content_properties": {"color_space": "RGB"},
    }
    assert image["process_units"] == [
        {"options_type": "NormalizationOptions", "options": {"mean": [1, 2, 3], "std": [4, 4, 4]}}
    ]
    assert "process_units" not in other and "associated_files" not in size
    assert kind["associated_files"] == [{"name": "labels.txt", "type": "TENSOR_AXIS_LABELS"}]
    assert files["labels.txt"].splitlines() == NAMES


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_command_packs_a_file_of_labels_and_takes_bytes(unit, tmp_path, encoding, end):
    unit.save(saved := tmp_path / "m.keras")
    (tmp_path / "names.txt").write_bytes((end.join(NAMES) + " " + 2 * end).encode(encoding))
    flags = ["--labels", str(tmp_path / "names.txt"), "--std", "255", "--input-range", "0,255"]
    assert not main(["export", str(saved), "-o", str(tmp_path / "m.tflite"), *flags])
    file = File((tmp_path / "m.tflite").read_bytes())
    assert packed_labels(tmp_path / "m.tflite") == NAMES
    assert b"TFLITE_METADATA" in [entry.name for entry in file.model.metadata]
    assert sqnr(unit(PIXELS / 255), file.run(PIXELS)[0]) > 45


def test_with_metadata_an_integer_input_takes_the_pixels_that_loaders_give_it(unit, tmp_path):
    report = tfquant.export(unit, tmp_path / "m.tflite", labels=NAMES, std=255, input_type="uint8")
    assert sqnr(unit(PIXELS / 255), File(report.path.read_bytes()).run(PIXELS)[0]) > 45


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": NAMES}, r"'image' was calibrated for values from 0 to 0\.6.*Give the mean and std"),
        ({"labels": NAMES[:2], "std": 255}, "There are 2 labels, and 'scores' has 3"),
        ({"labels": ["a", "", "c"], "std": 255}, "Label 2 is ''"),
        ({"labels": set(NAMES)}, "A set has no order"),
        ({"labels": {"score": NAMES}}, "Did you mean 'scores'"),
        ({"std": [255, 255]}, "has 3 channels"),
        ({"std": 0}, "above zero"),
        ({"std": [250, 255, 260], "input_type": "uint8"}, "one scale"),
        ({"input_range": (255, 0)}, "a low and a high end"),
        ({"input_range": (1, 2)}, "must hold zero"),
        ({"input_range": "0,255"}, "takes finite numbers"),
        ({"float16": True}, "would move a quantized model's grids"),
    ],
)
def test_options_that_cannot_be_right_are_refused(unit, tmp_path, options, message):
    with pytest.raises(TfquantError, match=message):
        tfquant.export(unit, tmp_path / "m.tflite", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("suffix", ["tflite", "onnx"])
@pytest.mark.parametrize(
    ("recipe", "dtype"), [("w8a8", "uint8"), ("w8a8", "int8"), ("w8a16", "uint8"), (None, "uint8")]
)
def test_a_cameras_bytes_go_in_as_they_are(tmp_path, suffix, recipe, dtype):
    model = classifier(L.Rescaling(1 / 255))
    model = tfquant.quantize(model, np.float32(PIXELS), recipe) if recipe else model
    report = tfquant.export(model, tmp_path / f"m.{suffix}", np.float32(PIXELS), input_type=dtype, input_range=(0, 255))
    offset = np.iinfo(dtype).min
    assert report.interface["image"] == {"dtype": dtype, "scale": 1, "zero_point": offset}
    raw = (PIXELS.astype(int) + offset).astype(dtype)
    (y,) = run_onnx(report.path, raw) if suffix == "onnx" else File(report.path.read_bytes()).run(raw)
    assert sqnr(model(np.float32(PIXELS)), y) > 45


def test_a_range_whose_middle_is_zero_moves_by_half_a_step(tmp_path):
    quantized = tfquant.quantize(classifier(), PIXELS / 127.5 - 1, "w8a8")
    report = tfquant.export(quantized, tmp_path / "m.tflite", input_range=(-1, 1))
    assert report.interface["image"]["zero_point"] == 128 and "its range starts at -1.00392" in str(report)


def test_float16_halves_the_weights_that_fit_it(tmp_path):
    model = keras.Sequential([keras.Input((64,)), L.Dense(64, name="huge"), L.Dense(64, name="plain")])
    model.layers[0].kernel.assign(model.layers[0].kernel * 1e6)
    file = File(tfquant.export(model, tmp_path / "m.tflite", float16=True).path.read_bytes())
    kernels = [x for x in file.graph.tensors if x.buffer and list(x.shape) == [64, 64]]
    assert list(map(type_of, kernels)) == ["float32", "float16"]
    assert 60 < sqnr(model(normal(4, 64)), file.run(normal(4, 64))[0]) < 100


def polar(v):
    spectrum = tf.signal.rfft(v)
    return tf.concat([tf.abs(spectrum), tf.math.angle(spectrum)], -1)


def masked(v):
    """As a noise suppressor puts the phase back."""
    spectrum = tf.signal.rfft(v)
    magnitude, phase = tf.cast(tf.sqrt(tf.abs(spectrum)), tf.complex64), tf.cast(tf.math.angle(spectrum), tf.complex64)
    return tf.signal.irfft(magnitude * tf.exp(1j * phase))


@pytest.mark.parametrize(
    ("function", "size", "suffix"), [(polar, 18, "onnx"), (polar, 18, "tflite"), (masked, 16, "onnx")]
)
def test_a_spectrums_magnitude_and_phase(tmp_path, function, size, suffix):
    model = keras.Sequential([keras.Input((16,)), L.Lambda(function, output_shape=(size,))])
    x = np.concatenate([normal(31, 16), np.zeros((1, 16), "float32")])
    assert sqnr(model(x), tfquant.run(tfquant.export(model, tmp_path / f"m.{suffix}", x).path, x)) > 80


@pytest.mark.parametrize(
    "index", [np.s_[:, None], np.s_[..., None, 1:], np.s_[:, None, 0, None, ::2], np.s_[:, :, None, ..., None]], ids=str
)
def test_a_new_axis_beside_open_sizes(tmp_path, index):
    x = keras.Input((None, None))
    path = tfquant.export(keras.Model(x, x[index] * 2), tmp_path / "m.tflite", normal(2, 5, 5)).path
    np.testing.assert_array_equal(File(path.read_bytes()).run(normal(3, 4, 7))[0], normal(3, 4, 7)[index] * 2)


@pytest.mark.parametrize("kind", [L.MaxPooling3D, L.AveragePooling3D])
def test_3d_pooling_with_uneven_windows(tmp_path, kind):
    model, x = keras.Sequential([keras.Input((5, 6, 7, 2)), kind((3, 2, 4), (2, 1, 3), "same")]), normal(3, 5, 6, 7, 2)
    assert sqnr(model(x), File(tfquant.export(model, tmp_path / "m.tflite").path.read_bytes()).run(x)[0]) > 100


def test_a_layer_that_is_called_twice_is_stored_once(tmp_path):
    head, x = L.Conv2D(24, 3), keras.Input((6, 6, 16))
    model = keras.Model(x, [head(x), head(L.MaxPooling2D()(x))])
    path = tfquant.export(tfquant.quantize(model, normal(8, 6, 6, 16), "w8a8"), tmp_path / "m.onnx").path
    assert [list(x.dims) for x in onnx.load(path).graph.initializer].count([24, 16, 3, 3]) == 1


def test_equal_vectors_share_their_bytes(tmp_path):
    model = keras.Sequential([keras.Input((256,)), *(L.Dense(256) for _ in range(3))])
    content = tfquant.export(tfquant.quantize(model, normal(8, 256), "w8a8"), tmp_path / "m.tflite").path.read_bytes()
    zero_points = (256).to_bytes(4, "little") + bytes(8 * 256)
    assert content.count(zero_points) == 1

"""`run`, and `compare` with a file."""

import json

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import TfquantError
from tfquant.cli import main

IMAGES = normal(10, 6, 5, 2)
DATA = {"image": IMAGES, "extra": normal(10, 3, seed=1)}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    model = as_if_trained(keras.Sequential([keras.Input((6, 5, 2)), L.Conv2D(4, 3), L.Flatten(), L.Dense(3)]))
    folder = tmp_path_factory.mktemp("classifier")
    model.save(folder / "float.keras")
    tfquant.export(tfquant.quantize(model, IMAGES), folder / "model.onnx", input_type="uint8", layout="NCHW")
    return model, folder


@pytest.mark.parametrize(("suffix", "options"), [(".onnx", {"layout": "NCHW"}), (".tflite", {})])
def test_run_gives_what_predict_does_from_the_file_alone(suffix, options, tmp_path):
    inputs = {"image": keras.Input((6, 5, 2)), "extra": keras.Input((3,))}
    features = L.Conv2D(3, 3)(inputs["image"])
    outputs = {"z": L.Dense(2)(inputs["extra"]), "a": features}
    quantized = tfquant.quantize(as_if_trained(keras.Model(inputs, outputs)), DATA)
    path = tmp_path / f"model{suffix}"
    tfquant.export(quantized, path, input_type="int8", output_type="uint8", batch_size=4, **options)
    expected, actual = quantized.predict(DATA, verbose=0), tfquant.run(path, DATA)
    assert actual.keys() == expected.keys()
    for name, y in actual.items():
        assert (y.dtype, y.shape) == (np.float32, expected[name].shape) and sqnr(expected[name], y) > 45


def test_run_takes_files_from_elsewhere(tmp_path):
    ports = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3])] for name in ("in/0", "out")]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["in/0"], ["out"])], "negate", *ports)
    onnx.save(
        onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]),
        tmp_path / "a.onnx",
    )
    np.testing.assert_array_equal(tfquant.run(tmp_path / "a.onnx", DATA["extra"]), -DATA["extra"])

    function = tf.function(lambda x: 2 * x).get_concrete_function(tf.TensorSpec((1, 3)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function])
    converter.optimizations, converter.representative_dataset = (
        [tf.lite.Optimize.DEFAULT],
        lambda: ([row[None]] for row in DATA["extra"]),
    )
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (tmp_path / "a.tflite").write_bytes(converter.convert())
    assert 35 < sqnr(2 * DATA["extra"], tfquant.run(tmp_path / "a.tflite", DATA["extra"])) < 60


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.onnx", "does not load"), ("a.tflite", "does not load"), ("b.onnx", "no file"), ("a.pb", "Unknown file type")],
)
def test_run_refuses_what_it_cannot_load(name, message, tmp_path):
    (tmp_path / name.replace("b.", "a.")).write_bytes(b"not a model at all")
    with pytest.raises(TfquantError, match=message):
        tfquant.run(tmp_path / name, IMAGES)


def test_compare_judges_a_file(classifier):
    model, folder = classifier
    expected, actual = np.asarray(model(IMAGES)), tfquant.run(folder / "model.onnx", IMAGES)
    labels = np.where(np.arange(10) < 7, expected.argmax(1), expected.argmin(1))
    result = tfquant.compare(model, folder / "model.onnx", IMAGES, labels)
    assert result.sqnr == pytest.approx(sqnr(expected, actual), abs=0.01) and result.samples == 10
    assert result.metric[1:] == pytest.approx((0.7, np.mean(actual.argmax(1) == labels)))
    assert result.bytes == (folder / "model.onnx").stat().st_size and result.float_bytes > 4 * model.count_params()
    assert result.latency > 0 < result.float_latency and "onnxruntime" in str(result)


def test_compare_refuses_another_models_file(classifier):
    other = keras.Sequential([keras.Input((6, 5, 2)), L.Flatten(), L.Dense(4)])
    with pytest.raises(TfquantError, match="Pass the model that the file was made from"):
        tfquant.compare(other, classifier[1] / "model.onnx", IMAGES)


def test_the_commands(classifier, tmp_path, capsys):
    model, folder = classifier
    np.save(tmp_path / "x.npy", IMAGES)
    data = ["--data", str(tmp_path / "x.npy")]
    assert main(["run", str(folder / "model.onnx"), *data, "-o", str(tmp_path / "y.npy")]) == 0
    assert sqnr(model(IMAGES), np.load(tmp_path / "y.npy")) > 25
    assert main(["run", str(folder / "model.onnx"), *data, "-o", str(tmp_path / "x.npy")]) == 1
    capsys.readouterr()
    assert main(["compare", str(folder / "float.keras"), str(folder / "model.onnx"), *data, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sqnr"] > 25

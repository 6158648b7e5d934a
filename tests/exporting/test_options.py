"""The options of `export` that all kinds of file share."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers

import tfquant
from tests.flatbuffer import File, type_of
from tests.models import normal
from tfquant import TfquantError
from tfquant.cli import main

DATA = [normal(16, 3), normal(16, 3, seed=1)]


@pytest.fixture(scope="module")
def quantized():
    keras.utils.set_random_seed(0)
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    outputs = [layers.Dense(2, name="y")(a), layers.Dense(2, name="z")(layers.Add()([a, b]))]
    return tfquant.quantize(keras.Model([a, b], outputs), DATA)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_each_input_and_output_has_a_type_of_its_own(quantized, tmp_path, suffix):
    types = {"input_type": {"b": np.int8}, "output_type": {"y": "uint8", "z": "int8"}}
    report = tfquant.export(quantized, tmp_path / f"model{suffix}", DATA, **types)
    if suffix == ".onnx":
        graph = onnx.load(report.path).graph
        codes = [x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)]
        found = [onnx.helper.tensor_dtype_to_np_dtype(code).name for code in codes]
    else:
        file = File(report.path.read_bytes())
        found = list(map(type_of, file.inputs + file.outputs))
    assert found == ["float32", "int8", "uint8", "int8"]
    assert list(report.interface) == ["b", "y", "z"] and min(gap.sqnr for gap in report.gaps.values()) > 40


def test_the_command_takes_types_by_name(quantized, tmp_path):
    quantized.save(saved := tmp_path / "model.keras")
    assert not main(["export", str(saved), "-o", str(tmp_path / "m.tflite"), "--input-type", "a=int8,b=uint8"])
    assert list(map(type_of, File((tmp_path / "m.tflite").read_bytes()).inputs)) == ["int8", "uint8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_type": {"y": "int8"}}, "Unknown input 'y'. Choose from: a, b"),
        ({"output_type": {"y": "int4"}}, "Unknown output_type 'int4'"),
        ({"target": "ryzen"}, "Did you mean 'ryzen-ai'"),
        ({"accelerator": "ethos-u55-128"}, "accelerator does not apply"),
    ],
)
def test_wrong_names_are_refused(quantized, tmp_path, options, message):
    with pytest.raises(TfquantError, match=message):
        tfquant.export(quantized, tmp_path / "model.tflite", **options)

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
from keras import layers as L

import tfquant
from tests.models import normal, sqnr
from tfquant.errors import listed
from tfquant.exporting.onnx import artifact


def stack(depth=2, dtype=None):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((64,)), *(L.Dense(64, dtype=dtype, name=f"block_{i}") for i in range(depth))])


def test_weights_beyond_a_files_limit_go_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(artifact, "MAX_FILE_BYTES", artifact._ROOM_FOR_NODES + 1000)
    quantized, x = tfquant.quantize(stack(), normal(32, 64), "int4-groups"), normal(8, 64)
    report = tfquant.export(quantized, tmp_path / "large.onnx", x)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.onnx", "large.onnx.data"]
    assert (tmp_path / "large.onnx").stat().st_size < 64 * 64 < report.size
    assert sqnr(quantized(x), tfquant.run(report.path, x)) > 30


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_of_16_bits_keep_their_kernel(dtype, tmp_path):
    x = normal(32, 64)
    report = tfquant.export(tfquant.quantize(stack(dtype=dtype), x, "int4-groups"), tmp_path / "m.onnx", x)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(report.path, options)
    assert "MatMulNBits" in {node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node}


@pytest.mark.parametrize("start", [2, 7, 30])
def test_a_slice_is_updated_as_in_keras(start, tmp_path):
    class Write(keras.Layer):
        def call(self, cache, x, index):
            return keras.ops.slice_update(cache, [0, index[0], 0], x)

    inputs = [keras.Input((8, 4)), keras.Input((2, 4)), keras.Input((), dtype="int32")]
    model, data = keras.Model(inputs, Write()(*inputs)), [normal(3, 8, 4), normal(3, 2, 4), np.int32([start] * 3)]
    report = tfquant.export(model, tmp_path / "m.onnx", data)
    np.testing.assert_array_equal(tfquant.run(report.path, data), model(data))


def test_repeated_blocks_are_counted():
    names = [*(f"block_{index}_conv1" for index in range(30)), "dense_1", "dense_2"]
    assert listed(names) == "block_*_conv1 (×30), dense_1, dense_2"

"""The other quantizers, each with the settings that its documentation recommends."""

import contextlib
import io
from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import Case
from onnxruntime import quantization


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray) -> None:
        self.batches = ({name: images[index : index + 1]} for index in range(len(images)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def onnxruntime_quantize(case: Case, float_file: Path, path: Path, method: str) -> None:
    """Pre-processed, per channel, with uint8 activations. `method` is "MinMax" or "Percentile"."""
    prepared = path.with_suffix(".prepared.onnx")
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quant_pre_process(str(float_file), str(prepared), skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            path,
            _Reader(onnx.load(prepared).graph.input[0].name, case.calibration),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
        )


def tflite_quantize(model: keras.Model, calibration: np.ndarray, path: Path) -> None:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in calibration)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    with contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())


def run_tflite(path: Path, x: np.ndarray) -> np.ndarray:
    runner = Interpreter(str(path), num_threads=1).get_signature_runner()
    (name,) = runner.get_input_details()
    return np.concatenate([next(iter(runner(**{name: image[None]}).values())) for image in x])


def tfmot_models(case: Case) -> tuple[object, object] | None:
    """The case's model in Keras 2, float and quantized by tfmot. None for a Keras 3 model, which tfmot rejects."""
    if case.path.suffix != ".h5":
        return None
    import tensorflow_model_optimization as tfmot
    import tf_keras

    model, source = (tf_keras.models.load_model(case.path, compile=False) for _ in range(2))
    return model, tfmot.quantization.keras.quantize_model(source)

"""The other quantizers, each with the settings that can serve it best."""

import contextlib
import io
import pickle
import subprocess
from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import Case
from onnxruntime import quantization

APART = Path(__file__).with_name("apart")


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, name: str, images: np.ndarray) -> None:
        self.batches = ({name: images[index : index + 1]} for index in range(len(images)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.batches, None)


def onnxruntime_quantize(case: Case, float_file: Path, path: Path, method: str, reduce_range: bool) -> None:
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
            reduce_range=reduce_range,
        )


def tflite_quantize(model: keras.Model, calibration: np.ndarray, path: Path) -> None:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in calibration)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    with contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())


def edge_files(python: str, case: Case, folder: Path) -> dict[str, Path]:
    """ai-edge-quantizer's, by setting."""
    with contextlib.redirect_stdout(io.StringIO()):
        (folder / "float.tflite").write_bytes(tf.lite.TFLiteConverter.from_keras_model(case.model).convert())
    np.save(folder / "calibration.npy", case.calibration)
    (folder / "made").mkdir()
    subprocess.run([python, APART / "edge.py", folder], check=True, stdout=subprocess.DEVNULL)
    return {path.stem: path for path in sorted((folder / "made").iterdir(), reverse=True)}


def mct_outputs(python: str, case: Case, folder: Path, epochs: int) -> dict[str, np.ndarray]:
    """By setting, what MCT's simulation gives for the test set. The model must be a flat one of stock layers."""
    tensors, layers = [case.model.inputs[0]], []
    for layer in (layer for layer in case.model.layers if not isinstance(layer, keras.layers.InputLayer)):
        inputs = [list(map(id, tensors)).index(id(x)) for x in keras.tree.flatten(layer.input)]
        layers.append((type(layer).__name__, layer.get_config(), inputs, [x.tolist() for x in layer.get_weights()]))
        tensors.append(layer.output)
    (folder / "layers.pickle").write_bytes(pickle.dumps(layers))
    np.save(folder / "calibration.npy", case.calibration)
    np.save(folder / "x.npy", case.x)
    subprocess.run([python, APART / "mct.py", folder, str(epochs)], check=True, stdout=subprocess.DEVNULL)
    outputs = dict(np.load(folder / "outputs.npz"))
    np.testing.assert_allclose(outputs.pop("float")[:32], case.model(case.x[:32]), atol=1e-3)
    return outputs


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

"""Small seeded models and data for the tests."""

import sys

import keras
import numpy as np
import onnxruntime
from keras import layers


def as_if_trained(model, seed=0):
    """Gives biases and batch norms values other than their initial ones."""
    random = np.random.default_rng(seed)
    for variable in model.weights:
        if variable.ndim == 1 and "float" in variable.dtype:
            positive = variable.name in ("gamma", "moving_variance", "variance")
            variable.assign(random.uniform(*((0.5, 1.5) if positive else (-0.3, 0.3)), variable.shape))
    return model


def small_cnn():
    image = keras.Input((8, 8, 1), name="image")
    x = layers.Conv2D(8, 3, name="conv1")(image)
    x = layers.ReLU(name="relu1")(layers.BatchNormalization(name="bn1")(x))
    x = layers.DepthwiseConv2D(3, activation="relu", name="depthwise")(x)
    x = layers.GlobalAveragePooling2D(name="pool")(x)
    return as_if_trained(keras.Model(image, layers.Dense(10, name="classifier")(x), name="small_cnn"))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def sqnr(reference, actual):
    reference, actual = np.asarray(reference, float), np.asarray(actual, float)
    return 10 * np.log10(np.sum(reference**2) / max(np.sum((reference - actual) ** 2), 1e-30))


def run_onnx(path, data):
    """The file's outputs in a default onnxruntime session."""
    session = onnxruntime.InferenceSession(str(path))
    names = [value.name for value in session.get_inputs()]
    return session.run(
        None, data if isinstance(data, dict) else dict(zip(names, keras.tree.flatten(data), strict=True))
    )


def run_openvino(path, data):
    """The ONNX file's outputs in a second runtime, which shares no code with onnxruntime."""
    sys.modules["openvino_telemetry"] = None  # Or importing it would report to its makers.
    import openvino

    model = openvino.Core().read_model(str(path))
    arrays = [data[x.any_name] for x in model.inputs] if isinstance(data, dict) else keras.tree.flatten(data)
    model.reshape({index: list(x.shape) for index, x in enumerate(arrays)})  # With open sizes, its Tile is wrong.
    # Its default on some CPUs is bfloat16.
    return openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(arrays).to_tuple()


def capped_sqnr(expected, actual):
    """As the docs define the check: a sample counts as at most 16 typical ones."""
    energy = np.square(np.float64(expected)).sum(1, keepdims=True)
    limit = 16 * np.median(energy[energy > 0])
    weights = np.sqrt(limit / np.maximum(energy, limit))
    return sqnr(expected * weights, actual * weights)

"""Running a file in onnxruntime."""

from pathlib import Path
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from tfquant.runtimes.session import METADATA_KEY, Metadata, Session

if TYPE_CHECKING:
    from onnxruntime import SessionOptions

_DTYPES = {"float": "float32", "double": "float64"}


# TensorFlow's strings are bytes, of which onnxruntime would take the `repr`.
_as_text = np.frompyfunc(tf.compat.as_text, 1, 1)


def open_onnx(path: Path, options: "SessionOptions | None" = None) -> Session:
    """Loads the file on the CPU, by default with default options."""
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    outputs, specs = [y.name for y in session.get_outputs()], []
    for x in session.get_inputs():
        dtype = x.type.removeprefix("tensor(").removesuffix(")")
        shape = [size if isinstance(size, int) else None for size in x.shape]
        specs.append(keras.KerasTensor(shape, _DTYPES.get(dtype, dtype), name=x.name))

    def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feed = {name: _as_text(x) if x.dtype == object else x for name, x in feed.items()}
        return dict(zip(outputs, session.run(outputs, feed), strict=True))

    metadata = Metadata.from_json(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "{}"))
    return Session(f"onnxruntime {onnxruntime.__version__}", call, specs, outputs, metadata)

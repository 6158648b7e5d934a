"""Opening models saved by Keras 3 and Keras 2. Importing this registers what converted models are saved with."""

import os
import sys

import keras

from tfquant.errors import TfquantError
from tfquant.layers.base import check_backend
from tfquant.loading.hub import is_hub_name, open_from_hub
from tfquant.loading.keras2.check import convert_and_check
from tfquant.loading.keras2.opening import open_keras2
from tfquant.loading.keras3 import open_keras3
from tfquant.loading.keras_quantized import as_float
from tfquant.loading.model_file import read_model_file
from tfquant.loading.tfmot.convert import convert_tfmot, is_quantized_by_tfmot
from tfquant.loading.types import ModelLike, Objects, OldModel
from tfquant.quiet import quiet

__all__ = ["as_model", "load"]


@quiet()
def load(path: ModelLike, custom_objects: Objects | None = None, *, safe_mode: bool = True) -> keras.Model:
    """Opens a float or quantized model, saved by Keras 3, Keras 2 or tfmot, as a Keras 3 model.

    Args:
        path: A `.keras` or `.h5` file, a Keras 2 SavedModel folder, or a `tf_keras` model in memory.
            With KerasHub installed, also a name on Hugging Face, such as "hf://distilbert/distilgpt2".
        custom_objects: Custom classes and functions by name. A Lambda layer's function goes under the layer's name.
        safe_mode: `False` lets the file run the Python code it holds or names. Only for files you trust.
    """
    check_backend()
    if isinstance(path, keras.Model):
        return path
    objects = {**keras.saving.get_custom_objects(), **(custom_objects or {})}
    tf_keras = sys.modules.get("tf_keras")  # nobody holds one of its models without having imported it
    if tf_keras and isinstance(path, tf_keras.Model):
        return _convert(path, objects)
    if is_hub_name(path):
        return open_from_hub(str(path))
    if not isinstance(path, str | os.PathLike):
        raise TfquantError(f"Expected a Keras model or the path of a saved one, not {type(path).__name__}.")
    file = read_model_file(path)
    if file.keras2:
        return _convert(open_keras2(file, objects, safe_mode), objects)
    return open_keras3(file, objects, safe_mode)


def as_model(model: ModelLike, custom_objects: Objects | None = None) -> keras.Model:
    """The model that a verb works on: as `load` gives it, and without Keras's own quantization."""
    return as_float(load(model, custom_objects))


def _convert(old: OldModel, objects: Objects) -> keras.Model:
    return (convert_tfmot if is_quantized_by_tfmot(old) else convert_and_check)(old, objects)

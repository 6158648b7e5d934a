"""Opening Keras 2 files with `tf_keras`, once their config has been found to run no code."""

import copy
import functools
import inspect
import json

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.loading import screening
from tfquant.loading.keras2.custom import stand_in
from tfquant.loading.model_file import ModelFile, dictionaries, staged
from tfquant.loading.registered import tensor_function
from tfquant.loading.tfmot.layers import TFMOT_CONVERTERS, tfmot_objects
from tfquant.loading.types import Config, Objects, OldModel

_UNEXPORTED = {"Functional", "Policy", "TFOpLambda", "SlicingOpLambda", "TensorFlowOpLayer"}
# Keras 2 saves these by name when they serve as activations, and then may not find them.
_TF_ACTIVATIONS = {name: getattr(tf.nn, name) for name in ("relu6", "leaky_relu", "log_softmax", "silu", "crelu")}


def open_keras2(file: ModelFile, objects: Objects, safe_mode: bool) -> OldModel:
    """The file's `tf_keras` model, uncompiled."""
    import tf_keras

    objects = {**_TF_ACTIVATIONS, **tf_keras.saving.get_custom_objects(), **objects}
    if any(str(entry.get("class_name")) in TFMOT_CONVERTERS for entry, _ in dictionaries(file.config)):
        objects = {**tfmot_objects(), **objects}
    config = copy.deepcopy(file.config)
    unknown: list[str] = []
    try:
        screening.drop_compile_state(config)
        for entry, _ in dictionaries(config):
            if str(entry.get("class_name")) in TFMOT_CONVERTERS:  # or they are built twice, and gain variables
                entry.pop("build_config", None)
            if entry.get("class_name") == "InputLayer" and not entry["config"].get("optional"):
                entry["config"].pop("optional", None)  # tf_keras 2.22 writes it, and 2.20 refuses it
        _refuse_side_effects(config, safe_mode)
        screening.supply_functions(file, config, objects, safe_mode)
        unknown = screening.unknown_objects(config, objects, _is_builtin) + _unknown_activations(config, objects)
        if unknown and safe_mode:  # tf_keras would import whichever module the file names for them
            raise screening.missing_error(file, unknown)
        objects = {name: stand_in(value) if _is_keras3_layer(value) else value for name, value in objects.items()}
        if file.container == "saved_model":
            return _rebuild_saved_model(file, config, objects)
        with staged(file, config) as path:
            return tf_keras.saving.load_model(path, objects, compile=False, safe_mode=safe_mode)
    except Exception as error:
        failure = screening.opening_error(file, error, unknown)
    raise failure


def _rebuild_saved_model(file: ModelFile, config: Config, objects: Objects) -> OldModel:
    """Builds the layers from their configs and reads their weights. The saved graph is neither loaded nor run."""
    specs = json.dumps(config.pop("inputs"))
    model, specs = _internals.keras2_from_metadata(json.dumps(config), specs, objects)
    if not model.built:  # a subclassed model makes its weights when first called
        model(tf.nest.map_structure(lambda spec: tf.zeros([size or 1 for size in spec.shape], spec.dtype), specs))
    status = model.load_weights(str(file.path.absolute() / "variables" / "variables"))
    status.expect_partial().assert_existing_objects_matched()
    return model


def _refuse_side_effects(config: Config, safe_mode: bool) -> None:
    """Building a model already calls its TensorFlow functions and reads its vocabulary files."""
    for entry, _ in dictionaries(config):
        kind = entry.get("class_name")
        if kind in ("TFOpLambda", "SlicingOpLambda"):
            tensor_function(f"tf.{entry['config']['function']}")
        elif kind == "TensorFlowOpLayer":
            tensor_function(f"tf.raw_ops.{entry['config']['node_def']['op']}")
        vocabulary = entry.get("vocabulary")
        if isinstance(vocabulary, dict) and vocabulary.get("class_name") in ("__numpy__", "__tensor__", "__tuple__"):
            continue
        if safe_mode and isinstance(vocabulary, str | dict):
            raise TfquantError(
                f"Layer {entry.get('name')!r} would read its vocabulary from another file. "
                "If you trust the model, pass safe_mode=False to tfquant.load."
            )


@functools.cache
def _builtins() -> tuple[set[str], set[str]]:
    """The names of Keras 2's own classes and activations."""
    import tf_keras

    layers = tf_keras.layers
    homes = (layers, layers.experimental, tf_keras.initializers, tf_keras.regularizers, tf_keras.constraints)
    classes = {name for home in homes for name, _ in inspect.getmembers(home, inspect.isclass)}
    activations = {name for name, _ in inspect.getmembers(tf_keras.activations, inspect.isfunction)}
    return classes | _UNEXPORTED | {"Model", "Sequential"}, activations - {"get", "serialize", "deserialize"}


def _is_builtin(name: str, entry: Config) -> bool:
    classes, activations = _builtins()
    package = str(entry.get("module") or "keras").partition(".")[0]
    if entry["class_name"] == "function":
        plain = entry.get("registered_name") in (None, "function", name)
        return plain and name in activations and package in ("keras", "tf_keras", "builtins")
    return name == entry["class_name"] and name in classes and package in ("keras", "tf_keras")


def _unknown_activations(config: Config, objects: Objects) -> list[str]:
    classes, activations = _builtins()
    names = (
        entry["config"].get(key)
        for entry, _ in dictionaries(config)
        if str(entry.get("class_name")) in classes
        for key in ("activation", "recurrent_activation")
    )
    return sorted({name for name in names if isinstance(name, str)} - activations - classes - set(objects))


def _is_keras3_layer(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, keras.Layer)

"""Opening Keras 3 files, with their compile state where Keras can restore it."""

import contextlib
import copy

import h5py
import keras
from keras.saving import get_registered_name

from tfquant import _internals
from tfquant.loading import screening
from tfquant.loading.model_file import ModelFile, dictionaries, staged
from tfquant.loading.types import Config, Objects
from tfquant.model import QuantizedModel
from tfquant.placement.probabilities import mark_probabilities
from tfquant.tracing import trace


def open_keras3(file: ModelFile, objects: Objects, safe_mode: bool) -> keras.Model:
    """The file's model. A quantized one from an earlier format version comes as the present class."""
    config = copy.deepcopy(file.config)
    screening.supply_functions(file, config, objects, safe_mode)
    _rename_initializers(config)
    if file.container == "h5":
        _mend_h5_config(config, objects)
    is_older = _is_older_quantized_model(config)
    if is_older and config["class_name"] == "Functional":
        config["class_name"] = QuantizedModel.__name__
        if file.container == "keras":
            config |= {"module": QuantizedModel.__module__, "registered_name": get_registered_name(QuantizedModel)}
    bare = copy.deepcopy(config)
    screening.drop_compile_state(bare)
    unknown = screening.unknown_objects(bare, objects, _is_builtin)

    def attempt(config: Config, compile: bool) -> keras.Model:
        with staged(file, config) as path, keras.saving.custom_object_scope(objects):
            model = keras.saving.load_model(path, objects, compile=compile, safe_mode=safe_mode)
        if file.container == "h5" and model.compiled:
            _restore_optimizer(model, file)
        if is_older:
            mark_probabilities(trace(model))
        return model

    with contextlib.suppress(Exception):  # a loss that cannot be restored must not keep the model shut
        return attempt(config, compile=True)
    try:
        return attempt(bare, compile=False)
    except Exception as error:
        failure = screening.opening_error(file, error, unknown)
    raise failure


def _is_older_quantized_model(config: Config) -> bool:
    """Before format version 3 that was a plain Functional model, which rounded its probabilities in training too."""
    layers = (layer.get("config", {}) for layer in config["config"].get("layers", ()))
    return any("record" in layer and layer.get("format_version") in (1, 2) for layer in layers)


def _rename_initializers(config: Config) -> None:
    """Early releases of Keras 3 wrote names that later ones do not read. Every recurrent layer has one."""
    for entry, _ in dictionaries(config):
        if entry.get("class_name") in ("OrthogonalInitializer", "IdentityInitializer"):
            entry["class_name"] = entry["class_name"].removesuffix("Initializer")


def _mend_h5_config(config: Config, objects: Objects) -> None:
    """Sends what Keras's `.h5` reader gets wrong to its `.keras` reader, which takes entries that name a module.

    The former knows no `keras.ops` nodes or `...` in an index, drops an `axis` that lists several axes, and takes
    the score mode "dot" for a function.
    """
    modules = {name: cls.__module__ for name, cls in _internals.operation_classes().items()}
    for entry, _ in dictionaries(config):
        name, options = str(entry.get("class_name")), entry.get("config")
        if name == "__ellipsis__":
            objects["..."] = ...
            entry.update(screening.reference("..."))
        if "module" in entry or not isinstance(options, dict):
            continue
        several_axes = isinstance(options.get("axis"), list) and len(options["axis"]) > 1
        if name in modules and "inbound_nodes" in entry and "trainable" not in options:
            entry.update(module=modules[name], registered_name=None)
        elif name == "Attention" or (several_axes and hasattr(keras.layers, name)):
            entry.update(module="keras.layers", registered_name=None)


def _restore_optimizer(model: keras.Model, file: ModelFile) -> None:
    """Keras's `.h5` reader builds the optimizer for none of the layers' weights, so that `fit` would fail."""
    model.optimizer = type(model.optimizer).from_config(model.optimizer.get_config())
    with h5py.File(file.path, "r") as h5:
        group = h5.get("optimizer_weights")
        values = [group[name][()] for name in group.attrs["weight_names"]] if group else []
    if len(values) > len(model.optimizer.variables):  # it had been built
        model.optimizer.build(model.trainable_variables)
    if len(values) == len(model.optimizer.variables):
        for variable, value in zip(model.optimizer.variables, values, strict=True):
            variable.assign(value)


def _is_builtin(name: str, entry: Config) -> bool:
    homes = (keras, keras.layers, keras.activations, keras.initializers, keras.regularizers, keras.constraints)
    in_keras = str(entry.get("module")).startswith("keras")
    return in_keras or name in ("Functional", "DTypePolicy") or any(hasattr(home, name) for home in homes)

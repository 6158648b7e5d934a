"""Going through a config before Keras does: for code that it would run, and for classes that nobody has."""

import base64
import re
from collections.abc import Callable

import keras

from tfquant.errors import TfquantError, summary
from tfquant.loading.model_file import ModelFile, dictionaries
from tfquant.loading.types import Config, Objects

# How Keras writes plain values that JSON lacks.
_VALUES = {"TensorShape", "TypeSpec"} | {
    f"__{kind}__" for kind in ("bytes", "ellipsis", "keras_tensor", "numpy", "slice", "tensor", "tuple")
}
_OPT_IN = "If you trust the file, pass safe_mode=False to tfquant.load."


def supply_functions(file: ModelFile, config: Config, objects: Objects, safe_mode: bool) -> None:
    """Points each Lambda at the function given for it, in place. In safe mode, refuses the code that remains."""
    lacking, given = [], {}
    for layer, _ in dictionaries(config):
        for role in ("function", "mask", "output_shape"):
            if not _holds_code(layer, role):
                continue
            name = str(layer.get("name"))
            keys = [name if role == "function" else f"{name}.{role}"]
            keys += [key for key in objects if _is_named(layer.get(role), key)]
            key = next((key for key in keys if key in objects), None)
            if key is not None:
                alias = f"given>{key}"
                given[key] = objects[alias] = objects[key]
                layer[role] = alias if file.keras2 and file.container != "keras" else reference(alias)
                if f"{role}_type" in layer:
                    layer[f"{role}_type"] = "function"
            elif safe_mode and role == "output_shape":  # can be inferred
                layer.update({role: None, f"{role}_type": "raw"} if f"{role}_type" in layer else {role: None})
            else:
                lacking.append(keys[0])
    for key in given.keys() & dir(keras.activations):  # a Lambda called "relu" must not replace that activation
        del objects[key]
    if not safe_mode:
        return
    if lacking:
        example = ", ".join(f"{name!r}: function" for name in list(dict.fromkeys(lacking))[:12])
        raise TfquantError(
            "The file's Lambda layers hold Python code, which is not run. "
            f"Give their functions: tfquant.load(path, custom_objects={{{example}}}). {_OPT_IN}"
        )
    if any(entry.get("class_name") == "__lambda__" for entry, _ in dictionaries(config)):
        raise TfquantError(f"The file holds a Python lambda, which is not run. {_OPT_IN}")


def reference(name: str) -> Config:
    """The config that stands for the custom object with this name."""
    return {"class_name": "function", "config": name, "module": None, "registered_name": name}


def _holds_code(layer: Config, role: str) -> bool:
    if f"{role}_type" in layer and "function" in layer:  # Keras 2
        return layer[f"{role}_type"] != "raw"
    value = layer.get(role)
    if "function" not in layer or not isinstance(value, dict):
        return False
    if value.get("class_name") == "function":
        return not re.fullmatch(r"keras(\.src)?\.(ops|activations)(\.\w+)*", str(value.get("module")))
    return value.get("class_name") == "__lambda__"


def _is_named(saved: object, name: str) -> bool:
    """Whether a saved function is called `name`."""
    if isinstance(saved, dict):
        saved = saved.get("items", saved.get("config"))
    if not isinstance(saved, list):
        return isinstance(saved, str) and name in (saved, saved.rpartition(">")[2])
    # Unmarshalling foreign bytes is itself unsafe. In a marshalled code object the name is the string that is
    # followed by the qualified name (since Python 3.11), the first line's number and the line table.
    text = re.escape(name.encode())
    length = re.escape(bytes([len(name) % 256]))
    pattern = rb"[zZ\xda\xfa]%b%b(r....|[zZ\xda\xfa].[\w.<>]*%b)?..\0\0[s\xf3]" % (length, text, text)
    return re.search(pattern, base64.b64decode(saved[0]), re.DOTALL) is not None


def unknown_objects(config: Config, objects: Objects, is_builtin: Callable[[str, Config], bool]) -> list[str]:
    """The classes and functions that a config names and nobody has given.

    Gives an object that was saved as "package>Name" its second name in `objects`, if it is there as "Name".
    """
    unknown = []
    for entry, _ in dictionaries(config):
        kind = str(entry.get("class_name"))
        if "class_name" not in entry or kind == "__lambda__" or (kind in _VALUES and "module" not in entry):
            continue
        name = str(entry.get("config") if kind == "function" else entry.get("registered_name") or kind)
        short = name.rpartition(">")[2]
        if name not in objects and short in objects:
            objects[name] = objects[short]
        if name not in objects:
            if not is_builtin(name, entry):
                unknown.append(name)
        elif kind != "function":  # Keras 2 goes by either name, and imports the module if it finds neither
            entry.update(class_name=name, registered_name=name)
    return list(dict.fromkeys(unknown))


def drop_compile_state(config: Config) -> None:
    """Takes the optimizer, losses and metrics out of a config, in place."""
    for entry, _ in dictionaries(config):
        entry.pop("compile_config", None)


def missing_error(file: ModelFile, unknown: list[str]) -> TfquantError:
    """Says which custom objects the file needs, and how to pass them."""
    names = [name.rpartition(">")[2][:80] for name in unknown]
    return TfquantError(
        f"{file.path} needs custom layers or functions: {', '.join(names)}. Pass them, as in "
        f"tfquant.load(path, custom_objects={{{names[0]!r}: ...}}), or import the module that registers them."
    )


def opening_error(file: ModelFile, error: Exception, unknown: list[str]) -> TfquantError:
    """What to raise when Keras has failed. It wraps a layer's own error once for each model around the layer."""
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for link in reversed(chain):
        if isinstance(link, TfquantError):
            return link
    if unknown:
        return missing_error(file, unknown)
    return TfquantError(
        f"Keras {2 if file.keras2 else 3} cannot open {file.path}: {summary(chain[-1])}. "
        "Check that the file is whole and its custom objects are the ones it was saved with."
    )

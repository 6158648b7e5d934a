"""Telling whether a checkpoint fits a quantized model. Keras matches weights by position and shape alone."""

import contextlib
import difflib
import json
from collections.abc import Iterator
from typing import NamedTuple

import h5py
import keras

from tfquant import _internals
from tfquant.errors import TfquantError, summary
from tfquant.files import PathLike
from tfquant.graph import quantizers_in, read_record, store_record
from tfquant.layers import Quantizer, QuantizeWrapper, unwrapped

LAYOUT = "layout"


class Entry(NamedTuple):
    """One layer of a quantized model. Names that Keras makes up differ from run to run, so they are never compared."""

    name: str
    form: str
    """What the layer is, in words. Two layers of one form hold the same variables, with the same meaning."""
    modes: dict[str, object]
    """What `quantize` concluded from the float weights, which a freshly built architecture does not have."""
    gain: list[float] | None


def layout_of(model: keras.Model) -> dict[str, object]:
    """Plain data, which a checkpoint holds as JSON."""
    record = read_record(model)
    rules = [rule.to_dict() for rule in record.recipe.rules] if record.recipe else []
    return {"layers": _entries(model), "rules": [*rules, *record.repairs]}


def layout_in_h5(path: PathLike) -> str | None:
    """That of a whole model in Keras's older `.h5` format."""
    if not h5py.is_hdf5(path):
        return None
    with h5py.File(path, "r") as file:
        return json.loads(file.attrs.get("model_config", "{}")).get("config", {}).get(LAYOUT)


def check_layout(model: keras.Model, stored: str | None, path: PathLike, error: ValueError | None = None) -> None:
    """Raises if the checkpoint is of another model. `error` is what Keras made of it."""
    if stored is None:
        if error:
            raise TfquantError(
                f"{path} does not fit the quantized model {model.name!r}: {summary(error)}. If it holds a float "
                "model's weights, load it into that model, and quantize afterwards."
            ) from error
        return
    layout = json.loads(stored)
    theirs, ours = [Entry(*entry) for entry in layout["layers"]], _entries(model)
    matcher = difflib.SequenceMatcher(None, [x.form for x in theirs], [x.form for x in ours], autojunk=False)
    changes = [(theirs[a:b], ours[c:d]) for tag, a, b, c, d in matcher.get_opcodes() if tag != "equal"]
    if not changes:
        return
    there, here = map(_describe, changes[0])
    own_rules = layout_of(model)["rules"]
    assert isinstance(own_rules, list)
    missing = [rule for rule in layout["rules"] if rule not in own_rules]
    remedy = "Quantize the same architecture with the recipe and the data that the checkpoint's model had"
    if missing:
        remedy = f"Its recipe has further rules, as a repair adds them. Add them to this one: {json.dumps(missing)}"
    raise TfquantError(
        f"{path} is of a model that was quantized otherwise: it has {there}, where {model.name!r} has {here}. "
        f"{remedy}. A whole model, saved as .keras, always opens with tfquant.load."
    ) from error


def adopt_modes(model: keras.Model, stored: str) -> None:
    """Makes the model train on as the checkpoint's would, and know what equalization did to the loaded weights."""
    gains = {}
    for layer, fields in zip(_internals.flat_layers(model), json.loads(stored)["layers"], strict=True):
        entry = Entry(*fields)
        for name in _modes_of(layer):
            value = entry.modes[name]
            setattr(layer, name, tuple(value) if isinstance(value, list) else value)
        if entry.gain:
            gains[_name_of(layer)] = entry.gain
    store_record(model, read_record(model)._replace(gains=gains))


@contextlib.contextmanager
def all_or_nothing(model: keras.Model) -> Iterator[None]:
    """Puts the variables back if the block fails, since Keras loads what it can before it raises."""
    variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
    values = [variable.numpy() for variable in variables]
    try:
        yield
    except Exception:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        raise


def _entries(model: keras.Model) -> list[Entry]:
    gains = read_record(model).gains
    return [
        Entry(_name_of(x), _form_of(x), _modes_of(x), gains.get(_name_of(x))) for x in _internals.flat_layers(model)
    ]


def _name_of(layer: keras.Layer) -> str:
    if isinstance(layer, Quantizer) and layer.sources:
        return f"{layer.sources[0][-1]}'s output"
    return unwrapped(layer).name


def _form_of(layer: keras.Layer) -> str:
    precisions = [quantizer.precision for quantizer in quantizers_in(layer) if quantizer.precision]
    grids = ", ".join(f"{precision.format.name} per {precision.granularity}" for precision in precisions)
    if isinstance(layer, Quantizer):
        return f"rounded to {grids or 'nothing'}"
    inner = unwrapped(layer)
    shapes = " ".join(str(tuple(variable.shape)) for variable in _internals.own_variables(inner))
    return " ".join(filter(None, [type(inner).__name__, shapes, grids and f"in {grids}"]))


def _modes_of(layer: keras.Layer) -> dict[str, object]:
    if isinstance(layer, QuantizeWrapper):
        return {"live": layer.live, "keep_zeros": layer.keep_zeros}
    return {"probabilities": layer.probabilities} if isinstance(layer, Quantizer) else {}


def _describe(entries: list[Entry]) -> str:
    return f"{entries[0].name} ({entries[0].form})" if entries else "nothing"

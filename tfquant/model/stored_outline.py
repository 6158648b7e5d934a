"""An outline as JSON, which points into the flat model by its layers' names."""

import contextlib
import json
from typing import Any

import keras

from tfquant import _internals
from tfquant.graph.members import BeforeNorm, Member, Port
from tfquant.model.cutting import leaves_of
from tfquant.model.outline import Outline, map_leaves

Json = Any

_PLAIN = (bool, int, float, str, type(None))


def write_outline(outline: Outline, model: keras.Model) -> str:
    """An attribute that Keras cannot serialize is left out."""
    return json.dumps(_Writer(outline, model).written(), separators=(",", ":"))


def read_outline(text: str, model: keras.Model) -> Outline:
    """A class is looked up among Keras's and the custom objects. No module is imported for it."""
    return _Reader(json.loads(text), model).outline()


class _Writer:
    def __init__(self, outline: Outline, model: keras.Model) -> None:
        self._outline, self._members = outline, outline.root.tree()
        self._places: dict[int, Json] = {id(member): {"member": index} for index, member in enumerate(self._members)}
        for layer, calls in _internals.outputs_by_call(model).items():
            for index, inner in enumerate(_internals.all_layers(layer)):
                self._places.setdefault(id(inner), {"layer": [layer.name, index]})
                for position, variable in enumerate(_internals.own_variables(inner)):
                    self._places.setdefault(id(variable), {"variable": [layer.name, index, variable.name, position]})
            for call, outputs in enumerate(calls):
                self._places |= {id(y): {"tensor": [layer.name, call, index]} for index, y in enumerate(outputs)}

    def written(self) -> Json:
        rounded = [[x, y] for x, y in self._outline.rounded.items() if id(x) in self._places and id(y) in self._places]
        return {"members": list(map(self._member, self._members)), "rounded": self._value(rounded)}

    def _member(self, member: Member) -> Json:
        attributes = {}
        for name, value in member.attributes.items():
            # A layer's body has its settings, and the graph has what a block does. Only a model's code still runs.
            with contextlib.suppress(Exception):
                is_plain = all(id(leaf) in self._places or isinstance(leaf, _PLAIN) for leaf in leaves_of(value))
                is_in_body = type(member.body) is member.cls and all(
                    id(x) not in self._places for x in leaves_of(value)
                )
                if (member.is_model or is_plain) and not is_in_body:
                    attributes[name] = json.loads(json.dumps(self._value(value)))
        port = self._outline.ports.get(member)
        lists = {name: getattr(member, name) for name in ("layers", "variables", "calls", "ranges")}
        return {
            "head": [member.name, member.kind, member.is_model, member.trainable],
            **{name: self._value([x for x in items if id(x) in self._places]) for name, items in lists.items()},
            "body": self._places.get(id(member.body)),
            "attributes": attributes,
            "port": port and self._value(map_leaves(self._if_present, list(port))),
        }

    def _if_present(self, leaf: Any) -> Any:
        return leaf if id(leaf.call if isinstance(leaf, BeforeNorm) else leaf) in self._places else None

    def _value(self, value: Any) -> Json:
        if isinstance(value, _PLAIN):
            return value
        if id(value) in self._places:
            return self._places[id(value)]
        if isinstance(value, BeforeNorm):
            return {"before_norm": self._value(value.call)}
        if isinstance(value, list):
            return list(map(self._value, value))
        if isinstance(value, tuple):
            return {"tuple": list(map(self._value, value))}
        if isinstance(value, dict):
            return {"dict": [[self._value(key), self._value(item)] for key, item in value.items()]}
        if isinstance(value, keras.Variable):
            return {"new_variable": [value.numpy().tolist(), value.dtype, value.trainable, value.name]}
        return {"object": keras.saving.serialize_keras_object(value)}


class _Reader:
    def __init__(self, stored: Json, model: keras.Model) -> None:
        self._stored = stored
        self._calls = {layer.name: (layer, calls) for layer, calls in _internals.outputs_by_call(model).items()}
        heads = [entry["head"] for entry in stored["members"]]
        self._members = [Member(name, kind, _class_called(kind), *flags) for name, kind, *flags in heads]

    def outline(self) -> Outline:
        ports = {}
        for member, entry in zip(self._members, self._stored["members"], strict=True):
            for name in ("layers", "variables", "calls", "ranges", "body"):
                setattr(member, name, self._value(entry[name]))
            for name, value in entry["attributes"].items():
                # An object is only of use to the class's own code, and may need a custom object that is not given.
                if member.cls or '"object"' not in json.dumps(value):
                    with contextlib.suppress(Exception):
                        member.attributes[name] = self._value(value)
            if entry["port"]:
                ports[member] = Port(*self._value(entry["port"]))
        return Outline(self._members[0], ports, dict(self._value(self._stored["rounded"])), self._members[0])

    def _value(self, value: Json) -> Any:
        match value:
            case list():
                return list(map(self._value, value))
            case {"member": index}:
                return self._members[index]
            case {"layer": [name, index]}:
                return _internals.all_layers(self._calls[name][0])[index]
            case {"variable": [name, index, own_name, position]}:
                # Frozen variables are listed after the others, and what is frozen may have changed.
                variables = _internals.own_variables(self._value({"layer": [name, index]}))
                alike = [variable for variable in variables if variable.name == own_name]
                return alike[0] if len(alike) == 1 else variables[position]
            case {"tensor": [name, call, index]}:
                return self._calls[name][1][call][index]
            case {"before_norm": tensor}:
                return BeforeNorm(self._value(tensor))
            case {"tuple": items}:
                return tuple(self._value(items))
            case {"dict": pairs}:
                return dict(self._value(pairs))
            case {"new_variable": [values, dtype, trainable, name]}:
                return keras.Variable(values, dtype=dtype, trainable=trainable, name=name)
            case {"object": config}:
                return keras.saving.deserialize_keras_object(config)
        return value


def _class_called(kind: str) -> type | None:
    found = keras.saving.get_registered_object(kind) or getattr(keras.layers, kind, None)
    found = found or {"Functional": _internals.Functional, "Sequential": keras.Sequential}.get(kind)
    return found if isinstance(found, type) and issubclass(found, keras.Layer) else None

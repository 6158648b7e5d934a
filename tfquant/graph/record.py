"""What a quantized model remembers about how it was made."""

import json
import re
import zlib
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.graph.graph import Graph, Note
from tfquant.graph.target import TARGETS, Target
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.recipe import Recipe


class Check(NamedTuple):
    """What `quantize` measured against the float model. It holds for as long as the weights have this `fingerprint`."""

    fingerprint: int | None = None
    sqnrs: Mapping[str, float] = MappingProxyType({})
    """By output, in dB."""
    kls: Mapping[str, float] = MappingProxyType({})
    """For the outputs that are token logits."""
    notes: Sequence[Note] = ()


class Record(NamedTuple):
    """`recipe` is None for a float model, and for one whose quantizers were placed by hand. `Graph` has the rest."""

    recipe: Recipe | None = None
    notes: tuple[Note, ...] = ()
    gains: Mapping[str, list[float]] = MappingProxyType({})
    origins: Mapping[str, tuple[str, str]] = MappingProxyType({})
    reasons: Mapping[str, str] = MappingProxyType({})
    repairs: Sequence[Mapping[str, object]] = ()
    columns: Sequence[str] = ()
    check: Check = Check()
    hub_name: str | None = None

    @classmethod
    def of(cls, graph: Graph, recipe: Recipe) -> "Record":
        """What placement and calibration have noted in the graph."""
        known = graph.gains, graph.origins, graph.reasons, graph.repairs, graph.columns
        return cls(recipe, tuple(graph.notes), *known, hub_name=graph.hub_name)

    @property
    def target(self) -> Target:
        return TARGETS[self.recipe.target if self.recipe else None]

    @property
    def states(self) -> Mapping[str, str | int]:
        return self.recipe.states if self.recipe else {}

    def checked_against(self, model: keras.Model) -> "Record":
        """Without the check's figures, if they are not true of the model any more."""
        is_current = self.check.fingerprint is not None and self.check.fingerprint == fingerprint_of(model)
        return self if is_current else self._replace(check=Check())

    def to_json(self) -> str:
        assert self.recipe
        fields = {**self._asdict(), "recipe": json.loads(self.recipe.to_json()), "check": self.check._asdict()}
        return json.dumps(fields, default=dict)

    @classmethod
    def from_json(cls, text: str) -> "Record":
        stored = json.loads(text)
        notes = [Note(*note) for note in stored["notes"]]
        # Format version 1 has its reasons among the notes, in these words.
        stored.setdefault("reasons", {name: text for name, text in notes[::-1] if " float, since " in text})
        # Format version 2 has the check's figures, but nothing that tells whether they still hold.
        stored.pop("sqnrs", None)
        notes = [note for note in notes if not re.match("its SQNR against|with the preset 'int8-dynamic'", note.text)]
        check = Check(**stored.get("check", {}))
        check = check._replace(notes=[Note(*note) for note in check.notes])
        recipe = Recipe.from_json(json.dumps(stored["recipe"]))
        return cls(**{**stored, "recipe": recipe, "notes": tuple(notes), "check": check})

    def restore(self, graph: Graph) -> Graph:
        """Gives the trace of a quantized model back what placement knew."""
        graph.gains, graph.origins, graph.reasons = dict(self.gains), dict(self.origins), dict(self.reasons)
        graph.columns = self.columns
        return graph


def fingerprint_of(model: keras.Model) -> int:
    """Changes with any weight or range. A sum, since a file may hold them in another order."""
    functional = _internals.functional_of(model)
    layers = _internals.flat_layers(functional) if functional else [model]
    variables = {id(variable): variable for layer in layers for variable in layer.weights}
    return sum(
        zlib.crc32(np.ascontiguousarray(tf.convert_to_tensor(variable)).ravel().view(np.uint8).data)
        for variable in variables.values()
    )


def write_record(graph: Graph, recipe: Recipe, check: Check | None = None) -> None:
    """Has the graph's first quantizing layer hold what the graph knows."""
    record = Record.of(graph, recipe)._replace(check=check or Check())
    layers = (node.layer for node in graph.nodes if isinstance(node.layer, Quantizer | QuantizeWrapper))
    if (first := next(layers, None)) is not None:
        first.record = record.to_json()


def store_record(model: keras.Model, record: Record) -> None:
    """Replaces the record of a model that has one."""
    for layer in _internals.all_layers(model):
        if isinstance(vars(layer).get("record"), str):
            layer.record = record.to_json()


def read_record(model: keras.Model) -> Record:
    """What the model remembers. It is empty for a float model."""
    for layer in _internals.all_layers(model):
        if isinstance(vars(layer).get("record"), str):
            return Record.from_json(layer.record)
    return Record()


def quantizers_in(layer: keras.Layer) -> list[Quantizer]:
    """Every quantizer in a model or layer, at any depth."""
    return [inner for inner in _internals.all_layers(layer) if isinstance(inner, Quantizer)]

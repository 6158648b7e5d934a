"""What a quantized model remembers about how it was made."""

import json
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import keras

from tfquant import _internals
from tfquant.graph.graph import Graph, Note
from tfquant.graph.target import TARGETS, GraphTarget
from tfquant.layers import Quantizer, QuantizeWrapper
from tfquant.recipe import Recipe


class Record(NamedTuple):
    """`recipe` is None for a float model, and for one whose quantizers were placed by hand. `Graph` has the rest."""

    recipe: Recipe | None = None
    notes: tuple[Note, ...] = ()
    gains: Mapping[str, list[float]] = MappingProxyType({})
    origins: Mapping[str, tuple[str, str]] = MappingProxyType({})
    reasons: Mapping[str, str] = MappingProxyType({})
    sqnrs: Mapping[str, float] = MappingProxyType({})
    repairs: Sequence[Mapping[str, object]] = ()
    """The rules that repairs added to the recipe, as JSON has them."""

    @classmethod
    def of(cls, graph: Graph, recipe: Recipe) -> "Record":
        return cls(recipe, tuple(graph.notes), graph.gains, graph.origins, graph.reasons, graph.sqnrs, graph.repairs)

    @property
    def target(self) -> GraphTarget:
        return TARGETS[self.recipe.target if self.recipe else None]

    @property
    def states(self) -> Mapping[str, str | int]:
        return self.recipe.states if self.recipe else {}

    def to_json(self) -> str:
        assert self.recipe
        fields = {name: dict(value) if isinstance(value, Mapping) else value for name, value in self._asdict().items()}
        return json.dumps({**fields, "recipe": json.loads(self.recipe.to_json())})

    def restore(self, graph: Graph) -> Graph:
        """Gives the trace of a quantized model back what placement knew."""
        graph.gains, graph.origins, graph.reasons = dict(self.gains), dict(self.origins), dict(self.reasons)
        return graph


def write_record(graph: Graph, recipe: Recipe) -> None:
    layers = (node.layer for node in graph.nodes if isinstance(node.layer, Quantizer | QuantizeWrapper))
    if (first := next(layers, None)) is not None:
        first.record = Record.of(graph, recipe).to_json()


def store_record(model: keras.Model, record: Record) -> None:
    """Replaces the record of a model that has one."""
    for layer in _internals.all_layers(model):
        if isinstance(layer, Quantizer | QuantizeWrapper) and layer.record:
            layer.record = record.to_json()


def read_record(model: keras.Model) -> Record:
    for layer in _internals.all_layers(model):
        if isinstance(layer, Quantizer | QuantizeWrapper) and layer.record:
            stored = json.loads(layer.record)
            notes = tuple(Note(*note) for note in stored["notes"])
            # Format version 1 has its reasons among the notes, in these words.
            stored.setdefault("reasons", {name: text for name, text in notes[::-1] if " float, since " in text})
            return Record(**{**stored, "recipe": Recipe.from_json(json.dumps(stored["recipe"])), "notes": notes})
    return Record()


def quantizers_in(layer: keras.Layer) -> list[Quantizer]:
    """Every quantizer in a model or layer, at any depth."""
    return [inner for inner in _internals.all_layers(layer) if isinstance(inner, Quantizer)]

"""The user's layers and nested models, and where each lies in the flat graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras


@dataclass(eq=False)
class Member:
    """One layer or model of the user's, and what stands for it in the quantized model."""

    name: str
    kind: str
    """The name that its class is registered under."""
    cls: type | None
    """None if the model was opened without that class."""
    is_model: bool
    trainable: bool
    layers: list["Member"] = field(default_factory=list)
    """A model's `layers`, or those inside a layer."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """What its constructor or `build` set, with a `Member` for each layer that the graph uses."""
    variables: list[keras.Variable] = field(default_factory=list)
    """What stands for those of its own."""
    body: keras.Layer | None = None
    """Its copy, if the graph has that. Or else the layer that a pass put in its place."""
    calls: list[keras.Layer] = field(default_factory=list)
    """The flat layers that compute it, without quantizers."""
    ranges: list[keras.Layer] = field(default_factory=list)
    """The quantizers of its outputs."""

    def tree(self) -> list["Member"]:
        """Itself and all that it holds, each once."""
        found: dict[Member, None] = {}

        def visit(member: Member) -> None:
            if member not in found:
                found[member] = None
                for inner in (*member.layers, *members_in(member.attributes)):
                    visit(inner)

        visit(self)
        return list(found)


class BeforeNorm(NamedTuple):
    """The output of a layer that has a batch norm folded into it. No call of the graph computes it."""

    call: Any
    """The layer's `Node`, and in a finished model its wrapper's output."""


class Port(NamedTuple):
    """The tensors of a member's first call, nested as it takes and returns them."""

    inputs: Any
    outputs: Any


def members_in(value: object) -> Iterator[Member]:
    """Those in nested lists and dicts."""
    if isinstance(value, Member):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from members_in(item)

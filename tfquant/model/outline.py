"""The owner's view of a quantized model: the float model's layers and nested models, over the flat ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras

from tfquant import _internals
from tfquant.graph import Graph, Node, Tensor, annotate, quantizers_in
from tfquant.graph.graph import tensors_in
from tfquant.graph.members import BeforeNorm, Member, Port
from tfquant.graph.replaying import Replay
from tfquant.layers import Quantizer, QuantizeWrapper, Smoothing, TiedTable, unwrapped


@dataclass(eq=False)
class Outline:
    """A nested model has an outline of its own, which shares the members and has its own tensors."""

    root: Member
    ports: dict[Member, Port]
    rounded: dict[Tensor, Tensor]
    """For each input of a member that lies on a grid, the output of the quantizer's call that put it there."""
    whole: Member
    """The root of the outermost model."""
    views: dict[tuple[Member, str], Any] = field(default_factory=dict)
    """What the owner has been given so far."""

    def set_trainable(self, member: Member, trainable: bool) -> None:
        """Freezes or thaws the member and all that it holds. A range trains as long as any layer behind it does."""
        members = member.tree()
        for each in members:
            each.trainable = trainable
            for layer in _computing_layers(each):
                layer.trainable = trainable
        wrappers = {layer for each in members for layer in each.calls if isinstance(layer, QuantizeWrapper)}
        for wrapper in wrappers:
            wrapper.follow_trainable()
        for quantizer in {quantizer for each in members for quantizer in each.ranges}:
            owners = self._owners[quantizer]
            deciding = [owner for owner in owners if owner.variables] or owners
            quantizer.trainable = any(owner.trainable for owner in deciding)

    @cached_property
    def _owners(self) -> Mapping[keras.Layer, list[Member]]:
        owners = defaultdict(list)
        for member in self.whole.tree():
            for quantizer in member.ranges:
                owners[quantizer].append(member)
        return owners


def outline_of(replayed: Replay) -> Outline:
    """Tells each member what now stands for it."""
    graph, tensors = replayed.graph, replayed.tensors
    assert graph.root
    flat = set(_internals.flat_layers(replayed.model))
    nodes = [node for node in graph.nodes if node.layer in flat]
    _assign_calls(graph, nodes)
    _assign_ranges(graph, nodes)
    present = {id(variable) for variable in replayed.model.weights}
    for member in graph.root.tree():
        _assign_variables(member, present)

    made = {y for calls in _internals.outputs_by_call(replayed.model).values() for outputs in calls for y in outputs}
    tensors = {x: y for x, y in tensors.items() if y in made}
    ports = moved_ports(graph.ports, tensors, lambda node: node.outputs[0])
    rounders = annotate(graph).rounders
    entering = [x for port in graph.ports.values() for x in tensors_in(port.inputs) if x in rounders and x in tensors]
    rounded = {tensors[x]: tensors[rounders[x][0].outputs[0]] for x in entering}
    return Outline(graph.root, ports, rounded, graph.root)


def moved_ports(
    ports: Mapping[Member, Port], moved: Mapping[Tensor, Tensor], folded: Callable[[Any], Tensor] = lambda call: call
) -> dict[Member, Port]:
    """The same in other tensors. One that `moved` lacks becomes None. `folded` gives a `BeforeNorm`'s tensor."""

    def move(value: Any) -> Any:
        if isinstance(value, BeforeNorm):
            return BeforeNorm(moved[folded(value.call)]) if folded(value.call) in moved else None
        return moved.get(value)

    return {member: Port(*(map_leaves(move, side) for side in port)) for member, port in ports.items()}


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Through lists, dicts and plain tuples."""
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _computing_layers(member: Member) -> list[keras.Layer]:
    """Without wrappers, each of which may serve a layer and its batch norm."""
    layers = [member.body] if member.body else []
    for layer in member.calls:
        if not isinstance(layer, QuantizeWrapper):
            layers.append(layer)
        elif layer.norm is not member.body or layer.norm is None:
            layers.append(layer.layer)
    return layers


def _assign_calls(graph: Graph, nodes: list[Node]) -> None:
    for node in nodes:
        for owner in (call.member for call in (node, node.norm) if call and call.member):
            if node.layer not in owner.calls and not isinstance(node.layer, Quantizer | Smoothing):
                owner.calls.append(node.layer)
        for layer in _internals.all_layers(node.layer):
            if (member := graph.members.get(id(layer))) and not member.is_model:
                member.body = layer
                # A layer inside a wrapped block has the block's ranges.
                if isinstance(node.layer, QuantizeWrapper) and node.layer not in member.calls:
                    member.ranges += quantizers_in(node.layer)
    assert graph.root
    for member in graph.root.tree():
        weighted = [getattr(layer, "layer", layer) for layer in member.calls if layer.weights]
        if member.body is None and weighted and member.variables and not member.is_model and not member.layers:
            member.body = weighted[-1]


def _assign_ranges(graph: Graph, nodes: list[Node]) -> None:
    """A range belongs to the layers that make its tensors. That of a model's input belongs to its readers."""
    by_name = {call.name: call.member for node in nodes for call in (node, node.norm) if call}
    readers, inputs = graph.consumers(), {x.name for x in graph.flat_inputs}
    for node in (node for node in nodes if isinstance(node.layer, Quantizer)):
        if node.sources[0] in inputs:
            owners = [reader.member for reader in readers[node.outputs[0]] if reader]
        else:
            owners = [by_name.get(name) for name in node.sources]
        for member in filter(None, owners):
            if node.layer not in member.ranges:
                member.ranges.append(node.layer)


def _assign_variables(member: Member, present: set[int]) -> None:
    """For a variable that a pass has replaced, takes the next one of its size among the member's layers."""
    known = set(map(id, member.variables))
    layers = [layer.head if isinstance(layer, TiedTable) else layer for layer in member.calls]
    layers = [unwrapped(layer) for layer in layers]
    spare = [x for layer in layers for x in _internals.own_variables(layer) if id(x) not in known]
    standing_in = {}
    for variable in member.variables:
        if id(variable) not in present:
            size = math.prod(variable.shape)
            index = next((index for index, x in enumerate(spare) if math.prod(x.shape) == size), None)
            standing_in[id(variable)] = variable if index is None else spare.pop(index)
    member.variables = [standing_in.get(id(variable), variable) for variable in member.variables]
    member.attributes = map_leaves(lambda value: standing_in.get(id(value), value), member.attributes)

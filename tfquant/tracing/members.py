"""Noting the user's layers and their attributes while a model is traced."""

from collections.abc import Mapping
from typing import Any

import keras

from tfquant import _internals
from tfquant.graph import Graph, Tensor
from tfquant.graph.graph import substitute, tensors_in
from tfquant.graph.members import Member, Port
from tfquant.tracing.copying import Copier


def register_members(graph: Graph, model: keras.Model) -> None:
    """Makes a `Member` of the model and of every layer in it."""

    def register(layer: keras.Layer) -> Member:
        if id(layer) not in graph.members:
            cls, is_model = type(layer), isinstance(layer, keras.Model)
            member = Member(layer.name, keras.saving.get_registered_name(cls), cls, is_model, layer.trainable)
            graph.members[id(layer)] = member
            for inner in _inner_layers(layer):
                register(inner)
            member.layers = list(map(register, _listed_layers(layer)))
        return graph.members[id(layer)]

    graph.root = register(model)


def finish_members(graph: Graph, model: keras.Model, copier: Copier, top_level: Mapping[Tensor, Tensor]) -> None:
    """Gives each member its attributes. A layer that the graph does not use is simply copied, like any other value."""
    layers = {id(layer): layer for layer in _all_layers(model)}
    for key, layer in layers.items():
        member = graph.members[key]
        if (copy := copier.copy_of(layer)) is not None:
            graph.members[id(copy)] = member
        _add_unseen_port(graph, layer, member, top_level)

    used = {node.member for node in graph.nodes} | set(graph.ports)
    whole = [graph.members.get(id(layer)) for node in graph.nodes for layer in _internals.all_layers(node.layer)]
    used.update(whole)

    def translated(value: Any) -> Any:
        if isinstance(value, keras.Layer):
            member = graph.members.get(id(value))
            is_used = member and not used.isdisjoint(member.tree())
            return member if is_used else copier(value)
        if isinstance(value, keras.KerasTensor):  # Its history would keep the whole float model in memory.
            return keras.KerasTensor(value.shape, value.dtype, name=value.name)
        if isinstance(value, dict):
            return {key: translated(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(translated, value))
        return tuple(map(translated, value)) if type(value) is tuple else copier(value)

    for key, layer in layers.items():
        member, own = graph.members[key], _internals.own_attributes(layer)
        if hasattr(layer, "preprocess_samples"):  # A quantized task gets these in its own way.
            own = {name: value for name, value in own.items() if name.lstrip("_") not in ("preprocessor", "sampler")}
        if not used.isdisjoint(member.tree()):
            member.attributes = {name: translated(value) for name, value in own.items()}
            member.variables = list(map(copier, _float_variables(layer)))
    _note_unused(graph)


def port_for(args: tuple, kwargs: dict[str, Any], results: list[Tensor], nesting: Any) -> Port:
    """That of a call with these arguments. `nesting` is the structure of its results, if that is known."""
    tensors = tensors_in([args, kwargs])
    is_one_argument = len(keras.tree.flatten(args[0])) == len(tensors) == len(tensors_in(args[0]))
    inputs = args[0] if is_one_argument else list(dict.fromkeys(tensors))
    if nesting is not None and len(keras.tree.flatten(nesting)) == len(results):
        return Port(inputs, keras.tree.pack_sequence_as(nesting, results))
    return Port(inputs, results[0] if len(results) == 1 else results)


def _add_unseen_port(graph: Graph, layer: keras.Layer, member: Member, top_level: Mapping[Tensor, Tensor]) -> None:
    """An input layer is never called. Nor is a model whose inputs and outputs the whole model is built on."""
    if isinstance(layer, keras.layers.InputLayer):
        port = Port(layer.output, layer.output)
    elif member is not graph.root and (functional := _internals.functional_of(layer)):
        port = Port(*_internals.interface_of(functional))
    else:
        return
    if top_level.keys() >= set(tensors_in(port)):
        graph.ports.setdefault(member, Port(*substitute(list(port), top_level)))


def _note_unused(graph: Graph) -> None:
    assert graph.root
    for name, value in graph.root.attributes.items():
        if isinstance(value, keras.Layer) and value.trainable_weights:
            graph.note(value.name, f"stays float as the attribute {name!r}, since the model's call does not use it")


def _float_variables(layer: keras.Layer) -> list[keras.Variable]:
    """Its own, without LoRA's adapters, which a copy has merged."""
    return [variable for variable in _internals.own_variables(layer) if not variable.name.startswith("lora_")]


def _listed_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer.layers if isinstance(layer, keras.Model) else _internals.sublayers(layer)


def _inner_layers(layer: keras.Layer) -> list[keras.Layer]:
    return [*_listed_layers(layer), *_internals.sublayers(layer)]


def _all_layers(model: keras.Model) -> list[keras.Layer]:
    found = {id(model): model}
    pending = [model]
    while pending:
        for inner in _inner_layers(pending.pop()):
            if id(inner) not in found:
                found[id(inner)] = inner
                pending.append(inner)
    return list(found.values())

"""From a graph back to a Keras model."""

import copy
import dataclasses
from typing import Any, NamedTuple

import keras

from tfquant.graph.graph import RENAMED, Graph, Loss, Node, Tensor, like, substitute
from tfquant.layers import Quantizer
from tfquant.layers.losses import AddLoss


class Replay(NamedTuple):
    """A Functional model, and where it has each tensor of its graph."""

    model: keras.Model
    graph: Graph
    """As it was replayed, with the calls that compute its losses."""
    tensors: dict[Tensor, Tensor]


def to_model(graph: Graph, model_class: type[keras.Model] = keras.Model) -> keras.Model:
    """The model of its `replay`."""
    return replay(graph, model_class).model


def replay(graph: Graph, model_class: type[keras.Model]) -> Replay:
    """The model has the original's input and output names."""
    graph = _with_losses(graph)
    # Keras names an output after its last layer, and `compile` picks losses by that name.
    producers = {tensor: node for node in graph.nodes for tensor in node.outputs}
    last = [producers.get(tensor) for tensor in graph.flat_outputs]
    wanted = dict(zip(graph.output_names, last, strict=True))
    for node in graph.nodes:
        holder = wanted.get(node.name, node)
        node.layer.name = node.name if holder and holder.layer is node.layer else node.name + RENAMED
    for name, output in wanted.items():
        if output and isinstance(output.layer, Quantizer) and len(output.layer.sources) == last.count(output) == 1:
            output.layer.name = name

    inputs = [keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name) for x in graph.flat_inputs]
    tensors = dict(zip(graph.flat_inputs, inputs, strict=True))

    def call(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
        results = node.layer(*args, **kwargs)
        tensors.update(zip(node.outputs, keras.tree.flatten(results), strict=True))
        return results

    outputs = graph.run(inputs, call)
    for index, (name, output) in enumerate(zip(graph.output_names, last, strict=True)):
        if output and output.layer.name != name:
            outputs[index] = keras.layers.Identity(name=name, autocast=False)(outputs[index])
    pack = keras.tree.pack_sequence_as
    model = model_class(pack(graph.inputs, inputs), pack(graph.outputs, outputs), name=graph.name)
    return Replay(model, graph, tensors)


def _with_losses(original: Graph) -> Graph:
    """Keras keeps only the calls that lead to an output. So each loss hangs on a result of its block."""
    nodes, loss_nodes = list(map(copy.copy, original.nodes)), list(map(copy.copy, original.loss_nodes))
    losses = list(map(copy.copy, original.losses))
    graph = dataclasses.replace(original, nodes=nodes, losses=losses, loss_nodes=loss_nodes)
    for loss in losses:
        _attach(graph, loss)
    return graph


def _attach(graph: Graph, loss: Loss) -> None:
    made_at = {y: index for index, node in enumerate(graph.nodes) for y in node.outputs}
    live = {*graph.flat_outputs, *(x for node in graph.needed_for(graph.flat_outputs) for x in node.inputs)}
    result = max(live.intersection(loss.results) or graph.flat_outputs, key=lambda y: made_at.get(y, -1))
    own = Graph("loss", [], nodes=graph.loss_nodes).needed_for(loss.terms)
    graph.loss_nodes = [node for node in graph.loss_nodes if node not in own]
    read = [result, *loss.terms, *(x for node in own for x in node.inputs)]
    position = 1 + max(made_at.get(x, -1) for x in read)

    layer = AddLoss(loss.when, activity_regularizer=loss.regularizer)
    call = Node(layer, graph.claim(layer, "add_loss"), (result, *loss.terms), {}, [like(result)])
    moved = {result: call.outputs[0]}
    for node in graph.nodes[position:]:
        node.args, node.kwargs = substitute((node.args, node.kwargs), moved)
    graph.nodes[position:position] = [*own, call]
    graph.move(moved)

"""One grid for a state's input and its output, so that a caller can copy the bytes."""

from collections.abc import Mapping

import keras

from tfquant.graph.graph import Graph, Node, Tensor, substitute
from tfquant.passes.states import links_of
from tfquant.placement.ranges import Range, add_use


def tie_states(graph: Graph, states: Mapping[str, str | int], rounders: Mapping[Tensor, list[Node]]) -> None:
    """Comes between planning the ranges and making their quantizers."""
    for index, output in links_of(graph, states).items():
        x, y = graph.flat_inputs[index], graph.flat_outputs[output]
        if y not in rounders:
            continue
        rounder, readers = rounders[y][0], set(graph.consumers()[x])
        source = next((node for node in graph.nodes if rounder.inputs[0] in node.outputs), None)
        if source and readers == {source} and source.config.family == "recurrent" and y is rounder.outputs[0]:
            _leave_to_cell(graph, output, rounder)
        else:
            _round_input(graph, x, rounder.layer)


def _leave_to_cell(graph: Graph, output: int, rounder: Node) -> None:
    """A cell keeps its state on a grid of its own, or in float, so the output skips the rounding after the layer."""
    outputs = graph.flat_outputs
    outputs[output] = rounder.inputs[0]
    graph.outputs = keras.tree.pack_sequence_as(graph.outputs, outputs)
    if not graph.consumers()[rounder.outputs[0]]:
        graph.nodes.remove(rounder)
        rounder.layer.uses[:] = [use for use in rounder.layer.uses if use.node is not rounder]


def _round_input(graph: Graph, x: Tensor, range: Range) -> None:
    entries = [node for node in graph.consumers()[x] if node and isinstance(node.layer, Range)]
    for node in entries:
        range.absorb(node.layer)
    if not entries:
        entries = [add_use(graph, x, range, [x.name], None).node]
        graph.nodes.pop()
    others = [node for node in graph.nodes if node not in entries]
    for node in others:
        node.args, node.kwargs = substitute((node.args, node.kwargs), {x: entries[0].outputs[0]})
    graph.nodes = [*entries, *others]

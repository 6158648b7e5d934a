"""What a model carries from one call to the next: the state of stateful layers, and pairs of an input and an output."""

from collections.abc import Mapping

import keras

from tfquant.data import input_names
from tfquant.errors import TfquantError, check_choice
from tfquant.graph.graph import Graph, Node, Tensor, output_names
from tfquant.layers.loops import loops_in, with_options
from tfquant.streaming import Links
from tfquant.streaming.carry import state_variables


def links_of(graph: Graph, states: Mapping[str, str | int]) -> Links:
    """A recipe's `states` by position."""
    inputs, outputs, links = input_names(graph.inputs), output_names(graph), {}
    for name, output in states.items():
        check_choice("state input", name, inputs)
        if not (isinstance(output, int) and 0 <= output < len(outputs)):
            check_choice("state output", output, outputs)
        index = output if isinstance(output, int) else outputs.index(output)
        x, y = graph.flat_inputs[inputs.index(name)], graph.flat_outputs[index]
        if (x.shape[1:], x.dtype) != (y.shape[1:], y.dtype) or None in x.shape[1:]:
            raise TfquantError(
                f"The state {name!r} is {x.dtype} {x.shape}, and its next value {outputs[index]!r} is {y.dtype} "
                f"{y.shape}. Pair it with an output of its own type and shape, which only the batch may leave open."
            )
        links[inputs.index(name)] = index
    return links


def open_states(graph: Graph, states: Mapping[str, str | int]) -> Links:
    """Readies a model's own graph for a file, in which every state is an input and an output."""
    pack = keras.tree.pack_sequence_as
    graph.own_names = pack(graph.inputs, input_names(graph.inputs)), pack(graph.outputs, output_names(graph))
    links = {**links_of(graph, states), **_expose_stateful(graph)}
    graph.states = {input_names(graph.inputs)[index]: output_names(graph)[output] for index, output in links.items()}
    return links


def _expose_stateful(graph: Graph) -> Links:
    """Gives each stateful layer its state as further inputs and outputs of the graph, which become flat lists."""
    inputs: dict[int, Tensor] = {}
    latest: dict[int, Tensor] = {}
    for node in graph.nodes:
        if state_variables(node.layer):
            _expose(graph, node, inputs, latest)
    if not inputs:
        return {}
    for x, name in zip(graph.flat_inputs, input_names(graph.inputs), strict=True):
        x.name = name
    links = {len(graph.flat_inputs) + index: len(graph.flat_outputs) + index for index in range(len(inputs))}
    graph.output_names = [*output_names(graph), *(graph.claim(x, f"next_{x.name}") for x in inputs.values())]
    graph.inputs, graph.outputs = [*graph.flat_inputs, *inputs.values()], [*graph.flat_outputs, *latest.values()]
    return links


def _expose(graph: Graph, node: Node, inputs: dict[int, Tensor], latest: dict[int, Tensor]) -> None:
    """Both mappings are by the variable's id. A second call of a layer goes on from the first."""
    loops = loops_in(node.layer)
    if not loops:
        raise TfquantError(
            f"{node.name} holds a stateful layer and cannot be opened, so its state cannot be exported. Call that "
            "layer from a Functional model, or pass its state as an input and an output."
        )
    if len(node.args) > 1 or "initial_state" in node.kwargs:  # Keras then never reads the variables.
        node.layer = with_options(node.layer, stateful=False)
        return
    nested = [state for loop in loops for state in loop.states]
    variables = keras.tree.flatten(nested)
    for index, variable in enumerate(variables):
        if id(variable) not in inputs:
            name = graph.claim(variable, f"{node.name}_state" + f"_{index}" * (len(variables) > 1))
            inputs[id(variable)] = latest[id(variable)] = keras.KerasTensor(variable.shape, "float32", name=name)
    node.kwargs["initial_state"] = keras.tree.pack_sequence_as(nested, [latest[id(each)] for each in variables])
    if not loops[0].return_state:
        node.outputs = [*node.outputs, *(keras.KerasTensor(each.shape, "float32") for each in variables)]
    latest |= dict(zip(map(id, variables), node.outputs[-len(variables) :], strict=True))
    node.layer = with_options(node.layer, stateful=False, return_state=True)

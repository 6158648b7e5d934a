"""A model's state as inputs and outputs of its file."""

from dataclasses import replace

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.exporting.job import Options, type_for
from tfquant.exporting.source import Source
from tfquant.graph import Node
from tfquant.layers import QuantizedCell, Quantizer
from tfquant.recipe import Precision
from tfquant.runtimes.session import Session


def with_state_types(source: Source, options: Options) -> Options:
    """A state has one type at both ends: that of its grid if any other input or output is an integer, else float32."""
    states, readers = source.graph.states, source.graph.consumers()
    if not states:
        return options
    inputs = {name: type_for(name, options.input_type) for name in source.input_names}
    outputs = {name: type_for(name, options.output_type) for name in source.output_names}
    others = {*(inputs[name] for name in inputs if name not in states), *outputs.values()} - {"float32"}
    tensors = dict(zip(source.input_names, source.graph.flat_inputs, strict=True))
    results = dict(zip(source.output_names, source.graph.flat_outputs, strict=True))
    for name, output in states.items():
        sides = (options.input_type, name), (options.output_type, output)
        chosen = {types[key] for types, key in sides if not isinstance(types, str) and key in types}
        if len(chosen) > 1:
            raise TfquantError(f"The state {name!r} and its next value {output!r} need one type. Name only one.")
        precision = _precision_of(readers[tensors[name]][0], source.annotations.quantizer(results[output]))
        own = "float32"
        if others and precision and precision.is_integer:
            own = "int16" if precision.format.bits > 8 else "uint8" if others == {"uint8"} else "int8"
        inputs[name] = outputs[output] = chosen.pop() if chosen else own
    return replace(options, input_type=inputs, output_type=outputs)


def check_state_grids(session: Session) -> None:
    """A caller copies a state's bytes from an output to its input, so both must be on one grid."""
    grids = session.metadata.grids
    for name, output in session.metadata.states.items():
        if grids.get(name) != grids.get(output):
            raise TfquantError(
                f"The state {name!r} and the output {output!r} lie on different grids. Check that the recipe's states "
                "pair each input with its own next value."
            )


def _precision_of(reader: Node | None, output: Quantizer | None) -> Precision | None:
    """That of a state, given the call that reads it and the quantizer of its next value."""
    if reader is None or output is not None:
        return output.precision if output and reader and reader.layer is output else None
    cell = next((each for each in _internals.all_layers(reader.layer) if isinstance(each, QuantizedCell)), None)
    return cell.precision if cell else None

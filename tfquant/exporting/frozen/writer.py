"""A Keras model as a frozen inference graph."""

import itertools
import re
from collections.abc import Mapping

import keras
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.exporting.freezing import freeze
from tfquant.exporting.frozen.folding import fold_constants, simplify
from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.loops import unroll_all
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.substitutes import Substitute, substituted
from tfquant.graph import Note
from tfquant.graph.graph_def import GraphDef, node_of
from tfquant.loading.graph_def import QUANTIZER_SCOPE, impure_nodes
from tfquant.runtimes.session import Metadata
from tfquant.runtimes.tensorflow import open_graph


def write_frozen(
    source: Source, options: Options, substitutes: Mapping[str, Substitute]
) -> tuple[Artifact, GraphDef, dict[str, str]]:
    """Returns the file, its graph, and the Keras layer of each node."""
    options.allow_only(".pb", "batch_size")
    batch_size = options.batch_size or source.graph.flat_inputs[0].shape[0] or 1
    unroll_all(source.graph)
    graph_def, inputs, outputs, _ = freeze(source, batch_size, _round, apart=False, substitutes={})
    _refuse_randomness(source, graph_def)
    outputs = simplify(graph_def, outputs)
    _refuse_functions(source, graph_def)
    outputs = fold_constants(graph_def, outputs)
    graph_def = substituted(graph_def, substitutes)
    outputs = fold_constants(graph_def, simplify(graph_def, outputs))

    wishes = [*source.input_names, *source.output_names]
    names, layers = _rename(source, graph_def, inputs, outputs, wishes)
    inputs, outputs = names[: len(inputs)], names[len(inputs) :]
    signature = zip(inputs, source.signature(batch_size), strict=True)
    specs = [keras.KerasTensor(spec.shape, spec.dtype.name, name=name) for name, spec in signature]
    session = open_graph(graph_def, specs, outputs, Metadata.of(source.graph))
    artifact = Artifact(graph_def.SerializeToString(deterministic=True), session)
    artifact.notes = [
        Note(wish, f"its node is called {name}, since the name is taken or not valid in a graph")
        for wish, name in zip(wishes, names, strict=True)
        if wish != name
    ]
    if source.roundings:
        artifact.all_float = "a frozen graph rounds to the grids in float32"
    return artifact, graph_def, layers


def _round(rounding: Rounding, x: tf.Tensor) -> tf.Tensor:
    with tf.name_scope(QUANTIZER_SCOPE):
        return rounding.grid.round(x) if rounding.weights is None else tf.constant(rounding.values)


def _refuse_randomness(source: Source, graph_def: GraphDef) -> None:
    for node in graph_def.node:
        if "Random" in node.op:
            raise TfquantError(
                f"{source.layer_of(node.name) or node.name} draws random numbers at inference ({node.op}), which a "
                "frozen graph cannot. Pass the noise as an input."
            )


def _refuse_functions(source: Source, graph_def: GraphDef) -> None:
    for node in graph_def.node:
        if any(value.HasField("func") or value.list.func for value in node.attr.values()):
            raise TfquantError(
                f"{source.layer_of(node.name) or node.name} needs a loop or a branch ({node.op}), which a frozen graph "
                "leaves out. Give sequences a fixed length, or export to .onnx."
            )
    for node in impure_nodes(graph_def):
        raise TfquantError(
            f"{source.layer_of(node.name) or node.name} uses {node.op}, which needs more than the graph's own file. "
            "Move that step out of the model."
        )


def _rename(
    source: Source, graph_def: GraphDef, inputs: list[str], outputs: list[str], wishes: list[str]
) -> tuple[list[str], dict[str, str]]:
    """Names nodes "layer/op" and adds a node for each output. Returns the interface's names, and each node's layer."""
    layers: dict[str, str] = {}

    def claim(layer: str, *parts: str) -> str:
        wish = re.sub(r"[^A-Za-z0-9_./-]", "_", "/".join([layer, *parts]))
        wish = wish if wish[0].isalnum() else f"n{wish}"
        numbered = (f"{wish}_{number}" for number in itertools.count(1))
        name = next(name for name in itertools.chain([wish], numbered) if name not in layers)
        layers[name] = layer
        return name

    names = [claim(wish) for wish in wishes]
    renamed = dict(zip(map(node_of, inputs), names, strict=False))
    for node in graph_def.node:
        if node.name not in renamed:
            scope = [QUANTIZER_SCOPE] if QUANTIZER_SCOPE in node.name else []
            renamed[node.name] = claim(source.layer_of(node.name) or source.graph.name, *scope, node.op)

    def moved(tensor: str) -> str:
        name, colon, index = tensor.partition(":")
        return renamed[name] + colon + index

    for node in graph_def.node:
        node.name, node.input[:] = renamed[node.name], [moved(tensor) for tensor in node.input]
    for name, tensor, spec in zip(names[len(inputs) :], outputs, source.graph.flat_outputs, strict=True):
        dtype = tf.as_dtype(spec.dtype).as_datatype_enum
        graph_def.node.add(name=name, op="Identity", input=[moved(tensor)]).attr["T"].type = dtype
    return names, layers

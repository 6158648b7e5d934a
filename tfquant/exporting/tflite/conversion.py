"""TensorFlow's converter, used for the float graph alone."""

import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterator

import tensorflow as tf
from flatbuffers import flexbuffers

from tfquant import _internals
from tfquant.errors import TfquantError, summary
from tfquant.exporting.source import Rounding, Source
from tfquant.exporting.tflite.editor import Op, Subgraph, read

MARKER = "Print"
"""Stands for an activation's quantizer. It has a side effect, so the converter neither moves nor folds it."""


def convert(source: Source, batch_size: int | None) -> tuple[list[Subgraph], dict[Op, Rounding]]:
    """The model in float, with its weights on their grids, and what each `MARKER` in it rounds to."""
    roundings = [None, *source.roundings.values()]
    numbers = {rounding: number for number, rounding in enumerate(roundings)}
    # Trained constants pass through the converter as inputs. So it cannot change them, and they stay who they are.
    trained = {rounding: rounding.values for rounding in source.roundings.values() if rounding.values is not None}

    def function(inputs: list[tf.Tensor], constants: list[tf.Tensor]) -> list[tf.Tensor]:
        given: dict[Rounding | None, tf.Tensor] = dict(zip(trained, constants, strict=True))

        def mark(rounding: Rounding | None, x: tf.Tensor) -> tf.Tensor:
            if rounding in given:
                return given[rounding]
            return tf.raw_ops.Print(input=x, data=[x], message=str(numbers[rounding]))

        # An output loses its name to "Identity". This way a marker's does, and not that of the last layer.
        return [mark(None, y) for y in source.call(inputs, mark)]

    specs = source.signature(batch_size), [tf.TensorSpec(values.shape) for values in trained.values()]
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    graph_def, inputs, outputs = _internals.frozen_graph(traced)
    ports = [tf.TensorSpec.from_spec(spec, name) for spec, name in zip(tf.nest.flatten(specs), inputs, strict=True)]
    if any((y.shape.rank or 0) > 5 for op in traced.graph.get_operations() for y in op.outputs):
        _fence_products(graph_def)
    try:
        with quiet():
            subgraphs = read(_internals.tflite_from_graph(graph_def, ports, outputs))
    except Exception as error:  # The converter's errors share no base class.
        layer, cause = source.layer_of(str(error)), re.search(r"error: (?!.*loc\()(.+)", str(error))
        raise TfquantError(
            f"TFLite cannot convert {layer or source.graph.name}: {cause[1][:300] if cause else summary(error)}. "
            "Replace that layer, or give the inputs a fixed shape."
        ) from error

    _name_by_layer(subgraphs, source)
    for rounding, values in reversed(trained.items()):
        x = subgraphs[0].inputs.pop()
        x.data, x.rounding = values, rounding
        x.fields.name = f"{rounding.layer}/{rounding.quantizer.name.removesuffix('_quantizer')}"
    ops = [op for subgraph in subgraphs for op in subgraph.ops]
    if unknown := [op for op in ops if not op.is_builtin and op.kind != MARKER]:
        missing = ", ".join(dict.fromkeys(f"{op.layers[0]} uses {op.kind}" for op in unknown))
        raise TfquantError(f"{missing}, which TFLite does not have for these inputs. Replace that layer.")
    messages = {op: flexbuffers.Loads(op.fields.customOptions.tobytes()) for op in ops if op.kind == MARKER}
    markers = {op: rounding for op, options in messages.items() if (rounding := roundings[int(options["message"])])}
    for subgraph in subgraphs:
        subgraph.rewrite(lambda op: op.inputs[0] if op.kind == MARKER and op not in markers else None)
    return subgraphs, markers


def _fence_products(graph_def: tf.compat.v1.GraphDef) -> None:
    """The converter merges a matrix product with the reshapes around it, even past the five axes that it allows."""
    for product in [node for node in graph_def.node if node.op == "MatMul"]:
        fence = graph_def.node.add(name=product.name, op=MARKER, input=[f"{product.name}_fenced"])
        fence.attr["T"].type, fence.attr["message"].s, product.name = product.attr["T"].type, b"0", fence.input[0]
        fence.attr["U"].list.SetInParent()


def _name_by_layer(subgraphs: list[Subgraph], source: Source) -> None:
    """Finds each operation's Keras layers, and shortens the tensors' names: those are much of a small file."""
    callers = {0: [source.graph.name]}
    for number, subgraph in enumerate(subgraphs):
        layers = dict.fromkeys(subgraph.inputs, callers.get(number, callers[0]))
        for op in subgraph.ops:
            # A fused operation joins the names of its parts, the last one first.
            parts = [part for y in op.outputs[:1] for part in reversed(y.fields.name.split(";"))]
            inherited = next((layers[x] for x in op.inputs if x in layers), callers.get(number, callers[0]))
            op.layers = list(dict.fromkeys(filter(None, map(source.layer_of, parts)))) or inherited
            layers.update(dict.fromkeys(op.outputs, op.layers))
            for name, value in vars(op.options).items() if op.options else ():
                if name.endswith("SubgraphIndex"):
                    callers[value] = op.layers
            for x in op.inputs:
                if x.data is not None:
                    x.fields.name = f"{op.layers[0]}/constant"
            for y in op.outputs:
                y.fields.name = f"{op.layers[-1]}/{op.kind.lower()}"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drops what the converter and the interpreter log, most of which C++ writes straight to the descriptors."""
    with contextlib.ExitStack() as undo:
        null = undo.enter_context(open(os.devnull, "w"))  # noqa: PTH123
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(null.fileno(), descriptor)
        undo.enter_context(contextlib.redirect_stdout(null))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # absl configures the root logger for good if it finds no handler there.
        logging.root.addHandler(handler := logging.NullHandler())
        undo.callback(logging.root.removeHandler, handler)
        yield

"""A model as a small graph: trace it, rewrite it, place the quantizers, replay it."""

from typing import Any

import keras

from tfquant.errors import TfquantError
from tfquant.graph.annotation import Annotations, annotate
from tfquant.graph.copying import Copier
from tfquant.graph.graph import Graph, Node, Note, Tensor, is_float
from tfquant.graph.passes import run_passes
from tfquant.graph.placement import place_quantizers
from tfquant.graph.record import Check, Record, fingerprint_of, quantizers_in, read_record, store_record, write_record
from tfquant.graph.trace import example_for, trace
from tfquant.recipe import Recipe


def prepare(model: keras.Model, recipe: Recipe, example: Any = None) -> Graph:
    """A copy of a float model as a graph that is ready for `place_quantizers`. The same inputs give the same names."""
    if quantizers_in(model):
        raise TfquantError(
            f"Model {model.name!r} is already quantized. Pass the float model, or renew the ranges with calibrate."
        )
    graph = trace(model, example, copier=Copier())
    for method in ("train_step", "test_step", "compute_loss"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            graph.note(model.name, f"its own {method} is not carried over; run the quantized model from it instead")
    run_passes(graph, recipe)
    return graph


def trace_quantized(model: keras.Model, example: Any = None) -> tuple[Annotations, Record]:
    """The annotated graph of a quantized model's own layers, and what the model remembers."""
    record = read_record(model)
    return annotate(record.restore(trace(model, example))), record

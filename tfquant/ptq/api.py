"""`quantize` and `calibrate`."""

import functools
from typing import Any

import keras

from tfquant.data import Columns, Data
from tfquant.errors import TfquantError
from tfquant.graph import Check, Graph, quantizers_in, read_record, store_record, write_record
from tfquant.graph.target import TARGETS
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike
from tfquant.model import hand_over
from tfquant.ptq.calibration import TensorStatistics, calibrate_activations
from tfquant.ptq.check import check_and_repair
from tfquant.ptq.reading import Reader, batches_for, repeatable
from tfquant.ptq.stages import calibrated, plan, round_weights, wrappers_in
from tfquant.ptq.trainers import is_trainer, quantize_parts
from tfquant.ptq.weights import calibrate_weights
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, RecipeLike, as_recipe
from tfquant.tracing import example_for, trace


@quiet()
def quantize(
    model: ModelLike,
    data: Data | None = None,
    recipe: RecipeLike = "int8",
    *,
    steps: int | None = None,
    batch_size: int | None = None,
) -> keras.Model:
    """Returns a quantized copy of `model`: a Keras model with the same names and methods, to `fit`, save or export.

    With data, the result is checked against `model`. The few tensors that ruin it, if any, are repaired.

    Args:
        model: A Keras 3 or Keras 2 model, or the path of one. It is left untouched.
        data: Typical inputs, a few hundred samples, with or without labels: arrays, lists or dicts of them,
            a `tf.data.Dataset`, a `PyDataset`, a generator or a function that returns one. Without data,
            the ranges come from `fit`.
        recipe: A `Recipe`, a preset's name, or the path of a recipe file.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once. The default depends on their size.
    """
    model, recipe = as_model(model), as_recipe(recipe)
    if is_trainer(model):
        return quantize_parts(model, data, recipe, functools.partial(quantize, steps=steps, batch_size=batch_size))
    example, data = example_for(model, data)
    if data is None:
        graph, replayed, _ = plan(model, recipe, example)
        round_weights(replayed.model, {}, recipe)
        TARGETS[recipe.target].meet_limits(graph)
        write_record(graph, recipe, check := Check())
        quantized = hand_over(model, replayed)
    else:
        columns = Columns()
        read = functools.partial(
            batches_for, model, recipe.states, data, steps=steps, batch_size=batch_size, columns=columns
        )
        with repeatable(read, data) as reader:
            quantized, graph, check = checked_and_repaired(model, recipe, example, reader, columns)
    graph.warn_of_notes(f"Quantizing {model.name!r}", *check.notes)
    return quantized


def checked_and_repaired(
    model: keras.Model, recipe: Recipe, example: Any, read: Reader, columns: Columns
) -> tuple[keras.Model, Graph, Check]:
    """What `quantize` makes with data, and what it has to warn of. `columns` are those that the reader finds."""
    attempt = functools.partial(calibrated, model, example, read)
    (graph, replayed, *_), check = check_and_repair(model, recipe, example, attempt)
    graph.columns = columns.names
    write_record(graph, recipe, check)
    return hand_over(model, replayed), graph, check


@quiet()
def calibrate(
    quantized: keras.Model,
    data: Data,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    weights: bool = False,
) -> dict[str, TensorStatistics]:
    """Estimates the activations' ranges again, in place. Returns each tensor's statistics, by its layer's name.

    Weights keep the grids that they were rounded or trained for. If they have changed since, each grid grows or
    shrinks with them. `weights=True` estimates their grids afresh.
    """
    if not isinstance(quantized, keras.Model) or not quantizers_in(quantized):
        raise TfquantError("calibrate changes a quantized Keras model in place. Make one with quantize or load first.")
    example, data = example_for(quantized, data)
    record = read_record(quantized)
    graph, target = record.restore(trace(quantized, example)), record.target
    columns = Columns(record.columns)
    stream = batches_for(
        quantized, record.states, data, graph.inputs, steps=steps, batch_size=batch_size, columns=columns
    )
    statistics = calibrate_activations(graph, stream, {}, target)
    for wrapper in wrappers_in(quantized):
        if weights or not all(quantizer.is_calibrated for quantizer in quantizers_in(wrapper)):
            calibrate_weights(wrapper)
        else:
            for quantizer, values in wrapper.ranged_weights():
                quantizer.follow(values)
    moved = target.meet_limits(graph)
    store_record(quantized, record._replace(columns=columns.names))
    graph.warn_of_notes(f"Calibrating {quantized.name!r}")
    return {name: seen._replace(scale=moved.get(name, seen.scale)) for name, seen in statistics.items()}

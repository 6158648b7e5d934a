"""`compare`: where the accuracy went."""

from typing import Any

import keras
import numpy as np

from tfquant.analysis.exported import FileComparison, compare_file
from tfquant.analysis.findings import Noises, findings_of
from tfquant.analysis.inspection import activation_format, average_bits, weight_format
from tfquant.analysis.measuring import Activation, Measurements, sensitivity_sample, weighted_nodes
from tfquant.analysis.results import Comparison, Distribution, Error, LayerComparison
from tfquant.analysis.scoring import Scorer, with_labels
from tfquant.analysis.units import Unit, bytes_of, units_of
from tfquant.data import Columns
from tfquant.diagnosis.errors import gaps_for
from tfquant.diagnosis.sensitivity import Probe
from tfquant.diagnosis.twins import Twins
from tfquant.errors import TfquantError
from tfquant.files import as_path
from tfquant.graph import Graph, Note, quantizers_in
from tfquant.loading import as_model
from tfquant.metrics import add_outputs, sqnr_of, worst_sqnr
from tfquant.progress import progress
from tfquant.ptq.reading import batches_for, parts_of
from tfquant.quiet import quiet
from tfquant.runtimes.api import is_runnable
from tfquant.streaming.carry import Carry
from tfquant.tracing import example_for, trace, trace_quantized

# As many as a small chart can show.
_BINS = 64


@quiet()
def compare(
    model: Any,
    quantized: Any,
    data: Any,
    labels: Any = None,
    *,
    steps: int | None = None,
    batch_size: int | None = None,
    metric: Any = None,
) -> Comparison | FileComparison:
    """Measures the error of `quantized` in each layer and end to end, and suggests rules for the worst layers.

    >>> result = compare(model, quantized, images)
    >>> better = quantize(model, images, recipe.with_rules(*result.suggestions))

    Args:
        model: The float model, or its path.
        quantized: The model that was made from it, or its path. For an exported `.onnx` or `.tflite` file, the
            result is the end-to-end error, the metric, the size and the latency in that file's runtime.
        data: Inputs of any kind that `quantize` takes, with or without labels. They are read once.
        labels: An array of labels for the first output, if `data` has none.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once.
        metric: A Keras metric, its name or a function. By default accuracy, or else the mean squared error.
    """
    scorer = Scorer(metric)
    if is_runnable(quantized):
        return compare_file(as_model(model), as_path(quantized), data, labels, steps, batch_size, scorer)
    model, quantized = as_model(model), as_model(quantized)
    _check_roles(model, quantized)
    example, data = example_for(model, data)
    source, (grids, record) = trace(model, example), trace_quantized(quantized, example)
    graph = grids.graph
    if _interface(source) != _interface(graph):
        raise TfquantError("The models differ in their inputs or outputs. Pass the model that was quantized.")
    units, twins = units_of(grids), Twins(graph, record.recipe, model, example)

    record = record.checked_against(quantized)
    columns = Columns(record.columns)
    stream = batches_for(model, record.states, data, graph.inputs, steps=steps, batch_size=batch_size, columns=columns)
    if labels is not None:
        stream = with_labels(stream, labels, uses_all=steps is None)
    gaps = dict(zip(graph.output_names, gaps_for(source), strict=True))
    measured, samples = Measurements(twins, units), 0
    in_float, as_quantized = Carry(source.run), Carry(measured.add)
    drawn = sensitivity_sample(model)
    for batch in progress(stream, "Comparing"):
        references, outputs = in_float(batch.inputs), as_quantized(batch.inputs)
        add_outputs(gaps.values(), references, outputs)
        if batch.labels is not None:
            scorer.add(batch.labels, references[0], outputs[0])
        samples += batch.size
        drawn.add(batch)
    score = scorer.finish()

    sample = parts_of(drawn, graph)
    noises = _sensitivities(twins, units, sample)
    by_hand = Note(quantized.name, "it records no recipe, so each layer is compared with its own unrounded weights")
    return Comparison(
        model=model.name,
        samples=samples,
        sensitivity_samples=sum(len(inputs[0]) for inputs in sample),
        sqnr=worst_sqnr(gaps.values()),
        agreement=min((gap.agreement for gap in gaps.values() if gap.agreement is not None), default=None),
        outputs=gaps,
        metric=score,
        bytes=sum(unit.bytes for unit in units),
        float_bytes=bytes_of(model.weights),
        average_bits=average_bits(units),
        layers=[_layer(unit, measured, noises) for unit in units],
        findings=findings_of(noises, measured, record),
        notes=[*record.notes, *record.check.notes] if record.recipe else [by_hand],
    )


def _check_roles(model: keras.Model, quantized: keras.Model) -> None:
    if quantizers_in(model) or not quantizers_in(quantized):
        raise TfquantError("compare takes the float model first and the quantized one second. Check the two.")
    if not all(quantizer.is_calibrated for quantizer in quantizers_in(quantized)):
        raise TfquantError(f"Model {quantized.name!r} has no ranges yet. Calibrate or train it first.")


def _interface(graph: Graph) -> list[Any]:
    return [len(graph.flat_inputs), *(tensor.shape[1:] for tensor in graph.flat_outputs)]


def _sensitivities(twins: Twins, units: list[Unit], sample: list[list[np.ndarray]]) -> Noises:
    causes = {(unit, "weight"): weighted_nodes(unit) for unit in units}
    causes |= {(unit, "activation"): unit.rounders for unit in units}
    causes = {cause: nodes for cause, nodes in causes.items() if nodes}
    return dict(zip(causes, Probe(twins, sample).noises(list(causes.values())).tolist(), strict=True))


def _layer(unit: Unit, measured: Measurements, noises: Noises) -> LayerComparison:
    def error(role: str, sqnr: float | None) -> Error | None:
        noise = noises.get((unit, role), 0)
        return None if sqnr is None else Error(sqnr, sqnr_of(noise), noise and noise / sum(noises.values()))

    activation, accumulated = measured.worst_activation(unit), measured.accumulated.get(unit.output)
    usage = activation.usage if activation else None
    return LayerComparison(
        name=unit.name,
        kind=unit.kind,
        weight=weight_format(unit),
        activation=activation_format(unit),
        accumulated_sqnr=accumulated.sqnr if accumulated else None,
        weights=error("weight", measured.weight_sqnr(unit)),
        activations=error("activation", usage.gap.sqnr if usage else None),
        range=usage.range if usage else None,
        clipped=usage.clipped if usage else None,
        grid_used=usage.grid_used if usage else None,
        distribution=_distribution(activation) if activation else None,
    )


def _distribution(activation: Activation) -> Distribution:
    """Over both the values and the range, so that either one's excess shows."""
    histogram = activation.histogram
    low, high = activation.usage.range or (0.0, 0.0)
    values, counts = histogram.points()
    counts, edges = np.histogram(values, _BINS, (min(low, histogram.min), max(high, histogram.max)), weights=counts)
    # Large tensors are sampled, which may miss the very outliers that matter.
    counts = np.maximum(counts, np.histogram([histogram.min, histogram.max], edges)[0] > 0)
    return Distribution(float(edges[0]), float(edges[-1]), counts.astype(int).tolist())

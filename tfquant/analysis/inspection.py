"""`inspect`: what each layer becomes, without data."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import keras

from tfquant.analysis.display import Result, Table, printable, render
from tfquant.analysis.units import Unit, bits_of, bytes_of, folded_into, units_of
from tfquant.graph import Annotations, Node, Note, Record, annotate, is_float, quantizers_in
from tfquant.loading import as_model
from tfquant.ptq.stages import plan
from tfquant.quiet import quiet
from tfquant.recipe import FLOAT, Precision, Recipe, RecipeLike, as_recipe
from tfquant.tracing import trace_quantized


@dataclass(frozen=True)
class LayerPlan:
    """What one layer becomes. A format is None where the layer has no such tensor."""

    name: str
    kind: str
    weight: str | None
    bias: str | None
    activation: str | None
    folded: list[str]
    fused: list[str]
    bytes: int
    float_reason: str | None


@dataclass(frozen=True, repr=False)
class Inspection(Result):
    """What `inspect` returns: a row for each layer, and the totals.

    `float_bytes` is None for a model that was already quantized. `average_bits` is None if there are no weights.
    """

    model: str
    layers: list[LayerPlan]
    bytes: int
    float_bytes: int | None
    average_bits: float | None
    notes: list[Note]

    def __str__(self) -> str:
        return "\n".join([str(self._table()), "", *map(printable, self._lines())])

    def _repr_html_(self) -> str:
        return render("inspection", table=self._table(), lines=self._lines())

    def _table(self) -> Table:
        rows = [
            [x.name, x.kind, x.weight, x.bias, x.activation, ", ".join(x.folded), ", ".join(x.fused), f"{x.bytes:,}"]
            for x in self.layers
        ]
        header = ["Layer", "Class", "Weights", "Bias", "Output", "Folded", "Fused", "Bytes"]
        return Table(header, [[cell or "" for cell in row] for row in rows], words=7)

    def _lines(self) -> list[str]:
        before = f", from {self.float_bytes:,} in float" if self.float_bytes else ""
        average = f"; {self.average_bits:.2f} bits a weight" if self.average_bits else ""
        reasons = [f"{x.name}: {x.float_reason}" for x in self.layers if x.float_reason]
        return [
            f"{self.model}: {self.bytes:,} bytes{before}{average}",
            *dict.fromkeys([*reasons, *map(str, self.notes)]),
        ]


@quiet()
def inspect(model: Any, recipe: RecipeLike = "int8") -> Inspection:
    """Shows what `recipe` would do with each layer: its formats and bytes, what is folded in, or why it stays float.

    Args:
        model: A model or its path. A quantized one is described as it is, and `recipe` is not used.
        recipe: A `Recipe`, a preset's name, or the path of a recipe file.
    """
    model, recipe = as_model(model), as_recipe(recipe)
    is_quantized = bool(quantizers_in(model))
    grids, record = trace_quantized(model) if is_quantized else _planned(model, recipe)
    units = units_of(grids)
    return Inspection(
        model.name,
        [_layer_plan(unit, record) for unit in units],
        sum(unit.bytes for unit in units),
        None if is_quantized else bytes_of(model.weights),
        average_bits(units),
        list(record.notes),
    )


def _planned(model: keras.Model, recipe: Recipe) -> tuple[Annotations, Record]:
    graph = plan(model, recipe).graph
    return annotate(graph), Record.of(graph, recipe)


def average_bits(units: list[Unit]) -> float | None:
    """Over all weights that could be quantized. None if there are none."""
    weights = [weight for unit in units for weight in unit.weights]
    count = sum(size for size, _ in weights)
    return sum(size * bits_of(precision) for size, precision in weights) / count if count else None


def weight_format(unit: Unit) -> str | None:
    """The formats of the layer's weights, as a table shows them."""
    return _formats(precision for _, precision in unit.weights)


def activation_format(unit: Unit) -> str | None:
    """The format of the layer's output, as a table shows it."""
    return _formats([unit.precision] if is_float(unit.output) else [])


def _formats(precisions: Iterable[Precision | None]) -> str | None:
    return ", ".join(dict.fromkeys(precision.format.name if precision else FLOAT for precision in precisions)) or None


def _layer_plan(unit: Unit, record: Record) -> LayerPlan:
    biases = [node.layer.bias_precision if _rounds_bias(node) else None for node in unit.wrapped if _has_bias(node)]
    formats = weight_format(unit), _formats(biases), activation_format(unit)
    reason = _float_reason(unit, record) if FLOAT in (formats[0], formats[2]) else None
    return LayerPlan(unit.name, unit.kind, *formats, folded_into(unit), unit.fused, unit.bytes, reason)


def _has_bias(node: Node) -> bool:
    return node.layer.folded_weights()[1] is not None


def _rounds_bias(node: Node) -> bool:
    """A derived scale needs integers in both the input and the weights."""
    bias = node.layer.bias_precision
    return bool(bias and (bias.scale != "derived" or ("input_scale" in node.kwargs and node.layer.scales_bias)))


def _float_reason(unit: Unit, record: Record) -> str:
    for name in (unit.name, *(node.name for node in unit.nodes)):
        if name in record.reasons:
            return record.reasons[name]
    config = unit.nodes[-1].config
    if unit.precision:
        return "its weights stay float, since the recipe gives them no format"
    if config.output == "float":
        return f"stays float, since {config.reason}"
    if config.output == "same":
        return "stays float, since it only moves values that are float"
    what = "its output stays" if any(precision for _, precision in unit.weights) else "stays"
    return f"{what} float, since the recipe gives it no format"

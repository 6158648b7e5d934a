"""What `compare` found."""

from dataclasses import dataclass
from typing import NamedTuple

from tfquant.analysis import charts
from tfquant.analysis.display import Result, Table, decibels, percent, printable, render
from tfquant.analysis.scoring import Score
from tfquant.files import PathLike, replacing
from tfquant.graph import Note
from tfquant.metrics import Gap
from tfquant.recipe import Rule


class Distribution(NamedTuple):
    """The counts of the float values in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]


class Error(NamedTuple):
    """What a layer's weights, or its activations, cause when all else is float."""

    sqnr: float
    """At the layer."""
    output_sqnr: float
    """At the model's output."""
    share: float
    """Of the output noise, summed over all layers and roles."""


@dataclass(frozen=True)
class LayerComparison:
    """None stands for what the layer does not have."""

    name: str
    kind: str
    weight: str | None
    activation: str | None
    accumulated_sqnr: float | None
    weights: Error | None
    activations: Error | None
    range: tuple[float, float] | None
    clipped: float | None
    grid_used: float | None
    distribution: Distribution | None

    @property
    def share(self) -> float:
        return sum(error.share for error in (self.weights, self.activations) if error)


class Finding(NamedTuple):
    """One of the largest causes of error. `rule` is None if no rule would help."""

    layer: str
    role: str
    share: float
    reason: str
    rule: Rule | None


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """SQNR is in dB. `sqnr` and `agreement` are those of the worst output."""

    model: str
    samples: int
    sensitivity_samples: int
    sqnr: float
    agreement: float | None
    outputs: dict[str, Gap]
    metric: Score | None
    bytes: int
    float_bytes: int
    average_bits: float | None
    layers: list[LayerComparison]
    findings: list[Finding]
    notes: list[Note]

    @property
    def kl(self) -> float | None:
        """For a language model, the KL divergence of its predictions from the float model's. Else None."""
        return max((gap.kl for gap in self.outputs.values() if gap.kl is not None), default=None)

    @property
    def worst(self) -> list[LayerComparison]:
        """The layers that cause any error, the worst first."""
        return sorted((layer for layer in self.layers if layer.share), key=lambda layer: -layer.share)

    @property
    def suggestions(self) -> list[Rule]:
        """The findings' rules, for `Recipe.with_rules`."""
        return [finding.rule for finding in self.findings if finding.rule]

    def save(self, path: PathLike) -> None:
        """Writes one HTML page that needs no other file."""
        with replacing(path) as draft:
            draft.write_text(self._html("page"), encoding="utf-8")

    def _repr_html_(self) -> str:
        return self._html("comparison")

    def __str__(self) -> str:
        lines = [f"{self.model}, on {self.samples:,} samples:"]
        lines += [f"  {name}: {gap}" for name, gap in self.outputs.items()]
        if self.metric:
            lines.append(
                f"  {self.metric.name}: {self.metric.quantized:.4g}, from {self.metric.reference:.4g} in float"
            )
        lines.append(f"  {self.bytes:,} bytes, from {self.float_bytes:,} in float")
        for finding in self.findings:
            lines.append(f"{finding.layer} causes {finding.share:.0%} of the error: {finding.reason}.")
            lines += [f"  Try {finding.rule}"] if finding.rule else []
        lines += [f"Note on {note}" for note in self.notes]
        legend = "SQNR in dB. 'Alone' quantizes only that part, and gives the SQNR at the layer / at the output."
        return "\n".join([str(self._table()), legend, "", *map(printable, lines)])

    def _table(self) -> Table:
        def alone(error: Error | None) -> str:
            return f"{decibels(error.sqnr)} / {decibels(error.output_sqnr):>4}" if error else ""

        rows = [
            [
                *(x.name, x.weight or "", x.activation or "", decibels(x.accumulated_sqnr)),
                *(alone(x.weights), alone(x.activations), percent(x.clipped, 2), percent(x.grid_used, 0)),
                percent(x.share or None),
            ]
            for x in self.layers
        ]
        header = "Layer,Weight,Activation,Accumulated,Weights alone,Activations alone,Clipped,Grid used,Error share"
        return Table(header.split(","), rows, words=3)

    def _html(self, template: str) -> str:
        histograms = [charts.histogram(layer) for layer in self.worst if layer.distribution]
        chart = charts.sensitivity([layer for layer in self.layers if layer.weights or layer.activations])
        return render(template, result=self, table=self._table(), chart=chart, histograms=histograms)

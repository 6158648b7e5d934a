"""What an export found."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tfquant.errors import counted, listed
from tfquant.exporting.job import Findings, FloatOp
from tfquant.graph import Note
from tfquant.metrics import Gap

# In characters: a few lines of a terminal.
_LONGEST_LIST = 600


@dataclass(frozen=True)
class ExportReport:
    """What `export` returns: the file, how close it is to the model, and what runs in float. Print it to read it."""

    path: Path
    files: list[Path]
    """All that were written, the model's first."""
    size: int
    """Of all those, in bytes."""
    runtime: str
    inputs: list[str]
    outputs: list[str]
    interface: dict[str, dict[str, Any]]
    """The dtype, scale and zero point of each integer input and output."""
    gaps: dict[str, Gap]
    """For each output, the file against the Keras model."""
    generated_inputs: bool
    float_ops: list[FloatOp]
    """Each operation that the runtime computes in float, with its Keras layer."""
    notes: list[Note]
    all_float: str | None = None
    """Why every operation is in float, if that is so. `float_ops` is then empty."""
    findings: Findings | None = None
    """What the target's own tools found, such as the memory that the file needs."""
    states: dict[str, str] = field(default_factory=dict)
    """For each input that is a state, the output that is its next value."""
    model_sqnrs: dict[str, float] = field(default_factory=dict)
    """For each output, the Keras model against the float one, in dB. Empty if it has changed since it was quantized."""
    model_kls: dict[str, float] = field(default_factory=dict)
    """The same as a KL divergence, for each output that is token logits."""
    needs: dict[str, str] = field(default_factory=dict)
    """By a runtime's package, the oldest release in which the file is right. Older ones refuse it or are untried."""

    @property
    def missing_in_migraphx(self) -> dict[str, list[str]] | None:
        """For a frozen graph: each op that the target's parser lacks, and the layers that use it."""
        return getattr(self.findings, "missing_in_migraphx", None)

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "path": str(self.path),
            "files": list(map(str, self.files)),
            "gaps": {name: gap.to_dict() for name, gap in self.gaps.items()},
            "float_ops": [op._asdict() for op in self.float_ops],
            "notes": [note._asdict() for note in self.notes],
            "missing_in_migraphx": self.missing_in_migraphx,
            "findings": self.findings and asdict(self.findings),
        }

    def __str__(self) -> str:
        samples = next(iter(self.gaps.values())).samples
        origin = "generated" if self.generated_inputs else "given"
        releases = " or ".join(f"{package} {version}" for package, version in self.needs.items())
        lines = [
            f"{self.path}: {self.size:,} bytes; inputs {listed(self.inputs)}; outputs {listed(self.outputs)}",
            *([f"  With it: {', '.join(file.name for file in self.files[1:])}"] if self.files[1:] else []),
            *(
                f"  {name}: {port['dtype']}, scale {port['scale']:.9g}, zero point {port['zero_point']}"
                for name, port in self.interface.items()
            ),
            *counted(f"  {name} is a state: give it the last call's {output}" for name, output in self.states.items()),
            f"In {self.runtime}, against the source on {samples:,} {origin} inputs:",
            *(f"  {name}: {gap}" for name, gap in self.gaps.items()),
            *([describe_check(self.model_sqnrs, self.model_kls)] if self.model_sqnrs else []),
            f"In float: everything, since {self.all_float}"
            if self.all_float
            else f"In float: {describe_float_ops(self.float_ops) or 'nothing'}",
            *([f"Needs {releases}, or later"] if releases else []),
            *([str(self.findings)] if self.findings else []),
            *counted(f"Note on {note}" for note in self.notes),
        ]
        return "\n".join(lines)


def describe_check(sqnrs: Mapping[str, float], kls: Mapping[str, float]) -> str:
    """One line with the figures of `quantize`'s check."""
    figures = {name: f"{sqnr:.1f} dB" for name, sqnr in sqnrs.items()}
    figures |= {name: f"KL divergence {kl:.3g}" for name, kl in kls.items()}
    return "The model against float: " + ", ".join(f"{name} {figure}" for name, figure in figures.items())


def describe_float_ops(float_ops: list[FloatOp]) -> str:
    """Each layer once, with its operations. If that is too long, each operation with its count."""
    by_layer: dict[str, dict[str, None]] = defaultdict(dict)
    for layer, op in float_ops:
        by_layer[layer][op] = None
    text = listed(f"{layer} ({', '.join(ops)})" for layer, ops in by_layer.items())
    if len(text) <= _LONGEST_LIST:
        return text
    counts = ", ".join(f"{count} {op}" for op, count in Counter(op for _, op in float_ops).most_common())
    return f"{counts}, in {len(by_layer)} layers such as {next(iter(by_layer))}; the report's float_ops names them all"

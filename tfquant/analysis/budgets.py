"""What a recipe makes of a model, measured on the quantized model and on its file."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import keras

from tfquant.analysis.units import units_of
from tfquant.data import Columns, input_names
from tfquant.errors import TfquantError
from tfquant.exporting.api import draft
from tfquant.exporting.job import Memory, Options
from tfquant.graph import Graph, annotate
from tfquant.graph.target import TARGETS
from tfquant.ptq.api import checked_and_repaired
from tfquant.ptq.reading import Reader
from tfquant.ptq.stages import plan
from tfquant.recipe import Recipe

SCALE_BYTES = 10
"""About what a file spends on each channel that has a scale of its own: that, its bias's, and zero points."""


@dataclass(frozen=True)
class Trial:
    """A model and its data, to try recipes on."""

    model: keras.Model
    example: Any
    read: Reader
    columns: Columns
    options: Options
    """Those that the file will be exported with."""

    def graph(self, recipe: Recipe) -> Graph:
        """As `quantize` makes it."""
        return checked_and_repaired(self.model, recipe, self.example, self.read, self.columns)[1]

    def memory(self, recipe: Recipe) -> Memory:
        """That of the target's own file. Without one, the size is what `inspect` counts."""
        writers = TARGETS[recipe.target].writers
        if not writers:
            return Memory(sum(unit.bytes for unit in units_of(annotate(plan(self.model, recipe, self.example).graph))))
        quantized, graph, _ = checked_and_repaired(self.model, recipe, self.example, self.read, self.columns)
        sample = None
        if any(None in x.shape[1:] for x in graph.flat_inputs):
            sample = dict(zip(input_names(graph.inputs), next(self.read(graph.inputs)).inputs, strict=True))
        # A header holds what goes into the flash, also where a compiler comes between.
        artifact = draft(quantized, ".h" if ".h" in writers else next(iter(writers)), self.options, sample)
        return artifact.memory or Memory(len(artifact.content))


def check_budgets(recipe: Recipe, **budgets: Any) -> None:
    """Each is None or a number, and an arena needs a target that has one."""
    for name, value in budgets.items():
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
        if value is not None and not is_number:
            raise TfquantError(f"{name} must be a finite number, not {value!r}.")
    if budgets.get("max_arena") is not None and not TARGETS[recipe.target].has_arena:
        names = " or ".join(repr(name) for name, target in TARGETS.items() if target.has_arena)
        raise TfquantError(f"max_arena is for a microcontroller. Pass recipe={names}.")


def describe_peak(memory: Memory) -> str:
    """The tensors that set the arena."""
    largest = sorted(memory.peak.items(), key=lambda item: -item[1])
    return "At its peak it holds " + ", ".join(f"{size:,} bytes for {layer}" for layer, size in largest[:4])

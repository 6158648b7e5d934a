"""`search`: a bit width for each layer's weights, within a budget."""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from tfquant.analysis.assignment import Choice, choose, fewest_for_noise, fewest_that_pass, within_size
from tfquant.analysis.budgets import SCALE_BYTES, Trial, check_budgets, describe_peak
from tfquant.analysis.scoring import drop_of, with_labels
from tfquant.analysis.units import Unit, bits_of, units_of
from tfquant.analysis.widths import measure_widths, weight_format
from tfquant.data import Batch, Columns
from tfquant.errors import TfquantError
from tfquant.exporting.api import type_names
from tfquant.exporting.job import Memory, Options
from tfquant.formats.base import is_whole
from tfquant.graph import annotate
from tfquant.graph.target import TARGETS
from tfquant.layers import ChannelScale
from tfquant.loading import as_model
from tfquant.metrics import Gap, add_outputs, worst_sqnr
from tfquant.ptq.reading import batches_for, repeatable
from tfquant.ptq.stages import plan
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, RecipeLike, Rule, as_recipe
from tfquant.streaming.carry import Carry
from tfquant.tracing import example_for, trace

_ANY_WIDTH = (2, 3, 4, 5, 6, 7, 8)
# Exported files store every other width in the next of these.
_STORED_WIDTHS = (4, 8)
# Equalization depends on the widths, which are not known yet. It is done for this one.
_TYPICAL_WIDTH = 4


@quiet()
def search(
    model: Any,
    data: Any,
    *,
    average_bits: float | None = None,
    max_bytes: int | None = None,
    max_arena: int | None = None,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    labels: Any = None,
    metric: Any = None,
    recipe: RecipeLike = "int8",
    bits: Iterable[int] | None = None,
    input_type: Any = "float32",
    output_type: Any = "float32",
    accelerator: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
) -> Recipe:
    """Finds the best bit width for each layer's weights within a budget. Returns `recipe` with a rule for each.

    With a limit on the size it finds the least error, and otherwise the fewest bits. Every limit is met, or refused.

    >>> quantized = quantize(model, images, search(model, images, average_bits=5))

    Args:
        model: The float model, or its path.
        data: Calibration data, as for `quantize`.
        average_bits: The most bits for a weight, on average.
        max_bytes: The size of the exported file, if `recipe` has a target. Otherwise the bytes of weights, biases
            and scales, as `inspect` counts them.
        max_arena: For a microcontroller, the most bytes of arena.
        min_sqnr: The least SQNR of the output, in dB. It is checked by quantizing, and measuring on `data`.
        max_drop: The most that the metric may get worse on `data`, in its own units: 0.01 is a point of accuracy.
        labels: One for each sample, if `data` has none.
        metric: As for `compare`. By default accuracy, or else the mean squared error.
        recipe: The base recipe. Only the weights that it quantizes to integers are searched.
        bits: The widths to choose from. By default 2 to 8, but 4 and 8 for a file's budgets, since files store those.
        input_type, output_type, accelerator: What the file will be exported with.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once.
    """
    model, base = as_model(model), as_recipe(recipe)
    limits = _Limits(average_bits, max_bytes, max_arena, min_sqnr, max_drop)
    limits.check(base)
    is_for_a_file = max_bytes is not None or max_arena is not None
    widths = _widths(bits, _STORED_WIDTHS if is_for_a_file else _ANY_WIDTH)
    example, data = example_for(model, data)
    units = units_of(annotate(plan(model, base, example).graph))
    if not any(map(_is_free, units)):
        raise TfquantError(f"The recipe gives no layer of {model.name!r} integer weights. Start from one like 'int8'.")

    columns = Columns()
    options = Options(type_names(input_type), type_names(output_type), accelerator=accelerator)
    read = functools.partial(batches_for, model, base.states, data, steps=steps, batch_size=batch_size, columns=columns)
    # Only a real file shows what scales for each channel cost.
    shares = (True, False) if is_for_a_file and TARGETS[base.target].writers else (False,)
    choices = [_Option(width, shared) for shared, width in itertools.product(shares, widths)]
    with repeatable(read, data) as reader:
        labelled = reader if labels is None else lambda inputs: with_labels(reader(inputs), labels, steps is None)
        trial = Trial(model, example, reader, columns, options)
        return _Search(trial, base, units, choices, limits, labelled, metric).run()


class _Limits(NamedTuple):
    average_bits: float | None
    max_bytes: int | None
    max_arena: int | None
    min_sqnr: float | None
    max_drop: float | None

    def check(self, recipe: Recipe) -> None:
        check_budgets(recipe, **self._asdict())
        if all(limit is None for limit in self):
            raise TfquantError(f"search needs a budget. Give at least one of {', '.join(self._fields)}.")
        for pair in ("average_bits", "max_bytes"), ("min_sqnr", "max_drop"):
            if all(getattr(self, name) is not None for name in pair):
                raise TfquantError(f"{' and '.join(pair)} limit the same thing. Give exactly one of them.")


class _Option(NamedTuple):
    width: int
    shares_scale: bool
    """Whether a kernel that has a scale for each channel gets one for all."""


@dataclass
class _Search:
    """A choice has, for each free unit, an index into the options that are allowed."""

    trial: Trial
    base: Recipe
    units: list[Unit]
    options: list[_Option]
    limits: _Limits
    read_labelled: Callable[[Any], Iterable[Batch]]
    metric: Any

    def __post_init__(self) -> None:
        self._free = list(filter(_is_free, self.units))
        self._noises: dict[bool, np.ndarray] = {}
        self._memories: dict[str, Memory] = {}

    def run(self) -> Recipe:
        max_arena = self.limits.max_arena
        if max_arena is None:
            return self._recipe(self._best(self.options))
        is_alone = sum(limit is not None for limit in self.limits) == 1
        if is_alone and (self._memory(self.base).arena or 0) <= max_arena:
            return self.base
        found, failures = [], []
        # Scales for each channel take room in the arena too.
        for options in self.options, [each for each in self.options if each.shares_scale]:
            try:
                for recipe in self._unpacking_less(options, max_arena):
                    found.append(self._memory(recipe))
                    if (found[-1].arena or 0) <= max_arena:
                        return recipe
            except TfquantError as error:
                failures.append(error)
        if not found:
            raise failures[0]
        least = min(found, key=lambda memory: memory.arena or 0)
        raise TfquantError(
            f"The arena is too small. The nearest possible is max_arena={least.arena}. {describe_peak(least)}. "
            "Fewer bits do not shrink those; tfquant.prune does."
        )

    def _unpacking_less(self, options: list[_Option], max_arena: int) -> Iterator[Recipe]:
        """A narrow kernel is unpacked in the arena. So each further recipe keeps the largest of those wide."""
        widest, wide = options[-1].width, set[Unit]()
        while True:
            chosen = self._best(options, wide)
            yield self._recipe(chosen)
            narrow = [unit for unit, option in zip(self._free, chosen, strict=True) if option.width < widest]
            if not narrow:
                return
            all_wide = self._recipe([option._replace(width=widest) for option in chosen])
            can_fit = (self._memory(all_wide).arena or 0) <= max_arena
            wide |= {max(narrow, key=_weight_count)} if can_fit else set(self._free)

    def _recipe(self, chosen: Iterable[_Option]) -> Recipe:
        return _with_options(self.base, self._free, chosen)

    def _best(self, options: list[_Option], wide: Container[Unit] = ()) -> list[_Option]:
        """An option for each free unit. Those in `wide` keep the widest weights."""
        limits = self.limits
        widened = [option._replace(width=options[-1].width) for option in options]
        table = [widened if unit in wide else options for unit in self._free]

        def chosen(choice: Choice) -> list[_Option]:
            return [row[index] for row, index in zip(table, choice, strict=True)]

        def recipe_for(choice: Choice) -> Recipe:
            return self._recipe(chosen(choice))

        def noise() -> np.ndarray:
            return np.array([[self._noise(option)[place] for option in row] for place, row in enumerate(table)])

        rows = list(zip(self._free, table, strict=True))
        bits = np.array([[_weight_count(unit) * option.width for option in row] for unit, row in rows])
        cost = np.array([[self._bytes(unit, option) for option in row] for unit, row in rows])
        if limits.average_bits is not None:
            choice = self._within_bits(limits.average_bits, bits, noise)
        elif limits.max_bytes is not None:
            choice = within_size(limits.max_bytes, cost, noise, lambda each: self._memory(recipe_for(each)).size)
        elif limits.min_sqnr is not None:
            return chosen(fewest_for_noise(limits.min_sqnr, bits, noise, lambda x: self._sqnr(recipe_for(x))))
        elif limits.max_drop is not None:
            return chosen(fewest_that_pass(limits.max_drop, bits, noise, lambda x: self._drop(recipe_for(x))))
        else:
            choice = [len(options) - 1] * len(self._free)
        self._check_quality(recipe_for(choice))
        return chosen(choice)

    def _within_bits(self, average: float, bits: np.ndarray, noise: Callable[[], np.ndarray]) -> Choice:
        count = sum(map(_weight_count, self.units))
        others = [unit for unit in self.units if unit not in self._free]
        fixed = sum(size * bits_of(precision) for unit in others for size, precision in unit.weights)
        least = (fixed + bits.min(1).sum()) / count
        if average < least:
            nearest = math.ceil(least * 1000) / 1000
            raise TfquantError(f"The budget is too small. The nearest possible is average_bits={nearest:g}.")
        return choose(noise(), bits, average * count - fixed)

    def _check_quality(self, recipe: Recipe) -> None:
        limits, nearest = self.limits, None
        if limits.min_sqnr is not None and (sqnr := self._sqnr(recipe)) < limits.min_sqnr:
            nearest = f"min_sqnr={np.floor(sqnr * 10) / 10:g}"
        if limits.max_drop is not None and (drop := self._drop(recipe)) > limits.max_drop:
            nearest = f"max_drop={drop * 1.001:.4g}"
        if nearest:
            raise TfquantError(f"That size costs more accuracy. The nearest possible is {nearest}. Or allow more room.")

    def _bytes(self, unit: Unit, option: _Option) -> float:
        """An estimate of the part of the size that depends on the option. Of equal ones, the wider looks cheaper."""
        target, wrappers = TARGETS[self.base.target], _wrappers(unit)
        is_packed = all(target.packs(wrapper.layer) for wrapper in wrappers)
        width = option.width if not target.writers else 4 if option.width <= 4 and is_packed else max(option.width, 8)
        scales = sum(math.prod(each.scale.shape) for wrapper in wrappers for each in wrapper.weight_quantizers)
        for_scales = SCALE_BYTES * scales * (not (option.shares_scale and _has_channel_scales(unit)))
        return sum(math.ceil(size * width / 8) for size, _ in unit.weights) + for_scales - option.width / 1000

    def _noise(self, option: _Option) -> np.ndarray:
        """For each free unit."""
        widths, trial = sorted({each.width for each in self.options}), self.trial
        if option.shares_scale not in self._noises:
            typical = _with_options(self.base, self._free, [option._replace(width=_TYPICAL_WIDTH)] * len(self._free))
            names = [unit.name for unit in self._free]
            measured = measure_widths(trial.model, typical, trial.example, trial.read, names, widths)
            self._noises[option.shares_scale] = measured
        return self._noises[option.shares_scale][:, widths.index(option.width)]

    def _memory(self, recipe: Recipe) -> Memory:
        if recipe.to_json() not in self._memories:
            self._memories[recipe.to_json()] = self.trial.memory(recipe)
        return self._memories[recipe.to_json()]

    def _outputs(self, recipe: Recipe, read: Callable[[Any], Iterable[Batch]]) -> Iterable[tuple[Batch, Any, Any]]:
        """Each batch, with the float and the quantized model's outputs."""
        quantized = self.trial.graph(recipe)
        in_float, as_quantized = Carry(trace(self.trial.model, self.trial.example).run), Carry(quantized.run)
        return ((batch, in_float(batch.inputs), as_quantized(batch.inputs)) for batch in read(quantized.inputs))

    def _sqnr(self, recipe: Recipe) -> float:
        gaps: list[Gap] = []
        for _, references, outputs in self._outputs(recipe, self.trial.read):
            gaps = gaps or [Gap() for _ in references]
            add_outputs(gaps, references, outputs)
        return worst_sqnr(gaps)

    def _drop(self, recipe: Recipe) -> float:
        results = self._outputs(recipe, self.read_labelled)
        return drop_of(self.metric, ((batch.labels, exact[0], actual[0]) for batch, exact, actual in results))


def _with_options(base: Recipe, units: list[Unit], options: Iterable[_Option]) -> Recipe:
    """Nested models may repeat a name. It then selects each such layer, so its rule goes before the prefixed ones."""
    prefixed = {unit.name[index + 1 :] for unit in units for index, letter in enumerate(unit.name) if letter == "_"}
    rules = []
    for unit, option in sorted(zip(units, options, strict=True), key=lambda pair: pair[0].name not in prefixed):
        format = weight_format(option.width, _wrappers(unit)[0].weight_precision)
        is_shared = option.shares_scale and _has_channel_scales(unit)
        rules.append(Rule(name=unit.name, weight={"format": format, "granularity": "tensor"} if is_shared else format))
    return base.with_rules(*rules)


def _weight_count(unit: Unit) -> int:
    return sum(size for size, _ in unit.weights)


def _wrappers(unit: Unit) -> list[keras.Layer]:
    """A scale for each channel is exact at any width, so there is nothing to choose for one."""
    return [node.layer for node in unit.wrapped if not isinstance(node.layer.layer, ChannelScale)]


def _has_channel_scales(unit: Unit) -> bool:
    """A rule by name would reach a `ChannelScale` in the unit too."""
    wrappers = _wrappers(unit)
    return len(wrappers) == len(unit.wrapped) and all(x.weight_precision.granularity == "channel" for x in wrappers)


def _is_free(unit: Unit) -> bool:
    wrappers = _wrappers(unit)
    return bool(wrappers) and all(x.weight_precision and x.weight_precision.is_integer for x in wrappers)


def _widths(bits: Any, default: Sequence[int]) -> list[int]:
    widths = list(default if bits is None else bits if isinstance(bits, Iterable) else [bits])
    if not widths or not all(is_whole(width, 2, 16) for width in widths):
        raise TfquantError(f"bits must be whole numbers from 2 to 16, such as (4, 8), not {bits!r}.")
    return sorted(set(map(int, widths)))

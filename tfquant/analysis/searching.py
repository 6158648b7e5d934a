"""`search`: a bit width for each layer's weights, within a budget."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfquant.analysis.assignment import choose, total
from tfquant.analysis.units import Unit, bits_of, units_of
from tfquant.analysis.widths import measure_widths, weight_format
from tfquant.errors import TfquantError
from tfquant.formats.base import is_whole
from tfquant.graph import Graph, annotate
from tfquant.layers import ChannelScale
from tfquant.loading import as_model
from tfquant.metrics import Gap, add_outputs, noise_of, worst_sqnr
from tfquant.ptq.check import check_and_repair
from tfquant.ptq.reading import Reader, batches_for, repeatable
from tfquant.ptq.stages import calibrated, plan
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, RecipeLike, Rule, as_recipe
from tfquant.streaming.carry import Carry
from tfquant.tracing import example_for, trace

_ANY_WIDTH = (2, 3, 4, 5, 6, 7, 8)
# Exported files store every other width in the next of these.
_STORED_WIDTHS = (4, 8)
# Equalization depends on the widths, which are not known yet. It is done for this one.
_TYPICAL_WIDTH = 4
# Each quantizes the model, and cuts the allowance by a fifth or more.
_ATTEMPTS = 6


@quiet()
def search(
    model: Any,
    data: Any,
    *,
    average_bits: float | None = None,
    max_bytes: int | None = None,
    min_sqnr: float | None = None,
    recipe: RecipeLike = "int8",
    bits: Iterable[int] | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
) -> Recipe:
    """Finds the best bit width for each layer's weights within one budget. Returns `recipe` with a rule for each.

    >>> quantized = quantize(model, images, search(model, images, average_bits=5))

    Args:
        model: The float model, or its path.
        data: Calibration data, as for `quantize`.
        average_bits: The most bits for a weight, on average.
        max_bytes: The most bytes for weights, biases and scales, as `inspect` counts them.
        min_sqnr: The least SQNR of the output, in dB. It is checked by quantizing, and measuring on `data`.
        recipe: The base recipe. Only the weights that it quantizes to integers are searched.
        bits: The widths to choose from. By default 2 to 8, but 4 and 8 for `max_bytes`, since files store those.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once.
    """
    _check_budget(average_bits=average_bits, max_bytes=max_bytes, min_sqnr=min_sqnr)
    widths = _widths(bits, _ANY_WIDTH if max_bytes is None else _STORED_WIDTHS)
    model, base = as_model(model), as_recipe(recipe)
    example, data = example_for(model, data)
    graph = plan(model, base, example).graph
    units = units_of(annotate(graph))
    if not any(map(_is_free, units)):
        raise TfquantError(f"The recipe gives no layer of {model.name!r} integer weights. Start from one like 'int8'.")

    read = functools.partial(batches_for, model, base.states, data, steps=steps, batch_size=batch_size)
    with repeatable(read, data) as reader:
        return _search(model, example, reader, base, units, widths, average_bits, max_bytes, min_sqnr)


def _search(
    model: keras.Model,
    example: Any,
    read: Reader,
    base: Recipe,
    units: list[Unit],
    widths: list[int],
    average_bits: float | None,
    max_bytes: int | None,
    min_sqnr: float | None,
) -> Recipe:
    free = list(filter(_is_free, units))

    def recipe_for(choice: Iterable[int]) -> Recipe:
        return _with_widths(base, free, (widths[index] for index in choice))

    def noise() -> np.ndarray:
        typical = _with_widths(base, free, [_TYPICAL_WIDTH] * len(free))
        return measure_widths(model, typical, example, read, [unit.name for unit in free], widths)

    def sqnr(choice: Iterable[int]) -> float:
        attempt = functools.partial(calibrated, model, example, read)
        best, _ = check_and_repair(model, recipe_for(choice), example, attempt)
        return _sqnr(trace(model, example), best.graph, read)

    sizes = [[size for size, _ in unit.weights] for unit in free]
    cost = np.outer(list(map(sum, sizes)), widths)
    if min_sqnr is not None:
        return recipe_for(_fewest_bits(min_sqnr, cost, noise, sqnr))
    if average_bits is not None:
        count = sum(size for unit in units for size, _ in unit.weights)
        fixed = sum(size * bits_of(precision) for unit in units if unit not in free for size, precision in unit.weights)
        budget, least = average_bits * count - fixed, (fixed + cost[:, 0].sum()) / count
        nearest = f"average_bits={math.ceil(least * 1000) / 1000:g}"
    else:
        cost = np.array([[sum(math.ceil(size * width / 8) for size in row) for width in widths] for row in sizes])
        fixed = sum(unit.other_bytes if unit in free else unit.bytes for unit in units)
        budget, nearest = (max_bytes or 0) - fixed, f"max_bytes={fixed + cost[:, 0].sum()}"
    if budget < cost[:, 0].sum():
        raise TfquantError(f"The budget is too small, even with {widths[0]} bits. The nearest possible is {nearest}.")
    return recipe_for(choose(noise(), cost, budget))


def _fewest_bits(
    target: float, cost: np.ndarray, measure: Callable[[], np.ndarray], sqnr: Callable[[np.ndarray], float]
) -> np.ndarray:
    """The layers' noises add up only roughly, so each answer is checked, and the allowance cut if it falls short."""
    widest = np.full(len(cost), cost.shape[1] - 1)
    best = sqnr(widest)
    if best < target:
        raise TfquantError(
            f"Even the widest weights fall short. The nearest possible is min_sqnr={np.floor(best * 10) / 10:g}. "
            "For more, start from wider activations, such as recipe='w8a16'."
        )
    noise = measure()
    extra = noise - noise[:, -1:]
    allowance = room = noise_of(target) - noise_of(best)
    for _ in range(_ATTEMPTS):
        choice = choose(cost, extra, allowance)
        if (reached := sqnr(choice)) >= target:
            return choice
        allowance = total(extra, choice) * min(room / (noise_of(reached) - noise_of(best)), 0.8)
    return widest


def _sqnr(source: Graph, quantized: Graph, read: Reader) -> float:
    gaps = [Gap() for _ in source.flat_outputs]
    in_float, as_quantized = Carry(source.run), Carry(quantized.run)
    for batch in read(quantized.inputs):
        add_outputs(gaps, in_float(batch.inputs), as_quantized(batch.inputs))
    return worst_sqnr(gaps)


def _with_widths(base: Recipe, units: list[Unit], widths: Iterable[int]) -> Recipe:
    """Nested models may repeat a name. It then selects each such layer, so its rule goes before the prefixed ones."""
    prefixed = {unit.name[index + 1 :] for unit in units for index, letter in enumerate(unit.name) if letter == "_"}
    rules = [
        (
            unit.name not in prefixed,
            Rule(name=unit.name, weight=weight_format(width, _wrappers(unit)[0].weight_precision)),
        )
        for unit, width in zip(units, widths, strict=True)
    ]
    return base.with_rules(*(rule for _, rule in sorted(rules, key=lambda pair: pair[0])))


def _wrappers(unit: Unit) -> list[keras.Layer]:
    """A scale for each channel is exact at any width, so there is nothing to choose for one."""
    return [node.layer for node in unit.wrapped if not isinstance(node.layer.layer, ChannelScale)]


def _is_free(unit: Unit) -> bool:
    wrappers = _wrappers(unit)
    return bool(wrappers) and all(x.weight_precision and x.weight_precision.is_integer for x in wrappers)


def _check_budget(**budgets: Any) -> None:
    given = {name: value for name, value in budgets.items() if value is not None}
    if len(given) != 1:
        raise TfquantError(f"search takes one budget. Give exactly one of {', '.join(budgets)}.")
    for name, value in given.items():
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise TfquantError(f"{name} must be a finite number, not {value!r}.")


def _widths(bits: Any, default: Sequence[int]) -> list[int]:
    widths = list(default if bits is None else bits if isinstance(bits, Iterable) else [bits])
    if not widths or not all(is_whole(width, 2, 16) for width in widths):
        raise TfquantError(f"bits must be whole numbers from 2 to 16, such as (4, 8), not {bits!r}.")
    return sorted(set(map(int, widths)))

"""The check of a freshly quantized model against the float one, and its repair."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.formats import Block, Integer
from tfquant.formats.block import WHOLE_AXIS
from tfquant.graph import Check, Graph, Note, annotate, fingerprint_of, is_float
from tfquant.layers import Grid, Quantizer, intercept
from tfquant.metrics import noise_of
from tfquant.ptq.preview import samples_within, sizes_of
from tfquant.ptq.quality import Error, Judge, least_sqnr, summed
from tfquant.ptq.repair import MARGIN, Cause, choose_repairs, find_causes, gain_of, rules_of
from tfquant.ptq.running import Rerunner, round_activation
from tfquant.ptq.sensitivity import Probe
from tfquant.ptq.stages import Attempt
from tfquant.ptq.twins import Twins
from tfquant.recipe import Recipe

_ROUNDS = 3
# In dB: a repair that gains less is undone; and scales per token are offered below one figure, if they gain the other.
_LEAST_GAIN, _GOOD, _MUCH_BETTER = 1.0, 28.0, 6.0
_MOST_VALUES, _STEADY_SAMPLES = 2**26, 16
_PER_TOKEN = Block(Integer(8, narrow=True), WHOLE_AXIS)


def check_and_repair(
    model: keras.Model, recipe: Recipe, example: Any, attempt: Callable[[Recipe], Attempt]
) -> tuple[Attempt, Check]:
    """Quantizes, and again with more rules while the result is poor and they help. Notes say what happened."""
    best = attempt(recipe)
    least, given = least_sqnr(best.graph), recipe
    errors = _errors(best, best.outputs)
    figures, notes, verdicts = [error.sqnr for error in errors], list(best.data_notes), []
    if min(figures) < least and (steadiness := _steadiness(best)) < least + _MUCH_BETTER:
        least = steadiness - _MUCH_BETTER
        text = f"it draws random numbers, so errors that leave an SQNR above {least:.0f} dB cannot be found"
        notes.append(Note(best.graph.name, text))
    reasons: dict[str, str] = {}
    for round in range(_ROUNDS + 1):
        is_acceptable = -math.inf < min(figures) >= least
        if is_acceptable and (not round or round == _ROUNDS or min(figures) >= least + MARGIN - _LEAST_GAIN):
            break
        causes = _causes(best, model, recipe, example)
        repairs = choose_repairs(causes, least, given, best.graph) if recipe.repair and round < _ROUNDS else []
        if repairs:
            other = attempt(mended := recipe.with_rules(*rules_of(repairs)))
            other_errors = _errors(other, other.outputs)
            reached = [error.sqnr for error in other_errors]
        if not repairs or not min(reached) > min(figures) + _LEAST_GAIN:
            verdicts += [] if is_acceptable else [_complaint(best.graph, errors, least, causes)]
            break
        for cause in repairs:
            notes.append(
                Note(cause.layer, f"repaired: {cause.remedy}, which gains {gain_of(cause, min(reached)):.1f} dB")
            )
            if cause.needs_float:
                reasons[cause.layer] = f"{cause.remedy}, since rounding ruined the result"
        best, recipe, errors, figures = other, mended, other_errors, reached

    graph = best.graph
    graph.reasons |= reasons
    graph.repairs = [rule.to_dict() for rule in recipe.rules[len(given.rules) :]]
    for note in notes:
        graph.note(*note)
    if min(figures) < _GOOD and recipe.target is None:
        verdicts += _offer_dynamic_scales(best, min(figures))
    named = zip(graph.output_names, graph.flat_outputs, errors, strict=True)
    shown = {name: error for name, y, error in named if is_float(y) and math.isfinite(error.sqnr)}
    sqnrs = {name: error.sqnr for name, error in shown.items()}
    kls = {name: error.kl for name, error in shown.items() if error.tokens}
    return best, Check(fingerprint_of(best.model), sqnrs, kls, verdicts)


def _errors(attempt: Attempt, outputs: list[list[tf.Tensor]]) -> list[Error]:
    """Each output's, over the parts of the preview."""
    pairs = zip(attempt.preview.outputs, outputs, strict=True)
    return summed(Judge(attempt.graph, references).errors(actual) for references, actual in pairs)


def _steadiness(attempt: Attempt) -> float:
    """The SQNR of one run of the model against another."""
    graph, rerun = attempt.graph, Rerunner(round_activation)
    inputs = [x[: graph.flat_inputs[0].shape[0] or _STEADY_SAMPLES] for x in attempt.preview.parts[0]]
    first, second = (graph.run(inputs, rerun) for _ in range(2))
    sqnrs = [error.sqnr for error in Judge(graph, first).errors(second)]
    return min(filter(math.isfinite, sqnrs), default=math.inf)


def _causes(attempt: Attempt, model: keras.Model, recipe: Recipe, example: Any) -> list[Cause]:
    graph, inputs = attempt.graph, attempt.preview.parts[0]
    count = samples_within(graph, inputs, sum(sizes_of(graph, inputs)), _MOST_VALUES)
    probe = Probe(Twins(graph, recipe, model, example), [[x[:count] for x in inputs]])
    return find_causes(probe, annotate(graph))


def _complaint(graph: Graph, errors: list[Error], least: float, causes: list[Cause]) -> Note:
    figures = [error.sqnr for error in errors]
    index = int(np.argmin(figures))
    if figures[index] == -math.inf:
        text = "this output is not finite, although the float model's is"
    elif (error := errors[index]).tokens:
        most = error.signal / error.tokens * noise_of(least)
        text = f"its KL divergence from the float model is {error.kl:.2g}, and these bits should give under {most:.2g}"
    elif is_float(graph.flat_outputs[index]):
        text = (
            f"its SQNR against the float model is {figures[index]:.1f} dB, and these bits should give over {least:.0f}"
        )
    else:
        text = "many of its values differ from the float model's"
    if causes and causes[0].noise:
        rules = ", ".join(str(dataclasses.replace(rule, optional=False)) for rule in causes[0].rules[:3])
        share = causes[0].noise / sum(cause.noise for cause in causes)
        text += f". {causes[0].layer} causes {share:.0%} of the error; try {rules}"
    return Note(graph.output_names[index], text)


def _offer_dynamic_scales(attempt: Attempt, figure: float) -> list[Note]:
    """Tries the model with only its dense layers' inputs rounded, and those for each token."""
    grids = annotate(graph := attempt.graph)
    entries = {
        node.layer
        for node, readers in grids.readers.items()
        if node.layer.has_range and node.inputs[0].ndim == 3 and any(each.config.family == "dense" for each in readers)
    }

    def round_tokens(quantizer: Quantizer, x: tf.Tensor, grid: Grid, site: int) -> tf.Tensor:
        if quantizer.role != "activation":
            return grid.round(x)
        return _PER_TOKEN.round(quantizer.activate(x)) if quantizer in entries else quantizer.activate(x)

    formats = [each.precision.format for each in entries if each.precision]
    if len(entries) > 1 and all(isinstance(format, Integer) and format.bits >= 8 for format in formats):
        with intercept(round_tokens):
            outputs = list(map(graph.run, attempt.preview.parts))
        dynamic = min(error.sqnr for error in _errors(attempt, outputs))
        if dynamic > figure + _MUCH_BETTER:
            text = f"with the preset 'int8-dynamic', which scales each token, it would reach about {dynamic:.0f} dB"
            return [Note(graph.name, f"{text} and not {figure:.0f}. Use that if it is to run on a CPU")]
    return []

"""The check of a freshly quantized model against the float one, and its repair."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.diagnosis.errors import Error, Judge, least_sqnr, summed
from tfquant.diagnosis.sensitivity import Probe
from tfquant.diagnosis.twins import Twins
from tfquant.formats import Block, Integer
from tfquant.formats.block import WHOLE_AXIS
from tfquant.graph import Check, Graph, Note, annotate, fingerprint_of, is_float
from tfquant.graph.rerunning import Rerunner, round_activation
from tfquant.graph.sizes import samples_within, sizes_of
from tfquant.graph.target import TARGETS
from tfquant.layers import Grid, Quantizer, intercept
from tfquant.memory import release_memory
from tfquant.metrics import noise_of
from tfquant.ptq.repair import MARGIN, Cause, choose_repairs, find_causes, gain_of, rules_of
from tfquant.ptq.stages import Attempt
from tfquant.recipe import Recipe

# Each round calibrates again. Later ones seldom find more.
_ROUNDS = 3
# In dB. Less than this is within what chance does to the figure, so such a repair is undone.
_LEAST_GAIN = 1.0
# What 8 bits give a healthy model. Above it, no other preset is suggested.
_GOOD = 28.0
# One bit.
_MUCH_BETTER = 6.0
# In all the tensors that the search for causes holds, which is a quarter of a gigabyte.
_MOST_VALUES = 2**26
# Enough to see whether a model draws random numbers.
_STEADY_SAMPLES = 16
_PER_TOKEN = Block(Integer(8, narrow=True), WHOLE_AXIS)


def check_and_repair(
    model: keras.Model, recipe: Recipe, example: Any, attempt: Callable[[Recipe], Attempt]
) -> tuple[Attempt, Check]:
    """Quantizes, and again with more rules while the result is poor and they help. Notes say what happened."""
    best = attempt(recipe)
    least, given = least_sqnr(best.graph), recipe
    errors = _errors(best, best.outputs)
    notes, verdicts = list(best.data_notes), []
    worst = _worst(errors)
    if worst < least and (steadiness := _steadiness(best)) < least + _MUCH_BETTER:
        least = steadiness - _MUCH_BETTER
        text = f"it draws random numbers, so errors that leave an SQNR above {least:.0f} dB cannot be found"
        notes.append(Note(best.graph.name, text))
    reasons: dict[str, str] = {}
    for done in range(_ROUNDS + 1):
        is_acceptable = -math.inf < worst >= least
        # Once repairs have begun, they go on to a margin above the least.
        wants_margin = 0 < done < _ROUNDS and worst < least + MARGIN - _LEAST_GAIN
        if is_acceptable and not wants_margin:
            break
        release_memory(best.replayed.model.count_params())
        causes = _causes(best, model, recipe, example)
        may_repair = recipe.repair and done < _ROUNDS
        repairs = choose_repairs(causes, least, given, best.graph) if may_repair else []
        # A repair that promises less than chance would only be kept by luck.
        if sum(cause.noise for cause in repairs) < (1 - noise_of(_LEAST_GAIN)) * sum(cause.noise for cause in causes):
            repairs = []
        if repairs:
            mended = recipe.with_rules(*rules_of(repairs))
            release_memory(best.replayed.model.count_params())
            other = attempt(mended)
            other_errors = _errors(other, other.outputs)
        if not repairs or not _worst(other_errors) > worst + _LEAST_GAIN:
            if not is_acceptable:
                verdicts.append(_complaint(best.graph, errors, least, causes))
            break
        best, recipe, errors, worst = other, mended, other_errors, _worst(other_errors)
        for cause in repairs:
            notes.append(Note(cause.layer, f"repaired: {cause.remedy}, which gains {gain_of(cause, worst):.1f} dB"))
            if cause.needs_float:
                reasons[cause.layer] = f"{cause.remedy}, since rounding ruined the result"

    graph = best.graph
    graph.reasons |= reasons
    graph.repairs = [rule.to_dict() for rule in recipe.rules[len(given.rules) :]]
    for note in notes:
        graph.note(*note)
    if worst < _GOOD and TARGETS[recipe.target].has_dynamic_scales:
        verdicts += _offer_dynamic_scales(best, worst)
    named = zip(graph.output_names, graph.flat_outputs, errors, strict=True)
    shown = {name: error for name, y, error in named if is_float(y) and math.isfinite(error.sqnr)}
    sqnrs = {name: error.sqnr for name, error in shown.items()}
    kls = {name: error.kl for name, error in shown.items() if error.tokens}
    return best, Check(fingerprint_of(best.replayed.model), sqnrs, kls, verdicts)


def _worst(errors: list[Error]) -> float:
    return min(error.sqnr for error in errors)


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
    return find_causes(probe, annotate(graph), TARGETS[recipe.target])


def _complaint(graph: Graph, errors: list[Error], least: float, causes: list[Cause]) -> Note:
    index = int(np.argmin([error.sqnr for error in errors]))
    error = errors[index]
    if not math.isfinite(error.noise):
        text = "this output is not finite, although the float model's is"
    elif not error.signal:
        text = "this output is not always zero, although the float model's is"
    elif error.tokens:
        most = error.signal / error.tokens * noise_of(least)
        text = f"its KL divergence from the float model is {error.kl:.2g}, and these bits should give under {most:.2g}"
    elif is_float(graph.flat_outputs[index]):
        text = f"its SQNR against the float model is {error.sqnr:.1f} dB, and these bits should give over {least:.0f}"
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
        dynamic = _worst(_errors(attempt, outputs))
        if dynamic > figure + _MUCH_BETTER:
            text = f"with the preset 'int8-dynamic', which scales each token, it would reach about {dynamic:.0f} dB"
            return [Note(graph.name, f"{text} and not {figure:.0f}. Use that if it is to run on a CPU")]
    return []

"""Models that have no `call`, such as a GAN: they only hold other models, and train them."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

import keras

from tfquant.data import Data, batches
from tfquant.errors import TfquantError, warn
from tfquant.graph.sites import input_site, sites_of
from tfquant.model.handover import compile_like
from tfquant.passes import prepare
from tfquant.recipe import Recipe, Rule, Site, check_all_rules_match
from tfquant.tracing import Copier, trace

Quantize = Callable[[keras.Model, Data | None, Recipe], keras.Model]


def is_trainer(model: keras.Model) -> bool:
    """Whether the model computes nothing by itself."""
    return type(model).call is keras.Model.call


def quantize_parts(trainer: keras.Model, data: Data | None, recipe: Recipe, quantize: Quantize) -> keras.Model:
    """A copy of the trainer that holds quantized models. Each that takes the data is calibrated on it."""
    parts = [layer for layer in trainer.layers if isinstance(layer, keras.Model)]
    if not parts:
        raise TfquantError(f"{trainer.name!r} has no call, and holds no models. Quantize the model that it trains.")
    recipes, copier = _recipes_for(parts, recipe), Copier()
    for part, own_recipe in zip(parts, recipes, strict=True):
        own_data = data
        if isinstance(data, Iterator):
            data, own_data = itertools.tee(data)
        takes_data, own_data = _takes(part, own_data)
        if data is not None and not takes_data:
            warn(f"{part.name!r} does not take this data, so fit or calibrate has to set its ranges before export.")
        copier.replace(part, quantize(part, own_data if takes_data else None, own_recipe))
    quantized = copier(trainer)
    compile_like(trainer, quantized)
    return quantized


def _recipes_for(parts: list[keras.Model], recipe: Recipe) -> list[Recipe]:
    """A rule may select layers of only one part, but must select some."""
    sites = []
    for part in parts:
        graph = prepare(part, recipe)
        sites += [site | Site(frozenset([part.name])) for site in sites_of(graph).values()]
        sites += map(input_site, graph.flat_inputs)
    check_all_rules_match(recipe, sites)

    def for_part(rule: Rule, part: keras.Model) -> Rule:
        selects_all = part.name in (rule.name or ())
        return dataclasses.replace(rule, optional=True, name=None if selects_all else rule.name)

    return [recipe.replace(rules=[for_part(rule, part) for rule in recipe.rules]) for part in parts]


def _takes(part: keras.Model, data: Data | None) -> tuple[bool, Data | None]:
    """Whether the first sample fits the part's inputs, and data that still starts with it."""
    if data is None:
        return False, None
    ahead = data
    if isinstance(data, Iterator):
        data, ahead = itertools.tee(data)
    try:
        next(batches(ahead, trace(part).inputs, steps=1))
    except TfquantError:
        return False, data
    return True, data

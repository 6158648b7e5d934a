"""`prune`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tfquant import _internals
from tfquant.analysis.budgets import Trial, check_budgets, describe_peak
from tfquant.analysis.display import Table
from tfquant.data import Columns, Data
from tfquant.errors import TfquantError
from tfquant.exporting.api import type_names
from tfquant.exporting.job import Memory, Options
from tfquant.graph import quantizers_in
from tfquant.loading import as_model
from tfquant.loading.types import ModelLike
from tfquant.model.handover import compile_like
from tfquant.pruning.channels import Channels, follow_channels
from tfquant.pruning.choosing import Chooser
from tfquant.pruning.importance import Importance
from tfquant.pruning.rebuilding import editable_calls, rebuild
from tfquant.pruning.refitting import refit_readers
from tfquant.ptq.layerwise import sample_to_walk
from tfquant.ptq.reading import batches_for, repeatable
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, RecipeLike, as_recipe
from tfquant.tracing import Copier, example_for, trace

# The estimate of the bytes is rough. A cut aims at this share of a large excess, so that it does not go too far.
_STRIDE = 0.8
# An excess below this share of the budget is cut whole.
_NEAR = 0.02


@quiet()
def prune(
    model: ModelLike,
    data: Data,
    *,
    recipe: RecipeLike = "int8",
    max_bytes: int | None = None,
    max_arena: int | None = None,
    keep: float | None = None,
    input_type: Any = "float32",
    output_type: Any = "float32",
    accelerator: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    verbose: bool = True,
) -> keras.Model:
    """Returns a float copy of `model` without the channels that matter least. Their readers make up for them.

    >>> small = prune(model, images, recipe=target, max_bytes=40_000, max_arena=24_000)

    Args:
        model: A float Functional or Sequential model, or its path. It is left untouched.
        data: Typical inputs, as for `quantize`.
        recipe: What the result will be quantized with. The budgets hold for that.
        max_bytes: The size of the exported file, if `recipe` has a target. Otherwise the bytes that `inspect` counts.
        max_arena: For a microcontroller, the most bytes of arena.
        keep: In place of budgets, the share of each layer's channels to keep.
        input_type, output_type, accelerator: What the file will be exported with.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once.
        verbose: Whether to print a table of what was cut.
    """
    model, recipe = as_model(model), as_recipe(recipe)
    _check(model, recipe, max_bytes, max_arena, keep)
    example, data = example_for(model, data)
    copier, columns = Copier(), Columns()
    graph = trace(model, example, copier=copier)
    channels = follow_channels(graph, editable_calls(model, graph, copier))
    if keep is not None and keep < 1 and not channels.is_free.any():
        raise TfquantError(
            f"No channel of {model.name!r} can be followed from one dense or convolutional layer to the next. "
            "Build it from Keras's own layers, with the channels last."
        )
    read = functools.partial(
        batches_for, model, recipe.states, data, steps=steps, batch_size=batch_size, columns=columns
    )
    with repeatable(read, data) as reader:
        parts = sample_to_walk(graph, channels.products, reader(graph.inputs))
        chooser = Chooser(graph, channels, Importance(graph, channels, parts), parts[0])
        narrowed = functools.partial(rebuild, model, graph, copier, channels, chooser.is_kept)
        options = Options(type_names(input_type), type_names(output_type), accelerator=accelerator)
        trial = Trial(model, example, reader, columns, options)

        def refitted() -> keras.Model:
            for node in channels.followed:
                node.layer.set_weights(copier.original(node.layer).get_weights())
            refit_readers(graph, copier, channels, chooser.is_kept, parts)
            return narrowed()

        memory = None
        if keep is None:
            # How the weights are rounded has no bearing on the size, so only the last rounds take the time for it.
            quick = recipe.replace(compensate=False, correct_bias=False, repair=False)
            _meet(chooser, narrowed, trial, quick, max_bytes, max_arena)
            pruned, memory = _meet(chooser, refitted, trial, recipe, max_bytes, max_arena)
        else:
            chooser.cut_to_share(keep)
            pruned = refitted()
    if verbose:
        print(_describe(model, pruned, channels, chooser.is_kept, memory))
    compile_like(model, pruned)
    return pruned


def _meet(
    chooser: Chooser,
    build: Callable[[], keras.Model],
    trial: Trial,
    recipe: Recipe,
    max_bytes: int | None,
    max_arena: int | None,
) -> tuple[keras.Model, Memory]:
    """Cuts and measures in turn, until the file meets both budgets."""
    while True:
        model = build()
        memory = dataclasses.replace(trial, model=model).memory(recipe)
        flash_goal = _goal(chooser.flash(), memory.size, max_bytes)
        ram_goal = _goal(chooser.ram(), memory.arena, max_arena)
        if flash_goal is None and ram_goal is None:
            return model, memory
        if ram_goal is not None and not chooser.cut_ram(ram_goal):
            raise TfquantError(
                f"No channel at the arena's peak can go. The nearest possible is max_arena={memory.arena}. "
                f"{describe_peak(memory)}. Use a smaller input or an earlier stride, or integer inputs and outputs."
            )
        has_cut = ram_goal is not None
        if flash_goal is not None and not chooser.cut_flash(flash_goal) and not has_cut:
            raise TfquantError(
                f"No further channel can go. The nearest possible is max_bytes={memory.size}. "
                "Use a recipe with fewer bits, or a model with fewer layers."
            )


def _goal(estimate: float, measured: int | None, budget: int | None) -> float | None:
    """What the estimate should fall to, or None if the budget is met."""
    if budget is None or measured is None or measured <= budget:
        return None
    excess = measured - budget
    return estimate - (excess if excess < _NEAR * budget else _STRIDE * excess)


def _check(
    model: keras.Model, recipe: Recipe, max_bytes: int | None, max_arena: int | None, keep: float | None
) -> None:
    check_budgets(recipe, max_bytes=max_bytes, max_arena=max_arena, keep=keep)
    if (keep is None) == (max_bytes is None and max_arena is None):
        raise TfquantError("prune needs either budgets or a share. Give max_bytes or max_arena, or else keep.")
    if keep is not None and not 0 < keep <= 1:
        raise TfquantError(f"keep is a share above 0 and up to 1, such as 0.5, not {keep}.")
    if quantizers_in(model):
        raise TfquantError(
            f"Model {model.name!r} is already quantized. Prune the float model, and quantize the result."
        )
    if _internals.functional_of(model) is None:
        raise TfquantError(
            f"The code of {model.name!r} may rely on its layers' sizes. "
            "Build it as a Functional or Sequential model, or prune the models in it."
        )


def _describe(
    model: keras.Model, pruned: keras.Model, channels: Channels, is_kept: np.ndarray, memory: Memory | None
) -> str:
    rows = {}
    for node in channels.products:
        numbers = channels.of[node.outputs[0]]
        remark = "" if channels.is_free[numbers].any() else "an output, or read by a layer that needs them all"
        rows[node.name] = [node.name, remark, str(len(numbers)), str(is_kept[numbers].sum())]
    lines = [str(Table(["Layer", "Left alone", "Channels", "Kept"], list(rows.values()), words=2))]
    lines.append(f"Weights: {pruned.count_params():,} of {model.count_params():,}")
    if memory:
        arena = f", arena {memory.arena:,} bytes" if memory.arena else ""
        lines.append(f"Once quantized: {memory.size:,} bytes{arena}")
    return "\n".join(lines)

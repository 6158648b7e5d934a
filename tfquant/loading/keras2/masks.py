"""Keras 2's masks as explicit arguments in the Keras 3 graph.

Keras 3 hands masks on at run time and by other rules: attention and, in some versions, recurrent layers drop them,
and merges combine them differently. An explicit mask is part of the graph, so it also survives saving.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras

from tfquant import _internals

_MERGES = {"Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"}


def mask_arguments(new: Callable, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The masks that Keras 2 would hand to this call."""
    if isinstance(new, keras.layers.MultiHeadAttention):
        tensors = {**dict(zip(("query", "value", "key"), args, strict=False)), **kwargs}
        masks = {f"{role}_mask": _internals.get_mask(tensors.get(role)) for role in ("query", "value", "key")}
    elif args and (not isinstance(new, keras.Layer) or "mask" in inspect.signature(new.call).parameters):
        masks = {"mask": keras.tree.map_structure(_internals.get_mask, args[0])}
    else:
        masks = {}
    return {key: mask for key, mask in masks.items() if any(item is not None for item in keras.tree.flatten(mask))}


def with_masks(inputs: list[keras.KerasTensor], like: list[keras.KerasTensor | None]) -> list[keras.KerasTensor]:
    """The inputs, and then a mask for each that has one in `like`. If it has none now, that hides nothing."""
    found = [(x, _internals.get_mask(x)) for x, mask in zip(inputs, like, strict=True) if mask is not None]
    return [*inputs, *(keras.ops.ones_like(x[..., 0], "bool") if mask is None else mask for x, mask in found)]


def attach_masks(new: Callable, args: list[Any], kwargs: dict[str, Any], outputs: Any) -> None:
    """Gives the outputs of a call the symbolic masks that they have in Keras 2."""
    if isinstance(new, keras.Model):  # has no symbolic masks, but its layers do when called one by one
        for output, twin in zip(*map(keras.tree.flatten, (outputs, new.call(*args, **kwargs))), strict=True):
            _internals.set_mask(output, _internals.get_mask(twin))
    elif type(new).__name__ in _MERGES or (
        isinstance(new, keras.layers.Concatenate) and new.axis in (-1, outputs.ndim - 1)
    ):
        masks = {id(mask): mask for mask in map(_internals.get_mask, args[0]) if mask is not None}
        if masks:
            _internals.set_mask(outputs, functools.reduce(keras.ops.logical_and, masks.values()))

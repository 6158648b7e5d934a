"""The tensors and the parts of a quantized model, as its float model has them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import keras
import numpy as np

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.graph import Tensor
from tfquant.graph.graph import RENAMED, substitute, tensors_in
from tfquant.graph.members import BeforeNorm, Member, Port
from tfquant.layers import Quantizer, QuantizeWrapper, Smoothing
from tfquant.model.outline import Outline, map_leaves, moved_ports


class Cut(NamedTuple):
    """One member's calls, made again on new inputs."""

    port: Port
    tensors: dict[Tensor, Tensor]
    """The new tensor for each old one."""


def as_in_float(value: Tensor | BeforeNorm, gains: Mapping[str, list[float]]) -> Tensor:
    """A tensor with the float model's values: before any folded batch norm, and without equalization's factors."""
    if isinstance(value, BeforeNorm):
        wrapper, args, kwargs, _ = _internals.call_that_made(value.call)
        tensor = wrapper(*args, **{**kwargs, "normalize": False})
        gain = None if wrapper.norm.scale else _gain_of(tensor, gains)
    else:
        tensor, gain = value, _gain_of(value, gains)
    if gain is None:
        return tensor
    undoing = Smoothing(dtype=tensor.dtype)
    undone = undoing(tensor)
    undoing.gain.assign(1 / np.array(gain, np.float32))
    return undone


def cut(model: keras.Model, outline: Outline, member: Member, gains: Mapping[str, list[float]]) -> Cut:
    """The layers are the model's own. An input that lay on a grid is first rounded to it."""
    port = outline.ports.get(member)
    if port is None or not all(isinstance(x, keras.KerasTensor) for x in leaves_of(port.inputs)):
        raise TfquantError(
            f"{member.name!r} cannot run by itself, since it is folded into another layer or lies inside one. "
            "Cut the model at the outputs of its layers instead."
        )
    tensors: dict[Tensor, Tensor] = {}
    names = (f"input_{index}" for index in range(len(leaves_of(port.inputs))))
    keys = iter(port.inputs) if isinstance(port.inputs, dict) else names
    inputs = map_leaves(lambda x: _enter(x, str(next(keys)), outline, gains, tensors), port.inputs)

    wanted = {x.call if isinstance(x, BeforeNorm) else x for x in leaves_of(port.outputs)}
    needed = []
    for call in reversed(list(_internals.calls_of(model))):
        if any(y in wanted and y not in tensors for y in call[3]):
            wanted.update(tensors_in(call[1:3]))
            needed.append(call)
    for layer, args, kwargs, outputs in reversed(needed):
        results = layer(*substitute(args, tensors), **substitute(kwargs, tensors))
        tensors.update(zip(outputs, keras.tree.flatten(results), strict=True))
    outputs = moved_ports({member: port}, tensors)[member].outputs
    return Cut(Port(inputs, map_leaves(lambda y: as_in_float(y, gains), outputs)), tensors)


def leaves_of(value: Any) -> list[Any]:
    """Those that `map_leaves` visits."""
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def _enter(
    x: Tensor, name: str, outline: Outline, gains: Mapping[str, list[float]], tensors: dict[Tensor, Tensor]
) -> Tensor:
    """A new input in place of `x`."""
    entry = tensors[x] = keras.Input(batch_shape=x.shape, dtype=x.dtype, name=name)
    if (gain := _gain_of(x, gains)) is not None:
        scaling = Smoothing(dtype=x.dtype)
        tensors[x] = scaling(entry)
        scaling.gain.assign(gain)
    if x in outline.rounded:
        quantizer, _, kwargs, outputs = _internals.call_that_made(outline.rounded[x])
        tensors[x], *scale = keras.tree.flatten(quantizer(tensors[x], **kwargs))
        tensors.update(zip(outputs[1:], scale, strict=True))
    return entry


def _gain_of(tensor: Tensor, gains: Mapping[str, list[float]]) -> list[float] | None:
    """A layer's gain lasts until the next wrapper's weights undo it."""
    while gains:
        layer, inputs = _internals.origin(tensor)
        if (name := layer.name.removesuffix(RENAMED)) in gains and not isinstance(layer, Quantizer):
            return gains[name]
        if not inputs or isinstance(layer, QuantizeWrapper):
            break
        tensor = inputs[0]
    return None

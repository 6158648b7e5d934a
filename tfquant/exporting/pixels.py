"""Inputs that take raw values, such as a camera's bytes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tfquant.errors import TfquantError, check_choice
from tfquant.exporting.job import Options, Range, type_for
from tfquant.exporting.source import Source
from tfquant.graph import Tensor
from tfquant.graph.graph import is_float

_BYTES = (0.0, 255.0)
_WIDEST_RATIO = 8
"""Between the pixels' range and the calibrated one. Dim images stay within it, and a forgotten 1/255 does not."""


def is_image(x: Tensor) -> bool:
    """Whether a loader could fill it from a picture."""
    return x.ndim == 4 and x.shape[-1] in (1, 3)


def with_raw_inputs(source: Source, options: Options) -> Options:
    """Gives each input that takes raw values an integer type, and its range in the model's own units."""
    inputs = dict(zip(source.input_names, source.graph.flat_inputs, strict=True))
    images = [name for name, x in inputs.items() if is_image(x)]
    if (options.mean or options.std) and not images:
        raise TfquantError(
            "mean and std describe an input with 1 or 3 channels last, and there is none. Leave them out."
        )
    for name in images if options.has_metadata else ():
        _check_normalization(source, name, inputs[name], options)

    if isinstance(options.input_range, Mapping):
        ranges = dict(options.input_range)
    else:
        chosen = images or [name for name in inputs if name not in source.graph.states]
        ranges = dict.fromkeys(chosen, options.input_range)
    for name in images if options.has_metadata else ():
        if type_for(name, options.input_type) != "float32":  # The loaders give such an input the pixels as they are.
            ranges.setdefault(name, _BYTES)
    for name, given in list(ranges.items()):
        check_choice("input", name, inputs)
        if is_float(inputs[name]):
            ranges[name] = _normalized(given, options) if name in images else given
        elif ranges.pop(name) != _BYTES or inputs[name].dtype != "uint8":
            raise TfquantError(
                f"{name!r} is {inputs[name].dtype} in the model, so it has no other range. Leave it out."
            )
    if not ranges:
        return replace(options, input_range={})
    types = {name: type_for(name, options.input_type) for name in inputs if name not in source.graph.states}
    types |= {} if isinstance(options.input_type, str) else options.input_type
    types |= {name: "uint8" for name in ranges if types.get(name) == "float32"}
    options = replace(options, input_type=types, input_range=ranges)
    for name, (low, high) in ranges.items():
        _check_zero(source, name, low, high, options)
    return options


def _normalized(raw: Range, options: Options) -> Range:
    if len(set(options.mean)) > 1 or len(set(options.std)) > 1:
        raise TfquantError(
            "An integer input has one scale, so it cannot have a mean or std for each channel. "
            "Keep the input float32, or put a Normalization layer into the model."
        )
    mean, std = (options.mean or [0.0])[0], (options.std or [1.0])[0]
    return (raw[0] - mean) / std, (raw[1] - mean) / std


def _check_zero(source: Source, name: str, low: float, high: float, options: Options) -> None:
    """A zero point is one of the type's own values."""
    if not low <= 0 <= high:
        raise TfquantError(f"The range of {name!r}, {low:g} to {high:g}, must hold zero. Widen it.")
    grid = options.input_grid(name)
    assert grid
    scale, zero_point = grid
    start = (np.iinfo(type_for(name, options.input_type)).min - zero_point) * scale
    if not np.isclose(start, low, rtol=1e-4, atol=0):
        source.graph.note(name, f"its range starts at {start:.6g} and not at {low:.6g}, since zero must be on its grid")


def _check_normalization(source: Source, name: str, x: Tensor, options: Options) -> None:
    if any(len(values) not in (0, 1, x.shape[-1]) for values in (options.mean, options.std)):
        raise TfquantError(f"{name!r} has {x.shape[-1]} channels. Give mean and std as one number, or one for each.")
    readers = source.graph.consumers()[x]
    grids = [each.grid for each in source.roundings.values() if each.node in readers and each.weights is None]
    if not grids or grids[0].scale is None:
        return
    low, high = map(float, grids[0].ends())
    given = options.input_range.get(name) if isinstance(options.input_range, Mapping) else options.input_range
    ratio = np.ptp(given or _BYTES) / np.mean(options.std or 1) / (high - low)
    if not 1 / _WIDEST_RATIO < ratio < _WIDEST_RATIO:
        raise TfquantError(
            f"{name!r} was calibrated for values from {low:.3g} to {high:.3g}, and (pixel - mean) / std has a range "
            f"{ratio:.3g} times as wide. Give the mean and std that were used in training, for pixels from 0 to 255."
        )

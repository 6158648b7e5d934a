"""Choosing the scales of weights and biases, and the weights' place on their grid."""

from typing import Any

import keras
import numpy as np

from tfquant.layers import Grid, Quantizer, QuantizeWrapper, grid_for_range
from tfquant.ptq.compensation import regularized, round_compensating
from tfquant.ptq.editing import assign_folded_kernel, has_offset, shift_outputs
from tfquant.ptq.moments import Moments, as_kernel, as_matrices
from tfquant.ptq.threads import one_blas_thread
from tfquant.recipe import Recipe

# The shares of a weight's range that are tried.
_SHARES, _POWERS_OF_TWO = 0.96 ** np.arange(74), 0.5 ** np.arange(5)
_PATIENCE = 4
# Up to this many multiplications, each candidate scale is judged by the error that is left after compensation.
_THOROUGH_COST = 2**22


def calibrate_weights(wrapper: QuantizeWrapper) -> None:
    """Sets the wrapper's scales from its weights alone."""
    values, _ = wrapper.folded_weights()
    for quantizer, value in zip(wrapper.weight_quantizers, values, strict=True):
        _calibrate(quantizer, value.numpy())
    _calibrate_bias(wrapper)


@one_blas_thread()
def optimize_weights(wrapper: QuantizeWrapper, moments: Moments, recipe: Recipe) -> None:
    """Sets the scales, the rounding and the bias so that the layer's output changes least."""
    layer, quantizer, precision = wrapper.layer, wrapper.weight_quantizers[0], wrapper.weight_precision
    coarse_bias = recipe.compensate and has_offset(wrapper) and getattr(wrapper.bias_quantizer, "has_range", False)
    if coarse_bias:
        _round_bias_first(wrapper, moments)
    kernel = wrapper.folded_weights()[0][0].numpy()
    corrects = recipe.correct_bias and has_offset(wrapper) and not coarse_bias
    # An error that is the same for all inputs costs nothing if the bias takes it.
    seconds = [regularized(second, moments.rows) for second in moments.second(centered=corrects)]
    exact = as_matrices(layer, kernel)

    def solve(grids: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
        """Rounds the kernel to several grids at once, side by side along the outputs."""
        scale, zero_point = (np.concatenate([_per_output(layer, grid[i]) for grid in grids], -1) for i in (2, 3))
        limits = (grids[0].format.min - zero_point, grids[0].format.max - zero_point)
        parts = [
            round_compensating(np.tile(exact[:, block], len(grids)), second, scale, *limits)
            for block, second in zip(moments.blocks, seconds, strict=True)
        ]
        return np.concatenate([part[0] for part in parts], 1), np.concatenate([part[1] for part in parts], 1)

    searches = precision is not None and precision.calibration == "mse"
    if recipe.compensate and searches and len(seconds) == 1 and exact.size * exact.shape[1] <= _THOROUGH_COST:
        # The fewer the bits, the more it pays to clip.
        grids = _candidates(quantizer, kernel, np.geomspace(1, min(quantizer.grid().format.bits / 12, 0.8), 32))
        error = solve(grids)[0] - np.tile(exact, len(grids))
        costs = (error * (seconds[0] @ error)).sum(1).reshape(len(exact), len(grids), -1).transpose(1, 0, 2)
        _set_best(quantizer, grids, costs.reshape(len(grids), quantizer.scale.numpy().size, -1).sum(-1))
    else:
        energy = np.concatenate([np.einsum("gii->gi", second) for second in seconds], 1)
        _calibrate(quantizer, kernel, as_kernel(layer, np.broadcast_to(energy[..., None], exact.shape)))

    grid = quantizer.grid()
    if recipe.compensate:
        rounded, targets = (as_kernel(layer, matrices) for matrices in solve([grid]))
        # The float weights keep their place within each step, so that training goes on from there.
        reach = 0.49 * np.asarray(grid.scale)
        targets = np.clip(targets, rounded - reach, rounded + reach)
        # A weight beyond the ends of the grid would get no gradient.
        assign_folded_kernel(wrapper, np.clip(targets, *grid.ends()))
    else:
        rounded = grid.round(kernel).numpy()
    if corrects:
        shift_outputs(wrapper, (moments.mean[:, None] @ as_matrices(layer, kernel - rounded)).ravel())
    _calibrate_bias(wrapper)


def _round_bias_first(wrapper: QuantizeWrapper, moments: Moments) -> None:
    """A bias of few bits cannot take up the kernel's error. So the kernel takes up the bias's, by the inputs' mean."""
    _calibrate_bias(wrapper)
    (kernel,), bias = wrapper.folded_weights()
    error = np.asarray(bias - wrapper.bias_quantizer.grid().round(bias))  # type: ignore[union-attr]
    # The least-squares fit of a constant 1 by the inputs, through their covariance (Sherman and Morrison).
    pairs = zip(moments.second(centered=True), moments.blocks, strict=True)
    parts = [np.linalg.solve(regularized(second, moments.rows), moments.mean[:, b, None]) for second, b in pairs]
    fit = np.concatenate(parts, 1)
    fit /= 1 + moments.mean[:, None] @ fit
    change = as_kernel(wrapper.layer, fit * error.reshape(len(fit), 1, -1))
    assign_folded_kernel(wrapper, np.where(kernel.numpy() != 0, kernel.numpy() + change, 0))
    shift_outputs(wrapper, -error)


def _calibrate_bias(wrapper: QuantizeWrapper) -> None:
    if wrapper.bias_quantizer:
        _calibrate(wrapper.bias_quantizer, np.asarray(wrapper.folded_weights()[1]))


def _calibrate(quantizer: Quantizer, values: np.ndarray, importance: Any = 1.0) -> None:
    """Shrinks the range for as long as that lowers some channel's weighted squared error."""
    if not quantizer.has_range:
        return
    grids, costs = _candidates(quantizer, values), []
    for grid in grids:
        error = np.square(grid.round(values).numpy() - values) * importance
        costs.append(error.sum(_shared_axes(quantizer, values)).ravel())
        # Later gains are luck in the rounding; clipping has begun to dominate.
        if len(costs) > _PATIENCE and costs[-1].sum() > 1.5 * np.min(costs, 0).sum():
            break
    _set_best(quantizer, grids, np.array(costs))


def _candidates(quantizer: Quantizer, values: np.ndarray, shares: np.ndarray = _SHARES) -> list[Grid]:
    assert quantizer.precision
    precision, axes, shape = quantizer.precision, _shared_axes(quantizer, values), quantizer.scale.shape
    if precision.calibration == "percentile":
        low, high = np.percentile(values, [100 - precision.percentile, precision.percentile], axes)
    else:
        low, high = values.min(axes), values.max(axes)
    shares = _POWERS_OF_TWO if precision.scale == "power_of_two" else shares
    shares = (shares if precision.calibration in ("mse", "kl") else shares[:1]).reshape(-1, *[1] * len(shape))
    grid = grid_for_range(precision, np.reshape(low, shape) * shares, np.reshape(high, shape) * shares)
    zero_points = [None] * len(shares) if grid.zero_point is None else grid.zero_point.numpy()
    return [grid._replace(scale=s, zero_point=z) for s, z in zip(grid.scale.numpy(), zero_points, strict=True)]


def _set_best(quantizer: Quantizer, grids: list[Grid], costs: np.ndarray) -> None:
    """`costs` has a row for each grid that was tried, and a column for each channel."""
    best = np.argmin(costs, 0)

    def pick(values: list[Any]) -> Any:
        if values[0] is None:
            return None
        return np.reshape(values, (len(values), -1))[best, np.arange(len(best))].reshape(quantizer.scale.shape)

    quantizer.set_grid(pick([grid.scale for grid in grids]), pick([grid.zero_point for grid in grids]))


def _shared_axes(quantizer: Quantizer, values: np.ndarray) -> tuple[int, ...]:
    kept = [axis % values.ndim for axis in quantizer.axes]
    return tuple(axis for axis in range(values.ndim) if axis not in kept)


def _per_output(layer: keras.Layer, value: Any) -> np.ndarray:
    """A scale or zero point as (groups, 1, outputs)."""
    full = np.broadcast_to(np.float32(0 if value is None else value), layer.kernel.shape)
    return as_matrices(layer, full)[:, :1]

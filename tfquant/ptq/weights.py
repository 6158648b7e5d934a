"""Choosing the scales of weights and biases, and the weights' place on their grid."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from tfquant.formats.shapes import expand_blocks, reduce_blocks
from tfquant.layers import Grid, Quantizer, QuantizeWrapper, grid_for_range
from tfquant.layers.grid import Values
from tfquant.memory import release_memory
from tfquant.ptq.editing import assign_folded_kernel, has_offset, shift_outputs
from tfquant.ptq.gptq import descend, regularized, round_compensating
from tfquant.ptq.moments import Moments, as_kernel, as_matrices, product
from tfquant.ptq.threads import one_blas_thread
from tfquant.recipe import Precision, Recipe

# The shares of a weight's range that are tried.
_SHARES, _POWERS_OF_TWO = 0.96 ** np.arange(74), 0.5 ** np.arange(5)
# The cost is not smooth in the clipping, so this many candidates are always tried.
_PATIENCE = 4
# Up to this many multiplications, each candidate scale is judged by the error that is left after compensation.
_THOROUGH_COST = 2**22
# A larger layer tries only these factors on the scales that are best without compensation.
_NUDGES = np.array([0.9, 1, 1.12], np.float32)
# A third gains next to nothing.
_SWEEPS = 2

FEW_BITS = 7
"""Weights with fewer bits than this repay more effort."""


def calibrate_weights(wrapper: QuantizeWrapper) -> None:
    """Sets the wrapper's scales from its weights alone."""
    values = wrapper.folded_kernels()
    for quantizer, value in zip(wrapper.weight_quantizers, values, strict=True):
        _calibrate(quantizer, value.numpy())
    _calibrate_bias(wrapper)
    _anchor(wrapper)


@one_blas_thread()
def optimize_weights(wrapper: QuantizeWrapper, moments: Moments, recipe: Recipe) -> None:
    """Sets the scales, the rounding and the bias so that the layer's output changes least."""
    layer, quantizer = wrapper.layer, wrapper.weight_quantizers[0]
    release_memory(wrapper.count_params())
    if recipe.compensate and _has_coarse_bias(wrapper):
        _round_bias_first(wrapper, moments)
    kernel, corrects = np.asarray(wrapper.folded_kernels()[0]), corrects_bias(wrapper, recipe)
    # An error that is the same for all inputs costs nothing if the bias takes it.
    seconds = [regularized(second, moments.independent_rows) for second in moments.second(centered=corrects)]
    if moments.table_gain is not None:  # An error in the table counts as much as one under a typical input.
        for second, block in zip(seconds, moments.blocks, strict=True):
            diagonal = np.einsum("gii->gi", second)
            diagonal += np.median(diagonal) * np.square(moments.table_gain[block])
    exact = as_matrices(layer, kernel)

    def solve(grids: list[Grid]) -> tuple[np.ndarray, np.ndarray]:
        """Rounds the kernel to several grids at once, side by side along the outputs."""
        each = [_bounds(layer, kernel, grid, not wrapper.scales_bias) for grid in grids]
        bounds = [np.concatenate(parts, -1) for parts in zip(*each, strict=True)]
        format, scaler = grids[0].format, grids[0].scaler

        def to_element(steps: np.ndarray) -> np.ndarray:
            """A power-of-two scale may leave a block's largest weight beyond the format's end."""
            return format.round(steps.clip(format.min, format.max)).numpy()

        round = to_element if scaler else np.rint
        parts = []
        for block, second in zip(moments.blocks, seconds, strict=True):
            scale, low, high = (x if x.shape[1] == 1 else x[:, block] for x in bounds)
            parts.append(
                round_compensating(_joined([exact[:, block]] * len(grids), 2), second, scale, low, high, round)
            )
        return _joined([part[0] for part in parts], 1), _joined([part[1] for part in parts], 1)

    grid = quantizer.grid()
    searches = quantizer.has_range and quantizer.precision and _may_clip(quantizer.precision)
    is_small = len(seconds) == 1 and exact.size * exact.shape[1] <= _THOROUGH_COST and wrapper.scales_bias
    grids = []
    if recipe.compensate and searches and is_small:
        # The fewer the bits, the more it pays to clip.
        grids = _candidates(quantizer, kernel, np.geomspace(1, min(grid.format.bits / 12, 0.8), 32))
    else:
        energy = np.concatenate([np.einsum("gii->gi", second) for second in seconds], 1)
        _calibrate(quantizer, kernel, lambda: as_kernel(layer, np.broadcast_to(energy[..., None], exact.shape)))
        if recipe.compensate and grid.format.bits < FEW_BITS and _has_free_scales(wrapper):
            grids = [quantizer.grid()._replace(scale=quantizer.scale.numpy() * nudge) for nudge in _NUDGES]
    if grids:
        error = solve(grids)[0] - np.tile(exact, len(grids))
        costs = (error * _weighted(error, seconds, moments.blocks)).sum(1).reshape(len(exact), len(grids), -1)
        _set_best(quantizer, grids, costs.transpose(1, 0, 2).reshape(len(grids), np.size(grids[0].scale), -1).sum(-1))

    grid = quantizer.grid().fitted(kernel)
    if recipe.compensate:
        solution = solve([grid])
        for _ in range(_SWEEPS if grid.format.bits < FEW_BITS and not grid.scaler else 0):
            solution = _sweep(wrapper, exact, solution[0], seconds, moments.blocks)
        rounded, targets = (as_kernel(layer, matrices) for matrices in solution)
        if not grid.scaler:  # The float weights keep their place within each step, so that training goes on from there.
            targets -= rounded
            targets *= 0.98
            targets += rounded
        del solution
    else:
        rounded = grid.rounded(kernel)
    if corrects:
        shift_outputs(wrapper, (moments.mean[:, None] @ as_matrices(layer, kernel - rounded)).ravel())
    del rounded  # Assigning makes a copy.
    if recipe.compensate:
        assign_folded_kernel(wrapper, targets)
    _calibrate_bias(wrapper)
    _anchor(wrapper)


def corrects_bias(wrapper: QuantizeWrapper, recipe: Recipe) -> bool:
    """Whether the layer's bias takes up the mean of its error."""
    return recipe.correct_bias and has_offset(wrapper) and not (recipe.compensate and _has_coarse_bias(wrapper))


def _has_coarse_bias(wrapper: QuantizeWrapper) -> bool:
    return has_offset(wrapper) and getattr(wrapper.bias_quantizer, "has_range", False)


def _sweep(
    wrapper: QuantizeWrapper, exact: np.ndarray, rounded: np.ndarray, seconds: list[np.ndarray], blocks: list[slice]
) -> tuple[np.ndarray, np.ndarray]:
    """Improves the integers and then their scales. Returns what `round_compensating` does."""
    layer, quantizer = wrapper.layer, wrapper.weight_quantizers[0]
    grid = quantizer.grid()
    bounds = _bounds(layer, as_kernel(layer, exact), grid, not wrapper.scales_bias)
    parts = []
    for block, second in zip(blocks, seconds, strict=True):
        own = (x if x.shape[1] == 1 else x[:, block] for x in bounds)
        parts.append(descend(exact[:, block], second, rounded[:, block], *own))
    steps = np.concatenate(parts, 1)
    rounded, targets = np.rint(steps) * bounds[0], steps * bounds[0]
    if not _has_free_scales(wrapper):
        return rounded, targets

    weighted = _weighted(rounded, seconds, blocks)
    agreement, energy = ((weighted * x).sum(1).reshape(np.size(grid.scale), -1).sum(-1) for x in (exact, rounded))
    gain = np.divide(agreement, energy, out=np.ones_like(energy), where=(agreement > 0) & (energy > 0))
    quantizer.set_grid(grid.scale * gain.reshape(grid.scale.shape), grid.zero_point)
    gain = np.resize(gain, exact[:, :1].shape)
    return rounded * gain, targets * gain


def _joined(arrays: list[np.ndarray], axis: int) -> np.ndarray:
    """A single one is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _weighted(matrices: np.ndarray, seconds: list[np.ndarray], blocks: list[slice]) -> np.ndarray:
    return np.concatenate([product(second, matrices[:, b]) for b, second in zip(blocks, seconds, strict=True)], 1)


def _has_free_scales(wrapper: QuantizeWrapper) -> bool:
    """Whether each output has one scale, which may be whatever serves it best."""
    precision = wrapper.weight_precision
    return bool(precision and wrapper.scales_bias and precision.scale == "float" and _may_clip(precision))


def _anchor(wrapper: QuantizeWrapper) -> None:
    for quantizer, values in wrapper.ranged_weights():
        quantizer.anchor(values)


def _round_bias_first(wrapper: QuantizeWrapper, moments: Moments) -> None:
    """A bias of few bits cannot take up the kernel's error. So the kernel takes up the bias's, by the inputs' mean."""
    _calibrate_bias(wrapper)
    (kernel,), bias = wrapper.folded_weights()
    error = np.asarray(bias) - wrapper.bias_quantizer.grid().rounded(bias)  # type: ignore[union-attr]
    # The least-squares fit of a constant 1 by the inputs, through their covariance (Sherman and Morrison).
    pairs = zip(moments.second(centered=True), moments.blocks, strict=True)
    parts = [
        np.linalg.solve(regularized(second, moments.independent_rows), moments.mean[:, b, None]) for second, b in pairs
    ]
    fit = np.concatenate(parts, 1)
    fit /= 1 + moments.mean[:, None] @ fit
    change = as_kernel(wrapper.layer, fit * error.reshape(len(fit), 1, -1))
    assign_folded_kernel(wrapper, np.where(kernel.numpy() != 0, kernel.numpy() + change, 0))
    shift_outputs(wrapper, -error)


def _calibrate_bias(wrapper: QuantizeWrapper) -> None:
    if wrapper.bias_quantizer and wrapper.bias_quantizer.has_range:
        _calibrate(wrapper.bias_quantizer, np.asarray(wrapper.folded_weights()[1]))


def _calibrate(quantizer: Quantizer, values: np.ndarray, importance: Callable[[], Values] = lambda: 1.0) -> None:
    """Shrinks the range for as long as that lowers some block's weighted squared error."""
    if not quantizer.has_range:
        return
    grids, costs = _candidates(quantizer, values := tf.convert_to_tensor(values)), []
    if len(grids) == 1:
        quantizer.set_grid(grids[0].scale, grids[0].zero_point)
        return
    weights = tf.cast(importance(), tf.float32)
    for grid in grids:
        error = tf.math.squared_difference(grid.round(values), values) * weights
        costs.append(np.ravel(reduce_blocks(error, quantizer.block, tf.reduce_sum)))
        # Later gains are luck in the rounding; clipping has begun to dominate.
        if len(costs) > _PATIENCE and costs[-1].sum() > 1.5 * np.min(costs, 0).sum():
            break
    _set_best(quantizer, grids[: len(costs)], np.array(costs))


def _candidates(quantizer: Quantizer, values: Values, shares: np.ndarray = _SHARES) -> list[Grid]:
    precision, block = quantizer.precision, quantizer.block
    assert precision
    if precision.calibration == "percentile":
        ends = [functools.partial(np.percentile, q=q) for q in (100 - precision.percentile, precision.percentile)]
    else:
        ends = [tf.reduce_min, tf.reduce_max]
    low, high = (reduce_blocks(values, block, end) for end in ends)
    shares = _POWERS_OF_TWO if precision.scale == "power_of_two" else shares
    shares = (shares if _may_clip(precision) else shares[:1]).reshape(-1, *[1] * np.ndim(low))
    grid = grid_for_range(precision, np.asarray(low) * shares, np.asarray(high) * shares)._replace(block=block)
    zero_points = [None] * len(shares) if grid.zero_point is None else grid.zero_point
    return [grid._replace(scale=s, zero_point=z) for s, z in zip(grid.scale, zero_points, strict=True)]


def _may_clip(precision: Precision) -> bool:
    """With seven bits for a single channel, what a search seems to gain is luck that new data does not repeat."""
    is_fine = precision.is_integer and precision.format.bits >= 7 and precision.scale == "float"
    return precision.calibration in ("mse", "kl") and not (is_fine and precision.granularity != "tensor")


def _set_best(quantizer: Quantizer, grids: list[Grid], costs: np.ndarray) -> None:
    """`costs` has a row for each grid, and a column for each block."""
    best = np.argmin(costs, 0)

    def pick(values: list[Values]) -> Values:
        if values[0] is None:
            return None
        return np.reshape(values, (len(values), -1))[best, np.arange(len(best))].reshape(quantizer.scale.shape)

    quantizer.set_grid(pick([grid.scale for grid in grids]), pick([grid.zero_point for grid in grids]))


def _bounds(layer: keras.Layer, kernel: np.ndarray, grid: Grid, each_weight: bool) -> list[np.ndarray]:
    """Each weight's scale, and its least and greatest step, as `as_matrices` has them, or each output's."""
    full = grid.expanded(kernel)
    zero_point = 0 if full.zero_point is None else np.asarray(full.zero_point)
    bounds = [full.scale, grid.format.min - zero_point, grid.format.max - zero_point]
    if grid.scaler:
        # A block's largest weight sets its scale, so that one stays as it is, and no other may pass it.
        peak = np.asarray(expand_blocks(reduce_blocks(np.abs(kernel), grid.block, tf.reduce_max), grid.block, kernel))
        bounds[1:] = (np.where(np.abs(kernel) == peak, kernel, end) / np.asarray(full.scale) for end in (-peak, peak))
    matrices = [as_matrices(layer, np.broadcast_to(np.asarray(x, np.float32), kernel.shape)) for x in bounds]
    return matrices if each_weight else [x[:, :1].copy() for x in matrices]

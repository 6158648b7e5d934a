"""GPTQ (Frantar et al., 2022): rounds the weights one input at a time, and adjusts the rest to cancel each error."""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from tfquant.memory import LARGE_TENSOR

# Added to the moments' diagonal, as a share of its level, so that they can be inverted.
_DAMPING = 0.003
# As if this many more rows had been seen, with equal and independent inputs.
_PRIOR_ROWS = 2
_TINY = 1e-30
# Inputs whose errors reach all later ones in a single matrix product.
_PANEL = 64


def regularized(moments: np.ndarray, rows: float) -> np.ndarray:
    """Second moments that can be inverted, and that trust the correlations less the fewer rows showed them."""
    size = moments.shape[-1]
    moments = moments if np.isfinite(moments).all() else np.zeros_like(moments)
    diagonal = np.einsum("gii->gi", moments).clip(min=0)
    level = diagonal.mean(-1, keepdims=True)
    result = moments.copy()
    damping = np.where(level > _TINY, (_DAMPING + _PRIOR_ROWS / rows) * level, 1)
    np.einsum("gii->gi", result)[...] = diagonal * (1 + 0.25 * size / rows) + damping
    return result


def round_compensating(
    weights: np.ndarray,
    moments: np.ndarray,
    scale: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    round: Callable[[np.ndarray], np.ndarray] = np.rint,
) -> tuple[np.ndarray, np.ndarray]:
    """Rounds `weights` (groups, inputs, outputs) to `scale * (low…high)`, for the least error in the output.

    Returns the rounded weights, and the values within those limits that they were rounded from. Zeros stay zero.
    """
    scale, low, high = (np.broadcast_to(x, weights.shape) if np.ndim(x) < 3 else x for x in (scale, low, high))
    # The inputs with the most energy go first, while there are many others left to make up for them.
    order = np.argsort(-np.einsum("gii->gi", moments), axis=-1, kind="stable")
    group = np.arange(len(weights))[:, None]
    feedback = _feedback(moments[group[..., None], order[:, :, None], order[:, None, :]])
    rounded, targets = np.empty_like(weights), np.empty_like(weights)
    width = max(LARGE_TENSOR // weights[..., 0].size, _PANEL)
    for start in range(0, weights.shape[2], width):  # Outputs do not depend on each other.
        piece = np.s_[..., start : start + width]
        ordered = [x[piece][group, order] if x.shape[1] > 1 else x[piece] for x in (weights, scale, low, high)]
        steps = _in_order(feedback, round, *np.broadcast_arrays(*ordered))
        rounded[piece][group, order] = round(steps) * ordered[1]
        targets[piece][group, order] = steps * ordered[1]
    return rounded, targets


def _in_order(feedback: np.ndarray, round: Callable[[np.ndarray], np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Each weight's step before its rounding."""
    exact, scale, low, high = arrays
    steps, errors = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, exact.shape[1], _PANEL):
        stop = min(start + _PANEL, exact.shape[1])
        targets = exact[:, start:stop] + feedback[:, start:stop, :start] @ errors[:, :start]
        for index in range(start, stop):
            target = targets[:, index - start] + (feedback[:, index, None, start:index] @ errors[:, start:index])[:, 0]
            target *= exact[:, index] != 0
            steps[:, index] = np.minimum(np.maximum(target / scale[:, index], low[:, index]), high[:, index])
            errors[:, index] = exact[:, index] - round(steps[:, index]) * scale[:, index]
    return steps


def descend(
    weights: np.ndarray, moments: np.ndarray, rounded: np.ndarray, scale: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """One sweep of coordinate descent: each input's weights move to their best steps, given all others.

    Unlike GPTQ, it lets the early inputs answer the errors of later ones. Returns the steps before their rounding.
    """
    scale, low, high = (np.broadcast_to(x, weights.shape) for x in (scale, low, high))
    errors, steps = rounded - weights, np.empty_like(weights)
    shares = moments / np.einsum("gii->gi", moments)[..., None]
    for start in range(0, weights.shape[1], _PANEL):
        stop = min(start + _PANEL, weights.shape[1])
        targets = rounded[:, start:stop] - shares[:, start:stop] @ errors
        moves = np.zeros_like(targets)
        for index in range(start, stop):
            place = index - start
            target = targets[:, place] - (shares[:, index, None, start:index] @ moves[:, :place])[:, 0]
            target *= weights[:, index] != 0
            steps[:, index] = np.minimum(np.maximum(target / scale[:, index], low[:, index]), high[:, index])
            moves[:, place] = np.rint(steps[:, index]) * scale[:, index] - rounded[:, index]
        errors[:, start:stop] += moves
    return steps


def _feedback(moments: np.ndarray) -> np.ndarray:
    """How much of each earlier input's error a later one takes on: the unit triangle `F` of `H = Fᵀ D F`."""
    flipped = moments[:, ::-1, ::-1]
    try:
        if len(moments) == 1:
            lower = scipy.linalg.cholesky(flipped[0], lower=True, check_finite=False)[None]
        else:
            lower = np.linalg.cholesky(flipped)
    except np.linalg.LinAlgError:  # Such statistics say nothing reliable, so each weight goes to its nearest value.
        return np.zeros_like(moments)
    lower = lower / np.einsum("gii->gi", lower)[:, None, :]
    return np.ascontiguousarray(lower[:, ::-1, ::-1].transpose(0, 2, 1))

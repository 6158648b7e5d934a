"""Refitting a kernel by ridge regression, so that it turns the inputs that it now gets into its float outputs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
import tensorflow as tf

from tfquant.ptq.gptq import regularized
from tfquant.ptq.moments import Moments, product

HELD_OUT_ONE_IN = 8
# For one layer. That is several for each input of the widest.
_ROWS = 2**15
# How many rows count as one, the most first. Those of one image or sentence are much alike.
_CAUTIONS = (1024, 128, 16, 2)
# Parts are joined up to this many values, since each product has a fixed cost.
_JOINED_VALUES = 2**21


class Refit(NamedTuple):
    """What to add to a layer."""

    change: np.ndarray
    """To its kernel, in the form of `as_matrices`."""
    shift: np.ndarray
    """To each output."""


class Part(NamedTuple):
    """A layer's inputs for some samples."""

    inputs: tf.Tensor
    exact: tf.Tensor
    """As the float model has them."""
    extra: np.ndarray | None = None
    """Something more that the layer's outputs are to make up for."""


class _Rows(NamedTuple):
    inputs: np.ndarray
    """As (groups, rows, inputs)."""
    lacking: list[np.ndarray]
    """What each block of the kernel gives less for them than for the exact inputs."""


class _Regression:
    """Sums for predicting what a layer's outputs lack from its inputs. If `centered`, a bias takes the mean."""

    def __init__(self, moments: Moments, kernel: np.ndarray, centered: bool) -> None:
        self._moments, self._centered = moments, centered
        self._cross = np.zeros_like(kernel)
        self._sums = np.zeros((len(moments.blocks), *kernel[:, :1].shape), np.float32)

    def add(self, rows: _Rows) -> None:
        shifted = self._moments.add_rows(rows.inputs)
        for index, block in enumerate(self._moments.blocks):
            self._cross[:, block] += product(shifted[..., block], rows.lacking[index], transposed=True)
            self._sums[index] += rows.lacking[index].sum(1, keepdims=True)

    def solutions(self, cautions: Sequence[float]) -> Iterator[Refit]:
        """One for each strength of the ridge."""
        moments = self._moments
        mean, seconds = moments.mean[:, None] * self._centered, moments.second(self._centered)
        offset = (moments.origin[:, None] - mean).transpose(0, 2, 1)
        for caution in cautions:
            change = np.empty_like(self._cross)
            for block, second, total in zip(moments.blocks, seconds, self._sums, strict=True):
                covariance = (self._cross[:, block] + offset[:, block] * total) / moments.rows
                change[:, block] = _solve(regularized(second, moments.rows / caution), covariance)
            yield self.with_shift(change)

    def with_shift(self, change: np.ndarray | None = None) -> Refit:
        """By default the kernel stays as it is."""
        change = np.zeros_like(self._cross) if change is None else change
        shift = self._sums.sum(0) / self._moments.rows - self._moments.mean[:, None] @ change
        return Refit(change, np.nan_to_num(shift, posinf=0, neginf=0).ravel() * self._centered)


@np.errstate(over="ignore", invalid="ignore")
def refit(moments: Moments, kernel: np.ndarray, parts: list[Part], centered: bool) -> Refit:
    """Also fills the `moments` of the inputs. If `centered`, there is a bias.

    Some parts are held out at first, and choose the ridge. If no change helps them, the kernel gets none.
    """
    regression = _Regression(moments, kernel, centered)
    count, rows_each = len(parts) - math.ceil(len(parts) / HELD_OUT_ONE_IN), math.ceil(_ROWS / len(parts))
    for rows in _rows_of(moments, kernel, parts[:count], rows_each):
        regression.add(rows)
    held_out = list(_rows_of(moments, kernel, parts[count:], rows_each))

    best = None
    if count:
        least = _error(regression.with_shift(), held_out)
        for caution, solution in zip(_CAUTIONS, regression.solutions(_CAUTIONS), strict=True):
            if (error := _error(solution, held_out)) < least:
                best, least = caution, error
            elif best:
                break
    for rows in held_out:
        regression.add(rows)
    return next(regression.solutions([best])) if best else regression.with_shift()


def _error(solution: Refit, held_out: list[_Rows]) -> float:
    shift = solution.shift.reshape(solution.change[:, :1].shape)
    left = (sum(rows.lacking) - product(rows.inputs, solution.change) - shift for rows in held_out)
    return sum(float(np.vdot(x, x)) for x in left)


def _rows_of(moments: Moments, kernel: np.ndarray, parts: list[Part], rows_each: int) -> Iterator[_Rows]:
    groups: list[list[Part]] = []
    for part in parts:
        values = part.inputs.shape.num_elements() * max(kernel.shape[2] // kernel.shape[1], 1)
        has_room = groups and len(groups[-1]) * values < _JOINED_VALUES
        if not has_room or groups[-1][0].inputs.shape[1:] != part.inputs.shape[1:]:
            groups.append([])
        groups[-1].append(part)
    for group in groups:
        inputs, exact, extras = zip(*group, strict=True)
        x = np.concatenate(inputs, dtype=np.float32)
        errors = np.concatenate(exact, dtype=np.float32) - x
        (rows, missing), places = moments.sample_rows([x, errors], rows_each * len(group))
        lacking = [product(missing[..., block], kernel[:, block]) for block in moments.blocks]
        if extras[0] is not None and len(extras[0]) == len(inputs[0]):
            extra = np.concatenate(extras, dtype=np.float32)
            # An open size may be broadcast in the sum.
            extra = extra[tuple(map(np.mod, places, extra.shape))].reshape(rows.shape[1], len(rows), -1)
            lacking = [each + extra.transpose(1, 0, 2) / len(lacking) for each in lacking]
        yield _Rows(rows, lacking)


def _solve(matrices: np.ndarray, sides: np.ndarray) -> np.ndarray:
    try:
        if len(matrices) > 1:
            return np.linalg.solve(matrices, sides)
        factor = scipy.linalg.cho_factor(matrices[0], check_finite=False)
        return scipy.linalg.cho_solve(factor, sides[0], check_finite=False)[None]
    except np.linalg.LinAlgError:  # Such statistics say nothing reliable.
        return np.zeros_like(sides)

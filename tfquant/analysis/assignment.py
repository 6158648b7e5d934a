"""Choosing one option for each layer: a multiple-choice knapsack, solved as an integer program."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tfquant.errors import TfquantError
from tfquant.metrics import noise_of

Choice = Sequence[int] | np.ndarray
"""A column for each row."""

# Each quantizes the model.
_ATTEMPTS = 6
# A share of a budget that is not worth another attempt.
_SLACK = 0.01


def choose(objective: np.ndarray, cost: np.ndarray, budget: float) -> np.ndarray:
    """For each row a column, with the least total `objective` whose total `cost` is within `budget`.

    If no choice is within the budget, the cheapest.
    """
    import scipy.optimize
    import scipy.sparse

    rows, columns = cost.shape
    # Only what an option adds to its row's best matters, and the solver's tolerances want that near one.
    floor, extra = objective.min(1, keepdims=True), cost - cost.min(1, keepdims=True)
    weights = ((objective - floor) / (floor.sum() or objective.max() or 1)).ravel()
    room = budget - cost.min(1).sum()
    one_each = scipy.optimize.LinearConstraint(scipy.sparse.kron(np.eye(rows), np.ones(columns)), 1, 1)
    # Those tolerances also let an answer overspend by a hair. Then it is asked again, with a margin.
    for limit in (1, 1 - 1e-5, 1 - 1e-3) if room > 0 else ():
        solution = scipy.optimize.milp(
            weights,
            integrality=1,
            bounds=scipy.optimize.Bounds(0, (extra <= room).ravel()),
            constraints=[one_each, scipy.optimize.LinearConstraint(np.minimum(extra.ravel() / room, 2), 0, limit)],
            options={"mip_rel_gap": 1e-3},
        )
        if solution.x is not None:
            choice = solution.x.reshape(rows, columns).argmax(1)
            if total(cost, choice) <= budget:
                return choice
    return cost.argmin(1)


def total(table: np.ndarray, choice: Choice) -> float:
    """The sum of the chosen entry of each row."""
    return float(table[np.arange(len(table)), choice].sum())


def within_size(
    limit: int, cost: np.ndarray, measure: Callable[[], np.ndarray], size: Callable[[Choice], int]
) -> Choice:
    """The least noise within a `size`. The `cost` only estimates that, so each answer corrects the next budget."""
    best = choice = cost.argmin(1)
    if (reached := size(choice)) > limit:
        raise TfquantError(
            f"The budget is too small, even with the fewest bits. The nearest possible is max_bytes={reached}. "
            "For less, use tfquant.prune."
        )
    noise = measure()
    for _ in range(_ATTEMPTS):
        last, choice = choice, choose(noise, cost, total(cost, choice) + limit - reached)
        reached = size(choice)
        if reached <= limit and total(noise, choice) < total(noise, best):
            best = choice
        if np.array_equal(last, choice) or 0 <= limit - reached <= _SLACK * limit:
            break
    return best


def fewest_for_noise(
    target: float, cost: np.ndarray, measure: Callable[[], np.ndarray], sqnr: Callable[[Choice], float]
) -> Choice:
    """The layers' noises add up only roughly, so each answer is checked, and the allowance cut if it falls short."""
    widest = np.full(len(cost), cost.shape[1] - 1)
    best = sqnr(widest)
    if best < target:
        raise TfquantError(
            f"Even the widest weights fall short. The nearest possible is min_sqnr={np.floor(best * 10) / 10:g}. "
            "For more, start from wider activations, such as recipe='w8a16'."
        )
    noise = measure()
    extra = noise - noise[:, -1:]
    allowance = room = noise_of(target) - noise_of(best)
    for _ in range(_ATTEMPTS):
        choice = choose(cost, extra, allowance)
        if (reached := sqnr(choice)) >= target:
            return choice
        allowance = total(extra, choice) * min(room / (noise_of(reached) - noise_of(best)), 0.8)
    return widest


def fewest_that_pass(
    limit: float, cost: np.ndarray, measure: Callable[[], np.ndarray], drop: Callable[[Choice], float]
) -> Choice:
    """A metric cannot be predicted from the noise, but falls with it. So the noise to allow is found by bisection."""
    best: Choice = np.full(len(cost), cost.shape[1] - 1)
    if (least := drop(best)) > limit:
        raise TfquantError(
            f"Even the widest weights lose more. The nearest possible is max_drop={least * 1.001:.4g}. "
            "For less, start from wider activations, such as recipe='w8a16'."
        )
    if drop(cheapest := cost.argmin(1)) <= limit:
        return cheapest
    noise = np.maximum(measure(), np.finfo(float).tiny)
    low, high = total(noise, best), total(noise, cheapest)
    for _ in range(_ATTEMPTS):
        allowance = math.sqrt(low * high)
        choice = choose(cost, noise, allowance)
        if drop(choice) <= limit:
            best, low = choice, allowance
        else:
            high = allowance
    return best

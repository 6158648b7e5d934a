"""Choosing one option for each layer: a multiple-choice knapsack, solved as an integer program."""

import numpy as np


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


def total(table: np.ndarray, choice: np.ndarray) -> float:
    """The sum of the chosen entry of each row."""
    return float(table[np.arange(len(table)), choice].sum())

"""A fair sample of a stream, in memory that does not grow with it."""

import hashlib
import heapq
from dataclasses import dataclass, field

import numpy as np

from tfquant.data.batches import Batch, regroup


@dataclass(order=True)
class _Draw:
    rank: int
    batch: Batch = field(compare=False)
    copies: int = field(default=1, compare=False)

    @property
    def values(self) -> int:
        return sum(x.size for x in self.batch.inputs)


class Sample:
    """Keeps the inputs whose contents have the highest hashes. So it does not depend on the order of the stream.

    It holds up to `most_draws` different ones, and fewer if they would have over `most_values` values. A draw is
    one row, or a whole batch if its rows are `consecutive` steps that have to stay together.
    """

    def __init__(self, most_draws: int, most_values: int, *, consecutive: bool = False) -> None:
        self._most_draws, self._most_values, self._consecutive = most_draws, most_values, consecutive
        self._heap: list[_Draw] = []
        self._by_rank: dict[int, _Draw] = {}
        self._values = 0
        self._highest_dropped = -1

    @property
    def size(self) -> int:
        """The number of different draws."""
        return len(self._heap)

    def add(self, batch: Batch) -> None:
        """Offers each row of the batch. Its labels are not kept."""
        step = max(batch.size, 1) if self._consecutive else 1
        for start in range(0, batch.size, step):
            inputs = [x[start : start + step] for x in batch.inputs]
            rank = _hash(inputs)
            if rank in self._by_rank:
                self._by_rank[rank].copies += 1
            elif rank > self._highest_dropped:
                self._keep(_Draw(rank, Batch([x.copy() for x in inputs])))

    def batches(self, batch_size: int | None = None) -> list[Batch]:
        """The commonest shape comes first. Within a shape, the order is as good as random."""
        draws = sorted(self._heap)
        chosen = [draw.batch for draw, count in zip(draws, _places(draws), strict=True) for _ in range(count)]
        by_shape: dict[tuple, list[Batch]] = {}
        for index in np.random.default_rng(0).permutation(len(chosen)):
            shapes = tuple(x.shape[1:] for x in chosen[index].inputs)
            by_shape.setdefault(shapes, []).append(chosen[index])
        groups = sorted(by_shape.values(), key=len, reverse=True)
        return [batch for group in groups for batch in regroup(group, batch_size)]

    def _keep(self, draw: _Draw) -> None:
        heapq.heappush(self._heap, draw)
        self._by_rank[draw.rank] = draw
        self._values += draw.values
        # It takes two samples to tell a shift from chance.
        while self.size > self._most_draws or (self._values > self._most_values and self.size > 2):
            dropped = self._by_rank.pop(heapq.heappop(self._heap).rank)
            self._values -= dropped.values
            self._highest_dropped = dropped.rank


def ranks_of(batch: Batch) -> np.ndarray:
    """A number for each row that is as good as random, and depends only on its values."""
    return np.array([_hash([x[row : row + 1] for x in batch.inputs]) for row in range(batch.size)], object)


def _places(draws: list[_Draw]) -> np.ndarray:
    """How often each draw is used: once, and those that came more often share at most as many places again."""
    copies = np.array([draw.copies for draw in draws])
    if len(draws) == 1:  # Two equal rows show that a shift is no chance.
        return np.minimum(copies, 2)
    repeats = np.cumsum(copies // copies.min() - 1)
    total = max(repeats[-1], 1)
    further_places = repeats * min(total, len(draws)) // total
    return 1 + np.diff(further_places, prepend=0)


def _hash(arrays: list[np.ndarray]) -> int:
    digest = hashlib.sha256()
    for x in arrays:
        digest.update(repr(x.tolist()).encode() if x.dtype == object else x.tobytes())
    return int.from_bytes(digest.digest(), "big")

"""A fair sample of a stream, in memory that does not grow with it."""

import hashlib
import heapq
import itertools
from dataclasses import dataclass, field

import numpy as np

from tfquant.data.batches import Batch, regroup


@dataclass(order=True)
class _Row:
    rank: int
    batch: Batch = field(compare=False)
    copies: int = field(default=1, compare=False)


class Sample:
    """Keeps the rows whose contents have the highest hashes. So it does not depend on the order of the stream.

    It holds up to `most_rows` different rows, and fewer if they would have over `most_values` values.
    """

    def __init__(self, most_rows: int, most_values: int) -> None:
        self._most_rows, self._most_values = most_rows, most_values
        self._heap: list[_Row] = []
        self._rows: dict[int, _Row] = {}
        self._values = 0
        self._highest_dropped = -1

    @property
    def size(self) -> int:
        return len(self._heap)

    def add(self, batch: Batch) -> None:
        for index in range(batch.size):
            inputs = [x[index : index + 1] for x in batch.inputs]
            rank = _hash(inputs)
            if rank in self._rows:
                self._rows[rank].copies += 1
            elif rank > self._highest_dropped:
                labels = None if batch.labels is None else batch.labels[index : index + 1].copy()
                self._keep(_Row(rank, Batch([x.copy() for x in inputs], labels)))

    def batches(self, batch_size: int | None = None) -> list[Batch]:
        """In an order that is as good as random. A row that came several times has as large a share as it had."""
        rows = sorted(self._heap)
        counts = np.array([row.copies for row in rows])
        if counts.sum() > len(rows):
            # Each row is kept once, and the repeats share at most as many places again.
            repeats = np.cumsum(counts - 1)
            places = repeats * min(repeats[-1], len(rows)) // repeats[-1]
            counts = 1 + np.diff(places, prepend=0)
        chosen = list(
            itertools.chain.from_iterable([row.batch] * count for row, count in zip(rows, counts, strict=True))
        )
        chosen = [chosen[index] for index in np.random.default_rng(0).permutation(len(chosen))]
        chosen.sort(key=lambda batch: [x.shape for x in batch.inputs])
        return list(regroup(chosen, batch_size))

    def _keep(self, row: _Row) -> None:
        heapq.heappush(self._heap, row)
        self._rows[row.rank] = row
        self._values += sum(x.size for x in row.batch.inputs)
        while self.size > self._most_rows or (self._values > self._most_values and self.size > 1):
            dropped = self._rows.pop(heapq.heappop(self._heap).rank)
            self._values -= sum(x.size for x in dropped.batch.inputs)
            self._highest_dropped = dropped.rank


def _hash(arrays: list[np.ndarray]) -> int:
    digest = hashlib.blake2b(digest_size=8)
    for x in arrays:
        digest.update(repr(x.tolist()).encode() if x.dtype == object else x.tobytes())
    return int.from_bytes(digest.digest(), "big")

"""Calibration samples that alone set a range."""

import heapq

import numpy as np

from tfquant.graph import Graph
from tfquant.layers import Quantizer

# Up to this many samples count as alone, if they are a small part of the data and reach three bits beyond the rest.
_FEW, _PART, _BEYOND = 3, 16, 8


class Outliers:
    """Keeps the few largest samples of each tensor."""

    def __init__(self) -> None:
        self._largest: dict[tuple[str, Quantizer], list[tuple[float, int]]] = {}
        self._start = self._size = 0

    def next_batch(self, size: int) -> None:
        self._start, self._size = self._start + self._size, size

    def add(self, name: str, peaks: np.ndarray, quantizer: Quantizer) -> None:
        """`peaks` has the tensor's largest magnitude for each sample. A recurrent cell's steps do not count."""
        if len(peaks) == self._size and quantizer.has_range and quantizer.sources:
            seen = [(float(peaks[index]), self._start + int(index)) for index in np.argsort(peaks)[-_FEW - 1 :]]
            self._largest[name, quantizer] = heapq.nlargest(_FEW + 1, self._largest.get((name, quantizer), []) + seen)

    def note(self, graph: Graph) -> None:
        """Names them at the first tensor whose range they have stretched."""
        for (name, quantizer), largest in self._largest.items():
            samples = self._start + self._size
            most_alone = min(len(largest) - 1, samples // _PART)
            reach = np.abs(quantizer.grid().ends()).max()
            for count in range(1, most_alone + 1):
                peak, rest = largest[count - 1][0], largest[count][0]
                stand_apart = 0 < rest * _BEYOND < peak
                if stand_apart and reach > rest * _BEYOND / 2:
                    indices = " and ".join(str(index) for _, index in largest[:count])
                    text = f"calibration sample {indices} alone sets its range, with {peak:.3g} against {rest:.3g}"
                    graph.note(name, f"{text} in all others. If that is a fault in the data, remove it")
                    return

"""How much the model's outputs would lose with each channel, once its readers have made up for it."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfquant.diagnosis.errors import Judge
from tfquant.graph import Graph, Node
from tfquant.graph.sizes import samples_within, sizes_of
from tfquant.graph.walking import aliases
from tfquant.progress import progress
from tfquant.pruning.channels import Channels

# In all tensors of one backward pass.
_MOST_VALUES = 2**24
# Of one layer's input in one part, to judge the channels' correlations by.
_MOST_ROWS = 2048
# Beyond this many channels, inverting their covariance would take long, and a sample says little about it.
_MOST_CORRELATED = 2048
# As a share of each channel's variance. It bounds the trust in other channels, and lets the covariance be inverted.
_DAMPING = 0.01
# A bias can stand in for a constant channel, but not beside padding. So a channel of zeros goes first.
_WEIGHT_OF_THE_MEAN = 1e-3


class Importance:
    """Each channel's effect on the outputs, times the share of it that the remaining channels cannot predict."""

    def __init__(self, graph: Graph, channels: Channels, parts: list[list[np.ndarray]]) -> None:
        self._graph, self._channels = graph, channels
        self._random = np.random.default_rng(0)
        self._readers = [node for node in channels.products if channels.is_free[channels.of[node.inputs[0]]].any()]
        self._effects = np.zeros(len(channels.is_free))
        self._by_reader = {node: np.zeros(len(channels.is_free)) for node in self._readers}
        self._covariances = {node: _Covariance(channels.of[node.inputs[0]]) for node in self._readers}
        for part in progress(parts, "Weighing channels", len(parts)):
            size = samples_within(graph, part, sum(sizes_of(graph, part)), _MOST_VALUES)
            for start in range(0, len(part[0]), size):
                self._add([x[start : start + size] for x in part])
        for covariance in self._covariances.values():
            covariance.invert()

    def scores(self) -> np.ndarray:
        """By a channel's number."""
        lost, total = np.zeros_like(self._effects), np.zeros_like(self._effects)
        for node, covariance in self._covariances.items():
            weights = self._by_reader[node][covariance.numbers]
            lost[covariance.numbers] += weights * covariance.unexplained()
            total[covariance.numbers] += weights
        return self._effects * np.divide(lost, total, out=np.ones_like(lost), where=total > 0)

    def remove(self, number: int) -> None:
        """The channels that it could predict now matter more."""
        for covariance in self._covariances.values():
            covariance.remove(number)

    def _add(self, inputs: list[np.ndarray]) -> None:
        """For a random direction v of ±1, the mean square of vᵀ J x is that of the outputs' change without x."""
        read: dict[Node, tf.Tensor] = {}

        def run(node: Node, args: tuple, kwargs: dict[str, Any]) -> Any:
            if node in self._covariances:
                args = aliases(args)
                read[node] = args[0]
                tape.watch(args[0])
            return node.run(args, kwargs)

        with tf.GradientTape(watch_accessed_variables=False) as tape:
            references = self._graph.run(inputs, run)
            judge = Judge(self._graph, references)
            total = tf.zeros(())
            for y, error in zip(judge.view(references), judge.errors(references), strict=True):
                direction = np.float32(2 * self._random.integers(0, 2, y.shape) - 1)
                total += tf.reduce_sum(y * direction) / np.float32(np.sqrt(error.signal or 1))
        effects = np.zeros((2, len(self._effects), len(inputs[0])))
        for (node, x), gradient in zip(read.items(), tape.gradient(total, list(read.values())), strict=True):
            values = np.asarray(x, np.float32).reshape(len(x), -1, x.shape[-1])
            slopes = (
                np.ones_like(values) if gradient is None else np.asarray(gradient, np.float32).reshape(values.shape)
            )
            whole = np.einsum("npc,npc->cn", values, slopes)
            varying = whole - values.mean((0, 1))[:, None] * slopes.sum(1).T
            numbers = self._channels.of[node.inputs[0]]
            np.add.at(effects[0], numbers, np.resize(varying, (len(numbers), len(inputs[0]))))
            np.add.at(effects[1], numbers, np.resize(whole, (len(numbers), len(inputs[0]))))
            np.add.at(self._by_reader[node], numbers, np.square(varying).sum(1))
            self._covariances[node].add(values.reshape(-1, len(numbers)), self._random)
        self._effects += np.square(effects[0]).sum(1) + _WEIGHT_OF_THE_MEAN * np.square(effects[1]).sum(1)


class _Covariance:
    """Between the channels that one layer reads, unless each has several values there, as after `Flatten`."""

    def __init__(self, numbers: np.ndarray) -> None:
        self.numbers = np.unique(numbers)
        self._is_kept = len(self.numbers) == len(numbers) <= _MOST_CORRELATED
        self._order = np.argsort(numbers)
        size = len(numbers) * self._is_kept
        self._rows, self._sum, self._products = 0, np.zeros(size), np.zeros((size, size))
        self._inverse = np.eye(size)

    def add(self, rows: np.ndarray, random: np.random.Generator) -> None:
        if self._is_kept:
            chosen = random.choice(len(rows), min(len(rows), _MOST_ROWS), replace=False)
            rows = rows[chosen][:, self._order].astype(np.float64)
            self._rows += len(rows)
            self._sum += rows.sum(0)
            self._products += rows.T @ rows

    def invert(self) -> None:
        if self._is_kept:
            mean = self._sum / self._rows
            covariance = self._products / self._rows - np.outer(mean, mean)
            spread = np.sqrt(np.maximum(np.diag(covariance), 1e-12 * np.square(mean) + 1e-30))
            correlation = np.nan_to_num(covariance / np.outer(spread, spread)).clip(-1, 1)
            np.fill_diagonal(correlation, 1 + _DAMPING + len(mean) / self._rows)
            self._inverse = np.linalg.inv(correlation)

    def unexplained(self) -> np.ndarray:
        """The share of each channel's variance that a regression on the others leaves."""
        return 1 / np.maximum(np.diag(self._inverse), 1) if self._is_kept else np.ones(len(self.numbers))

    def remove(self, number: int) -> None:
        index = np.searchsorted(self.numbers, number)
        if self._is_kept and number in self.numbers[index : index + 1]:
            column = self._inverse[:, index].copy()
            self._inverse -= np.outer(column, column / column[index])

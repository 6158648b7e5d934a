"""How far one model's outputs are from another's, summed over batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy.special import log_softmax

# Values that are compared at once, so that their copies in float64 stay small.
_PART = 2**20


@dataclass
class Gap:
    """The difference between a reference output and an actual one."""

    samples: int = 0
    max_error: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    identical_samples: int = 0
    choices: int = 0
    same_choices: int = 0
    divergence: float | None = None
    """Summed over the tokens. It is measured if it starts at zero, as it does for a language model's logits."""

    @classmethod
    def of(cls, reference: ArrayLike, actual: ArrayLike) -> "Gap":
        """That of one batch."""
        gap = cls()
        gap.add(reference, actual)
        return gap

    def add_energies(self, reference: tf.Tensor, actual: tf.Tensor) -> None:
        """The part of `add` that the SQNR needs, fast enough for every tensor of a model."""
        reference = tf.cast(reference, tf.float32)
        self.signal += float(tf.reduce_sum(tf.square(reference)))
        self.noise += float(tf.reduce_sum(tf.math.squared_difference(reference, tf.cast(actual, tf.float32))))

    def add(self, reference: ArrayLike, actual: ArrayLike) -> None:
        reference, actual = np.atleast_1d(reference), np.atleast_1d(actual)
        # In parts, since a batch of logits may take gigabytes in float64.
        step = max(_PART * len(reference) // max(reference.size, 1), 1)
        tokens = min(reference[:1].size // _PART + 1, reference.shape[1]) if reference.ndim > 2 else 0
        for start in range(0, len(reference), step):
            pair = [x[start : start + step] for x in (reference, actual)]
            parts = zip(*(np.array_split(x, tokens, 1) for x in pair), strict=True) if tokens > 1 else [pair]
            are_same = [self._add(*(np.asarray(x, np.float64) for x in part)) for part in parts]
            self.samples += len(pair[0])
            self.identical_samples += int(np.all(are_same, 0).sum())

    def _add(self, reference: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Returns for each sample whether it is the same in both."""
        same = (reference == actual) | (np.isnan(reference) & np.isnan(actual))
        with np.errstate(invalid="ignore"):
            error = np.where(same, 0, np.nan_to_num(np.abs(actual - reference), nan=np.inf, posinf=np.inf))
        self.max_error = max(self.max_error, float(error.max(initial=0)))
        self.signal += float(np.square(reference[np.isfinite(reference)]).sum())
        self.noise += float(np.square(error).sum())
        if reference.ndim > 1 and reference.shape[-1] > 1:
            agree = reference.argmax(-1) == actual.argmax(-1)
            self.choices += agree.size
            self.same_choices += int(agree.sum())
        if self.divergence is not None:
            if not are_logits(reference):
                reference, actual = np.log(reference + 1e-12), np.log(actual + 1e-12)
            self.divergence += divergence(reference, actual)
        return same.reshape(len(same), -1).all(1)

    @property
    def sqnr(self) -> float:
        """Signal to quantization noise, in dB. Infinite if there is no difference."""
        return decibels(self.signal, self.noise)

    @property
    def agreement(self) -> float | None:
        """The share of rows whose largest value is in the same place. None if the last axis has one value."""
        return self.same_choices / self.choices if self.choices else None

    @property
    def kl(self) -> float | None:
        """For a language model: the KL divergence of its predictions from the reference's, in nats for each token."""
        return None if self.divergence is None else self.divergence / max(self.choices, 1)

    @property
    def identical(self) -> float:
        """The share of samples that agree bit for bit."""
        return self.identical_samples / max(self.samples, 1)

    def to_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: that becomes None."""
        names = ("samples", "sqnr", "max_error", "agreement", "identical", *["kl"] * (self.kl is not None))
        values = {name: getattr(self, name) for name in names}
        return {name: value if value is not None and math.isfinite(value) else None for name, value in values.items()}

    def __str__(self) -> str:
        if not self.noise:
            return "identical"
        same_class = "" if self.agreement is None else f", same class {self.agreement:.2%}"
        kl = "" if self.kl is None else f"KL divergence {self.kl:.3g}, "
        errors = f"SQNR {self.sqnr:.1f} dB, largest error {self.max_error:.3g}, identical {self.identical:.1%}"
        return f"{kl}{errors}{same_class}"


def decibels(signal: float, noise: float) -> float:
    """Their ratio. It is infinite without noise, and minus infinity for noise that is not finite."""
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal and noise < math.inf else -math.inf


def are_logits(scores: np.ndarray) -> bool:
    """Whether these are not probabilities along their last axis."""
    return bool(scores.min() < 0 or not np.allclose(scores.sum(-1), 1, atol=1e-2))


@np.errstate(invalid="ignore")
def divergence(reference: np.ndarray, actual: np.ndarray) -> float:
    """The KL divergence of the predictions of `actual` logits from those of the reference, summed over the rows."""
    total = 0.0
    rows = [np.reshape(logits, (-1, logits.shape[-1])) for logits in (reference, actual)]
    step = max(_PART // reference.shape[-1], 1)
    for start in range(0, len(rows[0]), step):
        wanted, found = (log_softmax(np.asarray(logits[start : start + step], np.float64), -1) for logits in rows)
        probabilities = np.exp(wanted)
        total += float(np.sum(probabilities * (wanted - found), where=probabilities > 0))
    return math.inf if math.isnan(total) else max(total, 0.0)


def add_outputs(gaps: Iterable[Gap], references: Iterable[ArrayLike], outputs: Iterable[ArrayLike]) -> None:
    """Adds one batch to each output's gap."""
    for gap, reference, output in zip(gaps, references, outputs, strict=True):
        if np.asarray(output).dtype != object:  # Strings have no error.
            gap.add(reference, output)


def worst_sqnr(gaps: Iterable[Gap]) -> float:
    """The lowest of any output."""
    return min(gap.sqnr for gap in gaps)


def noise_of(sqnr: float) -> float:
    """Noise over signal. It is capped, so that an output of NaN still ranks and sums."""
    return 10 ** (-max(sqnr, -60) / 10)


def sqnr_of(noise: float) -> float:
    """In dB, for noise that is a share of the signal."""
    return decibels(1, noise)

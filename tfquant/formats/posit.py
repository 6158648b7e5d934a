"""Posits: floats whose precision is highest around 1 and tapers towards both ends."""

from dataclasses import dataclass

import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.formats.base import Format, is_whole
from tfquant.formats.noise import uniform
from tfquant.formats.rounding import INFINITY, MAGNITUDE, NAN, NEAREST, SIGN, round_bits, round_near_zero, value_of

_ONE = 127 << 23


@dataclass(frozen=True)
class Posit(Format):
    """A posit with `es` exponent bits. `Posit(8, 0)` is `posit8_0`.

    Rounding to nearest works on the bit pattern, as the posit standard says, so only zero rounds to zero.
    Finite values saturate, at the ends of float32's normal range if that is narrower. Infinity and NaN give NaN.
    """

    bits: int
    es: int

    def __post_init__(self) -> None:
        if not (is_whole(self.bits, 2, 32) and is_whole(self.es, 0, 5)):
            raise TfquantError(f"{self.name} is not supported: posits have 2 to 32 bits and 0 to 5 exponent bits.")

    @property
    def name(self) -> str:
        return f"posit{self.bits}_{self.es}"

    @property
    def max(self) -> float:
        return value_of(self._limits[1])

    @property
    def _limits(self) -> tuple[int, int]:
        """The float32 bits of the smallest and the largest positive posit that is a normal float32."""
        reach = (self.bits - 2) << (23 + self.es)
        low, high = max(-reach, (1 << 23) - _ONE), min(reach, INFINITY - 1 - _ONE)
        low_step, high_step = (
            1 << max(0, min(self._dropped_at_one + (max(end, ~end) >> (23 + self.es)), 23 + self.es))
            for end in (low, high)
        )
        return _ONE + low + -low % low_step, _ONE + high - high % high_step

    @property
    def _dropped_at_one(self) -> int:
        """How many of float32's bits do not fit beside the sign and the shortest regime."""
        return 23 + self.es - (self.bits - 3)

    def round(self, x: tf.Tensor, rounding: str = "nearest_even", seed: tf.Tensor | None = None) -> tf.Tensor:
        bits = tf.bitcast(x, tf.int32)
        magnitude, (smallest, largest) = bits & MAGNITUDE, self._limits
        clipped = tf.clip_by_value(magnitude, smallest, largest)
        # Without its bias, a float32 reads as the regime, then the posit's exponent and fraction in `tail` bits.
        # Each further regime takes one of those bits.
        tail = 23 + self.es
        regime = tf.bitwise.right_shift(clipped - _ONE, tail)
        dropped = tf.clip_by_value(tf.maximum(regime, ~regime) + self._dropped_at_one, 0, tail)
        if rounding == "stochastic":
            # Where exponent bits are dropped the encoding is not linear, so the odds come from the values.
            below = round_bits(clipped - _ONE, dropped, bits < 0, "truncate", None) + _ONE
            above = below + tf.minimum(tf.bitwise.left_shift(1, dropped), largest - below)
            value, low, high = (tf.bitcast(each, tf.float32) for each in (clipped, below, above))
            rounded = tf.where(value - low > uniform(x, seed) * (high - low), above, below)
        else:
            # With the whole tail dropped, the regime's closing bit decides a tie. This gives the regime its parity.
            origin = _ONE + (0 if self.bits % 2 else 1 << tail)
            rounded = round_bits(clipped - origin, dropped, bits < 0, rounding, seed) + origin
        if rounding in NEAREST:
            nonzero = magnitude > 0
        else:
            rounded = tf.where(magnitude < smallest, round_near_zero(x, value_of(smallest), rounding, seed), rounded)
            nonzero = rounded > 0
        signed = tf.where(nonzero, rounded | (bits & SIGN), 0)
        return tf.bitcast(tf.where(magnitude < INFINITY, signed, NAN), tf.float32)

"""The ways to round: to a whole number, and on the bits of a float32.

The bits of a magnitude, read as an integer, grow with its value, and a carry out of the mantissa lands in the
exponent. Working on them is exact, needs no branch, and keeps the float32 subnormals that CPU arithmetic flushes.
"""

import struct

import tensorflow as tf

from tfquant.errors import check_choice
from tfquant.formats.noise import random_bits, uniform

NEAREST = ("nearest_even", "half_up", "half_away")
ROUNDINGS = (*NEAREST, "truncate", "floor", "stochastic")

SIGN, MAGNITUDE, INFINITY, NAN = -(2**31), 0x7FFFFFFF, 0x7F800000, 0x7FC00000


def round_to_integer(x: tf.Tensor, rounding: str, seed: tf.Tensor | None = None) -> tf.Tensor:
    """Whole numbers, still in float32. Only stochastic rounding needs the `seed`."""
    check_choice("rounding", rounding, ROUNDINGS)
    if rounding == "nearest_even":
        return tf.math.rint(x)
    if rounding == "floor":
        return tf.floor(x)
    if rounding == "truncate":
        return tf.sign(x) * tf.floor(tf.abs(x))
    if rounding == "half_away":
        return tf.sign(x) * round_to_integer(tf.abs(x), "half_up")
    # Comparing the remainder is exact, where floor(x + 0.5) rounds the sum first.
    below = tf.floor(x)
    up = x - below >= 0.5 if rounding == "half_up" else x - below > uniform(x, seed)
    return below + tf.cast(up, x.dtype)


def round_bits(
    magnitude: tf.Tensor, dropped: tf.Tensor | int, negative: tf.Tensor, rounding: str, seed: tf.Tensor | None
) -> tf.Tensor:
    """Rounds the int32 `magnitude` of a number to a multiple of 2 ** dropped. Stochastic rounding drops 24 at most."""
    check_choice("rounding", rounding, ROUNDINGS)
    mask = tf.bitwise.left_shift(1, dropped) - 1
    if rounding == "truncate":
        return magnitude & ~mask
    if rounding == "floor":
        return (magnitude + tf.where(negative, mask, 0)) & ~mask
    if rounding == "stochastic":
        return (magnitude + (random_bits(magnitude, seed) & mask)) & ~mask
    if rounding == "nearest_even":
        tie_grows = tf.bitwise.right_shift(magnitude, dropped) & 1
    else:
        tie_grows = tf.cast(~negative, tf.int32) if rounding == "half_up" else 1
    return (magnitude + tf.bitwise.right_shift(mask + tie_grows, 1)) & ~mask


def round_near_zero(x: tf.Tensor, step: float, rounding: str, seed: tf.Tensor | None) -> tf.Tensor:
    """The magnitude bits of `x` rounded to a multiple of `step`, a power of two."""
    bits = tf.bitcast(x, tf.int32)
    if step == 2.0**-126:
        return round_bits(bits & MAGNITUDE, 23, bits < 0, rounding, seed)
    rounded = tf.bitcast(round_to_integer(x * (1 / step), rounding, seed) * step, tf.int32) & MAGNITUDE
    if rounding == "floor":  # the product took a negative float32 subnormal for zero
        return tf.where((bits < 0) & (bits > SIGN), tf.maximum(rounded, bits_of(step)), rounded)
    return rounded


def bits_of(value: float) -> int:
    """A float32's bits, as a signed integer."""
    return struct.unpack("i", struct.pack("f", value))[0]


def value_of(bits: int) -> float:
    """The float32 that has these bits."""
    return struct.unpack("f", struct.pack("i", bits))[0]


def power_of_two(exponent: tf.Tensor) -> tf.Tensor:
    """2 ** exponent, exactly, for whole exponents in float32's normal range. `tf.pow` is not exact everywhere."""
    biased = tf.clip_by_value(tf.cast(exponent, tf.int32) + 127, 1, 254)
    return tf.bitcast(tf.bitwise.left_shift(biased, 23), tf.float32)

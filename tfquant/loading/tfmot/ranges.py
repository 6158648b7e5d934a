"""tfmot's ranges as tfquant's grids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tfquant.errors import TfquantError
from tfquant.formats import Integer

_BUILT_IN = {"LastValueQuantizer", "MovingAverageQuantizer", "AllValuesQuantizer", "FixedQuantizer"}
_SMALLEST_SCALE = 2.0**-40


@dataclass(frozen=True, eq=False)
class FakeQuant:
    """The arguments of a FakeQuant op. `low` and `high` hold one value, or one for each index of the last axis."""

    low: np.ndarray
    high: np.ndarray
    bits: int
    narrow: bool
    symmetric: bool = False
    fixed: bool = False

    @property
    def format(self) -> Integer:
        return Integer(self.bits, signed=self.narrow or self.symmetric, narrow=self.narrow)

    @property
    def scale(self) -> np.ndarray:
        steps = np.float32(self.format.max - self.format.min)
        return np.maximum((self.high - self.low) / steps, np.float32(_SMALLEST_SCALE))

    @property
    def zero_point(self) -> np.ndarray:
        """FakeQuant nudges the range until it holds zero exactly; the lowest value that it gives shows how far."""
        lowest = self.round(np.full(self.low.shape, np.finfo(np.float32).min))
        return np.where(self.high > self.low, self.format.min - np.rint(lowest / self.scale), 0)

    @property
    def is_initial(self) -> bool:
        """Whether tfmot has yet to move the range from where it starts."""
        return not self.fixed and bool((self.low == -6).all() and (self.high == 6).all())

    def settings(self, **more: Any) -> dict[str, Any]:
        """For a `Rule`."""
        has_zero_point = not self.format.signed or bool(self.zero_point.any())
        update = {"update": "fixed"} if self.fixed else {}
        return {"format": self.format.name, "zero_point": has_zero_point, "calibration": "minmax", **more, **update}

    def round(self, x: np.ndarray) -> np.ndarray:
        """As tfmot does."""
        rows = np.reshape(x, (-1, self.low.size))
        op = tf.quantization.fake_quant_with_min_max_vars_per_channel
        return op(rows, self.low, self.high, self.bits, self.narrow).numpy().reshape(np.shape(x))

    def off_ties(self, x: np.ndarray) -> np.ndarray:
        """Moves the values that lie between two steps a little towards tfmot's choice, so that any rounding agrees."""
        rounded = self.round(x)
        steps = (x - rounded) / self.scale
        return np.where(np.abs(np.abs(steps) - 0.5) < 1e-3, rounded + 0.998 * steps * self.scale, x)


def fixed_range(low: float, high: float, bits: int, narrow: bool) -> FakeQuant:
    """One range for a whole tensor, which training does not move."""
    return FakeQuant(np.array([low], np.float32), np.array([high], np.float32), bits, narrow, fixed=True)


def range_of(quantizer: Any, variables: Any, layer: str) -> FakeQuant | None:
    """What one of tfmot's quantizers has found. None if it does not round."""
    owner = next(cls for cls in type(quantizer).__mro__ if "__call__" in vars(cls)) if quantizer else None
    if variables is False or owner is None or owner.__name__ == "NoQuantizer":
        return None
    kinds = {cls.__name__ for cls in type(quantizer).__mro__} & _BUILT_IN
    if not kinds or not owner.__module__.startswith("tensorflow_model_optimization."):
        raise TfquantError(
            f"Layer {layer!r} uses the custom quantizer {type(quantizer).__name__}, whose arithmetic is unknown. "
            "Use one of tfmot's own, or quantize the float model with a recipe."
        )
    if "FixedQuantizer" in kinds:  # tfmot does not pass its num_bits on
        return fixed_range(quantizer.init_min, quantizer.init_max, 8, quantizer.narrow_range)
    low, high = (np.ravel(variables[name].numpy()) for name in ("min_var", "max_var"))
    if not (np.isfinite([low, high]).all() and (low <= high).all()):
        raise TfquantError(f"Layer {layer!r} has a range that is reversed or not finite. Train the tfmot model again.")
    return FakeQuant(low, high, quantizer.num_bits, quantizer.narrow_range, quantizer.symmetric)

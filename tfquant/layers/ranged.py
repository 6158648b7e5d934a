"""The part of a quantizer that holds its range: the variables, and when training changes them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import warn
from tfquant.formats.fake import unclipped
from tfquant.formats.fusing import fuse
from tfquant.formats.shapes import BlockShape, count_blocks, reduce_blocks
from tfquant.layers import updating
from tfquant.layers.base import StoredLayer
from tfquant.layers.grid import Grid, Values, grid_for_range
from tfquant.layers.updating import WARMUP_STEPS, Pressure, nearest_power_of_two, over_replicas
from tfquant.recipe import Precision

# The most that one step of an optimizer may change a scale's logarithm by. SGD would turn a huge error into a huge
# exponent, where the same step only moves a weight.
_LARGEST_STEP = 0.1


class _Within(keras.constraints.Constraint):
    def __init__(self, limit: float) -> None:
        self.limit = limit

    def __call__(self, value: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value(value, -self.limit, self.limit)


class RangedLayer(StoredLayer):
    """The base of `Quantizer`, which sets the attributes below.

    Args:
        has_extremes: False only in files before format version 3, whose variables must stay as they were stored.
    """

    precision: Precision | None
    role: str
    activation: str | None
    sources: tuple[tuple[str, ...], ...]
    has_range: bool

    def __init__(self, *, has_extremes: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.has_extremes = has_extremes
        self.block: BlockShape = ()
        self.zero_point: keras.Variable | None = None
        self._has_warned = False

    @property
    def update(self) -> str | None:
        """What training does to the range: "fixed", "widened", "tracked" or "learned". None if there is no range."""
        if not self.has_range:
            return None
        if self._settings.update != "auto":
            return self._settings.update
        # The data decides which activations occur, so only the loss knows which matter. Every weight matters.
        return "learned" if self.role == "activation" else "tracked"

    @property
    def is_calibrated(self) -> bool:
        """Whether the layer has all that it needs in order to round."""
        return not self.has_range or self._steps_so_far() > 0

    @property
    def is_warming_up(self) -> bool:
        """Whether the batches of training still set the range."""
        return self.has_range and self._steps_so_far() < WARMUP_STEPS

    def end_warm_up(self) -> None:
        """Keeps the range that the batches have set so far, if there were any."""
        if self.is_warming_up and self.is_calibrated:
            self.steps.assign(WARMUP_STEPS)

    def set_grid(self, scale: Values, zero_point: Values = None) -> None:
        """Makes this the calibrated grid, from which training starts."""
        zeros = np.zeros(self.scale.shape, np.float32)
        scale = zeros + np.asarray(scale, np.float32)
        has_zero_point = self.zero_point is not None and zero_point is not None
        zero_point = zeros + np.asarray(zero_point, np.float32) if has_zero_point else zeros
        self.scale.assign(scale)
        self.steps.assign(WARMUP_STEPS)
        if self.zero_point is not None:
            self.zero_point.assign(zero_point)
        if self.update == "learned":
            self.log_gain.assign(zeros)
        for variable in self.extremes:
            variable.assign(np.stack(Grid(self._settings.format, self._settings.rounding, scale, zero_point).ends()))

    def set_empty(self) -> None:
        """For a tensor that was all zero, which any grid holds. The first batches of training will set its range."""
        self.set_grid(*grid_for_range(self._settings, 0, 0)[2:4])
        self.warm_up_again()
        for variable in self.extremes:
            variable.assign(tf.zeros(variable.shape))

    def warm_up_again(self) -> None:
        """The grid then counts as only the first of the batches that set the range in training."""
        self.steps.assign(1)

    def anchor(self, weights: Values) -> None:
        """Notes that the grid was chosen for these weights. It then moves only as far as they do."""
        for variable in self.extremes:
            variable.assign(self._extremes_of(weights))

    def follow(self, weights: tf.Tensor) -> None:
        """Moves the grid as far as the weights have moved since it last saw them."""
        now = self._extremes_of(weights)
        if self.extremes:
            before = tf.convert_to_tensor(self.extremes[0])
        elif self.update == "learned":
            return
        else:  # Nothing says what the grid was chosen for, so it only widens to hold the weights.
            before = tf.stack(self._stored_grid().ends())
            now = tf.stack([tf.minimum(before[0], now[0]), tf.maximum(before[1], now[1])])
        follow = fuse(updating.following, any_size=True, compile=False)
        extremes, *scales = follow(self.scale, self.zero_point, before, now, self._settings)
        self._assign_scales(*scales)
        for variable in self.extremes:
            variable.assign(tf.ensure_shape(extremes, variable.shape))
        if not self.is_calibrated:
            self.steps.assign(WARMUP_STEPS)

    def activate(self, x: tf.Tensor) -> tf.Tensor:
        """What this layer would return if it did not round."""
        return x if self.activation is None else getattr(tf.nn, self.activation)(x)

    def load_own_variables(self, store: Mapping[str, Values]) -> None:
        """Also reads a checkpoint from before format version 3, in which a range may have had fewer variables."""
        stored = [store[str(index)] for index in range(len(store.keys()))]
        had_gain = self.has_range and self._settings.update == "learned"
        count = had_gain + 2 + (self.zero_point is not None)
        is_older = self.has_range and len(stored) in (count, count + len(self.extremes))
        if not is_older or len(stored) == len(_internals.own_variables(self)):
            super().load_own_variables(store)
            return
        log_gain = stored.pop(0) if had_gain else 0.0
        scale, steps, *rest = stored
        self.set_grid(scale, rest[0] if self.zero_point is not None else None)
        self.steps.assign(steps)
        if had_gain:
            self.log_gain.assign(log_gain)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "has_extremes": self.has_extremes}

    @property
    def _settings(self) -> Precision:
        assert self.precision
        return self.precision

    @property
    def rounding_activates(self) -> bool:
        return self.has_range and self._settings.absorbs(self.activation)

    @property
    def _gradient_passes(self) -> str:
        """See `straight_through`."""
        if self.role == "activation" and self.rounding_activates:
            return "relu"
        if self.role == "activation":
            # A clipped value, such as a low logit, would be stuck. With fewer bits clipping is meant, and this harms.
            return "inwards" if self.has_range and self._settings.format.bits >= 8 else "inside"
        if self.update in ("tracked", "widened"):
            return "everywhere"  # The range follows the largest weight, which must be free to move.
        # With few levels, many weights sit on the last one. It is as wide as the others, or they would stop learning.
        return "half a step" if self.has_range and self._settings.is_integer else "inside"

    def _add_range(self, input_shape: Sequence[int | None]) -> None:
        shape = count_blocks(input_shape, self.block)
        unit = keras.initializers.Constant(1 / self._settings.format.max)
        self.scale = self.add_weight(name="scale", shape=shape, initializer=unit, trainable=False)
        self.steps = self.add_weight(name="steps", shape=(), initializer=np.zeros, trainable=False)
        if self._settings.zero_point:
            self.zero_point = self.add_weight(name="zero_point", shape=shape, initializer=np.zeros, trainable=False)
        sites = range(len(self.sources) or 1) if self.has_extremes else ()
        self.extremes = [
            self.add_weight(name=f"range_{site}", shape=(2, *shape), initializer=np.zeros, trainable=False)
            for site in sites
        ]
        if self.update == "learned":
            # A factor on the scale, as a logarithm: one learning rate then suits every tensor.
            # A power of two keeps up to half an octave here, from which it will make a whole one.
            limit = _LARGEST_STEP + (math.log(2) / 2 if self._settings.scale == "power_of_two" else 0)
            self.log_gain = self.add_weight(name="log_gain", shape=shape, initializer=np.zeros)
            self.log_gain.constraint = _Within(limit)

    def _steps_so_far(self) -> float:
        """A number even while tracing, so that a calibrated model's graph holds nothing of the warm-up."""
        return float(_internals.current_value(self.steps))

    def _stored_grid(self) -> Grid:
        precision = self._settings
        scale = tf.convert_to_tensor(self.scale)
        if self.update == "learned":
            scale *= self._gain()
        if self.activation == "relu6" and self.rounding_activates:
            scale = with_gradient_of(scale, tf.minimum(scale, 6 / (precision.format.max - precision.format.min)))
        zero_point = tf.convert_to_tensor(self.zero_point) if precision.zero_point else None
        return Grid(precision.format, precision.rounding, scale, zero_point, self.block)

    def _gain(self) -> tf.Tensor:
        log_gain = tf.convert_to_tensor(self.log_gain)
        if self._settings.scale != "power_of_two":
            return tf.exp(log_gain)
        return nearest_power_of_two(log_gain) * (1 + (log_gain - tf.stop_gradient(log_gain)))

    def _extremes_of(self, x: Values) -> tf.Tensor:
        return self.activate(tf.stack([reduce_blocks(x, self.block, end) for end in (tf.reduce_min, tf.reduce_max)]))

    def _assign_scales(self, scale: tf.Tensor, zero_point: tf.Tensor | None = None) -> None:
        self.scale.assign(tf.ensure_shape(scale, self.scale.shape))
        if self.zero_point is not None:
            self.zero_point.assign(tf.ensure_shape(zero_point, self.scale.shape))

    def _prepare_step(self, x: tf.Tensor, site: int) -> None:
        """Brings the range up to date, before a training step rounds `x`."""
        moves = self.trainable and self.update != "fixed"
        if moves and self.update == "learned":
            self._take_in_gain()
        if self.role != "activation":
            if moves or not self.is_calibrated:
                self.follow(x)
        elif self.extremes and (self.is_warming_up or (moves and self.update == "tracked")):
            self._track(x, site, later_rate=1 / WARMUP_STEPS if moves and self.update == "tracked" else 0.0)

    def _take_in_gain(self) -> None:
        """Moves the optimizer's last step into the scale, where weight decay cannot undo it."""
        if self._settings.scale != "power_of_two":
            self.scale.assign(tf.stop_gradient(self._stored_grid().scale))
            self.log_gain.assign(tf.zeros_like(self.scale))
            return
        # Not `_gain`, whose sum TensorFlow may reorder, so that it is a hair off a power of two.
        gain = tf.stop_gradient(nearest_power_of_two(tf.convert_to_tensor(self.log_gain)))
        self.scale.assign(self.scale * gain)
        self.log_gain.assign(self.log_gain - tf.math.log(gain))

    def _track(self, x: tf.Tensor, site: int, later_rate: float) -> None:
        """Moves the range towards this batch's: the mean of the first batches, then a moving average."""
        steps = tf.convert_to_tensor(self.steps)
        rate = tf.where(steps < WARMUP_STEPS, tf.maximum(1 / (steps + 1), later_rate), later_rate)
        seen = tf.cond(rate > 0, lambda: self._extremes_of(x), lambda: tf.zeros(self.extremes[site].shape))
        seen = over_replicas(seen)

        moves = (rate > 0) & tf.reduce_all(tf.math.is_finite(seen))
        extremes = [tf.convert_to_tensor(variable) for variable in self.extremes]
        extremes[site] = tf.where(moves, extremes[site] + rate * (seen - extremes[site]), extremes[site])
        self.extremes[site].assign(extremes[site])

        grid = grid_for_range(self._settings, tf.reduce_min(extremes, 0)[0], tf.reduce_max(extremes, 0)[1])
        self.scale.assign(tf.where(moves, grid.scale, self.scale))
        if self.zero_point is not None:
            self.zero_point.assign(tf.where(moves, grid.zero_point, self.zero_point))
        if site == len(self.extremes) - 1:
            self.steps.assign(steps + tf.cast(moves & (steps < WARMUP_STEPS), tf.float32))

    def _with_feedback(self, x: tf.Tensor, y: tf.Tensor, grid: Grid, training: bool, fused: bool) -> tf.Tensor:
        """Returns `y`, the rounded `x`. The gradient that comes back for it trains the scale, and widens the range."""
        learns = self.update == "learned"
        widens = training and self.role == "activation" and self.update != "tracked"
        if not (self.trainable and (learns or widens) and _internals.may_need_gradient()):
            return y
        scale = tf.stop_gradient(grid.scale)
        low, high = unclipped(grid.format, scale, grid.zero_point, self._gradient_passes)

        def for_scale(upstream: tf.Tensor) -> tf.Tensor:
            values = tf.convert_to_tensor(upstream), tf.stop_gradient(x), tf.stop_gradient(y)
            if self.role == "activation":
                measure = fuse(updating.pressure_on) if fused else updating.pressure_on
                sums = measure(*values, low, high, self.rounding_activates)
                if widens:
                    self._widen(over_replicas(sums))
                for_logarithm = sums[Pressure._fields.index("for_logarithm")]
            else:
                measure = fuse(updating.scale_gradient) if fused else updating.scale_gradient
                for_logarithm = measure(*values, scale, low, high)
            # The end of a wide range then takes the step that a bias would, which SGD's learning rate suits.
            return for_logarithm / (1 + tf.square(tf.maximum(high, -low))) / scale

        @tf.custom_gradient
        def watch(y: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple]]:
            return tf.identity(y), lambda upstream: (upstream, for_scale(upstream))

        return watch(y, grid.scale)

    def _widen(self, sums: tf.Tensor) -> None:
        pressure = Pressure(*tf.unstack(sums))
        if self.update == "fixed":
            self._warn_if_clipping(pressure)
            return
        growth, *zero_point = fuse(updating.widening)(self.zero_point, sums, self._settings.format)
        if self._settings.scale == "power_of_two" and self.update == "learned":
            self.log_gain.assign(self.log_gain + tf.math.log(growth))
            growth = 1.0
        elif self._settings.scale == "power_of_two":  # Nothing could hold a part of an octave.
            growth = tf.where(pressure.is_mostly_clipping, 2.0, 1.0)
        self._assign_scales(self.scale * growth, *zero_point)

    def _warn_if_clipping(self, pressure: Pressure) -> None:
        def warn_once() -> None:
            if not self._has_warned:
                self._has_warned = True
                name = self.sources[0][-1] if self.sources else self.name
                warn(
                    f"{name}: its fixed range clips much of what training sees. Calibrate again, or set update='auto'."
                )

        if not _internals.is_compiling():
            tf.cond(pressure.is_mostly_clipping, lambda: tf.numpy_function(warn_once, [], []), tf.no_op)


def with_gradient_of(x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, with the gradient going to `x`."""
    if not _internals.may_need_gradient():
        return value
    return tf.stop_gradient(value) + (x - tf.stop_gradient(x))

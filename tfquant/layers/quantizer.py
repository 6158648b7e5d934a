"""The layer that fake-quantizes one tensor."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError, warn
from tfquant.formats.fake import draw_seed, round_gradient, straight_through
from tfquant.formats.rounding import power_of_two
from tfquant.formats.shapes import BlockShape, count_blocks, reduce_blocks
from tfquant.layers.adapting import activate, adapt, measure_activations, measure_weights, over_replicas
from tfquant.layers.base import StoredLayer, serializable
from tfquant.layers.grid import Grid, Values, grid_for_fixed_range, grid_for_range
from tfquant.recipe import Precision, SettingsLike, complete

WARMUP_STEPS = 32
"""Batches that set a range which was not calibrated. A tracked range also averages over about this many."""

_FUSE_FROM_SIZE = 2**14

Interceptor = Callable[["Quantizer", tf.Tensor, Grid, int], tf.Tensor]
_interceptor: contextvars.ContextVar[Interceptor | None] = contextvars.ContextVar("interceptor", default=None)


@contextlib.contextmanager
def intercept(interceptor: Interceptor) -> Iterator[None]:
    """Makes every `Quantizer` return `interceptor(quantizer, x, grid, site)` instead of rounding `x`.

    Calibration, analysis and export all see inside a model this way, at any depth.
    """
    token = _interceptor.set(interceptor)
    try:
        yield
    finally:
        _interceptor.reset(token)


@serializable
class Quantizer(StoredLayer):
    """Rounds a tensor to a grid: `scale * (clip(round(x / scale) + zero_point) - zero_point)`.

    >>> x = Quantizer("uint8")(x)

    The range comes from `tfquant.calibrate`, or else from training. Until then the layer changes nothing.

    Args:
        precision: A format or a dict of settings, as in a `Rule`. None leaves the values alone.
        gradient: The same for the gradient that comes back through this layer.
        role: "activation", "weight" or "bias".
        axes: The axes along which the scale varies, for a scale per channel.
        activation: "relu" or "relu6", applied first. A range that starts at zero does that at no cost.
        fixed_range: A range that needs no calibration, such as (0, 1) after a softmax.
        track: Whether training steps observe the range.
        adapt: Whether a range that is not tracked still changes, if training clips much or leaves most of it unused.
        sources: For each tensor that shares this range, the names of the layers that made it.
    """

    def __init__(
        self,
        precision: SettingsLike | None = "uint8",
        *,
        gradient: SettingsLike | None = None,
        role: str = "activation",
        axes: Sequence[int] = (),
        activation: str | None = None,
        fixed_range: Sequence[float] | None = None,
        track: bool = True,
        adapt: bool = False,
        sources: Sequence[Sequence[str]] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.precision = complete(precision, role)
        self.gradient = complete(gradient, "gradient")
        self.role = role
        self.axes = tuple(axes)
        self.activation = activation
        self.fixed_range = None if fixed_range is None else tuple(fixed_range)
        self.sources = tuple(tuple(names) for names in sources)
        self.has_range = bool(self.precision and self.precision.is_calibrated and fixed_range is None)
        self.track = track and self.has_range
        self.adapt = adapt and self.has_range
        self.learns = self.has_range and self.precision is not None and self.precision.update == "learned"
        self._has_warned = False
        self.block: BlockShape = ()
        self.zero_point: keras.Variable | None = None
        if any(precision and precision.rounding == "stochastic" for precision in (self.precision, self.gradient)):
            self.seeds = keras.random.SeedGenerator()

    @property
    def is_calibrated(self) -> bool:
        return not self.has_range or bool(self.steps.numpy() > 0)

    @property
    def _rounding_activates(self) -> bool:
        return self.has_range and self.precision is not None and self.precision.absorbs(self.activation)

    @property
    def _gradient_passes(self) -> str:
        """A weight that got no gradient beyond its range could never outgrow it."""
        if self.role == "activation":
            return "relu" if self._rounding_activates else "inside"
        return "everywhere" if self.adapt and self.precision and self.precision.update == "auto" else "inside"

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.precision is None:
            return
        self.block = self.precision.block_shape(input_shape, self.axes)
        if not self.has_range:
            return
        shape = count_blocks(input_shape, self.block)
        unit = keras.initializers.Constant(1 / self.precision.format.max)
        self.scale = self.add_weight(name="scale", shape=shape, initializer=unit, trainable=False)
        self.steps = self.add_weight(name="steps", shape=(), initializer="zeros", trainable=False)
        if self.precision.zero_point:
            self.zero_point = self.add_weight(name="zero_point", shape=shape, initializer="zeros", trainable=False)
        if self.track:
            self.ranges = [
                self.add_weight(name=f"range_{site}", shape=(2, *shape), initializer="zeros", trainable=False)
                for site in range(len(self.sources) or 1)
            ]
        if self.learns:
            # A factor on the calibrated scale, as a logarithm: one learning rate then suits every tensor.
            self.log_gain = self.add_weight(name="log_gain", shape=shape, initializer="zeros")

    def grid(self) -> Grid:
        """The grid as it stands. A learned scale carries its gradient."""
        precision = self.precision
        if precision is None:
            raise TfquantError(f"{self.name} rounds only gradients, so it has no grid.")
        if scaler := precision.scaler:
            return Grid(scaler.element, precision.rounding, block=self.block, source="dynamic", scaler=scaler)
        if self.fixed_range:
            return grid_for_fixed_range(precision, *self.fixed_range)
        if not self.has_range:
            return Grid(precision.format, precision.rounding, source="derived" if precision.is_integer else "none")
        scale = tf.convert_to_tensor(self.scale)
        if self.learns:
            gain = tf.exp(self.log_gain)
            if precision.scale == "power_of_two":
                whole = power_of_two(tf.math.rint(self.log_gain / math.log(2)))
                gain = whole * (1 + (self.log_gain - tf.stop_gradient(self.log_gain)))
            scale *= gain
        if self.activation == "relu6" and self._rounding_activates:
            scale = _with_gradient_of(scale, tf.minimum(scale, 6 / (precision.format.max - precision.format.min)))
        zero_point = tf.convert_to_tensor(self.zero_point) if precision.zero_point else None
        return Grid(precision.format, precision.rounding, scale, zero_point, self.block)

    def set_grid(self, scale: Values, zero_point: Values = None) -> None:
        """Makes this the calibrated grid, from which any tracking or learning starts."""
        scale = tf.broadcast_to(tf.cast(scale, tf.float32), self.scale.shape)
        self.scale.assign(scale)
        self.steps.assign(WARMUP_STEPS)
        if self.zero_point is not None:
            self.zero_point.assign(tf.zeros_like(scale) + tf.cast(0 if zero_point is None else zero_point, tf.float32))
        if self.learns:
            self.log_gain.assign(tf.zeros_like(scale))
        for variable in self.ranges if self.track else ():
            variable.assign(tf.stack(self.grid()._replace(scale=scale).ends()))

    def activate(self, x: tf.Tensor) -> tf.Tensor:
        """What this layer would return if it did not round."""
        return activate(x, self.activation)

    def call(self, x: tf.Tensor, training: bool | None = None, return_scale: bool = False, site: int = 0) -> Any:
        """With `return_scale`, also returns the scale, from which the next layer derives its bias's."""
        y, scale = self.apply(tf.cast(x, tf.float32), training, site=site)
        y = tf.cast(y, x.dtype)
        # A probability that rounds to zero would give cross-entropy no gradient.
        _internals.set_logits(y, _internals.logits_of(x))
        return (y, scale) if return_scale else y

    def apply(
        self, x: tf.Tensor, training: bool | None, *, site: int = 0, scale: Values = None, min_scale: Values = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Quantizes float32 values. Returns them and the scale, which is `scale` if given and at least `min_scale`."""
        fused = bool(training) and _is_worth_fusing(x)
        x = x if self._rounding_activates else self.activate(x)
        y, grid = x, None
        if self.precision:
            if training and self.track:
                self._observe(x, site, self.precision)
            if training and self.has_range:
                self._adapt(tf.stop_gradient(x), site, self.precision)
            grid = self.grid() if scale is None else self.grid()._replace(scale=scale)
            if min_scale is not None:
                grid = grid._replace(scale=_with_gradient_of(grid.scale, tf.maximum(grid.scale, min_scale)))
            y = self._round(x, grid, training, site, fused)
        if self.gradient and training:
            seed = draw_seed(self.seeds) if self.gradient.rounding == "stochastic" else None
            y = round_gradient(y, self.gradient.format, self.gradient.rounding, seed=seed, fused=fused)
        return y, None if grid is None or grid.scale is None else tf.stop_gradient(grid.scale)

    def _round(self, x: tf.Tensor, grid: Grid, training: bool | None, site: int, fused: bool) -> tf.Tensor:
        if interceptor := _interceptor.get():
            return interceptor(self, x, grid, site)
        # Inference must repeat, so only training rounds at random.
        rounding = "nearest_even" if grid.rounding == "stochastic" and not training else grid.rounding
        grid = grid.expanded(x)
        y = straight_through(
            x,
            grid.scaler or grid.format,
            rounding,
            scale=grid.scale,
            zero_point=grid.zero_point,
            seed=draw_seed(self.seeds) if rounding == "stochastic" else None,
            learn_scale=self.learns and self.trainable,
            passes=self._gradient_passes,
            fused=fused,
        )
        return tf.where(self.steps > 0, y, self.activate(x)) if self.track and not training else y

    def _observe(self, x: tf.Tensor, site: int, precision: Precision) -> None:
        """Moves the range towards this batch's: the mean of the first batches, then a moving average."""
        x = tf.stop_gradient(x)
        seen = self.activate(tf.stack([reduce_blocks(x, self.block, end) for end in (tf.reduce_min, tf.reduce_max)]))
        seen = over_replicas(seen)

        steps = tf.convert_to_tensor(self.steps)
        follows = self.trainable and precision.update != "fixed"
        later_rate = 0.0 if not follows else 1 / WARMUP_STEPS if self.role == "activation" else 1.0
        rate = tf.where(steps < WARMUP_STEPS, tf.maximum(1 / (steps + 1), later_rate), later_rate)
        moves = (rate > 0) & tf.reduce_all(tf.math.is_finite(seen))
        ranges = [tf.convert_to_tensor(variable) for variable in self.ranges]
        ranges[site] = tf.where(moves, ranges[site] + rate * (seen - ranges[site]), ranges[site])
        self.ranges[site].assign(ranges[site])

        grid = grid_for_range(precision, tf.reduce_min(ranges, 0)[0], tf.reduce_max(ranges, 0)[1])
        self.scale.assign(tf.where(moves, grid.scale, self.scale))
        if self.zero_point is not None:
            self.zero_point.assign(tf.where(moves, grid.zero_point, self.zero_point))
        if site == len(self.ranges) - 1:
            self.steps.assign(tf.minimum(steps + tf.cast(moves, tf.float32), WARMUP_STEPS))

    def _adapt(self, x: tf.Tensor, site: int, precision: Precision) -> None:
        """Moves a range that no longer fits. A fixed one warns instead."""
        is_activation = self.role == "activation"
        is_fixed = precision.update == "fixed"
        # Tracked weights follow at once, and fixed ones get no gradient beyond their range.
        watches = (
            (self.adapt or self.track or is_fixed) if is_activation else self.adapt and not (self.track or is_fixed)
        )
        if not (watches and self.trainable):
            return
        grid = self.grid()
        grid = grid._replace(scale=tf.stop_gradient(grid.scale))
        seen = measure_activations(x, grid, precision, self.activation) if is_activation else measure_weights(x, grid)
        new = adapt(seen, grid, self.scale, precision, len(self.sources) < 2 and not self.track and not self.learns)
        if is_fixed:
            if not _internals.is_compiling():
                tf.cond(new.widens, lambda: tf.numpy_function(self._warn_of_clipping, [], []), tf.no_op)
            return
        self.scale.assign(tf.ensure_shape(new.scale, self.scale.shape))
        if self.zero_point is not None:
            self.zero_point.assign(tf.ensure_shape(new.zero_point, self.scale.shape))
        if self.track:
            self.ranges[site].assign(tf.where(new.widens, new.range, self.ranges[site]))

    def _warn_of_clipping(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self.sources[0][-1] if self.sources else self.name
            warn(f"{name}: its fixed range clips much of what training sees. Calibrate again, or set update='auto'.")

    def compute_output_spec(self, x: keras.KerasTensor, return_scale: bool = False, **_: Any) -> Any:
        y = keras.KerasTensor(x.shape, x.dtype)
        return (y, keras.KerasTensor((), "float32")) if return_scale else y

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "precision": self.precision and self.precision.to_dict(),
            "gradient": self.gradient and self.gradient.to_dict(),
            "role": self.role,
            "axes": list(self.axes),
            "activation": self.activation,
            "fixed_range": self.fixed_range and list(self.fixed_range),
            "track": self.track,
            "adapt": self.adapt,
            "sources": [list(names) for names in self.sources],
        }


def _with_gradient_of(x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(value) + (x - tf.stop_gradient(x))


def _is_worth_fusing(x: tf.Tensor) -> bool:
    """Fusing compiles once for each shape, which pays for large tensors whose shape will come again."""
    if tf.executing_eagerly() or not x.shape[1:].is_fully_defined():
        return False
    return not x.shape.is_fully_defined() or x.shape.num_elements() >= _FUSE_FROM_SIZE

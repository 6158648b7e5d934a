"""The layer that fake-quantizes one tensor."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.formats.fake import round_gradient, straight_through
from tfquant.formats.noise import draw_seed
from tfquant.layers.base import serializable
from tfquant.layers.grid import Grid, Values, grid_for_fixed_range
from tfquant.layers.migration import migrate_quantizer
from tfquant.layers.ranged import RangedLayer, with_gradient_of
from tfquant.recipe import SettingsLike, complete

# Below this many values, calling a compiled function costs more than it saves.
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
class Quantizer(RangedLayer):
    """Rounds a tensor to a grid: `scale * (clip(round(x / scale) + zero_point) - zero_point)`.

    >>> x = Quantizer("uint8")(x)

    The range comes from `tfquant.calibrate`, or else from training. Until then the layer changes nothing.

    Args:
        precision: A format or a dict of settings, as in a `Rule`. None leaves the values alone. Its `update`
            says what training does to the range.
        gradient: The same for the gradient that comes back through this layer.
        role: "activation", "weight" or "bias".
        axes: The axes along which the scale varies, for a scale per channel.
        activation: "relu" or "relu6", applied first. A range that starts at zero does that at no cost.
        fixed_range: A range that needs no calibration, such as (0, 1) after a softmax.
        sources: For each tensor that shares this range, the names of the layers that made it.
        probabilities: Which of those tensors, by position, are probabilities on their way to the loss. Training
            does not round them, so that the loss can take their logarithm.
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
        sources: Sequence[Sequence[str]] = (),
        probabilities: Sequence[int] = (),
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
        self.probabilities = tuple(probabilities)
        self.has_range = bool(self.precision and self.precision.is_calibrated and fixed_range is None)
        if any(precision and precision.rounding == "stochastic" for precision in (self.precision, self.gradient)):
            self.seeds = keras.random.SeedGenerator()

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self.precision:
            self.block = self.precision.block_shape(input_shape, self.axes)
        if self.has_range:
            # TensorFlow makes and keeps a kernel for each new name of a variable. Keras's paths stay as they are.
            with tf.name_scope("quantizer/"):
                self._add_range(input_shape)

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
        return self._stored_grid()

    def call(
        self,
        x: tf.Tensor,
        training: bool | None = None,
        return_scale: bool = False,
        site: int = 0,
        deployed: Callable[[], Grid] | None = None,
    ) -> Any:
        """With `return_scale`, also returns the scale, from which the next layer derives its bias's.

        `deployed` gives the result of `grid`, to a caller that has it already.
        """
        y, scale = self.apply(tf.cast(x, tf.float32), training, site=site, grid=deployed() if deployed else None)
        y = tf.cast(y, x.dtype)
        # Keras's cross-entropies prefer the logits, in `evaluate` too.
        _internals.set_logits(y, _internals.logits_of(x))
        return (y, scale) if return_scale else y

    def apply(
        self, x: tf.Tensor, training: bool | None, *, site: int = 0, grid: Grid | None = None, min_scale: Values = None
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Rounds float32 values to `grid` or its own. Returns them and the scale, which is at least `min_scale`."""
        fused = bool(training) and _is_worth_fusing(x)
        x = x if self.rounding_activates else self.activate(x)
        y = x
        if self.precision:
            if training and self.has_range:
                self._prepare_step(tf.stop_gradient(x), site)
            grid = grid or self.grid()
            if min_scale is not None:
                grid = grid._replace(scale=with_gradient_of(grid.scale, tf.maximum(grid.scale, min_scale)))
            y = self._round(x, grid, training, site, fused)
        if self.gradient and training:
            seed = draw_seed(self.seeds) if self.gradient.rounding == "stochastic" else None
            y = round_gradient(y, self.gradient.format, self.gradient.rounding, seed=seed, fused=fused)
        return y, None if grid is None or grid.scale is None else tf.stop_gradient(grid.scale)

    def _round(self, x: tf.Tensor, grid: Grid, training: bool | None, site: int, fused: bool) -> tf.Tensor:
        if interceptor := _interceptor.get():
            return interceptor(self, x, grid, site)
        grid = grid.expanded(x)
        if training and site in self.probabilities:
            # A range of their own still clips them, so that the loss can tell it to widen.
            y = tf.clip_by_value(x, *map(tf.stop_gradient, grid.ends())) if self.has_range else x
        else:
            y = self._straight_through(x, grid, training, fused)
        if not self.has_range:
            return y
        y = self._with_feedback(x, y, grid, bool(training), fused)
        if training or self._steps_so_far():
            return y
        return tf.where(self.steps > 0, y, self.activate(x))

    def _straight_through(self, x: tf.Tensor, grid: Grid, training: bool | None, fused: bool) -> tf.Tensor:
        # Inference must repeat, so only training rounds at random.
        rounding = "nearest_even" if grid.rounding == "stochastic" and not training else grid.rounding
        return straight_through(
            x,
            grid.scaler or grid.format,
            rounding,
            scale=grid.scale,
            zero_point=grid.zero_point,
            seed=draw_seed(self.seeds) if rounding == "stochastic" else None,
            passes=self._gradient_passes,
            fused=fused,
        )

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
            "sources": [list(names) for names in self.sources],
            "probabilities": list(self.probabilities),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Quantizer":
        return super().from_config(migrate_quantizer(config))


def _is_worth_fusing(x: tf.Tensor) -> bool:
    """Fusing compiles once for each shape, which pays for large tensors whose shape will come again."""
    if tf.executing_eagerly() or not x.shape[1:].is_fully_defined():
        return False
    return not x.shape.is_fully_defined() or x.shape.num_elements() >= _FUSE_FROM_SIZE

"""The layer that fake-quantizes another layer's weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.layers.base import StoredLayer, serializable
from tfquant.layers.grid import Values
from tfquant.layers.migration import migrate_wrapper
from tfquant.layers.quantizer import Quantizer
from tfquant.layers.updating import over_replicas
from tfquant.recipe import Precision, SettingsLike, complete
from tfquant.recipe.precision import summed_axis
from tfquant.registry import Weight, bias_of, config_for, register, values_of, weights_of, with_lora
from tfquant.registry.config import Axes

# Half of int32, which leaves the other half for the sum that the bias is added to.
_BIAS_LIMIT = 2.0**30


@serializable
class QuantizeWrapper(StoredLayer):
    """Runs `layer` with quantized weights. The layer keeps its float weights, regularizers and constraints.

    >>> x = QuantizeWrapper(keras.layers.Dense(10), weight="int4")(x)

    Args:
        layer: Any layer. Its `QuantizeConfig`, and those of the layers inside it, say which weights.
        weight, bias, weight_gradient: A format or a dict of settings, as in a `Rule`. An int32 bias takes
            the scale `input_scale * weight scale`, and stays float unless the call passes `input_scale`.
        norm: A batch norm to fold in: the kernel `w * s` is quantized, with `s = γ / √(variance + ε)`.
        live: Whether training normalizes by the batch and updates the norm's statistics. With "auto" it does not,
            until a quantized model's `fit` finds the learning rate too high for that.
        live_steps: If set, `live` ends after this many training steps.
        keep_zeros: Whether weights that are zero stay zero: one answer, or one for each of the layer's kernels.
        freeze_ranges: Whether the scales are frozen although the layer trains.
    """

    def __init__(
        self,
        layer: keras.Layer,
        weight: SettingsLike | None = "int8_narrow",
        *,
        bias: SettingsLike | None = "int32",
        weight_gradient: SettingsLike | None = None,
        norm: keras.layers.BatchNormalization | None = None,
        live: bool | str = False,
        live_steps: int | None = None,
        keep_zeros: bool | Sequence[bool] = False,
        freeze_ranges: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(layer, keras.Layer):
            raise TfquantError(f"QuantizeWrapper takes a Keras 3 layer, not {layer!r}.")
        has_extremes = kwargs.pop("has_extremes", True)  # See `RangedLayer`.
        super().__init__(**{**kwargs, "dtype": "float32", "autocast": False})
        self.layer = layer
        self.norm: keras.layers.BatchNormalization = norm
        self.weight_precision = complete(weight, "weight")
        self.bias_precision = complete(bias, "bias")
        self.gradient_precision = complete(weight_gradient, "weight_gradient")
        self.live = live
        self.live_steps = live_steps
        if live_steps is not None:
            self.steps = self.add_weight(name="live_steps", shape=(), initializer="zeros", trainable=False)
        self.keep_zeros = keep_zeros if isinstance(keep_zeros, bool) else tuple(keep_zeros)
        self.has_extremes = has_extremes
        self.weight_quantizers: list[Quantizer] = []
        self.bias_quantizer: Quantizer | None = None
        self._freeze_ranges = freeze_ranges

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Only a call builds every kind of layer: `build` takes different arguments from class to class.
        if not self.layer.built:
            specs = keras.tree.map_structure(_as_spec, (args, kwargs))
            self.compute_output_spec(*specs[0], **specs[1])
        if not self.built:
            self.build()
        return super().__call__(*args, **kwargs)

    def build(self, input_shape: Any = None) -> None:
        if not self.layer.built:
            self.layer.build(input_shape)
        weights = weights_of(self.layer)
        if not weights:
            raise TfquantError(f"Layer {self.layer.name!r} has no known weights. Describe it with tfquant.register.")
        for name, variable, axes in weights:
            per_channel = self.weight_precision and self.weight_precision.granularity in ("channel", "group")
            self.weight_quantizers.append(
                self._make_quantizer(
                    name,
                    _with_blocks_along_inputs(self.weight_precision, variable.shape, axes),
                    variable.shape,
                    role="weight",
                    gradient=self.gradient_precision,
                    axes=keras.tree.flatten(axes) if per_channel and axes is not None else (),
                )
            )
        if self.bias_precision and (self.norm or bias_of(self.layer) is not None):
            self.bias_quantizer = self._make_quantizer("bias", self.bias_precision, (None,), role="bias")

    def _make_quantizer(
        self, name: str, precision: Precision | None, shape: Sequence[int | None], **options: Any
    ) -> Quantizer:
        trainable = self.trainable and not self._freeze_ranges
        options |= {"has_extremes": self.has_extremes, "trainable": trainable}
        quantizer = Quantizer(precision, name=f"{name}_quantizer", **options)
        quantizer.build(tuple(shape))
        return quantizer

    def compute_output_spec(self, *args: Any, input_scale: Values = None, training: Any = None, **kwargs: Any) -> Any:
        kwargs.pop("normalize", None)
        outputs = self.layer(*args, **kwargs)
        if self.norm and not self.norm.built:
            self.norm.build(outputs.shape)
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        if not self.layer.supports_masking or not any(m is not None for m in keras.tree.flatten(previous_mask)):
            return self.layer.compute_mask(inputs, None) if hasattr(self.layer, "mask_zero") else None
        return self.layer.compute_mask(inputs, previous_mask)

    def folded_weights(self) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """The float weights and bias as they are deployed, which is with the batch norm folded in."""
        values, variable = self._float_weights(), bias_of(self.layer)
        bias = None if variable is None else tf.cast(variable, tf.float32)
        if self.norm is None:
            return values, bias
        factor = self.fold_factor()
        bias = ((0.0 if bias is None else bias) - self.norm.moving_mean) * tf.reshape(factor, [-1])
        return [values[0] * factor], bias + self.norm.beta if self.norm.center else bias

    def folded_kernels(self) -> list[tf.Tensor]:
        """`folded_weights` without the bias."""
        values = self._float_weights()
        return [values[0] * self.fold_factor()] if self.norm else values

    def _float_weights(self) -> list[tf.Tensor]:
        values = [tf.cast(value, tf.float32) for value in values_of(self.layer)]
        # A zero gets no gradient, so it stays one, and no mask has to be stored.
        are_sparse = np.broadcast_to(self.keep_zeros, len(values))
        return [tf.where(x != 0, x, 0.0) if is_sparse else x for x, is_sparse in zip(values, are_sparse, strict=True)]

    def ranged_weights(self) -> list[tuple[Quantizer, tf.Tensor]]:
        """Each quantizer that has a stored range, with the values that it rounds."""
        has_ranged_bias = self.bias_quantizer and self.bias_quantizer.has_range
        values, bias = self.folded_weights() if has_ranged_bias else (self.folded_kernels(), None)
        pairs = zip([*self.weight_quantizers, self.bias_quantizer], [*values, bias], strict=True)
        return [(quantizer, value) for quantizer, value in pairs if quantizer and quantizer.has_range]

    def follow_weights(self) -> None:
        """Moves each range that is not frozen as far as its weights have moved."""
        for quantizer, values in self.ranged_weights():
            if quantizer.trainable and quantizer.update != "fixed":
                quantizer.follow(values)

    def follow_trainable(self) -> None:
        """Has the ranges train if the layer or its batch norm does, since either moves the folded kernel."""
        trains = self.layer.trainable or bool(self.norm and self.norm.trainable)
        _internals.set_own_trainable(self, trains)
        for quantizer in filter(None, [*self.weight_quantizers, self.bias_quantizer]):
            quantizer.trainable = trains

    @property
    def is_live(self) -> bool:
        """Whether training normalizes by the batch."""
        return bool(self.norm and self.live is True and self.norm.trainable)

    @property
    def scales_bias(self) -> bool:
        """Whether each output's sum of products has one integer scale, which a bias can share."""
        precision = self.weight_precision
        return bool(precision and precision.is_integer and precision.granularity in ("tensor", "channel"))

    def fold_factor(self) -> tf.Tensor:
        """What the batch norm multiplies each output channel by, shaped to broadcast against the kernel."""
        norm: keras.layers.BatchNormalization = self.norm
        factor = tf.math.rsqrt(norm.moving_variance + norm.epsilon)
        return tf.reshape(factor * norm.gamma if norm.scale else factor, channel_shape(weights_of(self.layer)[0]))

    def quantized_weights(self, input_scale: Values, training: bool | None) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """`folded_weights`, on their grids."""
        values, bias = self.folded_weights()
        derived = self.bias_quantizer is not None and self.bias_quantizer.grid().source == "derived"
        if derived and not (input_scale is not None and self.scales_bias):
            return self._round_weights(values, training)[0], bias
        values, weight_scale = self._round_weights(values, training, bias / input_scale if derived else None)
        if self.bias_quantizer:
            grid = None
            if derived:
                scale = input_scale * (tf.reshape(weight_scale, [-1]) if weight_scale.shape.rank else weight_scale)
                grid = self.bias_quantizer.grid()._replace(scale=scale)
            bias = self.bias_quantizer.apply(bias, training, grid=grid)[0]
        return values, bias

    def rounded_kernel(self, training: bool | None) -> tf.Tensor:
        """The first of `quantized_weights`, for a layer that shares it."""
        return self._round_weights(self.folded_kernels(), training)[0][0]

    def _round_weights(
        self, values: list[tf.Tensor], training: bool | None, scaled_bias: tf.Tensor | None = None
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        min_scale = None
        if scaled_bias is not None:
            # The weight scale widens until the bias fits its integer.
            needed, shape = tf.abs(scaled_bias) / _BIAS_LIMIT, self.weight_quantizers[0].scale.shape
            min_scale = tf.reshape(needed, shape) if shape.rank else tf.reduce_max(needed)
        results = [
            quantizer.apply(value, training, min_scale=min_scale)
            for quantizer, value in zip(self.weight_quantizers, values, strict=True)
        ]
        return [rounded for rounded, _ in results], results[0][1]

    def call(
        self,
        inputs: Any,
        *args: Any,
        input_scale: Values = None,
        training: bool | None = None,
        deployed: Callable[[], tuple[list[tf.Tensor], tf.Tensor | None]] | None = None,
        normalize: Callable[[tf.Tensor], tf.Tensor] | bool = True,
        **kwargs: Any,
    ) -> Any:
        """`deployed` gives the result of `quantized_weights`, to a caller that has it already.

        `normalize` may be a function that stands in for the batch norm, or False for the output before that.
        """
        values, bias = deployed() if deployed else self.quantized_weights(input_scale, training)
        live_norm = self.norm if normalize is not True or (training and self.is_live) else None
        if live_norm:
            deployed_bias = bias
            # q(w * s) / s has the deployed kernel's rounding error, and leaves the scaling to the norm.
            factor, kernel = self.fold_factor(), values_of(self.layer)[0]
            values, bias = [tf.where(factor != 0, tf.math.divide_no_nan(values[0], factor), kernel)], None
        substitutes = [(weight.variable, value) for weight, value in zip(weights_of(self.layer), values, strict=True)]
        if bias is not None and (variable := bias_of(self.layer)) is not None:
            substitutes.append((variable, bias))
            bias = None

        substitutes = [(variable, tf.cast(value, variable.dtype)) for variable, value in substitutes]
        with _internals.Substitution(substitutes) as scope, _without_adapters(self.layer):
            outputs = self.layer(inputs, *args, **kwargs)
        for loss in scope.losses:
            self.add_loss(loss)

        if normalize is not True:
            return normalize(outputs) if normalize else outputs
        if live_norm and self.live_steps is None:
            outputs = live_norm(outputs, training=True)
            if self.bias_quantizer and self.bias_quantizer.has_range:  # Its few bits show, and its range learns.
                bias = tf.subtract(deployed_bias, self.folded_weights()[1])
        elif live_norm:
            outputs, bias = self._normalize_for_a_while(live_norm, outputs, deployed_bias)
        if live_norm and tf.distribute.has_strategy():  # Every replica must fold, and so round, the same kernel.
            for statistic in live_norm.moving_mean, live_norm.moving_variance:
                statistic.assign(over_replicas(tf.identity(statistic)))
        if bias is None:
            return outputs
        channels_first = getattr(self.layer, "data_format", None) == "channels_first"
        return tf.nn.bias_add(outputs, tf.cast(bias, outputs.dtype), "NC..." if channels_first else "N...C")

    def _normalize_for_a_while(
        self, norm: keras.Layer, x: tf.Tensor, deployed_bias: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The normalized values and a bias still to add. Both ways are computed: replicas cannot assign in a branch."""
        live = tf.convert_to_tensor(self.steps) < self.live_steps
        rounding_error = deployed_bias - self.folded_weights()[1]
        statistics = [(variable, tf.identity(variable)) for variable in (norm.moving_mean, norm.moving_variance)]
        y = tf.where(~live, norm(x, training=False), norm(x, training=True))
        for variable, before in statistics:
            variable.assign(tf.where(live, variable, before))
        self.steps.assign(self.steps + tf.cast(live, tf.float32))
        return y, tf.where(live, 0.0, rounding_error)

    def get_config(self) -> dict[str, Any]:
        frozen = not self.weight_quantizers[0].trainable if self.weight_quantizers else self._freeze_ranges
        return {
            **super().get_config(),
            "layer": _internals.serialize_shared(self.layer),
            "norm": self.norm and keras.saving.serialize_keras_object(self.norm),
            "weight": self.weight_precision and self.weight_precision.to_dict(),
            "bias": self.bias_precision and self.bias_precision.to_dict(),
            "weight_gradient": self.gradient_precision and self.gradient_precision.to_dict(),
            "live": self.live,
            "live_steps": self.live_steps,
            "keep_zeros": np.asarray(self.keep_zeros).tolist(),
            "has_extremes": self.has_extremes,
            "freeze_ranges": frozen,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QuantizeWrapper":
        inner = {key: config[key] and keras.layers.deserialize(config[key]) for key in ("layer", "norm")}
        return super().from_config({**migrate_wrapper(config), **inner})

    def get_build_config(self) -> None:
        """None, so that loading leaves the building to the first call."""


register(QuantizeWrapper, lambda wrapper: replace(config_for(wrapper.layer), weights={}, bias=None, linear=False))


def unwrapped(layer: keras.Layer) -> keras.Layer:
    """The layer in a wrapper, or any other as it is."""
    return layer.layer if isinstance(layer, QuantizeWrapper) else layer


def channel_shape(weight: Weight) -> list[int]:
    """The shape that lines one value for each output channel up with the weight."""
    shape = weight.variable.shape
    kept = [axis % len(shape) for axis in keras.tree.flatten(weight.axes) if axis is not None]
    return [size if axis in kept else 1 for axis, size in enumerate(shape)]


@contextlib.contextmanager
def _without_adapters(layer: keras.Layer) -> Iterator[None]:
    """The rounded kernel has LoRA's adapters in it already."""
    adapted = with_lora(layer)
    for inner in adapted:
        inner.lora_enabled = False
    try:
        yield
    finally:
        for inner in adapted:
            inner.lora_enabled = True


def _with_blocks_along_inputs(precision: Precision | None, shape: Sequence[int], axes: Axes) -> Precision | None:
    if precision is None or precision.granularity != "channel" or axes is None:
        return precision
    summed = summed_axis(shape, keras.tree.flatten(axes))
    return precision if summed is None else precision.along(summed)


def _as_spec(x: Any) -> Any:
    if isinstance(x, keras.KerasTensor) or not hasattr(x, "dtype"):
        return x
    return keras.KerasTensor(tuple(x.shape), keras.backend.standardize_dtype(x.dtype))

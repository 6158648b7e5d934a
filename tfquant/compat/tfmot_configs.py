"""tfmot's `QuantizeConfig` and quantizers as descriptions, and the rules that they stand for."""

import dataclasses
import glob
from collections.abc import Callable
from dataclasses import dataclass

import keras

from tfquant import registry
from tfquant.errors import TfquantError, warn
from tfquant.formats import Integer
from tfquant.loading.tfmot.ranges import FakeQuant, fixed_range
from tfquant.loading.types import Config
from tfquant.recipe import Rule

WEIGHT = {"format": "int8_narrow", "granularity": "channel", "zero_point": False, "update": "tracked"}
ACTIVATION = {"format": "uint8", "zero_point": True, "update": "tracked"}


class Quantizer:
    """Base of the quantizers. Only the built-in ones can be translated."""

    def get_config(self) -> Config:
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: Config) -> "Quantizer":
        return cls(**config)


@dataclass
class _Ranged(Quantizer):
    num_bits: int
    per_axis: bool
    symmetric: bool
    narrow_range: bool


class LastValueQuantizer(_Ranged):
    """For weights: the range is that of the current values."""


class MovingAverageQuantizer(_Ranged):
    """For activations: the range is a moving average over batches."""


class AllValuesQuantizer(_Ranged):
    """tfmot keeps the extremes of all batches. Here the range is tracked like any other, with a warning."""


@dataclass
class FixedQuantizer(Quantizer):
    """A range that does not move."""

    num_bits: int
    init_min: float
    init_max: float
    narrow_range: bool


class NoQuantizer(Quantizer):
    """Leaves the tensor in float."""


Known = _Ranged | FixedQuantizer


class QuantizeConfig:
    """Which of a layer's weights, activations and outputs get which quantizer.

    The `set_quantize_*` methods of a subclass are never called: tfquant substitutes the variables themselves.
    """

    def get_weights_and_quantizers(self, layer: keras.Layer) -> list[tuple[keras.Variable, Quantizer]]:
        return []

    def get_activations_and_quantizers(self, layer: keras.Layer) -> list[tuple[Callable, Quantizer]]:
        return []

    def get_output_quantizers(self, layer: keras.Layer) -> list[Quantizer]:
        return []

    def get_config(self) -> Config:
        return {}

    @classmethod
    def from_config(cls, config: Config) -> "QuantizeConfig":
        return cls(**config)


@dataclass
class Request:
    """What one config asks for its layer. None is float."""

    layer: keras.Layer
    weight: Known | None
    bias: Known | None
    output: Known | None
    rounds_logits: bool
    """Whether `output` is for the input of the layer's softmax, sigmoid or tanh."""

    def rules(self) -> list[Rule]:
        name = glob.escape(self.layer.name)
        roles: Config = {"activation": self._settings(self.output, "activation")}
        if registry.weights_of(self.layer):
            roles["weight"] = self._settings(self.weight, "weight")
            roles["bias"] = self._settings(self.bias, "bias") if self.bias else "int32" if self.weight else "float32"
        rules = [Rule(name=name, **roles)]
        if self.rounds_logits:
            rules.append(Rule(name=name, layer=("softmax", "sigmoid", "tanh"), activation=ACTIVATION, optional=True))
        return rules

    def _settings(self, quantizer: Known | None, role: str) -> str | Config:
        if quantizer is None:
            return "float32"
        if isinstance(quantizer, FixedQuantizer):
            return range_for(quantizer).settings(granularity="tensor")
        if not isinstance(quantizer, LastValueQuantizer if role != "activation" else MovingAverageQuantizer):
            follows = "a moving average over batches" if role == "activation" else "the current values"
            warn(f"Layer {self.layer.name!r}: in place of {type(quantizer).__name__}, the {role}'s range is {follows}.")
        is_signed = quantizer.symmetric or quantizer.narrow_range
        return {
            "format": Integer(quantizer.num_bits, bool(is_signed), bool(quantizer.narrow_range)).name,
            "zero_point": not quantizer.symmetric,
            "granularity": "channel" if quantizer.per_axis and role != "bias" else "tensor",
            "update": "tracked",
        }


def range_for(quantizer: FixedQuantizer) -> FakeQuant:
    """The range that tfmot's `FixedQuantizer` stands for."""
    if not quantizer.init_min < quantizer.init_max:
        raise TfquantError(f"{quantizer} has an empty range. Make init_min smaller than init_max.")
    return fixed_range(quantizer.init_min, quantizer.init_max, quantizer.num_bits, bool(quantizer.narrow_range))


def read_config(layer: keras.Layer, config: QuantizeConfig) -> Request:
    """Also registers the layer's class, if tfquant does not know it."""
    listed = config.get_weights_and_quantizers(layer)
    weights = {id(variable): chosen for variable, given in listed if (chosen := _checked(layer, given))}
    activations = [_checked(layer, quantizer) for _, quantizer in config.get_activations_and_quantizers(layer)]
    outputs = [_checked(layer, quantizer) for quantizer in config.get_output_quantizers(layer)]
    output = _only(layer, [quantizer for quantizer in (*activations, *outputs) if quantizer], "activations and outputs")
    bias = weights.pop(id(registry.bias_of(layer)), None)

    if registry.registered_class(layer) is None and (weights or output):
        own = {name: -1 if value.ndim > 1 else None for name, value in vars(layer).items() if id(value) in weights}
        registry.register(type(layer), registry.QuantizeConfig(weights=own))
    known = registry.weights_of(layer)
    if weights and weights.keys() != {id(weight.variable) for weight in known}:
        raise TfquantError(
            f"The QuantizeConfig of layer {layer.name!r} lists other weights than {[weight.name for weight in known]}. "
            "List those, or describe the layer's class with tfquant.register."
        )
    return Request(
        layer, _only(layer, list(weights.values()), "weights"), bias, output, any(activations) > any(outputs)
    )


def _checked(layer: keras.Layer, quantizer: Quantizer) -> Known | None:
    if isinstance(quantizer, NoQuantizer):
        return None
    if not isinstance(quantizer, Known) or callable(quantizer):
        raise TfquantError(
            f"Layer {layer.name!r} uses the quantizer {type(quantizer).__name__}, whose arithmetic is its own. "
            "Use those of tfquant.compat.tfmot.quantizers, or a format in a tfquant.Rule."
        )
    return quantizer


def _only(layer: keras.Layer, quantizers: list[Known], what: str) -> Known | None:
    if len({dataclasses.astuple(quantizer) for quantizer in quantizers}) > 1:
        raise TfquantError(f"Layer {layer.name!r} has different quantizers for its {what}. Give them all the same.")
    return quantizers[0] if quantizers else None

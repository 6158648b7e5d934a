"""What a layer class is, as far as quantization cares."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from tfquant import _internals
from tfquant.errors import TfquantError, check_choice

Axes = int | tuple[int, ...] | None


@dataclass(frozen=True, kw_only=True)
class QuantizeConfig:
    """How a layer class is quantized. It holds no bit widths: those come from the recipe.

    >>> register(MyProjection, QuantizeConfig(weights={"kernel": -1}, bias="bias", linear=True))

    Args:
        weights: The attribute of each weight to quantize, and its output-channel axis (None for one scale).
        bias: The attribute of the bias that is added to the product of the input and the only weight.
        linear: The output is exactly that product plus the bias, so a batch norm after it can be folded in.
        output: "own" if the output needs a range of its own; "same" if it only selects and moves input
            values; "shared" if it makes new values that must use the input's range; a pair such as (0, 1)
            if the range is fixed; "float" to leave the layer alone.
        inputs: How many of the leading input tensors are values to quantize. None is all of them.
        family: A word that rules can select by, such as "convolution".
        reason: Why the output is "float", for reports.
        training_only: The layer returns its input at inference, as an augmentation does.
    """

    weights: Mapping[str, Axes] = field(default_factory=dict)
    bias: str | None = None
    linear: bool = False
    output: str | tuple[float, float] = "own"
    inputs: int | None = None
    family: str | None = None
    reason: str = "it is registered as float"
    training_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.output, tuple):
            check_choice("output", self.output, ("own", "same", "shared", "float"))
        if not isinstance(self.weights, Mapping):
            raise TfquantError('weights maps attribute names to channel axes, such as {"kernel": -1}.')
        if (self.bias or self.linear) and len(self.weights) != 1:
            raise TfquantError("A config with `bias` or `linear` must list exactly one weight.")


class Weight(NamedTuple):
    """A variable to quantize."""

    name: str
    variable: keras.Variable
    axes: Axes


ConfigSource = QuantizeConfig | Callable[[Any], QuantizeConfig]
REGISTRY: dict[type, ConfigSource] = {}
UNEXPORTED: dict[str, ConfigSource] = {}
"""By name, the configs of the classes that Keras keeps private."""

_UNKNOWN = QuantizeConfig(output="float", reason="its class is unknown; describe it with tfquant.register")


def register(layer_class: type, config: ConfigSource) -> None:
    """Says how a layer class and its subclasses are quantized. `config` may be a function of the layer."""
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise TfquantError(f"register takes a Keras 3 layer class, not {layer_class!r}.")
    if not (isinstance(config, QuantizeConfig) or callable(config)):
        raise TfquantError(f"register takes a QuantizeConfig, or a function that returns one, not {config!r}.")
    REGISTRY[layer_class] = config


def registered_class(layer: keras.Layer) -> type | None:
    """The nearest class of the layer that has a config."""
    for cls in type(layer).__mro__:
        if cls in REGISTRY or (cls.__name__ in UNEXPORTED and cls.__module__.startswith("keras.")):
            return cls
    return None


def computes_as(layer: keras.Layer, cls: Any) -> bool:
    """Whether the layer is a `cls` whose arithmetic no subclass has changed."""
    return isinstance(layer, cls) and all(
        getattr(type(layer), method, None) is getattr(cls, method, None)
        for method in ("call", "convolution_op", "_merge_function", "_compute_attention")
    )


def config_for(layer: keras.Layer) -> QuantizeConfig:
    """The config of the nearest registered class."""
    cls = registered_class(layer)
    if cls is None:
        return _UNKNOWN
    if layer.quantization_mode:
        return QuantizeConfig(output="float", reason="it uses Keras's own quantization; start from plain weights")
    source = REGISTRY.get(cls) or UNEXPORTED[cls.__name__]
    config = source if isinstance(source, QuantizeConfig) else source(layer)
    if computes_as(layer, cls) or config.output == "float":
        return config
    # The subclass has the same weights, but nothing more is known about what it does with them.
    return dataclasses.replace(config, bias=None, linear=False, output="own", training_only=False)


def weights_of(layer: keras.Layer) -> list[Weight]:
    """The variables to quantize in a layer and in the known layers inside it, each once."""
    return list({id(weight.variable): weight for weight in _weights(layer, "")}.values())


def values_of(layer: keras.Layer) -> list[Any]:
    """What the layer computes with in place of each of its `weights_of`: that, plus any LoRA adapters."""
    merged = {
        id(_internals.before_lora(inner, name)): getattr(inner, name)
        for inner in with_lora(layer)
        for name in config_for(inner).weights
    }
    return [merged.get(id(weight.variable), weight.variable) for weight in weights_of(layer)]


def with_lora(layer: keras.Layer) -> list[keras.Layer]:
    """The layer and those inside it, as far as they have adapters."""
    return [inner for inner in _internals.all_layers(layer) if getattr(inner, "lora_enabled", False)]


def bias_of(layer: keras.Layer) -> keras.Variable | None:
    """The variable that the layer's config names as its bias, if it has one."""
    name = config_for(layer).bias
    return getattr(layer, name, None) if name else None


def _weights(layer: keras.Layer, prefix: str) -> Iterator[Weight]:
    for name, axes in config_for(layer).weights.items():
        variable = _internals.before_lora(layer, name)
        if not isinstance(variable, keras.Variable):
            raise TfquantError(f"Layer {layer.name!r} has no variable {name!r}. Correct its QuantizeConfig's weights.")
        yield Weight(prefix + name, variable, axes)
    for inner in _internals.sublayers(layer):
        if inner.built:
            yield from _weights(inner, f"{prefix}{inner.name}_")

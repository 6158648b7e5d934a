"""tfmot's quantization API on Keras 3: `from tfquant.compat import tfmot`. tfmot itself is not imported."""

import glob
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras

from tfquant import _internals
from tfquant.compat import tfmot_configs
from tfquant.compat.tfmot_configs import (
    ACTIVATION,
    WEIGHT,
    AllValuesQuantizer,
    FixedQuantizer,
    LastValueQuantizer,
    MovingAverageQuantizer,
    NoQuantizer,
    QuantizeConfig,
    Request,
    range_for,
    read_config,
)
from tfquant.compat.tfmot_interface import fix_input_output_range, remove_input_range
from tfquant.errors import TfquantError, warn
from tfquant.graph import quantizers_in, read_record
from tfquant.graph.graph import RENAMED
from tfquant.layers import QuantizeWrapper
from tfquant.loading import as_model
from tfquant.loading.types import Config, ModelLike, Objects
from tfquant.ptq import quantize
from tfquant.quiet import quiet
from tfquant.recipe import Recipe, Rule
from tfquant.tracing import Copier

__all__ = [
    "AllValuesQuantizer",
    "FixedQuantizer",
    "LastValueQuantizer",
    "MovingAverageQuantizer",
    "QuantizeConfig",
    "fix_input_output_range",
    "quantization",
    "quantize_annotate_layer",
    "quantize_annotate_model",
    "quantize_apply",
    "quantize_model",
    "quantize_scope",
    "quantizers",
    "remove_input_range",
]

# As in tfmot: ranges follow the extremes during training, and batch norms go on learning their statistics.
_BASE = Recipe([Rule(weight={"calibration": "minmax"}, activation={"calibration": "minmax"})], batch_norm="live")
_DEFAULTS: Config = {"weight": WEIGHT, "bias": "int32", "activation": ACTIVATION}


@keras.saving.register_keras_serializable("tfquant")
class QuantizeAnnotate(keras.Layer):
    """Runs `layer` as it is, and tells `quantize_apply` to quantize it."""

    def __init__(self, layer: keras.Layer, quantize_config: QuantizeConfig | None = None, **kwargs: Any) -> None:
        super().__init__(**{"name": f"annotate_{layer.name}", **kwargs, "autocast": False})
        self.layer, self.quantize_config = layer, quantize_config
        self.supports_masking = True
        _internals.pass_on_input_shape(layer, self)

    def build(self, input_shape: Any = None) -> None:
        """The call builds the inner layer."""

    def compute_output_spec(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        outputs = self.layer(*args, **kwargs)
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def call(self, inputs: Any, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        takes_training = "training" in inspect.signature(self.layer.call).parameters
        return self.layer(inputs, *args, **kwargs, **({"training": training} if takes_training else {}))

    def get_config(self) -> Config:
        inner = {key: keras.saving.serialize_keras_object(getattr(self, key)) for key in ("layer", "quantize_config")}
        return {**super().get_config(), **inner}

    @classmethod
    def from_config(cls, config: Config) -> "QuantizeAnnotate":
        layer, given = keras.layers.deserialize(config["layer"]), config["quantize_config"]
        return cls(**{**config, "layer": layer, "quantize_config": keras.saving.deserialize_keras_object(given)})


def quantize_model(to_quantize: ModelLike) -> keras.Model:
    """A copy with every layer quantized to 8 bits, for `fit`. Layers that are annotated keep their configs."""
    return _quantize(as_model(to_quantize), everything=True)


def quantize_annotate_layer(to_annotate: keras.Layer, quantize_config: QuantizeConfig | None = None) -> keras.Layer:
    """Marks a layer for `quantize_apply`: with 8 bits, or as `quantize_config` says."""
    if not isinstance(to_annotate, keras.Layer) or isinstance(to_annotate, keras.Model):
        raise TfquantError(f"quantize_annotate_layer takes a Keras 3 layer, not a {type(to_annotate).__name__}.")
    if not isinstance(quantize_config, QuantizeConfig | None):
        raise TfquantError("quantize_config must be an instance of a subclass of tfquant.compat.tfmot.QuantizeConfig.")
    return QuantizeAnnotate(to_annotate, quantize_config)


def quantize_annotate_model(to_annotate: ModelLike) -> keras.Model:
    """A model with the same weights, in which every layer is annotated."""
    return _map_layers(
        as_model(to_annotate), lambda layer: layer if isinstance(layer, QuantizeAnnotate) else QuantizeAnnotate(layer)
    )


def quantize_apply(model: keras.Model) -> keras.Model:
    """A copy with the annotated layers quantized, for `fit`."""
    return _quantize(as_model(model), everything=False)


def quantize_scope(*objects: Objects) -> keras.utils.CustomObjectScope:
    """A scope for custom classes. tfquant's own layers load without one."""
    return keras.saving.custom_object_scope({name: value for given in objects for name, value in given.items()})


@quiet()
def _quantize(model: keras.Model, *, everything: bool) -> keras.Model:
    configs: dict[keras.Layer, QuantizeConfig | None] = {}
    plain = []

    def unwrap(layer: keras.Layer) -> keras.Layer:
        if not isinstance(layer, QuantizeAnnotate):
            plain.append(layer)
            return layer
        configs[layer.layer] = layer.quantize_config
        return layer.layer

    if any(isinstance(layer, QuantizeAnnotate) for layer in _internals.all_layers(model)):
        _require_graph(model)
        model = _map_layers(Copier()(model), unwrap)
    if not (everything or configs):
        raise TfquantError("The model has no annotated layer. Use quantize_annotate_layer, or call quantize_model.")
    requests = [read_config(layer, config) for layer, config in configs.items() if config is not None]
    defaults = [layer for layer, config in configs.items() if config is None] + (plain if everything else [])

    rules = [Rule(**_DEFAULTS)] if everything or not plain else [Rule(layer="InputLayer", activation=ACTIVATION)]
    # A convolution, its batch norm and their ReLU round once. Whichever of them asks for that decides, so it goes last.
    rules += [rule for request in requests if not request.output for rule in request.rules()]
    if defaults and (requests or (plain and not everything)):
        names = [glob.escape(layer.name) for layer in defaults]
        weighted = [glob.escape(layer.name) for layer in defaults if not _is_norm(layer)]
        rules += [
            Rule(name=weighted, weight=WEIGHT, bias="int32", optional=True),
            Rule(name=names, activation=ACTIVATION),
        ]
    rules += [rule for request in requests if request.output for rule in request.rules()]
    quantized = quantize(model, recipe=_BASE.with_rules(*rules))
    for request in requests:
        _set_fixed_ranges(quantized, request)
    return quantized


def _is_norm(layer: keras.Layer) -> bool:
    """A rule for one of these would also select the kernel that it is folded into."""
    return isinstance(layer, keras.layers.BatchNormalization)


def _set_fixed_ranges(quantized: keras.Model, request: Request) -> None:
    name, origins = request.layer.name, read_record(quantized).origins
    names = {name, *(part for part, (origin, _) in origins.items() if origin == name)}
    outputs = [
        quantizer
        for quantizer in quantizers_in(quantized)
        if quantizer.has_range and any(names.intersection(sources) for sources in quantizer.sources)
    ]
    if request.output and not outputs:
        warn(f"The output quantizer of layer {name!r} is not used: that output has its input's grid, or a fixed one.")
    wrappers = [layer for layer in _internals.flat_layers(quantized) if isinstance(layer, QuantizeWrapper)]
    wrappers = [wrapper for wrapper in wrappers if wrapper.name.removesuffix(RENAMED) in names]
    for given, found in (
        (request.output, outputs),
        (request.weight, [quantizer for wrapper in wrappers for quantizer in wrapper.weight_quantizers]),
        (request.bias, [wrapper.bias_quantizer for wrapper in wrappers if wrapper.bias_quantizer]),
    ):
        if not isinstance(given, FixedQuantizer):
            continue
        for quantizer in found:
            range = range_for(given)
            quantizer.set_grid(range.scale.item(), range.zero_point.item())
            if quantizer.activation and range.zero_point.item() != range.format.min:
                raise TfquantError(f"The fixed range of layer {name!r} follows a ReLU. Give it init_min=0.")


def _map_layers(model: keras.Model, function: Callable[[keras.Layer], keras.Layer]) -> keras.Model:
    def visit(operation: keras.Operation) -> keras.Operation:
        if _internals.functional_of(operation) is not None:
            return _map_layers(operation, function)
        return function(operation) if isinstance(operation, keras.Layer) else operation

    _require_graph(model)
    return keras.models.clone_model(model, clone_function=visit)


def _require_graph(model: keras.Model) -> None:
    if _internals.functional_of(model) is None:
        raise TfquantError(
            "Annotations need a Functional model, or a Sequential one that is built. Give it an Input, "
            "or use tfquant.quantize with rules."
        )


quantizers = SimpleNamespace(
    **{
        cls.__name__: cls
        for cls in (LastValueQuantizer, MovingAverageQuantizer, AllValuesQuantizer, FixedQuantizer, NoQuantizer)
    },
    Quantizer=tfmot_configs.Quantizer,
)
quantization = SimpleNamespace(
    keras=SimpleNamespace(
        QuantizeConfig=QuantizeConfig,
        quantize_annotate_layer=quantize_annotate_layer,
        quantize_annotate_model=quantize_annotate_model,
        quantize_apply=quantize_apply,
        quantize_model=quantize_model,
        quantize_scope=quantize_scope,
        quantizers=quantizers,
        fix_input_output_range=fix_input_output_range,
        remove_input_range=remove_input_range,
    )
)

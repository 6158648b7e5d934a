"""tfmot's layers as float Keras 3 layers, with a mark wherever tfmot rounds."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError, warn
from tfquant.loading.keras2.layers import CONVERTERS, built_like
from tfquant.loading.tfmot.compression import COMPRESSION_CONVERTERS
from tfquant.loading.tfmot.ranges import FakeQuant, range_of
from tfquant.loading.types import Config, Context, Objects, OldLayer
from tfquant.registry import QuantizeConfig, register


class Mark(keras.layers.Identity):
    """Holds a quantizer's place. The rewrite passes fold and fuse nothing across it.

    `of` is the id of the tfmot layer whose output this is, if it is one. A `derived` mark is not tfmot's.
    """

    def __init__(self, range: FakeQuant, of: int | None = None, *, derived: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.range, self.of, self.derived = range, of, derived


# With no input to share with, it gets a range of its own; "own" would also draw a following ReLU before it.
register(Mark, QuantizeConfig(output="shared", inputs=0))


@dataclass(frozen=True, eq=False)
class WeightRanges:
    """Set on a converted layer as `tfmot_ranges`. By the weights' names in Keras 2."""

    layer: str
    ranges: dict[str, FakeQuant]


def tfmot_objects() -> Objects:
    """The classes that tfmot's files name. Importing tfmot would switch `tf.keras` to Keras 2 for good."""
    before = os.environ.get("TF_USE_LEGACY_KERAS")
    getattr(tf.keras, "version", None)  # settles which Keras it is
    try:
        import tensorflow_model_optimization as tfmot
    finally:
        os.environ.pop("TF_USE_LEGACY_KERAS", None)
        os.environ.update({} if before is None else {"TF_USE_LEGACY_KERAS": before})
    scopes = (
        tfmot.quantization.keras.quantize_scope(),
        tfmot.sparsity.keras.prune_scope(),
        tfmot.clustering.keras.cluster_scope(),
    )
    classes = {name: cls for scope in scopes for objects in scope.custom_objects for name, cls in objects.items()}
    schedules = tfmot.sparsity.keras.ConstantSparsity, tfmot.sparsity.keras.PolynomialDecay
    classes |= {cls.__name__: cls for cls in (*schedules, *classes["ClusterWeights"].__subclasses__())}
    return {**classes, "QuantizeWrapperV2": _internals.loadable_tfmot_wrapper(classes["QuantizeWrapperV2"])}


def _quantize_layer(old: OldLayer, conversion: Context) -> Callable:
    range = range_of(old.quantizer, getattr(old, "quantizer_vars", None), old.name)
    return Mark(range, id(old), name=conversion.name(old.name)) if range else lambda inputs, **_: inputs


def _annotation(old: OldLayer, conversion: Context) -> Callable:
    warn(f"Layer {old.layer.name!r} was annotated for tfmot but never quantized, so it opens as a float layer.")
    return lambda inputs, **kwargs: conversion.layer(old.layer, inputs)(inputs, **kwargs)


def _wrapper(old: OldLayer, conversion: Context) -> Callable:
    inner, name = old.layer, conversion.name(old.layer.name)
    weights, activations, output = _internals.tfmot_quantizers(old)
    if len(activations) > 1:
        raise TfquantError(f"Layer {inner.name!r} has several quantized activations. Quantize the float model instead.")
    found = {_short_name(variable): range_of(rounder, held, inner.name) for variable, rounder, held in weights}
    ranges = {key: range for key, range in found.items() if range}
    function, quantizer, *sides = activations[0] if activations else [None] * 4
    kind = getattr(function, "__name__", "linear")  # tfmot's NoOpActivation has no name
    before, after = (range_of(quantizer, variables, inner.name) for variables in sides)
    ends = list(filter(None, [after, output and range_of(output[0], output[1], inner.name)]))
    steps: list = []

    def build(inputs: Any) -> None:
        twin = inner
        if weights or activations:
            changes = {"activation": "linear" if before else kind} if activations else {}
            twin = _float_twin(old, inputs, changes, [variable for variable, *_ in weights], ranges)
        layer: keras.Layer = conversion.layer(twin, inputs)
        steps.append(layer)
        if ranges:
            layer.tfmot_ranges = WeightRanges(name, ranges)
        if before:
            options = {"name": f"{name}_{kind}", "activity_regularizer": layer.activity_regularizer}
            steps.extend([Mark(before, name=f"{name}_pre_range"), keras.layers.Activation(kind, **options)])
            layer.activity_regularizer = None
        for index, range in enumerate(ends, 1):
            steps.append(Mark(range, id(old) if index == len(ends) else None, name=f"{name}_range_{index}"))

    def apply(inputs: Any, **kwargs: Any) -> Any:
        if not steps:  # the twin can be built only now that its input is known
            build(inputs)
        outputs = steps[0](inputs, **kwargs)
        for step in steps[1:]:
            outputs = step(outputs)
        return outputs

    return apply


def _float_twin(
    wrapper: OldLayer, inputs: Any, changes: Config, rounded: list[tf.Variable], ranges: dict[str, FakeQuant]
) -> OldLayer:
    """The wrapped layer as it was: tfmot replaces its weights and its activation with rounded ones."""
    inner = wrapper.layer
    twin = built_like(inner, inputs, **changes)
    values = {_short_name(variable): variable.numpy() for variable in [*inner.weights, *rounded]}
    if len(values) != len(twin.weights):
        raise ValueError("its weights do not have distinct names")
    values |= {name: range.off_ties(values[name]) for name, range in ranges.items()}
    twin.set_weights([values[_short_name(variable)] for variable in twin.weights])
    return twin


def _short_name(variable: tf.Variable) -> str:
    return variable.name.rpartition("/")[2].partition(":")[0]


TFMOT_CONVERTERS = {
    **COMPRESSION_CONVERTERS,
    "QuantizeAnnotate": _annotation,
    "QuantizeLayer": _quantize_layer,
    "QuantizeWrapper": _wrapper,
    "QuantizeWrapperV2": _wrapper,
}
CONVERTERS.update(TFMOT_CONVERTERS)

"""Custom layers and subclassed models of Keras 2: given as a Keras 3 class, or traced from their `tf_keras` class."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from tfquant.errors import TfquantError, summary, warn
from tfquant.loading.types import OldLayer, OldModel


def stand_in(keras3_class: type[keras.Layer]) -> type:
    """A `tf_keras` layer class that computes with a Keras 3 layer, and lets `tf_keras` load that layer's weights."""
    import tf_keras

    def expose(layer: keras.Layer, holder: OldLayer) -> OldLayer:
        # An .h5 file finds weights by their order, the other formats by attribute names.
        def counterpart(value: keras.Variable | keras.Layer) -> object:
            return value.value if isinstance(value, keras.Variable) else expose(value, tf_keras.layers.Layer())

        for name, value in vars(layer).items():
            parts = keras.tree.flatten(value)
            stateful = parts and all(isinstance(part, keras.Variable | keras.Layer) for part in parts)
            if stateful and not (name.startswith("_") and keras.tree.is_nested(value)):  # those are Keras's own lists
                mirrored = [counterpart(part) for part in parts]
                if isinstance(value, dict):
                    mirrored = dict(zip(sorted(value), mirrored, strict=True))  # type: ignore[assignment]
                setattr(holder, name.lstrip("_"), mirrored if keras.tree.is_nested(value) else mirrored[0])
        return holder

    class StandIn(tf_keras.layers.Layer):
        def __init__(self, **config: Any) -> None:
            shape = {"batch_input_shape": config.pop("batch_input_shape")} if "batch_input_shape" in config else {}
            super().__init__(name=config.get("name"), trainable=config.get("trainable", True), autocast=False, **shape)
            config["name"] = self.name.replace("/", "_")
            if isinstance(config.get("dtype"), dict):
                config["dtype"] = config["dtype"]["config"]["name"]
            # Built as trainable, because freezing would change the order of its weights.
            layer = keras3_class.from_config({**config, "trainable": True})
            self.keras3_layer = lambda: layer  # out of the reach of tf_keras's attribute tracking
            self.supports_masking = layer.supports_masking

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            layer = self.keras3_layer()
            if not hasattr(self, "exposed"):
                symbolic = tf.nest.map_structure(_keras3_tensor, (args, kwargs))
                with tf.init_scope():
                    layer(*symbolic[0], **symbolic[1])
                self.exposed = expose(layer, self) is self
            return super().__call__(*args, **kwargs)

        def call(self, inputs: Any, *args: Any, mask: Any = None, training: bool = False, **kwargs: Any) -> Any:
            layer = self.keras3_layer()
            if mask is not None and "mask" in inspect.signature(layer.call).parameters:
                kwargs["mask"] = mask
            return layer(inputs, *args, **kwargs)

    StandIn.__name__ = keras3_class.__name__  # .keras files name a layer's weights after its class
    return StandIn


def _keras3_tensor(value: Any) -> Any:
    is_tensor = isinstance(getattr(value, "shape", None), tf.TensorShape)
    return keras.KerasTensor(tuple(value.shape), value.dtype.name) if is_tensor else value


def trace(old: OldLayer, specs: Any) -> OldModel:
    """The `tf_keras` Functional model of what a custom layer or subclassed model does to inputs like `specs`."""
    import tf_keras

    kind = type(old).__name__
    way_out = (
        f"Write {kind} for Keras 3, with the same arguments and attribute names, "
        f"and load the saved model with custom_objects={{{kind!r}: {kind}}}."
    )
    inner = {
        id(weight) for part in old.submodules if isinstance(part, tf_keras.layers.Layer) for weight in part.weights
    }
    if any(id(weight) not in inner for weight in old.weights):
        raise TfquantError(f"{old.name!r} is a tf_keras class with weights of its own. {way_out}")
    inputs = tf.nest.map_structure(lambda spec: tf_keras.Input(batch_shape=spec.shape, dtype=spec.dtype), specs)
    try:
        traced = tf_keras.Model(inputs, old.call(inputs), name=old.name)
    except Exception as error:
        raise TfquantError(f"{old.name!r} cannot be traced: {summary(error)}. {way_out}") from error
    if {id(weight) for weight in old.weights} - {id(weight) for weight in traced.weights}:
        raise TfquantError(f"{old.name!r} has weights that it does not use through a layer's call. {way_out}")
    warn(
        f"{old.name!r} ({kind}) was rebuilt from the layers and operations that it calls at inference. "
        "Anything else that its class does, in training or with masks, is not kept."
    )
    return traced


def input_specs(model: OldModel) -> Any:
    """What a model without a graph was first called on or built for."""
    if signature := model.save_spec():
        return signature[0][0]
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape and all(size is None or isinstance(size, int) for size in shape):
        return tf.TensorSpec([None, *shape[1:]])
    raise TfquantError(f"The inputs of Keras 2 model {model.name!r} are unknown. Call it on a batch first.")

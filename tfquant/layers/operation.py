"""Bare `keras.ops` calls and operators as a layer, since `.h5` files can hold nothing else."""

import json
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.layers.arguments import decode, encode
from tfquant.layers.base import StoredLayer, serializable
from tfquant.layers.migration import migrate_operation
from tfquant.registry import OWN, SAME, QuantizeConfig, register

_CONFIGS = {
    "Add Subtract Mean Sum Negative Abs Absolute Clip Square Resize AveragePool LeakyRelu HardSigmoid HardSilu "
    "Gelu Elu Selu Softplus Softsign Mish ReLU Divide TrueDivide": OWN,
    "Multiply": QuantizeConfig(family="multiply"),
    "Matmul Dot Einsum Tensordot": QuantizeConfig(family="matmul"),
    "GetItem Reshape Transpose Swapaxes Moveaxis ExpandDims Squeeze Ravel Flip Roll Tile Repeat BroadcastTo Slice "
    "Split Unstack Take TakeAlongAxis Max Min Amax Amin MaxPool Copy StopGradient": QuantizeConfig(
        output="same", inputs=1
    ),
    "Concatenate Stack Hstack Vstack Maximum Minimum Pad": SAME,
}
OPERATIONS = {kind: config for kinds, config in _CONFIGS.items() for kind in kinds.split()}


@serializable
class Operation(StoredLayer):
    """One `keras.ops` call. It is called with the list of its tensors; `spec` holds the rest, as JSON."""

    def __init__(self, spec: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.spec = spec
        self.kind, config, _, _ = json.loads(spec)
        if self.kind not in _internals.operation_classes():
            raise TfquantError(f"{self.kind!r} is not a Keras operation. The model file is damaged; save it again.")
        self.operation = _internals.operation_classes()[self.kind](**decode(config, []))

    @classmethod
    def lift(cls, operation: keras.Operation, args: tuple, kwargs: dict) -> tuple["Operation", list[keras.KerasTensor]]:
        """The layer for one call of `operation`, and the tensors to call it with."""
        tensors: list[keras.KerasTensor] = []
        config = {key: value for key, value in operation.get_config().items() if key != "name"}
        parts = [encode(part, tensors) for part in (config, list(args), kwargs)]
        return cls(json.dumps([type(operation).__name__, *parts]), name=operation.name), tensors

    def arguments(self, tensors: Sequence[object]) -> tuple[list, dict]:
        _, _, args, kwargs = json.loads(self.spec)
        return decode(args, tensors), decode(kwargs, tensors)

    @property
    def constants(self) -> list[np.ndarray]:
        """The numbers and arrays that it is called with."""
        arguments = keras.tree.flatten(self.arguments([None] * self.spec.count('"tensor"')))
        return [np.asarray(x, float) for x in arguments if isinstance(x, int | float | np.ndarray)]

    def call(self, tensors: list[tf.Tensor]) -> tf.Tensor | list[tf.Tensor]:
        args, kwargs = self.arguments(tensors)
        return self.operation(*args, **kwargs)

    def compute_output_spec(self, tensors: list[keras.KerasTensor]) -> keras.KerasTensor | list[keras.KerasTensor]:
        args, kwargs = self.arguments(tensors)
        outputs = self.operation.compute_output_spec(*args, **kwargs)
        # Keras takes a product with a constant tensor for sparse.
        return keras.tree.map_structure(lambda y: keras.KerasTensor(y.shape, y.dtype), outputs)

    def compute_mask(self, inputs: object, previous_mask: object) -> None:
        """Operations drop masks, and say nothing about it."""

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "spec": self.spec}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Operation":
        return super().from_config(migrate_operation(config))


def _config(layer: Operation) -> QuantizeConfig:
    config = OPERATIONS.get(layer.kind)
    if config is None:
        return QuantizeConfig(output="float", reason=f"no runtime has an integer {layer.kind}")
    if layer.kind in ("Divide", "TrueDivide") and layer.arguments([None, None])[0][-1] is None:
        return QuantizeConfig(output="float", reason="a divisor may round to zero")
    # A constant that is not zero may lie between the input's grid values.
    if config is SAME and any(map(np.any, layer.constants)):
        return OWN
    return config


register(Operation, _config)

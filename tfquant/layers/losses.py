"""The layer that keeps a block's `add_loss` in the flat model."""

from typing import Any

import keras
import tensorflow as tf

from tfquant.layers.base import StoredLayer, serializable
from tfquant.registry import QuantizeConfig, register


@serializable
class AddLoss(StoredLayer):
    """Returns its first argument, and adds the others to the loss. Analysis and exported files leave it out.

    `when` is "always", "training" or "never". With "never" it only keeps the others in the model.
    """

    def __init__(self, when: str = "always", **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.when = when

    def call(self, x: tf.Tensor, *terms: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        if self.when == "always" or (training and self.when == "training"):
            for term in terms:
                self.add_loss(term)
        return x

    def compute_output_spec(self, x: keras.KerasTensor, *_: object, **__: object) -> keras.KerasTensor:
        return keras.KerasTensor(x.shape, x.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "when": self.when}


register(AddLoss, QuantizeConfig(output="same", inputs=1))

"""What tfquant's layers share: a format version in their config, and their need of TensorFlow."""

from typing import Any

import keras

from tfquant.errors import TfquantError
from tfquant.recipe import check_version

FORMAT_VERSION = 3

serializable = keras.saving.register_keras_serializable("tfquant")


def check_backend() -> None:
    """Raises unless Keras runs on TensorFlow."""
    if (backend := keras.config.backend()) != "tensorflow":
        raise TfquantError(
            f"Keras runs on {backend}, and tfquant needs TensorFlow. Save the model as a .keras file, and open that "
            "in a program that starts with the environment variable KERAS_BACKEND=tensorflow."
        )


class StoredLayer(keras.Layer):
    """A layer that `.keras` and `.h5` files hold.

    `record` is JSON text about the whole model (graph/record.py), which a Functional model has no place for.
    """

    def __init__(self, *, record: str | None = None, **kwargs: Any) -> None:
        check_backend()
        super().__init__(**kwargs)
        self.record = record
        self.supports_masking = True

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "format_version": FORMAT_VERSION}
        return {**config, "record": self.record} if self.record else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        check_version(config.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, "The model")
        return cls(**config)

"""The class of a quantized model."""

import json
from collections.abc import MutableMapping
from typing import Any, TypeVar

import keras
import numpy as np

from tfquant import _internals
from tfquant.files import PathLike
from tfquant.layers.base import serializable
from tfquant.model.checkpoints import LAYOUT, adopt_modes, all_or_nothing, check_layout, layout_in_h5, layout_of
from tfquant.model.fitting import Fitting

Class = TypeVar("Class", bound=type)


def stored_model(cls: Class) -> Class:
    """Registers a model class. An `.h5` file names its model without the package, so that name is registered too."""
    keras.saving.get_custom_objects()[cls.__name__] = cls
    return serializable(cls)


@stored_model
class QuantizedModel(Fitting, _internals.Functional):
    """A Functional model whose checkpoints say how it was quantized."""

    def __init__(self, *args: Any, layout: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loaded_layout: str | None = None

    def load_weights(self, filepath: PathLike, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """As in Keras. If the checkpoint's model was quantized otherwise, the error says how, and nothing changes."""
        if skip_mismatch or kwargs:  # The caller expects the two to differ.
            super().load_weights(filepath, skip_mismatch, **kwargs)
            return
        self._loaded_layout = None
        with all_or_nothing(self):
            try:
                super().load_weights(filepath)
            except ValueError as error:
                check_layout(self, self._loaded_layout or layout_in_h5(filepath), filepath, error)
                raise
            stored = self._loaded_layout or layout_in_h5(filepath)
            check_layout(self, stored, filepath)
        if stored:
            adopt_modes(self, stored)
        self.train_function = self.test_function = self.predict_function = None

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        store[LAYOUT] = np.frombuffer(json.dumps(layout_of(self)).encode(), np.uint8)

    def load_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        self._loaded_layout = bytes(np.asarray(store[LAYOUT])).decode() if LAYOUT in store else None

    def get_config(self) -> dict[str, Any]:
        """Holds the layout too, since an `.h5` model file has no other place for it."""
        return {**super().get_config(), LAYOUT: json.dumps(layout_of(self))}

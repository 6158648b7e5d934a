"""Names for what the loaders pass around. `tf_keras` is slow to import, so its classes are only named."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    import keras
    import tf_keras

    from tfquant.files import PathLike

OldLayer: TypeAlias = "tf_keras.layers.Layer"
OldModel: TypeAlias = "tf_keras.Model"
ModelLike: TypeAlias = "keras.Model | PathLike | tf_keras.Model"
Config = dict[str, Any]
Objects = dict[str, Any]
"""Custom classes and functions, by name."""


class Context(Protocol):
    """What a layer's converter may ask of the conversion of the whole model."""

    objects: Objects
    remarks: set[str]

    def name(self, old: str) -> str: ...
    def layer(self, old: OldLayer, specs: Any = None) -> Callable: ...
    def with_weights(self, old: OldLayer, new: "keras.Layer") -> "keras.Layer": ...
    def pass_masks_through(self, new: "keras.Layer") -> None: ...

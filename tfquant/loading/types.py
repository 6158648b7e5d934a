"""Names for what the loaders pass around. `tf_keras` is slow to import, so its classes are only named."""

from typing import TYPE_CHECKING, Any, TypeAlias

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

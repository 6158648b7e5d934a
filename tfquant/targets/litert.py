"""LiteRT, on phones and other CPUs."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras

from tfquant.exporting.job import Artifact
from tfquant.exporting.tflite import write_tflite
from tfquant.graph.target import Target
from tfquant.recipe.presets import PRESETS
from tfquant.registry import config_for


class LiteRT(Target):
    """It takes the TFLite file as it is lowered."""

    name = "litert"
    preset: ClassVar[Mapping[str, Any]] = PRESETS["w8a8"]
    writes_for_others = True

    def packs(self, layer: keras.Layer) -> bool:
        return config_for(layer).family in ("dense", "convolution") and "Transpose" not in type(layer).__name__

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".tflite": write_tflite}

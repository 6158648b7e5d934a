"""LiteRT, on phones and other CPUs."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from tfquant.exporting.job import Artifact
from tfquant.exporting.tflite import write_tflite
from tfquant.graph.target import Target
from tfquant.recipe.presets import PRESETS


class LiteRT(Target):
    """It takes the TFLite file as it is lowered."""

    name = "litert"
    preset: ClassVar[Mapping[str, Any]] = PRESETS["w8a8"]
    writes_for_others = True

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".tflite": write_tflite}

"""Microcontrollers: TFLite Micro on their CPU, and Arm's Ethos-U beside it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import keras

from tfquant.exporting.job import Artifact, Options
from tfquant.exporting.source import Source
from tfquant.graph.target import Target


class TFLiteMicro(Target):
    """Integers everywhere, static shapes and no loops."""

    name = "tflite-micro"
    preset: ClassVar[Mapping[str, Any]] = {"rules": [{"weight": "int8_narrow", "bias": "int32", "activation": "uint8"}]}
    cell_format = "int16"
    has_float = False
    has_dynamic_scales = False
    batch_size = 1
    has_static_shapes = True
    has_arena = True

    def packs(self, layer: keras.Layer) -> bool:
        is_plain = type(layer) in (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D)
        return is_plain and getattr(layer, "groups", 1) == 1

    @property
    def writers(self) -> Mapping[str, Callable[..., Artifact]]:
        return {".tflite": self._write_tflite, ".h": self._write_header}

    def complete(self, options: Options) -> Options:
        return options

    # LiteRT's schema is imported only when a file is wanted.
    def _write_tflite(self, source: Source, options: Options) -> Artifact:
        from tfquant.targets.micro.writer import write_file

        return write_file(source, self.complete(options), as_header=False)

    def _write_header(self, source: Source, options: Options) -> Artifact:
        from tfquant.targets.micro.writer import write_file

        return write_file(source, self.complete(options), as_header=True)


class EthosU(TFLiteMicro):
    """The same file, compiled by Vela."""

    name = "ethos-u"
    accelerators = (
        *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
        *(f"ethos-u65-{macs}" for macs in (256, 512)),
        *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
    )

    def packs(self, layer: keras.Layer) -> bool:
        """In effect."""
        return True

    def complete(self, options: Options) -> Options:
        """Vela takes no packed weights. It compresses them itself."""
        return replace(options, pack=False, accelerator=options.accelerator or "ethos-u55-128")

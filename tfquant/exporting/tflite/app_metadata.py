"""TFLite metadata: what tells Android's and MediaPipe's loaders how to feed a file, and what its outputs mean.

Each table is written by the numbers of its fields in metadata_schema.fbs of the TensorFlow Lite Support library.
"""

import io
import zipfile
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import flatbuffers
import numpy as np

from tfquant.exporting.job import Options
from tfquant.exporting.pixels import is_image
from tfquant.exporting.source import Source

NAME = "TFLITE_METADATA"

_Table: TypeAlias = dict[int, "int | str | np.ndarray | _Table | list[_Table]"]
"""By field number. An `int` is an enum, or the type of the union in the next field."""

_FEATURES, _IMAGE = 1, 2
_NORMALIZATION = 1
_AXIS_LABELS = 2
_COLOR_SPACES = {3: 1, 1: 2}
"""By the number of channels: RGB and grayscale."""


def describe(source: Source, options: Options) -> bytes:
    """The buffer that a file holds under `NAME`."""
    ports = zip(source.input_names, source.graph.flat_inputs, strict=True)
    inputs = [_image(name, x.shape[-1], options) if is_image(x) else _features(name) for name, x in ports]
    outputs = list(map(_features, source.output_names))
    for name, file in _file_names(options.labels).items():
        outputs[source.output_names.index(name)][6] = [{0: file, 2: _AXIS_LABELS}]
    builder = flatbuffers.Builder()
    model: _Table = {0: source.graph.name, 3: [{2: inputs, 3: outputs}], 7: "1.0.0"}
    builder.Finish(_add_table(builder, model), b"M001")
    return bytes(builder.Output())


def with_label_files(content: bytes, labels: Mapping[str, Sequence[str]]) -> bytes:
    """The loaders read a ZIP archive at the file's end, and cannot inflate it."""
    file = io.BytesIO(content)
    file.seek(0, io.SEEK_END)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_STORED) as archive:
        for output, name in _file_names(labels).items():
            archive.writestr(zipfile.ZipInfo(name), "\n".join(labels[output]) + "\n")
    return file.getvalue()


def _file_names(labels: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {output: f"labels{index or ''}.txt" for index, output in enumerate(labels)}


def _features(name: str) -> _Table:
    return {0: name, 3: {0: _FEATURES, 1: {}}}


def _image(name: str, channels: int, options: Options) -> _Table:
    normalization: _Table = {0: np.array(options.mean or [0], np.float32), 1: np.array(options.std or [1], np.float32)}
    if len(options.mean) > 1 or len(options.std) > 1:  # The loaders want as many of one as of the other.
        normalization = {field: np.resize(np.asarray(x), channels) for field, x in normalization.items()}
    return {0: name, 3: {0: _IMAGE, 1: {0: _COLOR_SPACES[channels]}}, 4: [{0: _NORMALIZATION, 1: normalization}]}


def _add_table(builder: flatbuffers.Builder, table: _Table) -> int:
    offsets = {field: _add(builder, value) for field, value in table.items() if not isinstance(value, int)}
    builder.StartObject(max(table, default=-1) + 1)
    for field, value in table.items():
        if isinstance(value, int):
            builder.PrependUint8Slot(field, value, 0)
        else:
            builder.PrependUOffsetTRelativeSlot(field, offsets[field], 0)
    return builder.EndObject()


def _add(builder: flatbuffers.Builder, value: str | np.ndarray | _Table | list[_Table]) -> int:
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, np.ndarray):
        return builder.CreateNumpyVector(value)
    if isinstance(value, dict):
        return _add_table(builder, value)
    offsets = [_add_table(builder, table) for table in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()

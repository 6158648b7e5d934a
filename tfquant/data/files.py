"""Data in files: `.npy`, `.npz`, tables and folders of images."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from tfquant.data.arrays import Arrays, read_array_labels
from tfquant.data.conforming import named_inputs
from tfquant.data.images import Images
from tfquant.data.sources import Data, Nested
from tfquant.data.tables import TABLE_SUFFIXES, Table, TableOptions, read_table_labels
from tfquant.errors import TfquantError
from tfquant.files import PathLike, as_path


def read_data(
    path: PathLike,
    inputs: Nested[keras.KerasTensor],
    *,
    key: str | None = None,
    scale: float = 1.0,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
    table: TableOptions | None = None,
) -> Data:
    """A stream of data for the symbolic `inputs`. Values become `(x * scale - mean) / std`."""
    path, table = _existing(path), table or TableOptions()
    if not np.all(std):
        raise TfquantError("std holds a zero. Give a deviation above zero for each channel.")

    def normalize(x: np.ndarray) -> np.ndarray:
        if (scale, *mean, *std) == (1, 0, 1):
            return x
        if {len(mean), len(std)} - {1, x.shape[-1]}:
            raise TfquantError(f"mean and std need one value, or one for each of the {x.shape[-1]} channels.")
        return (x.astype(np.float32) * np.float32(scale) - np.array(mean, np.float32)) / np.array(std, np.float32)

    if _is_table(path):
        return Table(path, named_inputs(inputs), table, normalize)
    if table != TableOptions():
        raise TfquantError(f"{path} is no .csv or .tsv file. Leave out the flags for tables.")
    if path.is_dir():
        return Images(path, keras.tree.flatten(inputs), normalize)
    return Arrays(path, named_inputs(inputs), key, normalize)


def read_labels(path: PathLike) -> np.ndarray:
    """A file that holds only labels, or has them under their usual name."""
    path = _existing(path)
    return read_table_labels(path) if _is_table(path) else read_array_labels(path)


def _existing(path: PathLike) -> Path:
    path = as_path(path)
    if not path.exists():
        raise TfquantError(f"There is no data file {path}. Check the path.")
    return path


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()

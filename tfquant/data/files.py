"""Data in files: `.npy`, `.npz`, tables and folders of images."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import numpy as np

from tfquant.data.images import Images
from tfquant.data.sources import Data, Nested
from tfquant.data.tables import TABLE_SUFFIXES, read_table
from tfquant.errors import TfquantError, summary
from tfquant.files import PathLike, as_path

_INPUT_KEYS = ("x", "calibration", "images", "inputs", "data", "x_train", "x_test", "arr_0")
_LABEL_KEYS = {"x": "y", "x_train": "y_train", "x_test": "y_test"}


def read_data(
    path: PathLike,
    inputs: Nested[keras.KerasTensor],
    names: Sequence[str],
    *,
    key: str | None = None,
    scale: float = 1.0,
    mean: Sequence[float] = (0.0,),
    std: Sequence[float] = (1.0,),
) -> Data:
    """Data for the symbolic `inputs`, which are called `names`. Values become `(x * scale - mean) / std`.

    An archive gives its arrays by the inputs' names; for a single input `key`, its only array, or "x".
    """
    path, specs = as_path(path), keras.tree.flatten(inputs)
    if not np.all(std):
        raise TfquantError("std holds a zero. Give a deviation above zero for each channel.")

    def normalize(x: np.ndarray) -> np.ndarray:
        if (scale, *mean, *std) == (1, 0, 1):
            return x
        if {len(mean), len(std)} - {1, x.shape[-1]}:
            raise TfquantError(f"mean and std need one value, or one for each of the {x.shape[-1]} channels.")
        return (x.astype(np.float32) * np.float32(scale) - np.array(mean, np.float32)) / np.array(std, np.float32)

    if path.is_dir():
        return Images(path, specs, normalize)
    try:
        if path.suffix.lower() in TABLE_SUFFIXES:
            arrays, labels = read_table(path).for_inputs(dict(zip(names, specs, strict=False)))
            return (keras.tree.map_structure(normalize, arrays), labels) if specs else arrays
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return normalize(content)
        with content:
            if key is None and set(names) <= set(content):
                return {name: normalize(content[name]) for name in names}, _labels(content, "x")
            key = _input_key(path, list(content), names, key)
            return normalize(content[key]), _labels(content, key)
    except FileNotFoundError as error:
        raise TfquantError(f"There is no data file {path}. Check the path.") from error
    except TfquantError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array, and pickles are never loaded" if pickled else summary(error)
        raise TfquantError(f"Cannot read {path}: {cause}. Give a .csv, .tsv, .npy or .npz file of numbers.") from error


def _input_key(path: Path, keys: list[str], names: Sequence[str], key: str | None) -> str:
    if len(names) > 1:
        raise TfquantError(f"{path} holds {keys}, but the model takes {list(names)}. Name the arrays as the inputs.")
    choices = [key] if key else keys if len(keys) == 1 else [name for name in _INPUT_KEYS if name in keys]
    if len(choices) != 1 or choices[0] not in keys:
        raise TfquantError(f"{path} holds {keys}. Choose one with --key, or name it {names[0]!r}.")
    return choices[0]


def _labels(archive: Mapping[str, np.ndarray], key: str) -> np.ndarray | None:
    choices = [_LABEL_KEYS.get(key, ""), *(["labels"] if key in _INPUT_KEYS else [])]
    return next((archive[name] for name in choices if name in archive), None)

"""`.npy` and `.npz` files as data, read in chunks."""

import contextlib
import math
import shutil
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfquant.data.columns import Inputs
from tfquant.data.conforming import shaped
from tfquant.data.sources import Chunks
from tfquant.errors import TfquantError, summary
from tfquant.files import scratch_folder

_INPUT_KEYS = ("x", "calibration", "images", "inputs", "data", "x_train", "x_test", "arr_0")
_LABEL_KEYS = {"x": "y", "x_train": "y_train", "x_test": "y_test"}
# A few megabytes.
_VALUES_PER_CHUNK = 2**20


@dataclass(frozen=True)
class Arrays(Chunks):
    """Yields the inputs by name, and any labels.

    An archive gives its arrays by the inputs' names; for a single input `key`, its only array, or "x".
    """

    path: Path
    inputs: Inputs
    key: str | None
    normalize: Callable[[np.ndarray], np.ndarray]

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray | None]]:
        with scratch_folder() as folder:
            files, labels = self._unpacked(folder)
            shapes = {name: self._mapped(name, file).shape for name, file in files.items()}
            count = max(shape[0] for shape in shapes.values())
            values_per_row = sum(math.prod(shape[1:]) for shape in shapes.values())
            size = max(_VALUES_PER_CHUNK // max(values_per_row, 1), 1)
            if labels is not None and labels.shape[:1] != (count,):
                labels = None
            for start in range(0, count, size):
                rows = slice(start, start + size)
                # Each chunk is mapped afresh, since the pages of a map stay in memory for as long as it is open.
                chunk = {name: np.array(self._mapped(name, file)[rows]) for name, file in files.items()}
                yield {name: self.normalize(x) for name, x in chunk.items()}, None if labels is None else labels[rows]

    def _mapped(self, name: str, file: Path) -> np.ndarray:
        with _reading(self.path):
            return shaped(np.load(file, mmap_mode="r", allow_pickle=False), self.inputs[name].shape, name)

    def _unpacked(self, folder: Path) -> tuple[dict[str, Path], np.ndarray | None]:
        """The `.npy` file of each input, and the labels."""
        names = list(self.inputs)
        if not zipfile.is_zipfile(self.path):
            if len(names) > 1:
                raise TfquantError(f"The model has the inputs {names}, but the data has 1. Give a .npz file of each.")
            return {names[0]: self.path}, None
        with _reading(self.path), np.load(self.path, allow_pickle=False) as archive:
            is_named_alike = self.key is None and set(names) <= set(archive)
            keys = names if is_named_alike else [_input_key(self.path, list(archive), names, self.key)]
            files = {name: folder / f"{index}.npy" for index, name in enumerate(names)}
            for key, file in zip(keys, files.values(), strict=True):
                with archive.zip.open(f"{key}.npy") as member, file.open("wb") as copy:
                    shutil.copyfileobj(member, copy)
            return files, _labels(archive, "x" if is_named_alike else keys[0])


def read_array_labels(path: Path) -> np.ndarray:
    """A `.npy` file's array, or an archive's labels."""
    with _reading(path):
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        with content:
            labels = _labels(content, "x")
            return content[_input_key(path, list(content), ["y"], None)] if labels is None else labels


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except TfquantError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        is_pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = "it is not a plain array, and pickles are never loaded" if is_pickled else summary(error)
        raise TfquantError(f"Cannot read {path}: {cause}. Give a .csv, .tsv, .npy or .npz file of numbers.") from error


def _input_key(path: Path, keys: list[str], names: list[str], key: str | None) -> str:
    if len(names) > 1:
        raise TfquantError(f"{path} holds {keys}, but the model takes {names}. Name the arrays as the inputs.")
    usual = keys if len(keys) == 1 else [name for name in _INPUT_KEYS if name in keys]
    choices = [key] if key else usual
    if len(choices) != 1 or choices[0] not in keys:
        raise TfquantError(f"{path} holds {keys}. Choose one with --key, or name it {names[0]!r}.")
    return choices[0]


def _labels(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray | None:
    choices = [_LABEL_KEYS.get(key, ""), *(["labels"] if key in _INPUT_KEYS else [])]
    return next((archive[name] for name in choices if name in archive), None)

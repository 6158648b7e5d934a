"""Data in files: `.npy`, `.npz` and folders of images."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageOps

from tfquant.data.sources import Data, Nested
from tfquant.errors import TfquantError, summary, warn
from tfquant.files import PathLike

_INPUT_KEYS = ("x", "calibration", "images", "inputs", "data", "x_train", "x_test", "arr_0")
_LABEL_KEYS = {"x": "y", "x_train": "y_train", "x_test": "y_test"}
_IMAGE_KINDS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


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
    path, specs = Path(path), keras.tree.flatten(inputs)
    if not np.all(std):
        raise TfquantError("std holds a zero. Give a deviation above zero for each channel.")

    def normalize(x: np.ndarray) -> np.ndarray:
        if (scale, *mean, *std) == (1, 0, 1):
            return x
        if {len(mean), len(std)} - {1, x.shape[-1]}:
            raise TfquantError(f"mean and std need one value, or one for each of the {x.shape[-1]} channels.")
        return (x.astype(np.float32) * np.float32(scale) - np.array(mean, np.float32)) / np.array(std, np.float32)

    if path.is_dir():
        return _Images(path, specs, normalize)
    try:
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
        raise TfquantError(f"Cannot read {path}: {cause}. Save numeric arrays with numpy.save or savez.") from error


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


class _Images:
    """The images in a folder and below it, one at a time, at the size and channels of the model's input."""

    def __init__(self, folder: Path, specs: Sequence[keras.KerasTensor], normalize: Callable) -> None:
        if len(specs) != 1 or len(specs[0].shape) not in (3, 4) or (*specs[0].shape[3:], 1)[0] not in _MODES:
            shapes = [spec.shape for spec in specs]
            raise TfquantError(
                f"A folder of images needs one channels-last image input, not {shapes}. Use a .npz file."
            )
        _, self.height, self.width, channels = (*specs[0].shape, 1)[:4]
        self.mode, self.normalize = _MODES[channels], normalize
        readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _IMAGE_KINDS}
        visible = (p for p in folder.rglob("*") if not any(part[0] == "." for part in p.relative_to(folder).parts))
        self.paths = sorted(path for path in visible if path.suffix.lower() in readable and path.is_file())
        if not self.paths:
            raise TfquantError(f"There are no images in {folder}. Give a folder of PNG or JPEG files, or a .npy file.")

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        for path in self.paths:
            try:
                with Image.open(path, formats=_IMAGE_KINDS) as file:
                    image = ImageOps.exif_transpose(file)
                    if image.mode.startswith("I"):  # Converting would clip 16-bit values, not scale them.
                        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
                    image = image.convert("RGBA").convert(self.mode)
            except (OSError, Image.DecompressionBombError) as error:
                warn(f"Skipped {path}: {summary(error)}.")
                continue
            image = image.resize((self.width or image.width, self.height or image.height), Image.Resampling.BILINEAR)
            yield self.normalize(np.atleast_3d(np.asarray(image)))[None]

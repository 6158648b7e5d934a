"""A folder of images as data."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
from PIL import Image, ImageOps

from tfquant.errors import TfquantError, summary, warn

_KINDS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_UNREADABLE = (OSError, Image.DecompressionBombError)
# By the first letter of their mode, the images with more than 8 bits, and the values that usually stand for white.
_WHITES = {"I": (255, 4095, 65535), "F": (1, 255, 65535)}


class Images:
    """The images in a folder and below it, one at a time, at the size and channels of the model's input."""

    def __init__(self, folder: Path, specs: Sequence[keras.KerasTensor], normalize: Callable) -> None:
        if len(specs) != 1 or len(specs[0].shape) not in (3, 4) or (*specs[0].shape[3:], 1)[0] not in _MODES:
            shapes = [spec.shape for spec in specs]
            raise TfquantError(
                f"A folder of images needs one channels-last image input, not {shapes}. Use a .npz file."
            )
        _, self.height, self.width, self.channels = (*specs[0].shape, 1)[:4]
        self.folder, self.normalize = folder, normalize
        readable = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _KINDS}
        self.paths = sorted(path for path in _files_in(folder) if path.suffix.lower() in readable)
        self.takes_integers = "int" in specs[0].dtype
        if not self.paths:
            raise TfquantError(f"There are no images in {folder}. Give a folder of PNG or JPEG files, or a .npy file.")

    def __len__(self) -> int:
        return len(self.paths)

    def __iter__(self) -> Iterator[np.ndarray]:
        for path in self.paths:
            try:
                with Image.open(path, formats=_KINDS) as file:
                    pixels = self._pixels(ImageOps.exif_transpose(file))
            except _UNREADABLE as error:
                warn(f"Skipped {path}: {summary(error)}.")
                continue
            yield self.normalize(pixels)[None]

    def _pixels(self, image: Image.Image) -> np.ndarray:
        size = self.width or image.width, self.height or image.height
        if image.mode[0] not in _WHITES:
            converted = image.convert("RGBA").convert(_MODES[self.channels])
            return np.atleast_3d(np.asarray(converted.resize(size, Image.Resampling.BILINEAR)))
        # Converting would clip the values to 8 bits. They stay floats, so that a dark image keeps its detail.
        scaled = Image.fromarray(np.asarray(image, np.float32) * np.float32(255 / self._whites[image.mode[0]]))
        grey = np.asarray(scaled.resize(size, Image.Resampling.BILINEAR))
        grey = np.rint(grey.clip(0, 255)) if self.takes_integers else grey
        return np.stack([grey, grey, grey, np.full_like(grey, 255)][: self.channels], -1)

    @cached_property
    def _whites(self) -> dict[str, float]:
        """These files do not say which value is white. One choice for the whole folder keeps dark images dark."""
        peaks: dict[str, float] = {}
        for path in self.paths:
            with contextlib.suppress(*_UNREADABLE), Image.open(path, formats=_KINDS) as file:
                if (kind := file.mode[0]) in _WHITES:
                    peaks[kind] = max(peaks.get(kind, 0), float(np.nanmax(np.asarray(file))))
        # Resampling overshoots a little.
        whites = {kind: next((x for x in _WHITES[kind] if peak <= 1.1 * x), peak) for kind, peak in peaks.items()}
        for kind, white in whites.items():
            if (kind, white) != ("I", 65535):
                warn(
                    f"{self.folder}: its {'float' if kind == 'F' else '16-bit or 32-bit'} images reach "
                    f"{peaks[kind]:g}, so {white:g} is taken as white and read as 255. For another scale, pass arrays."
                )
        return whites


def _files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Those that are not hidden, at any depth. Links are followed, except back to a folder `above`."""
    above = (*above, folder.resolve())
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield from _files_in(path, above)

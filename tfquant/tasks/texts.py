"""A text file as data for a task."""

import math
import os
from pathlib import Path

import keras
import numpy as np

from tfquant.data import Data
from tfquant.errors import TfquantError
from tfquant.files import PathLike, read_text

# Enough context for the activations to be typical. Each token's logits take as much memory as a small image.
_WINDOW = 128
# A layer has a few thousand inputs, so more tokens than this tell little more about them.
_MOST_WINDOWS = 64


def is_text_file(data: object) -> bool:
    """Whether it is the path of a `.txt` file."""
    return isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".txt"


def read_texts(model: keras.Model, path: PathLike) -> Data:
    """For a language model, windows of tokens from all over the text. For any other task, each line is a sample."""
    tokenizer = getattr(getattr(model, "preprocessor", None), "tokenizer", None)
    if tokenizer is None:
        raise TfquantError(f"{model.name!r} has no tokenizer to read {path} with. Give it token ids in a .npz file.")
    lines = [line for line in read_text(path, "text file", math.inf).splitlines(keepends=True) if line.strip()]
    if not lines:
        raise TfquantError(f"{path} has no text. Give a few pages like those that the model will read.")
    if getattr(model, "sampler", None) is None or set(model.input) != {"token_ids", "padding_mask"}:
        return [line.strip() for line in lines]

    # A token has a few characters, so a piece of this many fills a window.
    text, reach = "".join(lines), 16 * _WINDOW
    if len(text) > reach * _MOST_WINDOWS:
        starts = np.linspace(0, len(text) - reach, _MOST_WINDOWS).astype(int)
        ids = np.concatenate([np.asarray(tokenizer(text[start : start + reach]))[1 : _WINDOW + 1] for start in starts])
    else:
        ids = np.asarray(tokenizer(text))
    length = min(_WINDOW, model.preprocessor.sequence_length or _WINDOW, len(ids))
    windows = ids[: len(ids) // length * length].reshape(-1, length)
    windows = windows[np.unique(np.linspace(0, len(windows) - 1, _MOST_WINDOWS).astype(int))]
    return {"token_ids": windows, "padding_mask": np.ones_like(windows)}

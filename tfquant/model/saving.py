"""Writing a model's file so that a full disk loses nothing."""

import keras

from tfquant import _internals
from tfquant.errors import check_choice
from tfquant.files import PathLike, as_path, replacing


def save_model(model: keras.Model, path: PathLike) -> None:
    """As `.h5` or `.keras`. The file is made in memory, since HDF5 crashes the process when a write fails."""
    check_choice("model file type", as_path(path).suffix.lower(), (".h5", ".hdf5", ".keras"))
    with replacing(path) as draft:
        draft.write_bytes(_internals.saved_bytes(model, as_h5=draft.suffix != ".keras"))

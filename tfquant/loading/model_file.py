"""Telling by its content what a path holds, and reading the model's config without building anything."""

import contextlib
import dataclasses
import json
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import h5py
from google.protobuf.message import DecodeError

from tfquant import _internals
from tfquant.errors import TfquantError, summary
from tfquant.files import PathLike, as_path
from tfquant.loading.types import Config

# Far above any real model. Keras reads configs recursively and whole.
MAX_NESTING = 32
MAX_CONFIG_BYTES = 64 * 2**20

_DAMAGE = (
    *(OSError, EOFError, ValueError, LookupError, TypeError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, DecodeError),
)
_WHAT_OPENS = "Give a .keras or .h5 file, or a Keras 2 SavedModel folder, written by model.save()."
_WEIGHTS_ONLY = (
    "holds only weights, not a model. Build the model in Python, call model.load_weights(), "
    "and pass the model itself or save it with model.save('model.keras')."
)
_TOO_DEEP = f"nests models more than {MAX_NESTING} levels deep, which is the limit. Flatten the model."


@dataclasses.dataclass(frozen=True)
class ModelFile:
    """What a path turned out to hold."""

    path: Path
    container: Literal["h5", "keras", "saved_model"]
    keras2: bool
    config: Config


def read_model_file(path: PathLike) -> ModelFile:
    """Raises with the cause if the path holds no whole Keras model."""
    path = as_path(path)
    try:
        file = _read_folder(path) if path.is_dir() else _read_file(path)
        if not isinstance(file.config["class_name"], str):
            raise ValueError("its config names no model class")
        if any(depth > MAX_NESTING for _, depth in dictionaries(file.config)):
            raise TfquantError(f"{path} {_TOO_DEEP}")
    except TfquantError:
        raise
    except RecursionError:
        raise TfquantError(f"{path} {_TOO_DEEP}") from None
    except PermissionError as error:
        raise TfquantError(f"Cannot read {path}: permission denied. Check its owner and mode.") from error
    except _DAMAGE as error:
        raise TfquantError(f"{path} is truncated or damaged ({summary(error)}). Copy or save it again.") from error
    return file


def dictionaries(config: Config) -> Iterator[tuple[Config, int]]:
    """Every dictionary in a config, with the number of models and wrappers around it. They may be edited meanwhile."""
    pending: list[tuple[Config | list, int]] = [(config, 0)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            yield value, depth
            depth += "layers" in value or "layer" in value
            value = list(value.values())
        pending.extend((item, depth) for item in reversed(value) if isinstance(item, dict | list))


@contextlib.contextmanager
def staged(file: ModelFile, config: Config) -> Iterator[str]:
    """The file as Keras needs it, with this config and a suffix that tells its format: a copy, unless it is so now."""
    if config == file.config and file.path.suffix == f".{file.container}":
        yield str(file.path.absolute())  # Keras would take a relative "hf://..." for an address
        return
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, f"model.{file.container}")
        if file.container == "h5":
            shutil.copyfile(file.path, copy)
            with h5py.File(copy, "r+") as h5:
                h5.attrs["model_config"] = json.dumps(config)
        else:
            with zipfile.ZipFile(file.path) as source, zipfile.ZipFile(copy, "w") as target:
                target.writestr("config.json", json.dumps(config))
                for member in source.infolist():
                    if member.filename != "config.json":
                        # Compressed as before, so that a small archive cannot fill the disk.
                        entry = zipfile.ZipInfo(member.filename)
                        entry.compress_type = member.compress_type
                        with source.open(member) as reader, target.open(entry, "w", force_zip64=True) as writer:
                            shutil.copyfileobj(reader, writer)
        yield str(copy)


def _read_file(path: Path) -> ModelFile:
    if Path(f"{path}.index").is_file() and not path.exists():
        raise TfquantError(f"{path} is a checkpoint: it {_WEIGHTS_ONLY}")
    if not path.is_file():
        raise TfquantError(f"There is no file {path}. Check the path.")
    with path.open("rb") as stream:
        start = stream.read(64)
    if start.startswith(b"PK\x03\x04"):
        return _read_archive(path)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return _read_h5(path)
    raise TfquantError(f"{path} {_why_no_model(path, start)}")


def _why_no_model(path: Path, start: bytes) -> str:
    suffix = path.suffix.lower()
    if not start:
        return "is empty. Copy or save it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`."
    if suffix == ".index" or suffix.startswith(".data-"):
        return f"is part of a checkpoint: it {_WEIGHTS_ONLY}"
    if path.name in ("saved_model.pb", "keras_metadata.pb"):
        return "is one part of a SavedModel. Give its folder."
    kinds = {
        "a TFLite file": start[4:8] == b"TFL3",
        "a NumPy array": start.startswith(b"\x93NUMPY"),
        "an ONNX file": suffix == ".onnx" or (start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x3a")),
        "a TensorFlow graph": suffix == ".pb",
        "text": start.isascii() and b"\0" not in start,
    }
    kind = next((kind for kind, matches in kinds.items() if matches), "of an unknown type")
    return f"is {kind}, not a Keras model. {_WHAT_OPENS}"


def _read_h5(path: Path) -> ModelFile:
    with h5py.File(path, "r") as h5:
        if "model_config" not in h5.attrs:
            if "layer_names" in h5.attrs or {"vars", "layers", "model_weights"} & set(h5):
                raise TfquantError(f"{path} {_WEIGHTS_ONLY}")
            raise TfquantError(f"{path} is an HDF5 file without a Keras model. {_WHAT_OPENS}")
        text, version = h5.attrs["model_config"], h5.attrs.get("keras_version", "2")
    _check_size(path, len(text))
    config = json.loads(text)
    for entry, _ in dictionaries(config):
        if entry.get("class_name") == "Sequential" and isinstance(entry.get("config"), list):  # Before Keras 2.2.3.
            entry["config"] = {"name": entry.get("name", "sequential"), "layers": entry["config"]}
    return ModelFile(path, "h5", version[:1] in ("2", b"2"), config)


def _read_archive(path: Path) -> ModelFile:
    with zipfile.ZipFile(path) as archive:
        if not {"config.json", "metadata.json"} <= set(archive.namelist()):
            raise TfquantError(f"{path} is a zip archive without a Keras model. {_WHAT_OPENS}")

        def parse(name: str) -> Config:
            size = archive.getinfo(name).file_size
            _check_size(path, size)
            with archive.open(name) as member:
                return json.loads(member.read(size))

        return ModelFile(path, "keras", parse("metadata.json")["keras_version"][0] == "2", parse("config.json"))


def _read_folder(path: Path) -> ModelFile:
    graph, metadata = path / "saved_model.pb", path / "keras_metadata.pb"
    if not graph.is_file():
        if (path / "checkpoint").is_file():
            raise TfquantError(f"{path} is a folder of checkpoints: it {_WEIGHTS_ONLY}")
        raise TfquantError(f"{path} is a folder, but no SavedModel. {_WHAT_OPENS}")
    text = ""
    if metadata.is_file():
        _check_size(path, metadata.stat().st_size)
        text = _internals.keras2_metadata(metadata.read_bytes())
    elif graph.stat().st_size <= MAX_CONFIG_BYTES:  # older versions kept the metadata inside the graph's file
        text = _internals.saved_model_metadata(graph.read_bytes())
    if not text:
        raise TfquantError(
            f"{path} is a SavedModel without Keras metadata, as tf.saved_model.save() and model.export() write it, "
            f"so its layers are gone. {_WHAT_OPENS}"
        )
    root = json.loads(text)
    config = {"class_name": root["class_name"], "config": root.get("config") or {}, "inputs": root.get("save_spec")}
    return ModelFile(path, "saved_model", True, config)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise TfquantError(
            f"The model config in {path} is larger than {MAX_CONFIG_BYTES >> 20} MB, which is the limit. "
            "Keep large constants in weights, not in layer arguments."
        )

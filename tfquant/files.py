"""Reading settings files, and writing files so that a failure loses nothing."""

import contextlib
import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfquant.errors import TfquantError

PathLike = str | os.PathLike[str]

# Far above any recipe, so that a model given in its place is not read as text.
MAX_TEXT_BYTES = 4 * 2**20

# A SavedModel or a folder of images may also hold an earlier result.
_NEVER_READ_FROM_FOLDERS = (".h", ".h5", ".html", ".json", ".keras", ".onnx", ".tflite")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_path(path: PathLike) -> Path:
    """`~` is the home folder. `Path.expanduser` would raise for a name such as `~draft.h5`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: PathLike, what: str, most_bytes: float = MAX_TEXT_BYTES) -> str:
    """A file's text, with or without a byte-order mark, and with any line ends."""
    path = as_path(path)
    try:
        if path.stat().st_size > most_bytes:
            raise TfquantError(f"{path} is over {most_bytes // 2**20} MB, the limit for a {what}. Check the path.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TfquantError(f"Cannot read the {what} {path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise TfquantError(f"The {what} {path} is not UTF-8 text. Save it again as UTF-8.") from error


def protect(output: PathLike | None, *inputs: object) -> None:
    """Raises if writing `output` would replace an input, under any of its names, or a part of a folder that is one."""
    if output is None or not (path := as_path(output)).is_file():
        return
    folders = [] if path.suffix.lower() in _NEVER_READ_FROM_FOLDERS else path.resolve().parents
    for given in (as_path(given) for given in inputs if isinstance(given, str | os.PathLike)):
        if os.path.exists(given) and any(place.samefile(given) for place in (path, *folders)):  # noqa: PTH110
            raise TfquantError(f"Writing {output} would overwrite the input {given}. Choose another output.")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. If it runs out of room, the error says where it is."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a mapped file.
            yield Path(folder)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise TfquantError(
            f"Cannot write to {tempfile.gettempdir()}: {error.strerror}. Make room, or set TMPDIR to another folder."
        ) from error


@contextlib.contextmanager
def draft_beside(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields a free name in the folder of `path`, and afterwards removes whatever has that name.

    It is not in a temporary folder: on Windows, what is moved out of one keeps its owner-only rights.
    """
    draft = path.parent / f".tfquant-{secrets.token_hex(8)}{suffix}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
        finally:
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink(missing_ok=True)
    except OSError as error:
        remedy = "Make room, or choose another path" if error.errno in _NO_ROOM else "Choose another path"
        raise TfquantError(f"Cannot write {path}: {error.strerror or error}. {remedy}.") from error


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a draft's path. If the block completes, the draft replaces the file that `path` is or links to."""
    path = as_path(path)
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise TfquantError(f"Cannot write {path}: it is a device or a pipe. Choose the path of a file.")
    with draft_beside(target, path.suffix.lower()) as draft:
        if target.is_file():
            draft.touch(0o600)  # What replaces a private file is never readable by others.
        yield draft
        keep_permissions(target, draft)
        draft.replace(target)


def keep_permissions(earlier: Path, new: Path) -> None:
    """Gives `new` the mode of the file that it replaces, if any, and its owner and group as far as one may."""
    if not earlier.is_file():
        return
    status = earlier.stat()
    for owner in ({"group": status.st_gid}, {"user": status.st_uid}) if os.name == "posix" else ():
        with contextlib.suppress(PermissionError):
            shutil.chown(new, **owner)
    shutil.copymode(earlier, new)

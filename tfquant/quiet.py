"""Keeping other libraries' logs and warnings off the screen while tfquant works. `TFQUANT_DEBUG=1` shows them."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from tfquant.errors import TfquantWarning
from tfquant.sharing import shared

DEBUG = bool(os.environ.get("TFQUANT_DEBUG"))

_LOGGERS = ("absl", "onnx_ir", "tensorflow", "tf2onnx")


@shared
def quiet() -> Iterator[None]:
    """A context and a decorator."""
    with contextlib.ExitStack() as measures:
        if not DEBUG:
            streams = [stream for stream in (sys.__stdout__, sys.__stderr__) if stream and not stream.closed]
            for measure in (_own_warnings_only(), _loggers_off(), *map(_native_logs_off, streams)):
                measures.enter_context(measure)
        yield


@contextlib.contextmanager
def _own_warnings_only() -> Iterator[None]:
    """Goes by showing and not by filtering, so that the program's own filters still decide about our warnings."""
    show = warnings.showwarning

    def show_own(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if issubclass(category, TfquantWarning):
            show(message, category, *details)

    warnings.showwarning = show_own  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show


@contextlib.contextmanager
def _loggers_off() -> Iterator[None]:
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    # absl configures the root logger for good if it finds no handler there. This one acts as having none does.
    stand_in = [] if logging.root.handlers else [logging.lastResort or logging.NullHandler()]
    logging.root.handlers += stand_in
    try:
        yield
    finally:
        logging.root.handlers = [handler for handler in logging.root.handlers if handler not in stand_in]
        for logger, level in levels.items():
            logger.setLevel(level)


@contextlib.contextmanager
def _native_logs_off(original: TextIO) -> Iterator[None]:
    """Native code writes to the stream's descriptor whatever its log level. So Python gets another descriptor."""
    descriptor, spare = original.fileno(), _spare_for(original)
    original.flush()
    os.dup2(descriptor, spare.fileno(), inheritable=False)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), descriptor)
    _replace_stream(original, spare)
    try:
        yield
    finally:
        os.dup2(spare.fileno(), descriptor)
        _replace_stream(spare, original)
        spare.flush()


@functools.cache
def _spare_for(stream: TextIO) -> TextIO:
    """Never closed, since whoever took it for `sys.stderr` may write to it later."""
    return os.fdopen(os.dup(stream.fileno()), "w", 1, stream.encoding, stream.errors, closefd=False)


def _replace_stream(old: TextIO, new: TextIO) -> None:
    """The program's own log handlers hold on to the stream that they were made with."""
    sys.stdout, sys.stderr = (new if stream is old else stream for stream in (sys.stdout, sys.stderr))
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is old:
                handler.stream = new

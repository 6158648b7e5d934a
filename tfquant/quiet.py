"""Keeping other libraries' logs and warnings off the screen while tfquant works. `TFQUANT_DEBUG=1` shows them."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfquant.errors import TfquantWarning
from tfquant.sharing import shared

DEBUG = bool(os.environ.get("TFQUANT_DEBUG"))

_LOGGERS = ("absl", "onnx_ir", "tensorflow", "tf2onnx")
_STANDARD_ERROR = 2


@shared
def quiet() -> Iterator[None]:
    """Sets the log levels of the tools that tfquant calls. A context and a decorator."""
    if DEBUG:
        yield
        return
    with _own_warnings_only(), _loggers_off():
        yield


@shared
def native_logs_off() -> Iterator[None]:
    """For one call into native code that has no log level. Meanwhile, no thread can write to standard error."""
    if DEBUG:
        yield
        return
    saved = os.dup(_STANDARD_ERROR)
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), _STANDARD_ERROR)
    try:
        yield
    finally:
        os.dup2(saved, _STANDARD_ERROR)
        os.close(saved)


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

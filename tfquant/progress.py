"""A progress bar that only appears once the work has proved long."""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

# Shorter work would only make the bar flicker.
QUIET_SECONDS = 2.0


def progress(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yields `items`. The bar goes to a terminal's standard error, or into a notebook."""
    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, disable=not (console.is_terminal or console.is_jupyter))
    task = bar.add_task(description, total=total)
    start = time.monotonic()
    try:
        for item in items:
            yield item
            bar.advance(task)
            if time.monotonic() - start > QUIET_SECONDS:
                bar.start()
    finally:
        if bar.live.is_started:
            bar.stop()

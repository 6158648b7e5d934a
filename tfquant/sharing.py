"""Settings that belong to the whole process, changed for a while by several threads at once."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator


def shared(change: Callable[[], Iterator[None]]) -> Callable[[], "contextlib._GeneratorContextManager[None]"]:
    """Like `contextlib.contextmanager`. The first user to enter makes the change, and the last to leave undoes it."""
    lock, undo, users = threading.Lock(), contextlib.ExitStack(), 0

    @contextlib.contextmanager
    @functools.wraps(change)
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(contextlib.contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return use

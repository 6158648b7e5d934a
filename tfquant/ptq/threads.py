"""Sharing the cores between NumPy and TensorFlow."""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from threadpoolctl import ThreadpoolController

from tfquant.sharing import shared

# Each holds a tensor. This many cover the calls of one layer.
_MOST_WAITING = 4

_controller = functools.cache(ThreadpoolController)


@shared
def one_blas_thread() -> Iterator[None]:
    """BLAS threads spin while they wait. Between TensorFlow's calls, or on a busy machine, that is very slow."""
    with _controller().limit(limits=1, user_api="blas"):
        yield


@contextlib.contextmanager
def in_background() -> Iterator[Callable[..., None]]:
    """Gives a function that makes calls on another thread, in order. They are done, or have raised, by the end."""
    waiting: deque[Future] = deque()

    def later(function: Callable[..., object], *arguments: object) -> None:
        if len(waiting) == _MOST_WAITING:
            waiting[0].result()  # If it failed, it stays the first.
            waiting.popleft()
        waiting.append(worker.submit(function, *arguments))

    with ThreadPoolExecutor(1) as worker:
        try:
            yield later
        finally:  # An error of an earlier call explains any later one.
            for future in waiting:
                future.result()

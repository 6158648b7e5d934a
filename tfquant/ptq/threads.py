"""Keeping NumPy's threads out of TensorFlow's way."""

import functools
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

from tfquant.sharing import shared

_controller = functools.cache(ThreadpoolController)


@shared
def one_blas_thread() -> Iterator[None]:
    """BLAS threads spin while they wait. Between TensorFlow's calls, or on a busy machine, that is very slow."""
    with _controller().limit(limits=1, user_api="blas"):
        yield

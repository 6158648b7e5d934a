"""Keeping a large model's peak memory near what it really holds."""

import ctypes
import gc
import platform

LARGE_TENSOR = 2**22
"""Values from which a tensor is worked on in pieces, since each step would make one more copy of it."""

# Weights from which a tenth of a second is worth what `release_memory` gains.
_LARGE_WORK = 2**24


def release_memory(weights: int) -> None:
    """Call it before a step that needs much memory for so many weights.

    Keras's objects form cycles. And glibc keeps what many small arrays have freed, but cannot use it for a large one.
    """
    if weights >= _LARGE_WORK:
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL("libc.so.6").malloc_trim(0)

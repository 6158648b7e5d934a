"""Small functions that are traced once, shared by all layers, and compiled into one XLA computation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfquant._internals import call_traced
from tfquant.formats.base import Format


def fuse(function: Callable[..., Any], *, any_size: bool = False, compile: bool = True) -> Callable[..., Any]:
    """`function` as one call. Its arguments are tensors, and constants: frozen dataclasses, strings, flags and None.

    With `any_size`, tensors of one rank share a trace. XLA still compiles once for each shape.
    """

    def fused(*arguments: Any) -> Any:
        tensors, signature = [], []
        for argument in arguments:
            if not (isinstance(argument, str | bool | Format | None) or dataclasses.is_dataclass(argument)):
                tensors.append(tensor := tf.convert_to_tensor(argument))
                shape = None if tensor.shape.rank is None else tuple(None if any_size else n for n in tensor.shape)
                argument = (shape, tensor.dtype)
            signature.append(argument)
        return call_traced(_trace(function, compile, *signature), tensors)

    return fused


@functools.lru_cache(maxsize=1024)
def _trace(function: Callable[..., Any], compile: bool, *signature: Any) -> Any:
    # One shared tf.function would warn of retracing, and its dispatch costs as much as rounding a million values.
    specs = [tf.TensorSpec(*entry) if isinstance(entry, tuple) else entry for entry in signature]
    return tf.function(function, jit_compile=compile or None, autograph=False).get_concrete_function(*specs)

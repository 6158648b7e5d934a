"""A call's arguments as JSON values, with numbered places for its tensors."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf


def encode(value: object, tensors: list[keras.KerasTensor], tag: str = "tensor") -> object:
    """Appends each symbolic tensor to `tensors`, and writes `{tag: its index}` in its place."""
    match value:
        case keras.KerasTensor():
            tensors.append(value)
            return {tag: len(tensors) - 1}
        case list():
            return [encode(item, tensors, tag) for item in value]
        case tuple():
            return {"tuple": encode(list(value), tensors, tag)}
        case dict():
            return {"dict": {key: encode(item, tensors, tag) for key, item in value.items()}}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step], tensors, tag)}
        case tf.DType():
            return {"dtype": value.name}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if value is ...:
        return {"ellipsis": None}
    array = np.asarray(value)
    return (
        {"array": [array.tolist(), array.dtype.name]}
        if array.size
        else {"empty": [list(array.shape), array.dtype.name]}
    )


def decode(value: object, tensors: Sequence[object]) -> Any:
    """Undoes `encode`, and puts `tensors` in their places."""
    match value:
        case list():
            return [decode(item, tensors) for item in value]
        case {"tensor": index} | {"input": index}:
            return tensors[index]
        case {"tuple": items}:
            return tuple(decode(items, tensors))
        case {"dict": items} | {"keywords": items}:
            return {key: decode(item, tensors) for key, item in dict(items).items()}
        case {"slice": bounds}:
            return slice(*decode(bounds, tensors))
        case {"dtype": name}:
            return tf.as_dtype(name)
        case {"array": [items, dtype]}:
            return np.array(items, dtype)
        case {"empty": [shape, dtype]}:
            return np.empty(shape, dtype)
    return ... if value == {"ellipsis": None} else value

"""Making an array fit one of a model's inputs, without changing a value."""

from collections.abc import Mapping

import keras
import numpy as np

from tfquant.data.sources import Nested
from tfquant.errors import TfquantError


def input_names(inputs: Nested[keras.KerasTensor]) -> list[str]:
    """The names that data and exported files use: a dict's keys, else the input layers' names."""
    flat = keras.tree.flatten_with_path(inputs)
    return [str(path[0]) if isinstance(inputs, Mapping) and len(path) == 1 else x.name for path, x in flat]


def named_inputs(inputs: Nested[keras.KerasTensor]) -> dict[str, keras.KerasTensor]:
    """The flat inputs, by the names that data uses."""
    return dict(zip(input_names(inputs), keras.tree.flatten(inputs), strict=True))


def shaped(x: np.typing.ArrayLike, wanted: tuple[int | None, ...], name: str) -> np.ndarray:
    """Adds the batch axis of a single sample, and adds or drops a trailing axis of one."""
    try:
        x = np.asarray(x)
    except ValueError as error:
        raise TfquantError(f"The samples for the input {name!r} differ in shape. Pad them, or yield each.") from error
    shapes = [x.shape, (*x.shape, 1), (1, *x.shape), (1, *x.shape, 1)]
    if x.shape[-1:] == (1,):
        shapes.append(x.shape[:-1])
    for shape in shapes:
        if len(shape) == len(wanted) and all(want in (None, n) for want, n in zip(wanted[1:], shape[1:], strict=True)):
            return x.reshape(shape)
    if x.size == 0:
        raise TfquantError("The data is empty. Pass at least one sample.")
    raise TfquantError(f"The input {name!r} takes shape {tuple(wanted)}, but the data has {x.shape}. Reshape the data.")


def cast(x: np.ndarray, dtype: str, name: str) -> np.ndarray:
    """Raises for values that the type cannot hold."""
    if dtype == "string":
        return x.astype(object)
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise TfquantError(f"The input {name!r} takes numbers, but the data is of type {x.dtype}. Convert it.")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = x.astype(dtype, copy=False)
    is_additive_mask = converted.dtype.kind == "f" and converted.size and converted.max() == 0  # It may hold -inf.
    if not (is_additive_mask or (np.isfinite(x).all() and np.isfinite(converted).all())):
        raise TfquantError(f"The data for the input {name!r} holds NaN or infinity. Remove or replace those samples.")
    if converted.dtype.kind in "biu" and (changed := x[converted != x]).size:
        raise TfquantError(
            f"The input {name!r} is {dtype}, which cannot hold the data's value {changed[0]:g}. "
            "Pass the values as the model takes them, without scaling them."
        )
    return converted

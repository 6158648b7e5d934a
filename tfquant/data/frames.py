"""pandas's DataFrames as data. pandas itself is never imported."""

from typing import TYPE_CHECKING

import numpy as np

from tfquant.data.columns import Columns, Header, Inputs

if TYPE_CHECKING:
    from pandas import DataFrame


def is_frame(data: object) -> bool:
    """Whether this is a DataFrame."""
    return hasattr(data, "columns") and hasattr(data, "iloc")


def read_frame(frame: "DataFrame", inputs: Inputs, known: Columns) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    """Each input's values, and any labels. The columns are chosen as a file's are."""
    is_named = any(isinstance(name, str) for name in frame.columns)
    header = Header("the DataFrame", list(map(str, frame.columns)), is_named)
    selection = header.select(inputs, known)
    values = {name: _matrix(frame, positions) for name, positions in selection.features.items()}
    labels = None if selection.label is None else _matrix(frame, [selection.label])[:, 0]
    has_numeric_labels = labels is not None and labels.dtype.kind in "biuf"
    return selection.arrays(values, inputs), labels if has_numeric_labels else None


def _matrix(frame: "DataFrame", positions: list[int]) -> np.ndarray:
    """Column by column, since pandas makes objects of a mixture of truth values and numbers."""
    return np.stack([np.asarray(frame.iloc[:, position]) for position in positions], -1)

"""Which columns of a table are a model's inputs, and which is the label. Nothing is assigned on a guess."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np

from tfquant.errors import TfquantError, check_choice

Inputs = Mapping[str, keras.KerasTensor]

_LABEL_NAMES = ("label", "labels", "target", "class")
_ID_NAMES = ("id", "idx", "index")
# pandas and R write the rows' numbers first, under an empty name. pandas reads that back as the second of these.
_INDEX_NAMES = ("", "Unnamed: 0")
_CHOOSE = "Name the features with --columns and the label with --label, or in Python pass only the features"


@dataclass
class Columns:
    """The names of the columns that make up a model's one input. If there are none, the first header gives them."""

    names: Sequence[str] = ()


class Selection(NamedTuple):
    """Columns by position."""

    features: dict[str, list[int]]
    """For each input."""
    label: int | None

    def arrays(self, values: Mapping[str, np.ndarray], inputs: Inputs) -> dict[str, np.ndarray]:
        """Gives each input's matrix of values the input's shape."""
        shapes = {name: [size or -1 for size in x.shape[1:]] for name, x in inputs.items()}
        return {name: matrix.reshape(len(matrix), *shapes[name]) for name, matrix in values.items()}


@dataclass(frozen=True)
class Header:
    """A table's columns. If it does not name them, their `names` are their numbers, from 1."""

    table: str
    names: list[str]
    is_named: bool

    def select(
        self, inputs: Inputs, known: Columns, columns: Sequence[str] = (), label: str | None = None
    ) -> Selection:
        """`columns` and `label` are the user's choice."""
        chosen_label = self._position(label) if label else None
        are_scalars = all(set(x.shape[1:]) <= {1} for x in inputs.values())
        if not columns and are_scalars and set(inputs) <= set(self.names):
            columns = list(inputs)
        if columns:
            features = list(map(self._position, columns))
        elif len(inputs) > 1:
            raise TfquantError(f"The model has the inputs {list(inputs)}. Give {self.table} a column of each name.")
        elif known.names and self.is_named:
            features = self._remembered(known.names)
        else:
            features = self._all_but_the_label(next(iter(inputs.values())), chosen_label)
        if chosen_label in features:
            raise TfquantError(f"The column {label!r} is both a feature and the label. Check --columns and --label.")

        if len(inputs) == 1:
            self._check_count(features, *inputs, *inputs.values())
            by_input = dict.fromkeys(inputs, features)
            if self.is_named and not known.names:
                known.names = [self.names[position] for position in features]
        elif are_scalars and len(features) == len(inputs):
            by_input = {name: [position] for name, position in zip(inputs, features, strict=True)}
        else:
            raise TfquantError(f"The model has the inputs {list(inputs)}. A table gives each one column, of one value.")
        if chosen_label is None:
            chosen_label = self.label_among([position for position in self.data() if position not in features])
        return Selection(by_input, chosen_label)

    def data(self) -> list[int]:
        """Every column but that of the rows' numbers."""
        has_index = self.names[0] in _INDEX_NAMES
        return list(range(has_index, len(self.names)))

    def label_among(self, positions: list[int]) -> int | None:
        """The column whose name says that it holds labels."""
        labels = self._called(_LABEL_NAMES, positions)
        if len(labels) > 1:
            names = [self.names[position] for position in labels]
            raise TfquantError(f"{self.table} has the columns {names}, and each could be the label. {_CHOOSE}.")
        # Beside an x and further columns, y is a coordinate.
        is_coordinate = len(positions) > 2 and self._called(["x"], positions)
        if not labels and not is_coordinate:
            labels = self._called(["y"], positions)
        return labels[0] if labels else None

    def _all_but_the_label(self, spec: keras.KerasTensor, label: int | None) -> list[int]:
        positions = self.data()
        is_point = [self.names[position].lower() for position in positions] == ["x", "y"] and _size_of(spec) == 2
        if label is None and not is_point:
            label = self.label_among(positions)
        features = [position for position in positions if position != label]
        for position in self._called(_ID_NAMES, features):
            raise TfquantError(
                f"{self.table} has the column {self.names[position]!r}, which may be no feature. {_CHOOSE}."
            )
        return features

    def _remembered(self, names: Sequence[str]) -> list[int]:
        if [self.names[position] for position in self.data()] == list(names):  # Names may repeat then.
            return self.data()
        if missing := [name for name in names if name not in self.names]:
            raise TfquantError(
                f"{self.table} has no column {missing[0]!r}, which the model was calibrated on. "
                f"Rename its columns, or list them with --columns in the model's order: {_listed(names)}."
            )
        return list(map(self._position, names))

    def _check_count(self, features: list[int], name: str, spec: keras.KerasTensor) -> None:
        has_open_size = list(spec.shape[1:]).count(None) == 1
        size = _size_of(spec)
        if len(features) == size or (has_open_size and features and len(features) % size == 0):
            return
        names = f": {_listed([self.names[position] for position in features])}" if self.is_named else ""
        raise TfquantError(
            f"The input {name!r} takes shape {spec.shape[1:]}, but {self.table} has {len(features)} columns "
            f"of features{names}. {_CHOOSE}."
        )

    def _called(self, names: Sequence[str], positions: list[int]) -> list[int]:
        return [position for position in positions if self.names[position].lower() in names]

    def _position(self, name: str) -> int:
        check_choice(f"column of {self.table}", name, self.names)
        if self.names.count(name) > 1:
            raise TfquantError(f"{self.table} has several columns called {name!r}. Give each a name of its own.")
        return self.names.index(name)


def _size_of(spec: keras.KerasTensor) -> int:
    """The values of one sample, with an open size counted as one."""
    return math.prod(size or 1 for size in spec.shape[1:])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:10])}, ..., {names[-1]}"

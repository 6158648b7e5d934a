"""CSV and TSV files as data: a row for each sample."""

import csv
import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from tfquant.errors import TfquantError

TABLE_SUFFIXES = (".csv", ".tsv")

_LABEL_COLUMNS = ("y", "label", "labels", "target", "class")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_TRUTHS = {"true": "1", "false": "0"}

Rows = dict[int, list[str]]
"""The cells of each line, by its number."""


class Table(NamedTuple):
    path: Path
    header: list[str]
    """Empty if the file has none."""
    rows: Rows
    has_decimal_commas: bool

    def for_inputs(self, inputs: Mapping[str, keras.KerasTensor]) -> tuple[object, np.ndarray | None]:
        """The inputs' values and the labels. Without inputs, the file holds labels, and they come first."""
        columns = [index for index in range(len(next(iter(self.rows.values())))) if self._is_data(index)]
        labels = [index for index in columns if self.header and self.header[index].lower() in _LABEL_COLUMNS]
        if not inputs:
            values = self._numbers(labels or columns)
            return values[:, 0] if values.shape[1] == 1 else values, None
        if set(inputs) <= set(self.header) and all(set(x.shape[1:]) <= {1} for x in inputs.values()):
            columns = [self.header.index(name) for name in inputs]
            arrays: object = dict(zip(inputs, self._numbers(columns).T, strict=True))
        elif len(inputs) > 1:
            raise TfquantError(f"The model has the inputs {list(inputs)}. Give {self.path} a column of each name.")
        else:
            ((name, spec),) = inputs.items()
            shape = [size or -1 for size in spec.shape[1:]]
            size = math.prod(shape)
            if len(columns) != size:
                columns = [index for index in columns if index not in labels]
            if len(columns) != size and (shape.count(-1) != 1 or len(columns) % size):
                raise TfquantError(
                    f"The input {name!r} takes shape {spec.shape[1:]}, but {self.path} has {len(columns)} columns. "
                    "Keep only the features, and name a column of labels 'label'."
                )
            arrays = self._numbers(columns).reshape(len(self.rows), *shape)
        labels = [index for index in labels if index not in columns]
        are_numbers = len(labels) == 1 and all(_is_number(row[labels[0]]) for row in self.rows.values())
        return arrays, self._numbers(labels)[:, 0] if are_numbers else None

    def _is_data(self, index: int) -> bool:
        """pandas and R write the rows' numbers first, under an empty name. Spreadsheets add empty columns."""
        is_index = index == 0 and self.header[:1] in ([""], ["Unnamed: 0"])
        return not is_index and any(row[index] for row in (self.header, *self.rows.values()) if row)

    def _numbers(self, columns: list[int]) -> np.ndarray:
        values = np.array([[self._number(line, index) for index in columns] for line in self.rows])
        return values.astype(np.int64) if np.array_equal(values, np.rint(values.clip(-(2**53), 2**53))) else values

    def _number(self, line: int, index: int) -> float:
        cell = self.rows[line][index]
        try:
            return float(_TRUTHS.get(cell.lower(), cell.replace(",", ".") if self.has_decimal_commas else cell))
        except ValueError:
            column = repr(self.header[index]) if self.header else index + 1
            raise TfquantError(
                f"{self.path}, line {line}, column {column}: {cell[:50]!r} is not a plain number such as 1234.5. "
                "Correct it, or remove that row or column."
            ) from None


def read_table(path: Path) -> Table:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise TfquantError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    last = next((line for line in reversed(lines) if line.strip()), "")
    reader = csv.reader(lines, delimiter=next((mark for mark in "\t;" if mark in last), ","), skipinitialspace=True)
    rows = {line: cells for line, row in enumerate(reader, 1) if any(cells := [cell.strip() for cell in row])}
    above = list(itertools.takewhile(lambda line: not any(map(_is_number, rows[line])), rows))
    if not above and len(rows) > 1 and _is_numbering(*rows.values()):
        above = list(rows)[:1]
    header = [rows.pop(line) for line in above][-1] if above else []
    if not rows:
        raise TfquantError(f"{path} has no rows of numbers. Separate the columns with commas, semicolons or tabs.")

    width = len(header or next(iter(rows.values())))
    for line, row in rows.items():
        if any(row[width:]) or (len(row) < width and not (header and not any(header[len(row) :]))):
            raise TfquantError(f"{path}, line {line}: it has {len(row)} columns and not {width}. Correct that row.")
        rows[line] = [*row, *[""] * width][:width]
    # "1,234" alone could be either, and is then refused.
    commas = [cell for row in rows.values() for cell in row if "," in cell and _is_number(cell)]
    has_points = any("." in cell and _is_number(cell) for row in rows.values() for cell in row)
    return Table(path, header, rows, not has_points and not all(map(_MAY_BE_THOUSANDS.fullmatch, commas)))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _is_numbering(first: list[str], *others: list[str]) -> bool:
    """Whether the first row is the names that pandas gives to unnamed columns: 0, 1, 2 and so on."""
    names = first[1:] if first[0] == "" else first
    has_fractions = any(not cell.lstrip("-").isdigit() for row in others for cell in row)
    return names == list(map(str, range(len(names)))) and (names != first or (has_fractions and len(names) > 1))

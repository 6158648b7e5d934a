"""CSV and TSV files as data: a row for each sample, read in chunks. What is ambiguous is refused."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfquant.data.columns import Columns, Header, Inputs
from tfquant.data.sources import Chunks
from tfquant.errors import TfquantError

TABLE_SUFFIXES = (".csv", ".tsv")

# A cell takes about a hundred bytes as Python's text.
_CELLS_PER_CHUNK = 2**15
_TRUTHS = {"true": "1", "false": "0"}
_MISSING = ("", "na", "n/a", "#n/a", "null", "none", "?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
"""Digits that may be in groups of thousands."""


@dataclass(frozen=True)
class TableOptions:
    """The command's flags of the same names. Each settles what a file may leave ambiguous."""

    columns: Sequence[str] = ()
    label: str | None = None
    header: int | None = None
    """The line that names the columns, or 0 if there is none."""
    decimal: str | None = None
    delimiter: str | None = None


class _Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table(Chunks):
    """Yields the inputs by name, and any labels."""

    path: Path
    inputs: Inputs
    options: TableOptions
    normalize: Callable[[np.ndarray], np.ndarray]
    known: Columns = field(default_factory=Columns)

    def __iter__(self) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray | None]]:
        file = _File(self.path, self.options)
        selection = file.header.select(self.inputs, self.known, self.options.columns, self.options.label)
        decimal = file.decimal_mark([position for each in selection.features.values() for position in each])
        for rows in file.chunks():
            values = {}
            for name, positions in selection.features.items():
                if self.inputs[name].dtype == "string":
                    values[name] = np.array([[row.cells[position] for position in positions] for row in rows], object)
                else:
                    values[name] = file.numbers(rows, positions, decimal)
            arrays = selection.arrays(values, self.inputs)
            normalized = {name: x if x.dtype == object else self.normalize(x) for name, x in arrays.items()}
            labels = None
            if selection.label is not None and file.starts_with_number(selection.label):
                labels = file.numbers(rows, [selection.label], decimal)[:, 0]
            yield normalized, labels


def read_table_labels(path: Path) -> np.ndarray:
    """The column that is named as labels, or else all of them."""
    file = _File(path, TableOptions(), may_start_with_zero=True)
    label = file.header.label_among(file.header.data())
    positions = file.header.data() if label is None else [label]
    decimal = file.decimal_mark(positions)
    values = np.concatenate([file.numbers(rows, positions, decimal) for rows in file.chunks()])
    return values[:, 0] if len(positions) == 1 else values


class _File:
    """A table's header and rows, and their cells as numbers."""

    def __init__(self, path: Path, options: TableOptions, may_start_with_zero: bool = False) -> None:
        self._path, self._options = path, options
        self._delimiter = options.delimiter or self._first_delimiter()
        first = self._first_row(self._delimiter)
        while not first.cells[-1]:  # Spreadsheets add empty columns.
            first.cells.pop()
        is_named = self._names_columns(first, may_start_with_zero)
        numbers = [str(number + 1) for number in range(len(first.cells))]
        self.header = Header(str(path), first.cells if is_named else numbers, is_named)
        self._start = first.line + is_named
        self._first_sample = next(self._samples(), None)
        if self._first_sample is None:
            raise TfquantError(f"{path} has no rows of numbers. Give it a row for each sample.")

    def chunks(self) -> Iterator[list[_Row]]:
        rows, size = self._samples(), max(_CELLS_PER_CHUNK // len(self.header.names), 1)
        while chunk := list(itertools.islice(rows, size)):
            yield chunk

    def starts_with_number(self, position: int) -> bool:
        assert self._first_sample
        return _is_number(self._first_sample.cells[position])

    def decimal_mark(self, positions: list[int]) -> str:
        """That of the first number that leaves no doubt."""
        if self._options.decimal or self._delimiter == ",":
            return self._options.decimal or "."
        doubtful = None
        for cell in (row.cells[position] for row in self._samples() for position in positions):
            if _GROUPED.fullmatch(cell):
                doubtful = doubtful or cell
            elif ("." in cell or "," in cell) and _is_number(cell):
                return "," if "," in cell else "."
        if doubtful:
            raise TfquantError(
                f"{self._path}: {doubtful!r} could have decimals or thousands. Give the decimal mark with --decimal."
            )
        return "."

    def numbers(self, rows: list[_Row], positions: list[int], decimal: str) -> np.ndarray:
        """Whole numbers stay integers, so that large ids stay exact."""
        values = np.array([[self._number(row, position, decimal) for position in positions] for row in rows])
        are_whole = np.array_equal(values, np.rint(values.clip(-(2**53), 2**53)))
        return values.astype(np.int64) if are_whole else values

    def _number(self, row: _Row, position: int, decimal: str) -> float:
        cell = row.cells[position]
        thousands = "," if decimal == "." else "."
        whole_part = cell.partition(decimal)[0]
        if self._options.decimal and _GROUPED.fullmatch(whole_part):
            cell = cell.replace(thousands, "")
        try:
            if thousands not in cell:
                return float(_TRUTHS.get(cell.lower(), cell.replace(",", ".")))
        except ValueError:
            pass
        name = self.header.names[position]
        raise TfquantError(
            f"{self._path}, line {row.line}, column {repr(name) if self.header.is_named else name}: "
            f"{row.cells[position][:50]!r} is not a plain number such as 1234{decimal}5. "
            "Correct it, or say how to read the file with --columns, --header, --decimal or --delimiter."
        )

    def _names_columns(self, first: _Row, may_start_with_zero: bool) -> bool:
        """Whether the first row is a header."""
        if self._options.header is not None:
            return self._options.header > 0
        numbering = [str(number) for number in range(len(first.cells))]
        if first.cells == ["", *numbering[:-1]]:
            return True
        has_numbers = any(map(_is_number, first.cells))
        has_words = any(not _is_number(cell) and cell.lower() not in _MISSING for cell in first.cells)
        is_numbering = first.cells == numbering and not may_start_with_zero  # As pandas names unnamed columns.
        if is_numbering or (has_numbers and has_words):
            raise TfquantError(
                f"{self._path}, line {first.line}: {', '.join(first.cells)[:80]!r} could be a header or a sample. "
                f"Pass --header {first.line} or --header none."
            )
        return has_words

    def _first_delimiter(self) -> str:
        """The comma comes last, since it may also be a decimal mark."""
        splitting = (mark for mark in "\t;," if len(self._first_row(mark).cells) > 1)
        return next(splitting, ";" if self._options.decimal == "," else ",")

    def _first_row(self, delimiter: str) -> _Row:
        for row in self._rows(delimiter):
            if any(row.cells) and row.line >= (self._options.header or 0):
                return row
        raise TfquantError(f"{self._path} has no rows of numbers. Give it a row for each sample.")

    def _samples(self) -> Iterator[_Row]:
        width, empty = len(self.header.names), None
        for row in self._rows(self._delimiter):
            is_blank_line = len(row.cells) <= 1 < width and not any(row.cells)
            if row.line < self._start or is_blank_line:
                continue
            if not any(row.cells):  # Spreadsheets add such rows at the end. Before it, one is a sample without values.
                empty = empty or row
                continue
            if empty:
                raise TfquantError(
                    f"{self._path}, line {empty.line}: it has no values. "
                    "Fill it in or remove it. If the table starts further down, give that line with --header."
                )
            if len(row.cells) < width or any(row.cells[width:]):
                raise TfquantError(
                    f"{self._path}, line {row.line}: it has {len(row.cells)} columns and not {width}. "
                    "Correct that row, or say how to read the file with --header or --delimiter."
                )
            yield row

    def _rows(self, delimiter: str) -> Iterator[_Row]:
        try:
            with self._path.open(encoding="utf-8-sig", newline="") as text:
                reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
                for cells in reader:
                    yield _Row(reader.line_num, [cell.strip() for cell in cells])
        except UnicodeDecodeError as error:
            raise TfquantError(f"{self._path} is not UTF-8 text. Save it again as UTF-8.") from error
        except (OSError, csv.Error) as error:
            raise TfquantError(f"Cannot read {self._path}: {error}. Check the file.") from error


def _is_number(cell: str) -> bool:
    """With either decimal mark."""
    try:
        float(_TRUTHS.get(cell.lower(), cell.replace(",", ".")))
    except ValueError:
        return False
    return True

"""Results as text, JSON and HTML."""

import dataclasses
import functools
import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """The first `words` columns hold words, and the rest numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int

    def __str__(self) -> str:
        import rich.box
        import rich.console
        import rich.table
        import rich.text

        # In ASCII, since Windows writes redirected output in cp1252.
        box = rich.box.Box(str(rich.box.SIMPLE_HEAD).replace("─", "-"), ascii=True)
        table = rich.table.Table(box=box, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, title in enumerate(self.header):
            table.add_column(title, justify="left" if index < self.words else "right")
        for row in self.rows:
            table.add_row(*(rich.text.Text(printable(cell)) for cell in row))
        text = io.StringIO()
        # Wide enough that no name is ever cut.
        rich.console.Console(file=text, width=10_000, color_system=None, force_jupyter=False).print(table)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Result:
    """What the results of `inspect` and `compare`, both dataclasses, share."""

    def to_dict(self) -> dict[str, Any]:
        """Plain data. JSON has no infinity, so the SQNR of something exact becomes None."""
        return _plain(vars(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        return str(self)


def printable(text: str) -> str:
    """Keeps a name from steering the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def decibels(value: float | None) -> str:
    """A table's cell for an SQNR."""
    return "" if value is None else "exact" if value == math.inf else f"{value:.1f}"


def percent(value: float | None, digits: int = 1) -> str:
    """A table's cell for a share."""
    return "" if value is None else f"{value:.{digits}%}"


def render(template: str, **values: Any) -> str:
    """One of the HTML templates, filled in."""
    return _environment().get_template(f"{template}.html.jinja").render(**values)


@functools.cache
def _environment() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tfquant.analysis"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(decibels=decibels, percent=percent)
    return environment


def _plain(value: Any) -> Any:
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _plain(vars(value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

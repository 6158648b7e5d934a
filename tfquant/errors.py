"""What tfquant raises and warns on purpose."""

import difflib
import inspect
import re
import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterable

_BLOCK_NUMBER = re.compile(r"(?<=[A-Za-z][_.])\d+")
# So many names are still quicker to read than a pattern.
_FEW = 3


class TfquantError(ValueError):
    """Base of every error raised on purpose. The message names the cause and the way out."""


class TfquantWarning(UserWarning):
    """Something the user should know that does not stop the work, such as a layer left in float."""


def warn(message: str) -> None:
    """The warning points at the line of the user's program that called tfquant."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    outermost = max(depth for depth, module in enumerate(modules) if module == "tfquant")
    outside = (depth for depth, module in enumerate(modules) if depth > outermost and module != "contextlib")
    warnings.warn(message, TfquantWarning, stacklevel=1 + next(outside, outermost))


def suggestion(word: object, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid spelling, or else the choices."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word)[:200], choices, n=1)
    if nearest:
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else '.'}"


def check_choice(what: str, value: object, choices: Iterable[str]) -> None:
    """Raises unless `value` is among the choices, and suggests the nearest."""
    choices = list(choices)
    if value not in choices:
        raise TfquantError(f"Unknown {what} {str(value)[:200]!r}. {suggestion(value, choices)}")


def summary(error: BaseException) -> str:
    """Another library's error, cut to what fits in one of our sentences."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:300].rstrip(".") or type(error).__name__


def counted(texts: Iterable[str]) -> list[str]:
    """Texts that differ only in the number of a repeated block, as one with a star and their count."""
    groups: dict[str, list[str]] = defaultdict(list)
    for text in texts:
        groups[_BLOCK_NUMBER.sub("*", text)].append(text)
    lines = []
    for pattern, members in groups.items():
        lines += members if len(members) <= _FEW else [f"{pattern} (×{len(members)})"]
    return lines


def listed(names: Iterable[str]) -> str:
    """`counted`, on one line."""
    return ", ".join(counted(names))

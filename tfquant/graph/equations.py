"""Einsum equations, taken apart."""

import string
from typing import NamedTuple


class Equation(NamedTuple):
    """The letters of each tensor's axes."""

    left: str
    right: str
    result: str

    @classmethod
    def parse(cls, text: str, ranks: list[int]) -> "Equation":
        """Spells out any ellipsis."""
        *sources, result = text.replace(" ", "").replace("->", ",").split(",")
        spans = [rank - len(axes) + 3 if "..." in axes else 0 for axes, rank in zip(sources, ranks, strict=True)]
        spare = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(spans)]
        sources = [axes.replace("...", spare[len(spare) - span :]) for axes, span in zip(sources, spans, strict=True)]
        return cls(sources[0], sources[1], result.replace("...", spare))

    def __str__(self) -> str:
        return f"{self.left},{self.right}->{self.result}"

    @property
    def summed(self) -> str:
        return "".join(letter for letter in self.left if letter not in self.result)

    @property
    def is_product(self) -> bool:
        """Whether it does nothing but multiply and sum, along axes that both operands have."""
        has_diagonal = any(len(set(axes)) < len(axes) for axes in self)
        return not has_diagonal and set(self.summed) == set(self.right) - set(self.result) != set()

    def kept(self, axes: str | set[str]) -> str:
        """Those of `axes` that the result has, in its order."""
        return "".join(letter for letter in self.result if letter in axes)

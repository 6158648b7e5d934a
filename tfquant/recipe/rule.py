"""A rule: which layers, and what precision their tensors get."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from tfquant.errors import TfquantError, check_choice
from tfquant.recipe.precision import Settings, SettingsLike

ROLES = ("weight", "bias", "activation", "input", "gradient", "weight_gradient")
SELECTORS = ("name", "layer", "position")
POSITIONS = ("first", "last")


@dataclass(frozen=True)
class Site:
    """Everything that a rule can select a layer by."""

    names: frozenset[str] = frozenset()
    kinds: frozenset[str] = frozenset()
    positions: frozenset[str] = frozenset()

    def __or__(self, other: "Site") -> "Site":
        return Site(self.names | other.names, self.kinds | other.kinds, self.positions | other.positions)


@dataclass(frozen=True, repr=False)
class Rule:
    """Gives the layers that it selects a format, or other settings, for each role that it names.

    >>> Rule(name="block1_*", layer="Conv2D", weight="int4", activation={"calibration": "minmax"})

    Args:
        name: Layer names or glob patterns. A nested model's name selects all that is in it.
        layer: Layer classes, their names, or families such as "convolution".
        position: "first" for the first weighted layers; "last" for the last ones and all after them.
        weight, bias, activation, input, gradient, weight_gradient: A format or a dict of settings.
            What a rule does not set, it inherits from earlier rules.
        skip: Drops what earlier rules set, which leaves the layers in float.
        optional: Allows the rule to match nothing.
    """

    name: str | Iterable[str] | None = None
    layer: str | type | Iterable[str | type] | None = None
    position: str | Iterable[str] | None = None
    weight: SettingsLike | None = None
    bias: SettingsLike | None = None
    activation: SettingsLike | None = None
    input: SettingsLike | None = None
    gradient: SettingsLike | None = None
    weight_gradient: SettingsLike | None = None
    skip: bool = False
    optional: bool = False

    def __post_init__(self) -> None:
        for key in (*SELECTORS, *ROLES):
            if (value := getattr(self, key)) is not None:
                object.__setattr__(self, key, Settings(value) if key in ROLES else _words(key, value))
        for position in self.position or ():
            check_choice("position", position, POSITIONS)
        check_flags(self, "skip", "optional")

    def selects(self, site: Site) -> bool:
        named = self.name is None or any(
            name == pattern or fnmatchcase(name, pattern) for pattern in self.name for name in site.names
        )
        return (
            named
            and (self.layer is None or not site.kinds.isdisjoint(self.layer))  # type: ignore[arg-type]
            and (self.position is None or not site.positions.isdisjoint(self.position))
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, as plain data."""
        return {key: _plain(value) for key, value in vars(self).items() if value is not None and value is not False}

    @classmethod
    def from_dict(cls, values: Any) -> "Rule":
        if not isinstance(values, Mapping):
            raise TfquantError(f'A rule is an object such as {{"weight": "int4"}}, not {str(values)[:80]!r}.')
        for key in values:
            check_choice("rule key", key, (field.name for field in dataclasses.fields(cls)))
        return cls(**values)

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self.to_dict().items())})"


def check_flags(owner: object, *names: str) -> None:
    """Raises unless each of these attributes is True or False."""
    for name in names:
        if not isinstance(getattr(owner, name), bool):
            raise TfquantError(f"{name} must be true or false, not {getattr(owner, name)!r}.")


def _words(key: str, value: Any) -> tuple[str, ...]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    words = tuple(item.__name__ if isinstance(item, type) else item for item in items)
    if not all(isinstance(word, str) for word in words):
        raise TfquantError(f"A rule's {key} is a string or a list of strings, not {str(value)[:80]}.")
    return words


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return value[0] if len(value) == 1 else list(value)
    return value.to_plain() if isinstance(value, Settings) else value

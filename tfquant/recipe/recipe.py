"""A recipe: ordered rules, and the few choices that concern the whole model."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from tfquant.errors import TfquantError, check_choice, suggestion
from tfquant.files import PathLike, as_path, read_text, replacing
from tfquant.recipe.migration import earlier_preset
from tfquant.recipe.precision import Precision, complete
from tfquant.recipe.presets import PRESETS
from tfquant.recipe.quantemu import is_quantemu, read_variables, rules_for
from tfquant.recipe.rule import ROLES, Rule, Site, check_flags

FORMAT_VERSION = 3


@dataclass(frozen=True)
class Recipe:
    """What precision each tensor gets. Later rules override earlier ones.

    >>> Recipe.preset("w4a8").with_rules(Rule(name="stem", weight="int8"))

    Args:
        rules: The rules, in order.
        batch_norm: "folded" fixes the statistics, "live" keeps updating them, "separate" leaves the layer
            alone, and "auto" is "live" for a batch norm that was never trained, else "folded".
        equalize: Cross-layer equalization and SmoothQuant: rescales channels so that they share a range well.
        compensate: Fits each layer's integers to its float outputs: by GPTQ, and under 7 bits by a regression too.
        correct_bias: Cancel the shift that rounding the weights causes in a layer's mean output.
        repair: Whether `quantize` may widen, rescale or leave in float the few tensors that ruin its result.
        keep_zeros: Whether training holds the weights that are zero at zero. "auto" does in kernels that were pruned.
        target: The runtime or chip whose operators and limits apply. None is onnxruntime and LiteRT.
        states: For each input that is a state, the output that is its next value, by name or position.
    """

    rules: Sequence[Rule] = ()
    _: KW_ONLY
    batch_norm: str = "auto"
    equalize: bool = True
    compensate: bool = True
    correct_bias: bool = True
    repair: bool = True
    keep_zeros: bool | str = "auto"
    target: str | None = None
    states: Mapping[str, str | int] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        rules = [self.rules] if isinstance(self.rules, Rule) else self.rules
        if not isinstance(rules, list | tuple):
            raise TfquantError(f"rules must be a list of rules, not {str(rules)[:80]!r}.")
        object.__setattr__(self, "rules", tuple(r if isinstance(r, Rule) else Rule.from_dict(r) for r in rules))
        check_choice("batch_norm", self.batch_norm, ("auto", "folded", "live", "separate"))
        check_flags(self, "equalize", "compensate", "correct_bias", "repair")
        if self.keep_zeros != "auto" and not isinstance(self.keep_zeros, bool):
            raise TfquantError(f'keep_zeros must be true, false or "auto", not {self.keep_zeros!r}.')
        if self.target is not None:
            check_choice("target", self.target, (name for name, preset in PRESETS.items() if "target" in preset))
        pairs = self.states.items() if isinstance(self.states, Mapping) else [(None, None)]
        if not all(isinstance(name, str) and type(output) in (str, int) for name, output in pairs):
            raise TfquantError(
                f'states maps inputs to outputs, as {{"h": "next_h"}} does, not {str(self.states)[:80]}.'
            )
        object.__setattr__(self, "states", dict(self.states))

    @classmethod
    def preset(cls, name: str) -> "Recipe":
        """The recipe that a name such as "int8" stands for."""
        check_choice("preset", name, PRESETS)
        return cls(**PRESETS[name])

    def with_rules(self, *rules: Rule) -> "Recipe":
        """A copy with more rules at the end, where they win."""
        return self.replace(rules=(*self.rules, *rules))

    def replace(self, **changes: Any) -> "Recipe":
        """A copy with other options, such as `keep_zeros=True`."""
        for key in changes:
            check_choice("recipe key", key, vars(self))
        return dataclasses.replace(self, **changes)

    def to_json(self) -> str:
        """JSON with one rule a line."""
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in fields.items() if key != "rules"]
        rules = ",\n".join(f"    {json.dumps(rule.to_dict(), ensure_ascii=False)}" for rule in self.rules)
        return "\n".join(["{", *lines, '  "rules": [', rules, "  ]", "}", ""])

    @classmethod
    def from_json(cls, text: str) -> "Recipe":
        """Reads `to_json`'s text. With a "preset" key, the rest is added to that preset, as its version had it."""
        try:
            values = json.loads(text, object_pairs_hook=_without_repeats)
        except (json.JSONDecodeError, RecursionError) as error:
            raise TfquantError(f"The recipe is not valid JSON: {error}. Correct it there.") from error
        if not isinstance(values, dict):
            raise TfquantError('A recipe is a JSON object such as {"preset": "int8", "rules": []}.')
        version = values.pop("format_version", FORMAT_VERSION)
        check_version(version, FORMAT_VERSION, "The recipe")
        for key in values:
            check_choice("recipe key", key, ("format_version", "preset", *vars(cls())))
        base = cls()
        if "preset" in values:
            name = values.pop("preset")
            earlier = earlier_preset(str(name), version)
            base = cls(**earlier) if earlier else cls.preset(name)
        return base.with_rules(*cls(values.pop("rules", ())).rules).replace(**values)

    def save(self, path: PathLike) -> None:
        """Writes the recipe as a JSON file, which `quantize` and the command take as it is."""
        with replacing(path) as draft:
            draft.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> "Recipe":
        """Reads a JSON recipe or a file of quantemu variables, whatever its name."""
        text = read_text(path, "recipe")
        if is_quantemu(text):
            return cls.from_quantemu(path)
        with _in_file(path):
            return cls.from_json(text)

    @classmethod
    def from_quantemu(cls, path: PathLike | None = None) -> "Recipe":
        """Reads quantemu's `ENABLE_QUANTOP_*` and `QUANTEMU_*` variables from a file, or else from the environment."""
        if path is None:
            rules = rules_for(os.environ)
        else:
            text = read_text(path, "quantemu file")
            with _in_file(path):
                rules = rules_for(read_variables(text))
        return cls(rules, batch_norm="separate", equalize=False)


RecipeLike = Recipe | PathLike


def as_recipe(recipe: RecipeLike) -> Recipe:
    """Takes a recipe, a preset's name or a file's path."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise TfquantError(f"recipe must be a Recipe, a preset's name or a path, not a {type(recipe).__name__}.")
    if recipe in PRESETS or not (Path(recipe).suffix or as_path(recipe).is_file()):
        return Recipe.preset(str(recipe))
    return Recipe.load(recipe)


def resolve(recipe: Recipe, site: Site) -> dict[str, Precision | None]:
    """The precision of each role that some rule sets for this layer. None is an explicit float32."""
    settings: dict[str, dict[str, Any]] = {}
    for rule in recipe.rules:
        if rule.selects(site):
            if rule.skip:
                settings.clear()
            for role in ROLES:
                if (given := getattr(rule, role)) is not None:
                    settings.setdefault(role, {}).update(given)
    return {role: complete(values, role) for role, values in settings.items() if "format" in values}


def check_all_rules_match(recipe: Recipe, sites: Sequence[Site]) -> None:
    """Raises for a rule that selects no layer, unless it is optional."""
    for rule in recipe.rules:
        if not rule.optional and not any(map(rule.selects, sites)):
            wanted: Iterable[Any] = rule.name or rule.layer or rule.position or ()  # type: ignore[assignment]
            choices = sorted({word for site in sites for word in (site.names if rule.name else site.kinds)})
            unknown = [word for word in wanted if word not in choices]
            hint = suggestion(unknown[0], choices) if unknown else "Its selectors must all hold for one layer."
            raise TfquantError(f"{rule} matches no layer. {hint} To allow this, set optional=True.")


def check_version(version: Any, newest: int, what: str) -> None:
    """Raises for a format version that this release cannot read."""
    if not isinstance(version, int) or version < 1:
        raise TfquantError(f"{what} has an invalid format_version, {version!r}. It should be {newest}.")
    if version > newest:
        raise TfquantError(
            f"{what} was written by a newer tfquant (format version {version}; this one reads up to {newest}). "
            "Upgrade tfquant."
        )


@contextlib.contextmanager
def _in_file(path: PathLike) -> Iterator[None]:
    try:
        yield
    except TfquantError as error:
        raise TfquantError(f"{path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise TfquantError(f"The key {key!r} is given twice in one object. Keep one.")
        values[key] = value
    return values

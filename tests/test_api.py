"""What the user docs show of the API. A line of api.txt goes only with an upgrade step in CHANGELOG.md."""

import inspect
import re
from pathlib import Path

import tfquant
import tfquant.compat
import tfquant.compat.tfmot
from tfquant.analysis import exported, inspection, results
from tfquant.exporting.report import ExportReport
from tfquant.recipe.presets import PRESETS
from tfquant_command.arguments import make_parser

MODULES = [tfquant, tfquant.formats, tfquant.callbacks, tfquant.compat, tfquant.compat.tfmot]
MODULES += [tfquant.compat.vitis_quantize, tfquant.compat.vitis_inspect]
RESULTS = [ExportReport, results.Comparison, exported.FileComparison, inspection.Inspection]
# What these classes offer beyond their constructor and Keras's own methods is for tfquant itself.
ONLY_CONSTRUCTED = ("Quantizer", "QuantizeWrapper", "Freeze", "Monitor", "Rule", *tfquant.formats.__all__)


ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.stem != "architecture")]
MANUAL = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)


def is_documented(name, docstring=""):
    """In a page of the manual, or in a docstring, which the API reference shows."""
    return re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", MANUAL + docstring) is not None


def parameters(name, function):
    """A line for each, so that a new one changes no other."""
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name in ("self", "kwargs"):
            continue
        place = "keyword" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else index
        if is_documented(parameter.name, inspect.getdoc(function) or "") or parameter.default is parameter.empty:
            yield f"{name} {place}: {parameter.replace(annotation=parameter.empty)}"


def current_api():
    for module in MODULES:
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            is_class = inspect.isclass(value)
            yield from parameters(path, value) if callable(value) and "Tfquant" not in name else [path]
            for member in vars(value) if is_class and name not in ONLY_CONSTRUCTED else ():
                if not member.startswith("_") and inspect.isroutine(getattr(value, member)):
                    yield from parameters(f"{path}.{member}", getattr(value, member))
    for result in RESULTS:
        members = {*dir(result), *result.__dataclass_fields__}
        yield from (
            f"{result.__name__}.{member}" for member in sorted(members) if member[0] != "_" and is_documented(member)
        )
    yield from (f"preset {name}" for name in PRESETS)
    for name, parser in make_parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions[1:]:
            yield from (f"command {name} {flag}" for flag in action.option_strings or [action.dest])


def test_the_public_api_is_pinned():
    pinned, current = set(Path(__file__).with_name("api.txt").read_text().splitlines()), set(current_api())
    assert pinned - current == set(), "These are gone or changed, which breaks users' programs."
    assert current - pinned == set(), "These are new. If they are to be kept for good, add them to api.txt."

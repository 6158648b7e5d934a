"""Strategy files: options as JSON, in sections."""

import json
from collections.abc import Mapping

from tfquant.compat.vitis.options import SELECTION, TENSORS, Options, checked, defaults, recipe_for
from tfquant.errors import TfquantError
from tfquant.files import PathLike, read_text, replacing


def write_strategy(path: PathLike, strategy: str, options: Options, verbose: int) -> None:
    """Options about tensors and those that were changed; from `verbose` 1 all; from 2 also the layers' rules."""
    usual = defaults(strategy)
    tensors = {name: value for name, value in options.items() if name.startswith(TENSORS) or name in SELECTION}
    others = {name: v for name, v in options.items() if name not in tensors and (verbose or v != usual[name])}
    content = {"quantize_registry_config": {"user_quantize_config": tensors}, "optimize_pipeline_config": others}
    with replacing(path) as draft:
        rules = {"rules": _rules(strategy, options)} if verbose > 1 else {}
        draft.write_text(json.dumps(content | rules, indent=2) + "\n", encoding="utf-8")


def read_strategy(source: PathLike | Options, strategy: str, options: Options) -> Options:
    """`options` with the changes from a file or dict."""
    try:
        content = source if isinstance(source, Mapping) else json.loads(read_text(source, "strategy"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise TfquantError(f"The strategy {source} is not valid JSON: {error}. Correct it there.") from error
    if not isinstance(content, Mapping):
        raise TfquantError(f'The strategy {source} must be a JSON object, such as {{"weight_bit": 4}}.')
    content = dict(content)
    rules = content.pop("rules", None)
    options = options | checked(strategy, *_sections(content))
    if rules not in (None, _rules(strategy, options)):
        raise TfquantError('"rules" follows from the options, and differs from them here. Remove it from the strategy.')
    recipe_for(strategy, options)
    return options


def _sections(content: Mapping) -> list[Options]:
    inner = {
        name: value
        for name, value in content.items()
        if name.endswith("_config") and name != "layer_config" and isinstance(value, Mapping)
    }
    own = {name: value for name, value in content.items() if name not in inner}
    return [own, *(section for value in inner.values() for section in _sections(value))]


def _rules(strategy: str, options: Options) -> list[Options]:
    return [rule.to_dict() for rule in recipe_for(strategy, options).rules]

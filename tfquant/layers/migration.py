"""The configs of layers stored in earlier format versions, as the present version has them.

A migration keeps the layer's variables as they were stored, since the weights and the optimizer's state in a file
are matched to them by position.
"""

import json
from typing import Any

Config = dict[str, Any]


def migrate_quantizer(config: Config) -> Config:
    """Before version 3, the flags `track` and `adapt` said with `update` what a range does in training."""
    if "track" not in config:
        return config
    config = {key: value for key, value in config.items() if key != "adapt"}
    tracks = config.pop("track")
    precision = _with_update(config["precision"], tracks, is_weight=config["role"] != "activation")
    return {**config, "precision": precision, "has_extremes": tracks}


def migrate_wrapper(config: Config) -> Config:
    """The same for the quantizers inside a wrapper."""
    if "track" not in config:
        return config
    config = {key: value for key, value in config.items() if key != "adapt"}
    tracks = config.pop("track")
    precisions = {role: _with_update(config[role], tracks, is_weight=True) for role in ("weight", "bias")}
    return {**config, **precisions, "has_extremes": tracks}


def migrate_operation(config: Config) -> Config:
    """Before version 3, an operation's name began with its private module in Keras."""
    path, *rest = json.loads(config["spec"])
    return {**config, "spec": json.dumps([str(path).rpartition(".")[2], *rest])}


def _with_update(precision: Config | None, tracks: bool, is_weight: bool) -> Config | None:
    """A range that was not learned has no variable for that, so it can only follow its weights, or widen."""
    if precision is None or precision["update"] in ("fixed", "learned"):
        return precision
    is_tracked = tracks and (is_weight or precision["update"] == "tracked")
    return {**precision, "update": "tracked" if is_tracked else "widened"}

"""What a preset's name meant in earlier format versions. A recipe file that names one keeps that meaning."""

from typing import Any

Preset = dict[str, Any]

_EIGHT_BITS = {"weight": "int8_narrow", "bias": "int32", "activation": "uint8"}
_FOUR_BIT_WEIGHTS = [
    {**_EIGHT_BITS, "weight": {"format": "int8_narrow", "update": "learned"}},
    {"layer": ["convolution", "dense", "embedding", "recurrent"], "weight": "int4", "optional": True},
    {"position": ["first", "last"], "weight": "int8_narrow", "optional": True},
]
_FOUR_BIT_ACTIVATIONS = [
    {"activation": {"format": "uint4", "update": "learned"}},
    {"position": ["first", "last"], "input": {"format": "uint8", "update": "learned"}, "optional": True},
    {"position": "last", "activation": "uint8", "optional": True},
]

_DYNAMIC = {"format": "int8_narrow", "scale": "dynamic"}
_DYNAMIC_PRODUCTS = [
    {"layer": "dense", "weight": "int7_narrow", "input": _DYNAMIC, "optional": True},
    {"layer": "convolution", "weight": "int7_narrow", "input": {**_DYNAMIC, "granularity": "sample"}, "optional": True},
    {"layer": "embedding", "weight": {"format": "int8_narrow", "granularity": "row"}, "optional": True},
    {"layer": "recurrent", "weight": "int8_narrow", "optional": True},
]
_HEAD = {"weight": {"format": "int7_narrow", "granularity": "channel"}, "input": _DYNAMIC}
_GROUPS = [
    {"layer": "dense", "weight": {"format": "uint4", "granularity": "group"}, "input": "float32", "optional": True},
    {"layer": "dense", "position": "last", **_HEAD, "optional": True},
]

# By the last format version in which each had this meaning.
_EARLIER: dict[int, dict[str, Preset]] = {
    1: {
        "int8": {"rules": [_EIGHT_BITS]},
        "int8-symmetric": {"rules": [{**_EIGHT_BITS, "activation": "int8"}]},
        "w4a8": {"rules": _FOUR_BIT_WEIGHTS},
    },
    2: {
        "w4a4": {"rules": [*_FOUR_BIT_WEIGHTS, *_FOUR_BIT_ACTIVATIONS]},
        "int8-dynamic": {"rules": _DYNAMIC_PRODUCTS},
        "int4-groups": {"rules": [*_DYNAMIC_PRODUCTS, *_GROUPS]},
    },
}


def earlier_preset(name: str, version: int) -> Preset | None:
    """The preset as it was in that format version, or None if it is still the same."""
    for last_version, presets in _EARLIER.items():
        if version <= last_version and name in presets:
            return presets[name]
    return None

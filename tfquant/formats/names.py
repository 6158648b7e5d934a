"""Formats by name. Stored models and recipes hold these names, so none may change its meaning."""

import functools
import re

from tfquant.errors import TfquantError, suggestion
from tfquant.formats.base import Format
from tfquant.formats.block import STANDARD_NAMES, WHOLE_AXIS, Block
from tfquant.formats.floating import SHORT_NAMES, Float, Log2
from tfquant.formats.integer import Integer
from tfquant.formats.posit import Posit
from tfquant.formats.sign import Binary, Ternary

_ALIASES = {short: name for name, short in STANDARD_NAMES.items()} | {
    "log2": "log2_8",
    "mxfp8_e4m3": "mxfp8",
    "mxfp6_e3m2": "mxfp6",
    "mxfp4_e2m1": "mxfp4",
}
_FLOAT_STEMS = {short: name for name, short in SHORT_NAMES.items()}
_FLOAT = r"float(\d{1,3})_e(\d{1,3})m(\d{1,3})(fn|fn_nan|fn_nonan|fnuz)?(_ftz)?(_sat)?"
_BLOCK = r"(?:dynamic|(token|block\d{1,9})(?:_axis(-?\d{1,3}))?(_spatial)?(_nopartial)?)(?:_(pow2|e4m3))?_(.+)"
_EXAMPLES = (
    *("int8", "uint8", "int4", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "posit8_0", "log2", "mxfp4"),
    *("dynamic_int8", "block32_int8", "int16", "int8_narrow", "ternary", "binary", "float16_ftz", "posit16_1"),
    *("float8_e4m3fn_sat", "float8_e5m2_sat", "float8_e4m3fnuz", "float6_e3m2fn", "float6_e2m3fn", "float4_e2m1fn"),
    *("dynamic_uint8", "token_int8", "dynamic_float8_e5m2", "block16_pow2_int8", "block16_spatial_int8", *_ALIASES),
)


def get(format: Format | str) -> Format:
    """The format that a name such as "int8" stands for. A format is returned as it is."""
    if isinstance(format, Format):
        return format
    name = str(format)[:200]
    try:
        found = _parse(name)
    except TfquantError as error:
        raise TfquantError(str(error) if name in str(error) else f"Number format {name!r}: {error}") from None
    if found is None:
        raise TfquantError(f"Unknown number format {name!r}. {suggestion(name, _EXAMPLES)}")
    return found


@functools.lru_cache(maxsize=256)
def _parse(name: str) -> Format | None:
    if name in _ALIASES:
        return _parse(_ALIASES[name])
    if name in ("ternary", "binary"):
        return Ternary() if name == "ternary" else Binary()
    if match := re.fullmatch(r"(u?)int(\d{1,3})(_narrow)?", name):
        return Integer(int(match[2]), signed=not match[1], narrow=bool(match[3]))
    if match := re.fullmatch(r"posit(\d{1,3})_(\d{1,3})", name):
        return Posit(int(match[1]), int(match[2]))
    if match := re.fullmatch(r"log2_(\d{1,3})", name):
        return Log2(int(match[1]))
    if match := re.fullmatch(r"(b?float16|float32)((?:_ftz)?(?:_sat)?)", name):
        return _parse(_FLOAT_STEMS[match[1]] + match[2])
    if match := re.fullmatch(_FLOAT, name):
        bits, exponent, mantissa = map(int, match.groups()[:3])
        if bits != 1 + exponent + mantissa:
            raise TfquantError(f"{name} does not exist: with the sign, its bits add up to {1 + exponent + mantissa}.")
        encodings = {"fn": "nan" if bits >= 8 else "finite", "fn_nan": "nan", "fn_nonan": "finite", "fnuz": "fnuz"}
        encoding = encodings.get(match[4], "ieee")
        return Float(exponent, mantissa, encoding=encoding, subnormals=not match[5], saturate=bool(match[6]))
    if (match := re.fullmatch(_BLOCK, name)) and (element := _parse(match[6])):
        size = None if not match[1] else WHOLE_AXIS if match[1] == "token" else int(match[1].removeprefix("block"))
        axis = int(match[2] or -1)
        return Block(element, size, axis=axis, spatial=bool(match[3]), partial=not match[4], scale=match[5] or "float")
    return None

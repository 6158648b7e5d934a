"""The named recipes, written as they would be in a JSON file. Each target adds its own."""

from typing import Any

_LEARNED = {"update": "learned"}
_E4M3 = {"format": "float8_e4m3fn_sat", "scale": "float", "granularity": "tensor", "calibration": "minmax"}

_INT8 = {"weight": "int8_narrow", "bias": "int32", "activation": "uint8"}
_DEPTHWISE = ["DepthwiseConv1D", "DepthwiseConv2D"]

# On x86 without VNNI, onnxruntime's fast kernels saturate on wider weights. Its depthwise kernel does not.
_SEVEN_BITS = {"layer": ["convolution", "dense"], "weight": "int7", "optional": True}
_ANY_X86 = [_SEVEN_BITS, {"layer": _DEPTHWISE, "weight": "int8_narrow", "optional": True}]

# The first and last weighted layers are small and sensitive, so they keep their width.
_FOUR_BIT_WEIGHTS: list[dict[str, Any]] = [
    {**_INT8, "weight": {"format": "int8_narrow", **_LEARNED}},
    {"layer": ["convolution", "dense", "embedding", "recurrent"], "weight": "int4", "optional": True},
    {"position": ["first", "last"], "weight": "int8_narrow", "optional": True},
]


def _four_bit_inputs(weight: str) -> list[dict[str, Any]]:
    """Sums and outputs cost no multiplications, so only what a product reads has 4 bits."""
    return [
        *_FOUR_BIT_WEIGHTS,
        {"layer": ["convolution", "dense"], "weight": weight, "input": "uint4", "optional": True},
        {"position": ["first", "last"], "weight": "int8_narrow", "input": "uint8", "optional": True},
    ]


_DYNAMIC = {"format": "int8_narrow", "scale": "dynamic"}
# Seven bits keep a dense layer from saturating on x86 without VNNI. A convolution's positions share a scale.
_DYNAMIC_PRODUCTS = [
    {"layer": "dense", "weight": "int7_narrow", "input": _DYNAMIC, "optional": True},
    {"layer": "convolution", "weight": "int8_narrow", "input": {**_DYNAMIC, "granularity": "sample"}, "optional": True},
    # A depthwise kernel does too little with each input to repay its rounding.
    {"layer": _DEPTHWISE, "weight": "int8_narrow", "input": "float32", "optional": True},
    {"layer": "embedding", "weight": {"format": "int8_narrow", "granularity": "row"}, "optional": True},
    {"layer": "recurrent", "weight": "int8_narrow", "optional": True},
]
_GROUPS = {"format": "uint4", "granularity": "group"}
# A language model's head reads large outliers. With rounded inputs it gets SmoothQuant, which tames them.
_HEAD = {"weight": {"format": "int7_narrow", "granularity": "channel"}, "input": _DYNAMIC}

PRESETS: dict[str, dict[str, Any]] = {
    "int8": {"rules": [_INT8, *_ANY_X86]},
    "w8a8": {"rules": [_INT8]},
    "int8-symmetric": {"rules": [{**_INT8, "activation": "int8"}, *_ANY_X86]},
    "w7a8": {"rules": [{**_INT8, "weight": "int7_narrow"}]},
    # Sixteen bits have steps to spare, so nothing is gained by clipping.
    "w8a16": {"rules": [{**_INT8, "activation": {"format": "int16", "calibration": "minmax"}}]},
    "w4a8": {"rules": [*_FOUR_BIT_WEIGHTS, {**_SEVEN_BITS, "position": ["first", "last"]}]},
    # With so few levels, a grid without a zero point would waste much of one.
    "w4a4": {"rules": _four_bit_inputs("uint4")},
    "w2a4": {"rules": _four_bit_inputs("uint2")},
    "int8-dynamic": {"rules": _DYNAMIC_PRODUCTS},
    "int4-groups": {
        "rules": [
            *_DYNAMIC_PRODUCTS,
            {"layer": "dense", "weight": _GROUPS, "input": "float32", "optional": True},
            {"layer": "dense", "position": "last", **_HEAD, "optional": True},
        ]
    },
    "fp8": {
        "batch_norm": "separate",
        "equalize": False,
        "rules": [
            {
                "layer": ["convolution", "dense", "matmul"],
                "weight": {**_E4M3, "update": "tracked"},
                "input": {**_E4M3, "update": "tracked"},
                "gradient": "dynamic_float8_e5m2",
            }
        ],
    },
}

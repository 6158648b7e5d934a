"""TFLite's integer kernels. Each has two operator versions: for 8-bit and for 16-bit activations, 0 if it lacks one."""

from typing import NamedTuple


class Product(NamedTuple):
    """Where an operation with a kernel has its operands, and along which axis the kernel's scale may vary."""

    input: int
    bias: int
    axis: int
    int4_version: int
    hybrid_version: int
    """That of the kernel which rounds a float input itself."""


PRODUCTS = {
    "CONV_2D": Product(input=0, bias=2, axis=0, int4_version=7, hybrid_version=5),
    "DEPTHWISE_CONV_2D": Product(input=0, bias=2, axis=3, int4_version=7, hybrid_version=6),
    "FULLY_CONNECTED": Product(input=0, bias=2, axis=0, int4_version=10, hybrid_version=12),
    "TRANSPOSE_CONV": Product(input=2, bias=3, axis=0, int4_version=0, hybrid_version=0),
}

RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE")

MOVES = {
    **{"RESHAPE": (1, 1), "SQUEEZE": (1, 1), "EXPAND_DIMS": (1, 1), "TRANSPOSE": (2, 5), "REVERSE_V2": (3, 1)},
    **{"CONCATENATION": (2, 3), "PACK": (2, 3), "UNPACK": (2, 4), "SPLIT": (2, 4), "SPLIT_V": (2, 1)},
    **{"SLICE": (2, 4), "STRIDED_SLICE": (2, 1), "GATHER": (2, 4), "TILE": (3, 3), "BROADCAST_TO": (3, 3)},
    **{"PAD": (2, 3), "PADV2": (2, 3), "MIRROR_PAD": (2, 3), "RESIZE_NEAREST_NEIGHBOR": (2, 4)},
    **{"SPACE_TO_DEPTH": (2, 0), "DEPTH_TO_SPACE": (2, 0), "SPACE_TO_BATCH_ND": (2, 4), "BATCH_TO_SPACE_ND": (2, 4)},
    **{"MAX_POOL_2D": (2, 3), "REDUCE_MAX": (2, 3), "REDUCE_MIN": (2, 3), "MAXIMUM": (2, 4), "MINIMUM": (2, 4)},
    "RELU": (2, 3),
}
"""These only pick among values, so it makes no difference whether they come before or after a rounding."""

KEEP_GRID = {"AVERAGE_POOL_2D": (2, 3), "RESIZE_BILINEAR": (2, 4)}
"""These compute new values, but only on their input's grid."""

COMPUTE = {
    **{"CONV_2D": (3, 4), "DEPTHWISE_CONV_2D": (3, 5), "FULLY_CONNECTED": (4, 7), "TRANSPOSE_CONV": (4, 4)},
    **{"ADD": (2, 3), "SUB": (2, 5), "MUL": (3, 4), "SQUARED_DIFFERENCE": (2, 0), "BATCH_MATMUL": (2, 3)},
    **{"MEAN": (2, 3), "SUM": (2, 2), "ABS": (2, 3), "EXP": (2, 2), "SOFTMAX": (2, 3), "LOGISTIC": (2, 3)},
    **{"TANH": (2, 3), "RELU6": (2, 3), "RELU_N1_TO_1": (1, 0), "RELU_0_TO_1": (1, 0), "LEAKY_RELU": (1, 2)},
    **{"PRELU": (1, 0), "ELU": (1, 0), "GELU": (2, 0), "HARD_SWISH": (1, 0)},
}

FIXED_OUTPUTS = {
    "SOFTMAX": {"int8": (2**-8, -128), "int16": (2**-15, 0)},
    "LOGISTIC": {"int8": (2**-8, -128), "int16": (2**-15, 0)},
    "TANH": {"int8": (2**-7, 0), "int16": (2**-15, 0)},
}
"""The scale and zero point that the specification prescribes."""


def version_for(kind: str, dtype: str) -> int:
    """0 if the operation has no kernel for this type."""
    return (MOVES.get(kind) or KEEP_GRID.get(kind) or COMPUTE.get(kind) or (0, 0))[dtype == "int16"]

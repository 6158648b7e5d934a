"""The operators that TFLite Micro has, and how to refuse the others."""

from collections.abc import Callable
from dataclasses import replace

from tfquant.errors import TfquantError
from tfquant.exporting.tflite.editor import Op, Subgraph

_OPERATORS = """
    ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL CONCATENATION
    CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV
    FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION LEAKY_RELU LESS
    LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD
    MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH
    SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    WHILE ZEROS_LIKE
"""
OPERATORS = frozenset(_OPERATORS.split())

FLOAT_ONLY = {
    "int8": {"EXP"},
    "int16": {"EXP", "GATHER", "MIRROR_PAD", "RESIZE_BILINEAR", "REDUCE_MAX", "REDUCE_MIN"}
    | {"SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"},
}
"""The integer kernels that LiteRT has and TFLite Micro lacks."""

MOST_CONCATENATED = 10

_ADVICE = {
    "GELU": "Use relu, swish or hard_swish",
    "CONV_3D": "Use 2-D convolutions",
    "CONV_3D_TRANSPOSE": "Use 2-D convolutions",
    "RFFT2D": "Compute the spectrogram in the firmware, and make it the model's input",
}


def refuse_missing(subgraphs: list[Subgraph]) -> None:
    """Raises, naming the layers, if TFLite Micro lacks an operator of the file."""
    ops = [op for subgraph in subgraphs for op in subgraph.ops if op.kind not in OPERATORS]
    if ops:
        uses = ", ".join(dict.fromkeys(f"{op.layers[0]} uses {op.kind}" for op in ops))
        advice = next((_ADVICE[op.kind] for op in ops if op.kind in _ADVICE), "Replace that layer")
        raise TfquantError(f"{uses}, which TFLite Micro does not have. {advice}.")


def first_failing(subgraphs: list[Subgraph], attempt: Callable[[list[Subgraph]], object]) -> Op:
    """The operation from which on `attempt` raises `RuntimeError`. A tool that aborts does not say where."""
    main, *bodies = subgraphs
    works, fails = 0, len(main.ops)
    while fails - works > 1:
        ops = main.ops[: (works + fails) // 2]
        try:
            attempt([replace(main, ops=ops, outputs=ops[-1].outputs[:1]), *bodies])
            works = len(ops)
        except RuntimeError:
            fails = len(ops)
    return main.ops[fails - 1]


def resolver_method(kind: str) -> str:
    """That of `MicroMutableOpResolver` which adds the operator."""
    irregular = {"BATCH_MATMUL": "BatchMatMul", "CUMSUM": "CumSum", "PADV2": "PadV2"}
    return "Add" + irregular.get(kind, kind.title().replace("_", "").replace("-", ""))

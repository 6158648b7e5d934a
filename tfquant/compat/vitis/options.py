"""The strategies and options of `vai_q_tensorflow2`, and the recipe that they stand for."""

import glob
from collections.abc import Iterable
from typing import Any

from tfquant import formats
from tfquant.errors import TfquantError, check_choice
from tfquant.recipe import Recipe, Rule

Options = dict[str, Any]

STRATEGIES = {name: name for name in ("pof2s", "pof2s_tqt", "fs", "fsx")} | {"8bit": "pof2s", "8bit_tqt": "pof2s_tqt"}
TENSORS = ("input", "weight", "bias", "activation")

_METHODS = ("minmax", "mse", "kl", "percentile")
_ROUNDINGS = ("nearest_even", "half_up", "half_away", "floor")
# Vitis rounds activations half up, which no ONNX runtime does. So all round to even unless told otherwise.
_TENSOR = {"bit": 8, "symmetry": True, "per_channel": False, "round_mode": 0, "unsigned": False, "narrow_range": False}
_DEFAULT_METHODS = {
    "pof2s": {"input": 0, "weight": 1, "bias": 1, "activation": 1},
    "pof2s_tqt": {"input": 0, "weight": 0, "bias": 0, "activation": 0},
    "fs": {"input": 2, "weight": 0, "activation": 2},
    "fsx": {"input": 2, "weight": 0, "bias": 0, "activation": 2},
}

SELECTION: Options = {"input_layers": [], "output_layers": [], "ignore_layers": [], "layer_config": {}}
OUTPUT: Options = {"output_format": "", "onnx_opset_version": 17, "output_dir": "./quantize_results/"}
TRAINING: Options = {"train_with_bn": False, "freeze_bn_delay": -1}
FROM_DATA: Options = {"include_cle": True, "include_fast_ft": False, "include_bias_corr": False}
_OTHERS: Options = {
    "convert_datatype": "",
    "remove_dropout": True,
    "convert_relu6_to_relu": False,
    # Files hold QuantizeLinear nodes with float scales either way.
    "convert_to_fs_quantize_strategy": False,
}

_NPU = (
    *(f"convert_{name}_to_dpu_version" for name in ("hard_sigmoid", "average_pooling2d", "leaky_relu")),
    *(f"adjust_dpu_shift_{name}" for name in ("cut", "bias", "bias_leakyrelu", "read", "write", "swish")),
    *("adjust_dpu_sigmoid", "align_concat", "align_pool"),
)
# Options that keep their default, by the reason.
_FIXED: dict[str, Options] = {
    "these rewrites are always made": {
        "separate_conv_act": True,
        "separable_conv": True,
        "convert_tf_op_to_keras": True,
    },
    "equalization is one search for the least noise, and include_cle switches it": {
        "cle_steps": 10,
        "cle_balance_method": "max",
        "cle_weight_threshold": 0.1,
    },
    "equalization crosses a ReLU6 only where that changes nothing": {"cle_to_relu6": False},
    "include_fast_ft solves for the rounding directly, without epochs": {"fast_ft_epochs": 10},
    "that hardware version is not simulated": {
        "convert_softmax_to_dpu_version": False,
        "convert_layernorm_to_dpu_version": False,
    },
}
_REASONS = {name: reason for reason, group in _FIXED.items() for name in group}
_REASONS |= dict.fromkeys(_NPU, "the NPU's operators and limits come together, with pof2s and pof2s_tqt")

_ALIASES = {
    "fold_bn": "convert_bn_to_dwconv",
    "replace_relu6": "convert_relu6_to_relu",
    "forced_cle": "cle_to_relu6",
    "replace_sigmoid": "convert_sigmoid_to_hard_sigmoid",
    "replace_hard_sigmoid": "convert_hard_sigmoid_to_dpu_version",
    "replace_average_pooling2d": "convert_average_pooling2d_to_dpu_version",
    "replace_leaky_relu": "convert_leaky_relu_to_dpu_version",
    "convert_tf_op": "convert_tf_op_to_keras",
    "balance_method": "cle_balance_method",
    "weight_threshold": "cle_weight_threshold",
}
_CHOICES = {
    "output_format": ("", "h5", "onnx", "pb", "tf"),
    "convert_datatype": ("", "float16", "bfloat16", "float32"),
    **{f"{tensor}_round_mode": (0, 1, 2, 3) for tensor in TENSORS},
    **{f"{tensor}_method": (0, 1, 2, 3) for tensor in ("input", "activation")},
    **{f"{tensor}_method": (0, 1) for tensor in ("weight", "bias")},
}


def defaults(strategy: str) -> Options:
    """Every option that the strategy has."""
    for_npu = strategy.startswith("pof2s")
    options: Options = {}
    for tensor, method in _DEFAULT_METHODS[strategy].items():
        options |= {f"{tensor}_{key}": value for key, value in {**_TENSOR, "method": method}.items()}
    if not for_npu:
        options |= {"weight_per_channel": True, "input_method_percentile": 99.9999}
        options["activation_method_percentile"] = 99.9999
    options |= dict.fromkeys(("fold_conv_bn", "convert_bn_to_dwconv"), strategy != "fs")
    options |= dict.fromkeys(("convert_sigmoid_to_hard_sigmoid", *_NPU), for_npu)
    for group in (SELECTION, OUTPUT, TRAINING, FROM_DATA, _OTHERS, *_FIXED.values()):
        options |= group
    return options


def checked(strategy: str, *given: Options | None) -> Options:
    """The options under their present names. Raises for any that would not be honoured."""
    known = defaults(strategy)
    options: Options = {}
    for word, value in (item for group in given for item in (group or {}).items()):
        name = _ALIASES.get(word, word)
        if name not in known and name in defaults("fsx"):
            raise TfquantError(f"The strategy {strategy} has no use for {word}. Leave it out, or choose fsx.")
        check_choice("option", word, [*known, *_ALIASES])
        default = known[name]
        if isinstance(default, list) and isinstance(value, str | tuple):
            value = [value] if isinstance(value, str) else list(value)
        value = str(value) if name == "output_dir" else value
        kinds = {bool: (bool, int), float: (float, int)}.get(type(default), (type(default),))
        if type(value) not in kinds or (isinstance(default, bool) and value not in (0, 1)):
            raise TfquantError(f"{word} takes a {type(default).__name__}, such as {default!r}, not {value!r}.")
        if name in _REASONS and value != default:
            raise TfquantError(f"{word}={value!r} is not supported: {_REASONS[name]}. Leave it out.")
        if value not in _CHOICES.get(name, [value]):
            raise TfquantError(f"{word}={value!r} is not supported. Choose from {list(_CHOICES[name])}.")
        if options.setdefault(name, type(default)(value)) != value:
            raise TfquantError(f"{name} is given twice, as {options[name]!r} and {value!r}. Keep one.")
    return options


def refuse(given: Options, names: Iterable[str], why: str) -> None:
    """Raises if one of these options asks for something, which this call cannot give."""
    idle = OUTPUT | TRAINING
    for name in names:
        if name in given and given[name] != idle.get(name, False):
            raise TfquantError(f"{name}={given[name]!r} would have no effect: {why}.")


def recipe_for(strategy: str, options: Options, inside: list[str] | None = None, training: bool = False) -> Recipe:
    """`inside` names the layers between `input_layers` and `output_layers`, if those are set."""
    names = None if inside is None else [glob.escape(name) for name in inside]
    for_npu = strategy.startswith("pof2s") and not options["convert_datatype"]
    if options["convert_datatype"]:
        changed = (name for name, value in defaults(strategy).items() if options[name] != value)
        if name := next((name for name in changed if name not in {*SELECTION, *OUTPUT, *_OTHERS}), None):
            raise TfquantError(f"{name} would have no effect, since convert_datatype only rounds. Leave one out.")
        rules = [Rule(name=names, **_as_type(options["convert_datatype"]))]
    else:
        rules = _integer_rules(strategy, options, names, training)
    for name, dtype in options["layer_config"].items():
        settings = _as_type(dtype)
        if "activation" in settings and strategy == "fs" and not options["convert_datatype"]:
            settings = {"weight": settings["weight"], "input": settings["activation"]}
        rules.append(Rule(name=glob.escape(name), **settings))
    rules += [Rule(name=glob.escape(name), skip=True) for name in options["ignore_layers"]]

    if options["fold_conv_bn"] != options["convert_bn_to_dwconv"]:
        raise TfquantError("fold_conv_bn and convert_bn_to_dwconv (fold_bn) work together. Give both the same value.")
    if options["freeze_bn_delay"] >= 0 and not options["fold_conv_bn"]:
        raise TfquantError(
            "freeze_bn_delay freezes folded batch norms only. Set fold_conv_bn, or use callbacks.Freeze."
        )
    if (options["include_fast_ft"] or options["include_bias_corr"]) and options["weight_round_mode"]:
        raise TfquantError("include_fast_ft and include_bias_corr need weight_round_mode=0. Leave one of them out.")
    if options["convert_sigmoid_to_hard_sigmoid"] and not strategy.startswith("pof2s"):
        raise TfquantError(
            "The hard sigmoid belongs to pof2s and pof2s_tqt. Leave out convert_sigmoid_to_hard_sigmoid."
        )
    return Recipe(
        rules,
        batch_norm="folded" if options["fold_conv_bn"] else "separate",
        equalize=options["include_cle"] and not options["convert_datatype"],
        compensate=options["include_fast_ft"],
        correct_bias=options["include_bias_corr"],
        target="ryzen-ai" if for_npu else None,
    )


def _integer_rules(strategy: str, options: Options, names: list[str] | None, training: bool) -> list[Rule]:
    roles = {tensor: _settings(strategy, options, tensor, training) for tensor in _DEFAULT_METHODS[strategy]}
    if strategy == "fs":
        products: Options = {"name": names, "layer": ["convolution", "dense"], "optional": True}
        return [
            Rule(**products, weight=roles["weight"], input=roles["activation"]),
            Rule(**products, position="first", input=roles["input"]),
        ]
    floats = ["softmax"] if options["convert_sigmoid_to_hard_sigmoid"] or strategy == "fsx" else ["softmax", "sigmoid"]
    return [
        Rule(name=names, weight=roles["weight"], bias=roles["bias"], activation=roles["activation"]),
        Rule(layer="InputLayer", activation=roles["input"]),
        Rule(layer=floats, skip=True, optional=True),
    ]


def _settings(strategy: str, options: Options, tensor: str, training: bool) -> Options:
    own = {name.removeprefix(f"{tensor}_"): value for name, value in options.items() if name.startswith(f"{tensor}_")}
    if own["per_channel"] and tensor != "weight":
        raise TfquantError(f"Only weights have a scale per channel. Leave out {tensor}_per_channel.")
    if "method_percentile" in own and own["method"] != 3 and own["method_percentile"] != 99.9999:
        raise TfquantError(f"{tensor}_method_percentile would have no effect. Set {tensor}_method=3 with it.")
    format = formats.Integer(own["bit"], signed=not own["unsigned"], narrow=own["narrow_range"])
    # Weights whose scales followed them at each step could not be equalized first, so they learn theirs.
    tracks = training and strategy != "pof2s_tqt" and tensor in ("input", "activation")
    return {
        "format": format,
        "scale": "derived" if own["bit"] == 32 else "power_of_two" if strategy.startswith("pof2s") else "float",
        "granularity": "channel" if own["per_channel"] else "tensor",
        "zero_point": not own["symmetry"],
        "rounding": _ROUNDINGS[own["round_mode"]],
        "calibration": _METHODS[own["method"]],
        "percentile": own.get("method_percentile", 99.9999),
        "update": "tracked" if tracks else "learned",
    }


def _as_type(dtype: str) -> Options:
    """The rule arguments that give a layer's tensors this type."""
    if dtype == "float32":
        return {"skip": True}
    settings: Options = {"format": formats.get(dtype)}
    if not isinstance(settings["format"], formats.Integer):
        settings |= {"scale": "none", "zero_point": False}
    return dict.fromkeys(("weight", "bias", "activation"), settings)

"""The forms and sizes that CMSIS-NN needs. The expected ones were seen with its kernels in QEMU."""

import re

import keras
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from keras import layers as L
from keras import ops

import tfquant
from tests.flatbuffer import File, type_of
from tests.models import as_if_trained, normal
from tfquant import Recipe, Rule, TfquantError
from tfquant.targets.micro import limits

FOUR_BITS = Recipe.preset("w4a8").with_rules(Rule(layer=["convolution", "dense"], weight="int4"))


def quantized(shape, body, recipe="tflite-micro"):
    x = keras.Input(shape, name="x")
    model = as_if_trained(keras.Model(x, body(x)))
    return tfquant.quantize(model, normal(16, *shape), recipe)


def chain(*layers):
    def body(x):
        for layer in layers:
            x = layer(x)
        return x

    return body


def conv(filters, size=3, **options):
    return L.Conv2D(filters, size, padding="same", activation="relu", **options)


def operators(file, *kinds):
    """Each as its options, its inputs and its output."""
    tensors = file.graph.tensors
    found = [op for op, kind in zip(file.graph.operators, file.kinds, strict=True) if kind in kinds]
    assert found
    return [(op.builtinOptions, [tensors[i] for i in op.inputs], tensors[op.outputs[0]]) for op in found]


def is_uncropped(file):
    ((options, (_, kernel, x, _), y),) = operators(file, "TRANSPOSE_CONV")
    strides = np.array([options.strideH, options.strideW])
    return all(kernel.shape[1:3] >= strides) and all(y.shape[1:3] == (x.shape[1:3] - 1) * strides + kernel.shape[1:3])


def has_no_activation(file):
    return all(options.fusedActivationFunction == 0 for options, *_ in operators(file, "TRANSPOSE_CONV"))


def has_no_row(file):
    return all(x[1].shape[1] > 1 for _, x, _ in operators(file, "CONV_2D", "DEPTHWISE_CONV_2D"))


def has_byte_weights(file):
    return all(type_of(x[1]) == "int8" for _, x, _ in operators(file, "CONV_2D", "DEPTHWISE_CONV_2D"))


def has_no_groups(file):
    return all(x[0].shape[3] == x[1].shape[3] for _, x, _ in operators(file, "CONV_2D"))


def has_axes(most, *kinds):
    return lambda file: all(len(y.shape) <= most for *_, y in operators(file, *kinds))


INT8, VOLUME = "tflite-micro", (2, 3, 4, 4)
FORMS = {
    "transposed 4x4": ((4, 5, 3), lambda: L.Conv2DTranspose(4, 4, 2, "same"), INT8, is_uncropped),
    "transposed, extended": ((3, 3, 2), lambda: L.Conv2DTranspose(2, 3, 2, output_padding=1), INT8, is_uncropped),
    "transposed, low": ((1, 5, 1), lambda: L.Conv2DTranspose(2, 5, 1, "same"), INT8, is_uncropped),
    "transposed, narrow": ((5, 3), lambda: L.Conv1DTranspose(2, 2, 4), INT8, is_uncropped),
    "transposed, relu6": ((3, 3, 2), lambda: L.Conv2DTranspose(2, 3, activation="relu6"), "w8a16", has_no_activation),
    "row with inputs left over": ((16, 8), lambda: L.Conv1D(4, 3, 2), INT8, has_no_row),
    "row with even padding": ((11, 2), lambda: L.Conv1D(4, 5, 2, "same"), INT8, has_no_row),
    "row with 4 bits": ((2, 4), lambda: L.Conv1D(4, 5, padding="same"), FOUR_BITS, has_no_row),
    "depthwise row": ((14, 1), lambda: L.DepthwiseConv1D(3, 4, depth_multiplier=3), INT8, has_no_row),
    "depthwise with 4 bits": ((4, 4, 3), lambda: L.DepthwiseConv2D(3), FOUR_BITS, has_byte_weights),
    "groups with 4 bits": ((4, 4, 6), lambda: conv(9, groups=3), FOUR_BITS, has_byte_weights),
    "groups with 16 bits": ((4, 4, 24), lambda: conv(12, groups=12), "w8a16", has_no_groups),
    "one score a step": ((5, 8), lambda: L.Dense(1), INT8, has_axes(2, "FULLY_CONNECTED")),
    "dense on five axes": (VOLUME, lambda: L.Dense(3), INT8, has_axes(4, "FULLY_CONNECTED")),
    "five axes permuted": (VOLUME, lambda: L.Permute((3, 1, 4, 2)), INT8, has_axes(4, "TRANSPOSE")),
    "five axes padded": (VOLUME, lambda: L.ZeroPadding3D(((1, 0), (0, 2), (1, 1))), INT8, None),
    "maximum on five axes": (VOLUME, lambda: lambda x: ops.maximum(x, L.Dense(4)(x)), INT8, has_axes(4, "MAXIMUM")),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_detour_has_a_safe_form_and_the_same_integers(name, tmp_path, monkeypatch):
    shape, make, recipe, is_safe = FORMS[name]
    is_move = "five axes" in name and "dense" not in name
    model = quantized(shape, chain(*[L.Dense(4)] * is_move, make()), recipe)
    batch_size = 2 if is_safe is None else 1  # With a batch of one, the kernel may leave out the first axis.
    x, outputs = normal(4, *shape, seed=1), []
    for table in (limits.LIMITS, limits.LIMITS[:1]):
        monkeypatch.setattr(limits, "LIMITS", table)
        report = tfquant.export(model, tmp_path / "m.tflite", x, target="tflite-micro", batch_size=batch_size)
        file = File(report.path.read_bytes())
        assert (is_safe or has_axes(4, "PAD"))(file) == (len(table) > 1)
        outputs.append(file.run_micro(x))
    np.testing.assert_array_equal(*outputs)


def test_a_form_without_a_detour_is_refused_by_layer(tmp_path):
    model = quantized((70_000, 1), L.Conv1D(1, 3, name="long"))
    with pytest.raises(TfquantError, match="long uses CONV_2D with an axis longer than 65,535"):
        tfquant.export(model, tmp_path / "m.h")


def classifier(*layers):
    return chain(*layers, L.GlobalAveragePooling2D(), L.Dense(4))


# What the interpreter used on a Cortex-M4 and on a Cortex-M55.
ARENAS = {
    "wide": ((8, 8, 3), lambda: classifier(conv(64), conv(64)), INT8, (12544, 12560)),
    "depthwise": ((12, 12, 8), lambda: classifier(L.DepthwiseConv2D(5), L.DepthwiseConv2D(3)), INT8, (6912, 15232)),
    "transposed": (
        (6, 6, 24),
        lambda: chain(*(L.Conv2DTranspose(8, 4, 2, "same") for _ in "ab")),
        INT8,
        (24000, 24000),
    ),
    "16 bits": ((8, 8, 3), lambda: chain(conv(32), conv(8), L.Softmax()), "w8a16", (9504, 10656)),
    "attention": ((16, 32), lambda: lambda x: L.MultiHeadAttention(2, 16)(x, x), INT8, (6800, 6800)),
    "dense": ((512,), lambda: chain(L.Dense(256, "relu"), L.Dense(256)), INT8, (7360, 9408)),
}


@pytest.mark.parametrize("name", ARENAS)
def test_each_cores_arena_is_enough_and_little_more(name, tmp_path):
    shape, make, recipe, used = ARENAS[name]
    report = tfquant.export(quantized(shape, make(), recipe), tmp_path / "m.h", target="tflite-micro")
    sizes = {core: int(size) for core, size in re.findall(r"M_ARENA_SIZE(\w*) (\d+)", report.path.read_text())}
    assert sizes[""] == max(sizes.values()) == report.findings.arena_size
    for core, measured in zip(("m4", "m55"), used, strict=True):
        assert (
            measured <= sizes[f"_CORTEX_{core.upper()}"] == report.findings.arenas[f"cortex-{core}"] < measured + 1024
        )


@pytest.mark.parametrize("accelerator", ["ethos-u55-64", "ethos-u65-256", "ethos-u85-256"])
def test_the_arena_holds_every_tensor_that_vela_has_placed(accelerator, tmp_path):
    model = quantized((32, 32, 1), classifier(conv(16), conv(16), L.MaxPooling2D(), conv(16)), "ethos-u")
    report = tfquant.export(model, tmp_path / "m.h", accelerator=accelerator, input_type="int8", output_type="int8")
    numbers = re.search(r"m_data\[\] = \{(.*?)\}", report.path.read_text(), re.S)[1]
    compiled = schema.ModelT.InitFromPackedBuf(bytes(map(int, numbers.split(","))), 0)
    largest = max(x.shape[0] for x in compiled.subgraphs[0].tensors if b"scratch" in x.name)
    assert largest + 400 < report.findings.arenas["cortex-m55"] < largest + 2048

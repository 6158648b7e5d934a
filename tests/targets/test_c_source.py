"""Headers, compiled as C and as C++."""

import shutil
import subprocess

import keras
import numpy as np
import pytest
from keras import layers
from tflite_micro import runtime

import tfquant
from tests.flatbuffer import File, grid_of
from tests.models import normal, small_cnn, sqnr
from tfquant import TfquantError

pytestmark = pytest.mark.skipif(not (shutil.which("cc") and shutil.which("c++")), reason="needs C and C++ compilers")

IMAGES = normal(16, 8, 8, 1)
COMPILERS = {"c": ["cc", "-std=c99"], "c++": ["c++", "-std=c++11"]}


def output_of(header, body, language="c", prelude=""):
    """What a program writes that includes the header twice. `PUT` writes an array's bytes."""
    source, program = header.with_name("main.txt"), header.with_name("main")
    put = "#define PUT(x) fwrite(x, 1, sizeof x, stdout);"
    lines = ["#include <stdio.h>", *[f'#include "{header.name}"'] * 2, put, prelude, f"int main(void) {{ {body} }}", ""]
    source.write_text("\n".join(lines), encoding="utf-8")
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-x", language, source, "-o", program]
    subprocess.run([*COMPILERS[language], *flags], check=True)
    return subprocess.run([program], check=True, capture_output=True).stdout


@pytest.fixture(scope="module")
def quantized():
    keras.utils.set_random_seed(0)
    return tfquant.quantize(small_cnn(), IMAGES)


@pytest.fixture(scope="module")
def header(quantized, tmp_path_factory):
    path = tmp_path_factory.mktemp("header") / "model.h"
    return tfquant.export(quantized, path, IMAGES, input_type="int8", output_type="int8").path


@pytest.mark.parametrize("language", COMPILERS)
def test_the_test_vector_is_what_the_runtime_computes(quantized, header, language):
    facts = """printf("%d %d %.9g %d %.9g %d %d\\n", (int)((uintptr_t)model_data % 16), MODEL_ARENA_SIZE,
        MODEL_INPUT_IMAGE_SCALE, MODEL_INPUT_IMAGE_ZERO_POINT,
        MODEL_OUTPUT_CLASSIFIER_SCALE, MODEL_OUTPUT_CLASSIFIER_ZERO_POINT, MODEL_DATA_SIZE);"""
    arrays = (
        "PUT(model_input_image_shape) PUT(model_input_image_test) PUT(model_output_classifier_test) PUT(model_data)"
    )
    line, rest = output_of(header, facts + arrays, language).split(b"\n", 1)
    misalignment, arena_size, *grids, size = np.float32(line.split())
    shape, x, y, content = np.frombuffer(rest[:16], np.int32), rest[16:80], rest[80:90], rest[90:]
    file = File(content)
    assert (misalignment, size, list(shape)) == (0, len(content), [1, 8, 8, 1])
    assert grids == [*grid_of(file.inputs[0]), *grid_of(file.outputs[0])]

    interpreter = runtime.Interpreter.from_bytes(content, arena_size=int(arena_size))
    interpreter.set_input(np.frombuffer(x, np.int8).reshape(shape), 0)
    interpreter.invoke()
    assert interpreter.get_output(0).tobytes() == y
    image = (np.frombuffer(x, np.int8) - grids[1]) * grids[0]
    assert sqnr(quantized(image.reshape(shape))[0], (np.frombuffer(y, np.int8) - grids[3]) * grids[2]) > 35


def test_the_resolver_gets_each_operator(header):
    methods = ["AddConv2D", "AddDepthwiseConv2D", "AddFullyConnected", "AddMean"]
    resolver = "struct Resolver { " + " ".join(f'void {name}() {{ puts("{name}"); }}' for name in methods) + " };"
    body = 'Resolver resolver; MODEL_ADD_OPERATORS(resolver); printf("%d", MODEL_OPERATOR_COUNT);'
    assert output_of(header, body, "c++", resolver).decode().split() == [*methods, "4"]


@pytest.mark.parametrize("language", COMPILERS)
def test_any_name_gives_valid_identifiers(tmp_path, language):
    names = ["a-b", "A.B", "int", '*??="\\é\n']
    inputs = {name: keras.Input((2,), name=f"input{index}") for index, name in enumerate(names)}
    model = keras.Model(inputs, {"模型": layers.Dense(2)(layers.Add()(list(inputs.values())))})
    report = tfquant.export(model, tmp_path / "3 net(é).h")
    words = ["INPUT", "A_B", "A_B_2", "INT"]
    body = " ".join(f"puts(MODEL_3_NET_INPUT_{word}_NAME);" for word in words) + "PUT(model_3_net_output_output_test)"
    printed = output_of(report.path, body, language)
    assert printed[:-8].decode() == "".join(f"{name}\n" for name in sorted(names))
    assert np.isfinite(np.frombuffer(printed[-8:], np.float32)).all()


def test_a_header_for_the_npu_holds_the_compiled_model(quantized, tmp_path):
    report = tfquant.export(quantized, tmp_path / "npu.h", target="ethos-u", input_type="int8", output_type="int8")
    file = File(output_of(report.path, "PUT(npu_data)"))
    assert [code.customCode for code in file.model.operatorCodes] == [b"ethos-u"]
    assert "AddEthosU()" in report.path.read_text() and report.findings.arena_size > report.findings.vela.memory["SRAM"]
    with pytest.raises(TfquantError, match=r"has no \.h files. Use target='tflite-micro'"):
        tfquant.export(quantized, tmp_path / "npu.h", target="ryzen-ai")


def test_a_header_holds_nothing_of_the_data_that_it_was_checked_on(quantized, tmp_path):
    texts = [
        tfquant.export(quantized, tmp_path / "m.h", normal(4, 8, 8, 1, seed=seed)).path.read_text() for seed in (1, 2)
    ]
    assert texts[0] == texts[1]

import json
from pathlib import Path

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Quantizer, QuantizeWrapper, TfquantError
from tfquant.compat import vitis_inspect, vitis_quantize
from tfquant.compat.vitis.options import checked, defaults, recipe_for
from tfquant.graph import quantizers_in, read_record

IMAGES = normal(32, 8, 8, 1)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
VitisQuantizer = vitis_quantize.VitisQuantizer


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tutorial():
    """The network of the Ryzen AI tutorial, trained on float64 images whose class is their bright row."""
    keras.utils.set_random_seed(0)
    labels = np.arange(160) % 10
    images = np.random.default_rng(0).uniform(0, 0.4, (160, 12, 12))
    images[np.arange(160), labels + 1] += 0.6
    inputs = x = keras.Input((12, 12))
    for layer in (
        *(layers.Reshape((12, 12, 1)), layers.Conv2D(8, 3, name="conv"), layers.BatchNormalization(momentum=0.8)),
        *(layers.Activation("relu"), layers.DepthwiseConv2D(3), layers.BatchNormalization(momentum=0.8)),
        *(layers.Activation("relu"), layers.Flatten(), layers.Dropout(0.1), layers.Dense(10, name="dense")),
    ):
        x = layer(x)
    model = keras.Model(inputs, x)
    model.compile("adam", LOSS)
    model.fit(images, labels, batch_size=8, epochs=3, verbose=0)
    return model, images, labels


def accuracy(model, images, labels):
    return np.mean(np.argmax(model(images), -1) == labels)


def wrapped(model):
    return [
        layer.layer.name for layer in model.operations if isinstance(layer, QuantizeWrapper) and layer.weight_precision
    ]


def has_dropout(model):
    return any(isinstance(layer, layers.Dropout) for layer in model.layers)


def test_tutorial_ptq(tutorial):
    model, images, labels = tutorial
    quantizer = VitisQuantizer(model)
    options = {"include_cle": True, "cle_steps": 10, "include_fast_ft": True}
    quantizer.quantize_model(calib_dataset=images[:10], **options).save("quantized.h5")
    quantized = keras.models.load_model("quantized.h5")
    quantized.compile(loss=LOSS, metrics=["sparse_categorical_accuracy"])
    assert quantized.evaluate(images, labels, batch_size=500, verbose=0)[1] > 0.95
    assert not has_dropout(quantized)
    quantizer.dump_model(quantized, dataset=images[:1], dump_float=True)
    logits = np.loadtxt("dump_results/dump_results_0/quant_dense_float.txt", np.float32)
    np.testing.assert_array_equal(logits, quantized(images[:1])[0])
    assert Path("dump_results/dump_results_weights/quant_conv_kernel.bin").stat().st_size == 3 * 3 * 8


def test_tutorial_onnx(tutorial):
    model, images, _ = tutorial
    options = {"include_cle": False, "include_fast_ft": False, "output_format": "onnx"}
    quantized = VitisQuantizer(model).quantize_model(calib_dataset=images[:10], **options)
    path = "quantize_results/quantized_model.onnx"
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    session = onnxruntime.InferenceSession(path)
    outputs = [session.run(None, {session.get_inputs()[0].name: np.float32(x[None])})[0][0] for x in images]
    np.testing.assert_array_equal(outputs, quantized(images))


@pytest.mark.slow
def test_tutorial_qat(tutorial):
    model, images, labels = tutorial
    quantizer = VitisQuantizer(model, "8bit_tqt")
    qat = quantizer.get_qat_model(init_quant=True, calib_dataset=images[:10], include_cle=True, freeze_bn_delay=1000)
    assert has_dropout(qat) and sqnr(model(images), qat(images)) > 25
    qat.compile(keras.optimizers.Adam(1e-3), LOSS)
    qat.fit(images, labels, epochs=3, verbose=0)
    assert all(layer.log_gain.numpy() for layer in qat.operations if isinstance(layer, Quantizer))
    deployed = quantizer.get_deploy_model(qat, output_format="h5")
    assert not has_dropout(deployed) and accuracy(deployed, images, labels) > 0.95
    assert not any(q.trainable for q in quantizers_in(deployed)) and all(q.trainable for q in quantizers_in(qat))
    np.testing.assert_array_equal(keras.models.load_model("quantize_results/quantized_model.h5")(images), qat(images))


@pytest.mark.slow
def test_freeze_bn_delay_counts_steps_across_saving():
    qat = VitisQuantizer(small_cnn()).get_qat_model(init_quant=True, calib_dataset=IMAGES, freeze_bn_delay=2)
    means = [qat.get_layer("conv1").norm.moving_mean.numpy()]
    for step in range(3):
        if step < 2:
            qat.save("qat.keras")
            qat = keras.models.load_model("qat.keras", compile=False)
            qat.compile("sgd", LOSS)
        qat.fit(IMAGES, np.arange(32) % 10, verbose=0)
        means.append(qat.get_layer("conv1").norm.moving_mean.numpy())
    assert np.diff(means, axis=0).any(1).tolist() == [True, True, False]
    wrapper = qat.get_layer("conv1")
    np.testing.assert_allclose(wrapper(IMAGES, training=True), wrapper(IMAGES), atol=1e-5)


@pytest.mark.parametrize(
    ("strategy", "scale", "weights", "bias", "activations"),
    [("pof2s_tqt", "power_of_two", 1, True, 5), ("fs", "float", 8, False, 3), ("fsx", "float", 8, True, 5)],
)
def test_strategies(strategy, scale, weights, bias, activations):
    model, images = small_cnn(), normal(512, 8, 8, 1)
    quantized = VitisQuantizer(model, quantize_strategy=strategy).quantize_model(calib_dataset=images)
    conv = quantized.get_layer("conv1")
    assert {quantizer.precision.scale for quantizer in quantizers_in(quantized)} == {scale}
    assert conv.weight_quantizers[0].scale.numpy().size == weights
    assert (conv.bias_quantizer is not None) == (conv.norm is not None) == bias
    assert sum(len(quantizer.sources) for quantizer in quantizers_in(quantized)) == activations
    assert 20 < sqnr(model(images), quantized(images)) < 60


@pytest.mark.parametrize("strategy", ["pof2s", "pof2s_tqt", "fs", "fsx"])
def test_no_option_is_ignored(strategy):
    """Each either raises or changes the recipe, except those that the tests below follow further."""
    elsewhere = {"input_layers", "output_layers", "remove_dropout", "convert_relu6_to_relu", "train_with_bn"}
    elsewhere |= {"freeze_bn_delay", "output_format", "output_dir", "onnx_opset_version"}
    elsewhere |= {"convert_to_fs_quantize_strategy"}
    usual = defaults(strategy)
    for name in usual.keys() - elsewhere:
        value = usual[name]
        others = {str: "float16", list: ["conv1"], dict: {"conv1": "int16"}, float: 99.0}
        other = others.get(type(value)) or (value + 1 if type(value) is int else not value)
        try:
            changed = recipe_for(strategy, usual | checked(strategy, {name: other}))
        except TfquantError:
            continue
        assert changed != recipe_for(strategy, usual), name


@pytest.mark.parametrize("train_with_bn", [False, True])
def test_train_with_bn(train_with_bn):
    qat = VitisQuantizer(small_cnn()).get_qat_model(train_with_bn=train_with_bn)
    conv = qat.get_layer("conv1")
    before = conv.norm.moving_mean.numpy()
    conv(IMAGES, training=True)
    assert np.array_equal(before, conv.norm.moving_mean.numpy()) != train_with_bn


@pytest.mark.filterwarnings("ignore:(?s).*NPU's limits are not applied")
def test_tensor_options_and_aliases():
    options = {"input_bit": 7, "input_unsigned": True, "weight_bit": 4, "weight_narrow_range": True}
    options |= {"activation_symmetry": False, "activation_round_mode": 1, "layer_config": {"classifier": "int16"}}
    quantized = VitisQuantizer(small_cnn()).quantize_model(calib_dataset=IMAGES, configs=options, fold_bn=True)
    assert quantized.get_layer("image_quantizer").precision.format.name == "uint7"
    assert quantized.get_layer("conv1").weight_precision.format.name == "int4_narrow"
    activation = quantized.get_layer("relu1_quantizer").precision
    assert activation.zero_point and activation.rounding == "half_up"
    assert quantized.get_layer("classifier").precision.format.name == "int16"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"input_layers": ["depthwise"]}, ["depthwise", "classifier_unquantized"]),
        ({"input_layers": ["image"], "output_layers": ["conv1"]}, ["conv1"]),
        ({"ignore_layers": ["depthwise", "classifier"]}, ["conv1"]),
    ],
)
def test_selecting_layers(options, expected):
    quantized = VitisQuantizer(small_cnn()).quantize_model(calib_dataset=IMAGES, **options)
    assert [name.split("_")[0] for name in wrapped(quantized)] == [name.split("_")[0] for name in expected]


def test_model_options():
    stack = [layers.Conv2D(4, 1, activation="relu6"), layers.ReLU(6), layers.Dropout(0.5), layers.Conv2D(2, 1)]
    model = as_if_trained(keras.Sequential([keras.Input((None, None, 1)), *stack]))
    unclipped = stack[3](np.maximum(20 * IMAGES @ stack[0].kernel.numpy()[0, 0] + stack[0].bias.numpy(), 0))
    options = {"replace_relu6": True, "remove_dropout": False, "add_shape_info": True}
    quantized = VitisQuantizer(model).quantize_model(calib_dataset=20 * IMAGES, input_shape=[8, 8, 1], **options)
    assert sqnr(unclipped, quantized(20 * IMAGES)) > 25 > sqnr(unclipped, model(20 * IMAGES))
    assert has_dropout(quantized) and quantized.input_shape == (None, 8, 8, 1)
    deployed = VitisQuantizer.get_deploy_model(quantized, input_shape=[1, 8, 8, 1])
    assert deployed.input_shape == (1, 8, 8, 1) and np.array_equal(deployed(IMAGES[:1]), quantized(IMAGES[:1]))

    halved = np.asarray(VitisQuantizer(model).quantize_model(convert_datatype="float16")(IMAGES))
    assert np.array_equal(halved, halved.astype(np.float16)) and sqnr(model(IMAGES), halved) > 50


def test_loss_and_steps(capsys):
    data = np.concatenate([IMAGES, 1000 * IMAGES])
    evaluation = {"loss": LOSS, "metrics": ["accuracy"], "eval_dataset": (IMAGES, np.arange(32) % 10)}
    quantized = VitisQuantizer(small_cnn()).quantize_model(calib_dataset=data, calib_steps=1, **evaluation)
    assert "accuracy" in capsys.readouterr().out
    assert quantized.get_layer("image_quantizer").scale.numpy() == 1 / 32


@pytest.mark.slow
def test_saved_model_and_frozen_graph():
    quantized = VitisQuantizer(small_cnn()).quantize_model(calib_dataset=IMAGES, output_format="tf", output_dir="out")
    for kind in ("tf", "pb"):
        VitisQuantizer.get_deploy_model(quantized, output_format=kind, output_dir="out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["quantized_model", "quantized_model.pb"]
    saved = tf.saved_model.load("out/quantized_model")
    np.testing.assert_array_equal(saved.serve(IMAGES), quantized(IMAGES))


@pytest.mark.parametrize("verbose", [0, 1, 2])
def test_a_strategy_survives_its_file(verbose):
    model = small_cnn()
    VitisQuantizer(model, custom_quantize_strategy={"weight_bit": 6, "include_cle": False}).dump_quantize_strategy(
        verbose=verbose
    )
    content = json.loads(Path("quantize_strategy.json").read_text())
    assert content["quantize_registry_config"]["user_quantize_config"]["weight_bit"] == 6
    quantizer = VitisQuantizer(model)
    quantizer.set_quantize_strategy()
    recipe = read_record(quantizer.get_qat_model()).recipe
    assert recipe.rules[0].weight["format"] == "int6" and not recipe.equalize


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include_cel": True}, "Did you mean 'include_cle'"),
        ({"cle_steps": 3}, "not supported"),
        ({"forced_cle": True}, "forced_cle=True is not supported"),
        ({"weight_bit": "8"}, "takes a"),
        ({"weight_method": 2}, "Choose from"),
        ({"fold_bn": False, "convert_bn_to_dwconv": True}, "twice"),
        ({"freeze_bn_delay": 5}, "get_qat_model"),
        ({"output_dir": "out"}, "output_format"),
        ({"ignore_layers": ["conv2"]}, "matches no layer"),
        ({"input_layers": ["pool"], "output_layers": ["conv1"]}, "No layer lies between"),
        ({"input_shape": [9, 9, 1]}, "takes shape"),
        ({"metrics": ["accuracy"]}, "need a loss"),
    ],
)
def test_refused_options(options, message):
    with pytest.raises(TfquantError, match=message):
        VitisQuantizer(small_cnn()).quantize_model(calib_dataset=IMAGES, **options)


def test_refused_calls():
    model = small_cnn()
    for call, message in (
        (lambda: VitisQuantizer(model, quantize_strategy="bfp"), "Unknown quantize_strategy"),
        (lambda: VitisQuantizer(model, "fs", "fsx"), "Two strategies"),
        (lambda: VitisQuantizer(model, target="DPUCZDX8G_ISA1_B4096"), "only the Ryzen AI NPU"),
        (lambda: VitisQuantizer(model).get_qat_model(include_cle=True), "needs data"),
        (lambda: VitisQuantizer(model).get_qat_model(init_quant=True), "need each other"),
        (lambda: VitisQuantizer(model).set_quantize_strategy({"rules": []}), "follows from the options"),
        (lambda: VitisQuantizer.get_deploy_model(model), "not quantized"),
        (lambda: vitis_inspect.VitisInspector().inspect_model(model, plot=True), "plot is not supported"),
    ):
        with pytest.raises(TfquantError, match=message):
            call()


class Unknown(layers.Layer):
    def call(self, x):
        return tf.math.cumsum(x, -1)


def test_inspector_and_scope(capsys):
    stack = [layers.Dense(4, name="dense"), layers.BatchNormalization(name="norm"), layers.LeakyReLU(0.1, name="leaky")]
    stack += [layers.Activation("tanh", name="tanh"), Unknown(name="unknown"), layers.Softmax(name="softmax")]
    model = keras.Sequential([keras.Input((4,), name="x"), *stack])
    results = vitis_inspect.VitisInspector().inspect_model(model, dump_model=True)
    assert {name: placement.device for name, placement in results.items()} == {
        "x": "INPUT",
        **dict.fromkeys(["dense", "norm", "leaky"], "DPU"),
        **dict.fromkeys(["tanh", "unknown", "softmax"], "CPU"),
    }
    assert "has no tanh" in capsys.readouterr().out and "26/256" in Path("inspect_results.txt").read_text()
    with vitis_quantize.quantize_scope({"Unknown": Unknown}):
        assert quantizers_in(keras.models.load_model("inspect_model.h5"))

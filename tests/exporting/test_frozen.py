import json

import keras
import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import TfquantError

v1 = tf.compat.v1


def read(path):
    return v1.GraphDef.FromString(path.read_bytes())


def run_graph(path, feed, outputs):
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(read(path), name="")
        return session.run([f"{name}:0" for name in outputs], {f"{name}:0": x for name, x in feed.items()})


def run_onnx(path, feed):
    return onnxruntime.InferenceSession(path).run(None, feed)


def write_graph(path, build):
    with tf.Graph().as_default() as graph:
        build(v1.placeholder(tf.float32, (None, 4), name="x"))
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    keras.utils.set_random_seed(0)
    model, path = small_cnn(), tmp_path_factory.mktemp("frozen") / "model.pb"
    return model, path, tfquant.export(model, path)


def test_graph_has_keras_names_a_batch_of_one_and_only_inference_ops(frozen):
    model, path, report = frozen
    graph_def, x = read(path), normal(1, 8, 8, 1)
    assert (report.inputs, report.outputs, report.missing_in_migraphx) == (["image"], ["classifier"], {})
    assert [size.size for size in graph_def.node[0].attr["shape"].shape.dim] == [1, 8, 8, 1]
    assert not graph_def.library.function
    assert [node.op for node in graph_def.node if node.name.startswith("bn1/") and node.op != "Const"] == [
        "Mul",
        "AddV2",
    ]
    constants = {node.name for node in graph_def.node if node.op == "Const"}
    assert not any(node.input and constants.issuperset(node.input) for node in graph_def.node)
    np.testing.assert_allclose(run_graph(path, {"image": x}, ["classifier"])[0], model(x), atol=1e-5)


def test_a_float_model_is_reported_in_one_line(frozen, tmp_path):
    model, _, report = frozen
    assert report.float_ops == []
    assert "In float: everything, since the model is not quantized\nMIGraphX's parser lacks: nothing" in str(report)
    assert [(note.layer, "NCHW" in note.text) for note in report.notes] == [("image", True)]
    with pytest.raises(TfquantError, match="not quantized"):
        tfquant.export(model, tmp_path / "model.pb", allow_float=False)


def test_missing_ops_and_awkward_names_are_reported(tmp_path):
    a, b = keras.Input((4,), name="left side"), keras.Input((4,), name="b")
    leaky = layers.LeakyReLU(name="leaky")(layers.Dropout(0.5)(layers.Dense(4, name="Assertive")(a)))
    model = keras.Model([a, b], [leaky, layers.Maximum(name="larger")([leaky, b])])
    report = tfquant.export(model, tmp_path / "model.pb", batch_size=3)
    assert json.loads(json.dumps(report.to_dict()))["missing_in_migraphx"] == {
        "LeakyRelu": ["leaky"],
        "Maximum": ["larger"],
    }
    assert "lacks: LeakyRelu (leaky), Maximum (larger)" in str(report)
    assert {note.layer for note in report.notes} == {"left side", "Assertive"}
    x = [normal(3, 4), normal(3, 4, seed=1)]
    actual = run_graph(tmp_path / "model.pb", {"left_side": x[0], "b": x[1]}, ["leaky", "larger"])
    np.testing.assert_allclose(actual, model(x), atol=1e-6)


def test_what_migraphx_would_misread_is_written_with_other_ops(tmp_path):
    image = keras.Input((6, 6, 4), name="image")
    x = layers.DepthwiseConv2D(3, depth_multiplier=2, padding="same")(layers.Conv2D(6, 3, groups=2)(image))
    rows = layers.Conv1D(3, 2)(layers.Dense(5)(x[:, -1]))
    model = as_if_trained(
        keras.Model(image, [x[:, ::2, ::-1, 1:-1:3], x[..., 2], x[:, None, 1:3, ..., None, -2], rows])
    )
    report = tfquant.export(model, tmp_path / "model.pb", target="migraphx")
    assert report.missing_in_migraphx == {}

    with tf.Graph().as_default() as graph:
        tf.import_graph_def(read(report.path), name="")
    for op in graph.get_operations():
        assert op.type != "StridedSlice"
        assert op.type != "BiasAdd" or op.inputs[0].shape.rank in (2, 4)
        assert op.type != "Conv2D" or op.inputs[0].shape[3] == op.inputs[1].shape[2]
        assert op.type != "DepthwiseConv2dNative" or op.inputs[1].shape[3] == 1
    x = normal(1, 6, 6, 4)
    for actual, expected in zip(run_graph(report.path, {"image": x}, report.outputs), model(x), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_a_quantized_model_keeps_its_arithmetic(tmp_path):
    x = normal(32, 8, 8, 1)
    quantized = tfquant.quantize(small_cnn(), x)
    report = tfquant.export(quantized, tmp_path / "model.pb", x, batch_size=32)
    np.testing.assert_array_equal(run_graph(tmp_path / "model.pb", {"image": x}, ["classifier"])[0], quantized(x))
    assert "Rint" in report.missing_in_migraphx
    for source in (quantized, tmp_path / "model.pb"):
        with pytest.raises(TfquantError, match="float16 would move"):
            tfquant.export(source, tmp_path / "model.onnx", float16=True)


def test_recurrent_layers_are_unrolled_and_left_as_they_were(tmp_path):
    model = keras.Sequential([keras.Input((3, 2), name="steps"), layers.GRU(4, name="gru")])
    tfquant.export(model, tmp_path / "model.pb")
    assert not model.layers[0].unroll and not read(tmp_path / "model.pb").library.function
    x = normal(1, 3, 2)
    np.testing.assert_allclose(run_graph(tmp_path / "model.pb", {"steps": x}, ["gru"])[0], model(x), atol=1e-6)


def test_what_cannot_freeze_is_named(tmp_path):
    x = keras.Input((None, 2))
    with pytest.raises(TfquantError, match="rnn needs a loop"):
        tfquant.export(keras.Model(x, layers.SimpleRNN(2, name="rnn")(x)), tmp_path / "model.pb")
    with pytest.raises(TfquantError, match="noise changes its state"):
        tfquant.export(keras.Model(x, layers.Dropout(0.5, name="noise")(x, training=True)), tmp_path / "model.pb")
    sample = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=lambda shape: shape, name="sample")
    with pytest.raises(TfquantError, match="sample draws random numbers"):
        tfquant.export(keras.Model(x, sample(x)), tmp_path / "model.pb")
    assert not list(tmp_path.iterdir())


def test_a_masked_sequence_is_unrolled_in_both_directions(tmp_path):
    both = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True))
    model, x = keras.Sequential([keras.Input((3, 2)), layers.Masking(), both]), normal(4, 3, 2)
    x[:2, -1] = 0
    (gap,) = tfquant.export(model, tmp_path / "model.pb", x).gaps.values()
    assert gap.sqnr > 100 and not both.forward_layer.unroll


@pytest.mark.parametrize("option", [{"layout": "NCHW"}, {"float16": True}, {"opset": 17}, {"input_type": "int8"}])
def test_options_of_other_files_are_refused(frozen, tmp_path, option):
    with pytest.raises(TfquantError, match="does not apply"):
        tfquant.export(frozen[0], tmp_path / "model.pb", **option)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_frozen_graph_to_onnx(frozen, tmp_path, layout):
    model, path, _ = frozen
    report = tfquant.export(path, tmp_path / "model.onnx", normal(5, 8, 8, 1), layout=layout)
    assert (report.inputs, report.outputs, report.gaps["classifier"].samples) == (["image"], ["classifier"], 5)
    x = normal(1, 8, 8, 1, seed=1)
    feed = {"image": np.moveaxis(x, -1, 1) if layout == "NCHW" else x}
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", feed)[0], model(x), atol=1e-5)


def test_outputs_of_a_foreign_graph_are_found(tmp_path):
    def build(x):
        gain = v1.placeholder_with_default(2.0, (), name="gain")
        with tf.device("/gpu:7"):
            scaled = tf.multiply(x, gain, name="net/scaled")
        tf.split(scaled, 2, axis=1, name="halves")
        tf.nn.relu(scaled, name="net/positive")
        tf.exp(tf.constant(1.0), name="unused")
        tf.no_op(name="init")

    path, x = write_graph(tmp_path / "graph.pb", build), normal(3, 4)
    report = tfquant.export(path, tmp_path / "graph.onnx", batch_size=3)
    assert (report.inputs, report.outputs) == (["x"], ["halves", "halves:1", "net/positive"])
    assert onnx.load(tmp_path / "graph.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    first, second, positive = run_onnx(tmp_path / "graph.onnx", {"x": x})
    np.testing.assert_array_equal(np.hstack([first, second]), 2 * x)
    np.testing.assert_array_equal(positive, np.maximum(2 * x, 0))


@pytest.mark.parametrize(
    "op", ["WriteFile", "ReadFile", "Save", "PyFunc", "PyFuncStateless", "ImmutableConst", "nested"]
)
def test_graphs_that_touch_files_or_run_code_are_refused(tmp_path, op):
    target, calls = str(tmp_path / "touched"), []
    effects = {
        "WriteFile": lambda x: tf.io.write_file(target, "text"),
        "ReadFile": lambda x: tf.io.read_file(target),
        "Save": lambda x: tf.raw_ops.Save(filename=target, tensor_names=["x"], data=[x]),
        "PyFunc": lambda x: tf.numpy_function(calls.append, [x], tf.float32),
        "PyFuncStateless": lambda x: tf.numpy_function(calls.append, [x], tf.float32, stateful=False),
        "ImmutableConst": lambda x: tf.raw_ops.ImmutableConst(dtype=tf.float32, shape=[1], memory_region_name=target),
        "nested": tf.function(lambda x: [tf.io.write_file(target, "text"), x][1], autograph=False),
    }

    def build(x):
        with tf.control_dependencies([effects[op](x)]):
            tf.nn.relu(x)

    with pytest.raises(TfquantError, match=f"holds {op.replace('nested', 'WriteFile')},.* nothing was run"):
        tfquant.export(write_graph(tmp_path / "graph.pb", build), tmp_path / "graph.onnx")
    assert not calls and [path.name for path in tmp_path.iterdir()] == ["graph.pb"]


def test_bad_sources_say_what_is_wrong(frozen, tmp_path):
    def refused(path, message, target="out.onnx", **options):
        with pytest.raises(TfquantError, match=message):
            tfquant.export(path, tmp_path / target, **options)

    path, whole = tmp_path / "graph.pb", frozen[1].read_bytes()
    refused(path, "Cannot read")
    for content in (b"", b"node { name: 'x' }", whole[: len(whole) // 2]):
        path.write_bytes(content)
        refused(path, "not a binary GraphDef")
    dangling = read(frozen[1])
    del dangling.node[0]
    path.write_bytes(dangling.SerializeToString())
    refused(path, "not a valid graph")
    refused(write_graph(path, lambda x: x * tf.Variable(1.0)), "not frozen")
    refused(write_graph(path, lambda x: x * v1.placeholder(tf.float32, name="keep")), "'keep' is a scalar")
    refused(write_graph(path, lambda x: None), "computes nothing")
    refused(write_graph(path, tf.nn.relu), "four axes", layout="NCHW")
    refused(tmp_path / "saved_model.pb", "Give its folder")
    refused(frozen[1], "fixes the batch size at 1", batch_size=2)
    refused(frozen[1], "to .onnx only", target="out.pb")


@pytest.mark.slow
def test_inception_to_frozen_graph_to_float16(tmp_path):
    model = keras.applications.InceptionV3(weights=None, input_shape=(75, 75, 3), classifier_activation=None)
    as_if_trained(model)
    # Glorot kernels halve the signal at each ReLU, until the output no longer depends on the image.
    for layer in model.layers:
        if isinstance(layer, layers.Conv2D):
            layer.kernel.assign(keras.initializers.HeNormal()(layer.kernel.shape))
    x = normal(4, 75, 75, 3)
    expected = model(x).numpy()
    assert sqnr(expected[0], expected[1]) < 30

    graph = tfquant.export(model, tmp_path / "model.pb", x)
    half = tfquant.export(tmp_path / "model.pb", tmp_path / "model.onnx", x, float16=True)
    assert graph.missing_in_migraphx == {} and graph.gaps["predictions"].sqnr > 90
    assert 0.49 < half.size / graph.size < 0.51
    assert sqnr(expected[:1], run_onnx(tmp_path / "model.onnx", {half.inputs[0]: x[:1]})[0]) > 45

"""Training features behave on the quantized model as they do on the float one."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

import tfquant
from tests.layer_cases import slow
from tests.models import as_if_trained, normal, run_onnx, small_cnn, sqnr
from tfquant import Recipe, Rule
from tfquant.graph import quantizers_in

X = normal(512, 8, 8, 1)
Y = (X[:, :4].mean((1, 2, 3)) > X[:, 4:].mean((1, 2, 3))).astype("int32")
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def untrained(**options):
    layers = [L.Conv2D(4, 3, name="conv", **options), L.BatchNormalization(momentum=0.8, name="norm"), L.ReLU()]
    return keras.Sequential([keras.Input((8, 8, 1)), *layers, L.Flatten(), L.Dense(8, name="hidden"), L.Dense(2)])


def fit(model, epochs=1, optimizer=None, jit_compile=False, **options):
    model.compile(optimizer or keras.optimizers.Adam(1e-2), LOSS, jit_compile=jit_compile)
    return model.fit(X, Y, batch_size=32, epochs=epochs, shuffle=False, verbose=0, **options)


def accuracy(logits):
    return np.mean(np.argmax(logits, -1) == Y)


def scales(model):
    return np.concatenate([np.ravel(q.grid().scale) for q in quantizers_in(model) if q.has_range])


@pytest.mark.parametrize(
    ("preset", "data", "jit"), [("int8", None, False), slow("int8", X, True), slow("w4a4", None, True)]
)
def test_training_from_scratch_with_live_batch_norm(preset, data, jit, tmp_path):
    quantized = tfquant.quantize(untrained(), data, preset)
    fit(quantized, 6, jit_compile=jit)
    assert quantized.get_layer("conv").norm.moving_mean.numpy().any()
    report = tfquant.export(quantized, tmp_path / "model.onnx", X, allow_float=False, pack=False)
    assert accuracy(run_onnx(report.path, X)[0]) > 0.9


@pytest.mark.filterwarnings("ignore:.*its fixed range clips")
def test_a_trained_model_fine_tunes_folded_with_fixed_ranges():
    fixed = Recipe.preset("int8").with_rules(Rule(weight={"update": "fixed"}, activation={"update": "fixed"}))
    quantized = tfquant.quantize(as_if_trained(untrained()), X, fixed)
    norm, before = quantized.get_layer("conv").norm, scales(quantized)
    mean, gamma = norm.moving_mean.numpy(), norm.gamma.numpy()
    losses = fit(quantized, 12, keras.optimizers.Adam(2e-3)).history["loss"]
    assert losses[-1] < 0.6 * losses[0]
    np.testing.assert_array_equal(norm.moving_mean, mean)
    np.testing.assert_array_equal(scales(quantized), before)
    assert (norm.gamma.numpy() != gamma).all()


def test_without_data_the_first_batch_sets_the_ranges():
    model = small_cnn()
    quantized = tfquant.quantize(model)
    assert sqnr(model(X * 1000), quantized(X * 1000)) > 30
    quantized(X[:128] * 1000, training=True)
    assert 25 < sqnr(model(X * 1000), quantized(X * 1000)) < 60


def test_a_shared_range_tracks_the_widest_of_its_tensors():
    x = keras.Input((1,))
    parts = [L.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(w))(x) for w in (1, -3)]
    quantized = tfquant.quantize(keras.Model(x, L.Concatenate()(parts)))
    for _ in range(3):
        quantized(np.float32([[0], [1]]), training=True)
    np.testing.assert_allclose(quantized(np.float32([[1]])), [[1, -3]], atol=0.02)


def test_gradients_match_the_float_model_at_high_precision():
    model = as_if_trained(untrained())
    recipe = Recipe([Rule(weight="int16", activation={"format": "uint16", "calibration": "minmax"})], equalize=False)
    gradients = []
    for net in (model, tfquant.quantize(model, X * 1.2, recipe)):
        with tf.GradientTape() as tape:
            loss = LOSS(Y, net(X, training=net is not model))
        gradients.append(tape.gradient(loss, [x for x in net.trainable_weights if x.name != "log_gain"]))
    assert all(sqnr(*pair) > 35 for pair in zip(*gradients, strict=True))


def test_frozen_layers_stay_frozen_also_after_reloading(tmp_path):
    model = as_if_trained(untrained())
    model.get_layer("conv").trainable = model.get_layer("norm").trainable = False
    tfquant.quantize(model, X, "w4a4").save(tmp_path / "model.h5")
    quantized = tfquant.load(tmp_path / "model.h5")
    frozen, trained = (quantized.get_layer(name).weights for name in ("conv", "hidden"))
    before = [variable.numpy() for variable in (*frozen, trained[0])]
    fit(quantized)
    assert [np.array_equal(*pair) for pair in zip(before, (*frozen, trained[0]), strict=True)] == [
        *[True] * len(frozen),
        False,
    ]


def test_regularizers_and_constraints_act_on_the_unfolded_weights():
    regularizers = {"kernel_regularizer": "l2", "bias_regularizer": "l1", "kernel_constraint": "non_neg"}
    model = as_if_trained(untrained(**regularizers))
    model.add(L.Dense(2, "relu", activity_regularizer="l2", kernel_regularizer="l2"))
    quantized = tfquant.quantize(model, X)
    totals = []
    for net in (model, quantized):
        net(X, training=net is quantized)
        totals.append(sorted(map(float, net.losses)))
    np.testing.assert_allclose(totals[1], totals[0], rtol=0.03)
    fit(quantized)
    assert quantized.get_layer("conv").layer.kernel.numpy().min() == 0


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_resuming_from_a_checkpoint_continues_exactly(name, tmp_path):
    model, only_weights = untrained(), "weights" in name
    quantized = tfquant.quantize(model, None, "w4a4")
    fit(quantized, callbacks=[keras.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only=only_weights)])
    if only_weights:
        resumed = tfquant.quantize(model, None, "w4a4")
        resumed.compile(keras.optimizers.Adam(1e-2), LOSS)
        resumed.optimizer.build(resumed.trainable_weights)
        resumed.load_weights(tmp_path / name)
    else:
        resumed = keras.models.load_model(tmp_path / name)
    for net in (quantized, resumed):
        net.fit(X, Y, shuffle=False, verbose=0)
    np.testing.assert_array_equal(resumed(X), quantized(X))


def test_mixed_precision_policy():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        quantized = tfquant.quantize(untrained(), X)
        fit(quantized, 5)
    finally:
        keras.config.set_dtype_policy("float32")
    assert quantized(X).dtype == tf.float16
    assert {variable.dtype for variable in quantized.weights} == {"float32"}
    assert accuracy(quantized(X)) > 0.9


@pytest.mark.parametrize("when", [{"epoch": 1}, {"step": 16}])
@pytest.mark.slow
def test_freeze_stops_ranges_and_statistics_but_not_weights(when, tmp_path):
    quantized, states = tfquant.quantize(untrained(), X, "w4a4"), []
    conv = quantized.get_layer("conv")

    def record(*_):
        states.append((scales(quantized), conv.norm.moving_mean.numpy(), conv.layer.kernel.numpy()))

    record()
    fit(quantized, 2, callbacks=[tfquant.callbacks.Freeze(**when), keras.callbacks.LambdaCallback(on_epoch_end=record)])
    assert [np.array_equal(*pair) for pair in zip(states[0], states[1], strict=True)] == [False, False, False]
    assert [np.array_equal(*pair) for pair in zip(states[1], states[2], strict=True)] == [True, True, False]
    quantized.save(tmp_path / "model.h5")
    np.testing.assert_array_equal(tfquant.load(tmp_path / "model.h5")(X), quantized(X))


@pytest.mark.parametrize("labels", [slow(None), Y])
def test_distillation_moves_the_student_towards_the_teacher(labels):
    teacher = untrained()
    fit(teacher, 3)
    weights = teacher.get_weights()
    student = tfquant.quantize(teacher, X, Recipe([Rule(weight="int2")], compensate=False, correct_bias=False))
    before = sqnr(tf.nn.softmax(teacher(X)), tf.nn.softmax(student(X)))

    trainer = tfquant.distill(student, teacher)
    trainer.compile(keras.optimizers.Adam(2e-3), None if labels is None else LOSS, metrics=["accuracy"])
    history = trainer.fit(X, labels, epochs=8, verbose=0).history

    assert sqnr(tf.nn.softmax(teacher(X)), tf.nn.softmax(student(X))) > before + 3
    assert ("accuracy" in history) == (labels is not None)
    assert all(np.array_equal(*pair) for pair in zip(weights, teacher.get_weights(), strict=True))


@pytest.mark.parametrize("preset", ["int8", slow("w4a4"), slow("ryzen-ai"), "fp8"])
def test_every_op_of_a_training_step_has_a_gpu_kernel(preset):
    quantized = tfquant.quantize(untrained(), None, preset)
    quantized.compile("adam", LOSS)
    step = tf.function(quantized.train_step).get_concrete_function(
        (tf.TensorSpec((None, 8, 8, 1)), tf.TensorSpec([None]))
    )
    graph = step.graph.as_graph_def()
    ops = {node.op for nodes in (graph.node, *(f.node_def for f in graph.library.function)) for node in nodes}
    devices = {op: {kernel.device_type for kernel in get_registered_kernels_for_op(op).kernel} for op in ops}
    assert {"Rint", "Conv2DBackpropFilter"} <= ops
    assert {op for op in ops if not devices[op] & {"GPU", "DEFAULT"}} == set()


@pytest.mark.parametrize("kind", ["arrays", slow("generator")])
def test_a_range_covers_a_class_that_the_first_batches_lack_but_not_a_faulty_row(kind):
    rows = normal(2048, 4)
    rows[-128:] += 20
    rows[-200] = 1e4
    quantized = tfquant.quantize(keras.Sequential([keras.Input((4,)), L.Dense(4, kernel_initializer="identity")]))
    quantized.compile(keras.optimizers.SGD(0.0), lambda y, predicted: 0 * predicted)
    if kind == "arrays":
        quantized.fit(rows, rows, shuffle=False, verbose=0)
    else:
        quantized.fit(((x, x) for x in np.split(rows, 64)), steps_per_epoch=64, verbose=0)
    np.testing.assert_allclose(quantized(np.float32([[20, 0, 1, -1]])), [[20, 0, 1, -1]], atol=0.2)

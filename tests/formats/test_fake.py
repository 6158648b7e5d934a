import gc

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.kernels import get_registered_kernels_for_op

from tfquant import formats
from tfquant.formats import Integer
from tfquant.formats.fake import fake_quantize, round_gradient, straight_through

RUNNERS = {
    "eager": lambda function: function,
    "graph": lambda function: tf.function(function, autograph=False),
    "xla": lambda function: tf.function(function, autograph=False, jit_compile=True),
}


def gradients(function, *inputs, upstream=None):
    inputs = [tf.constant(each, tf.float32) for each in inputs]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y = function(*inputs)
    upstream = None if upstream is None else tf.constant(upstream, tf.float32)
    return [each.numpy().tolist() for each in (y, *tape.gradient(y, inputs, upstream))]


@pytest.mark.parametrize(
    ("name", "scale", "expected"),
    [
        ("int4", None, [[-8, 0, 1, 7], [0, 1, 1, 0]]),
        ("int4", 4.0, [[-20, 0, 0, 8], [1, 1, 1, 1]]),
        ("binary", None, [[-1, 1, 1, 1], [0, 1, 1, 0]]),
        ("float4_e2m1fn", None, [[-6, 0.5, 1, 6], [1, 1, 1, 1]]),
        ("float4_e2m1fn", 2.0, [[-12, 0, 1, 8], [0, 1, 1, 1]]),
        ("mxfp4", None, [[-16, 0, 0, 8], [1, 1, 1, 1]]),
    ],
)
def test_values_and_gradients(name, scale, expected):
    assert gradients(lambda x: fake_quantize(x, name, scale=scale), [-20, 0.3, 0.9, 9]) == expected


@pytest.mark.parametrize("fused", [False, True])
def test_a_zero_point_moves_the_range(fused):
    def run(x):
        options = {"scale": tf.constant(0.5), "zero_point": tf.constant(1.0), "fused": fused}
        return straight_through(x, Integer(2, signed=False), "nearest_even", **options)

    assert gradients(run, [-1, -0.3, 0.25, 1, 1.2]) == [[-0.5, -0.5, 0, 1, 1], [0, 1, 1, 1, 0]]


@pytest.mark.parametrize("fused", [False, True])
def test_round_gradient_rounds_only_the_gradient(fused):
    def run(x):
        return round_gradient(x, formats.get("float8_e5m2"), "nearest_even", fused=fused)

    assert gradients(run, [1.0625, 2, 3], upstream=[1.1, -0.3, 1e6]) == [[1.0625, 2, 3], [1, -0.3125, np.inf]]


@pytest.mark.parametrize("runner", RUNNERS)
def test_large_tensors_round_and_differentiate_alike(runner):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = fake_quantize(x, "float8_e4m3fn_sat", scale=2.0**-8)
        return y, tape.gradient(y, x)

    x = np.random.default_rng(0).normal(size=2**16).astype(np.float32)
    y, gradient = RUNNERS[runner](run)(tf.constant(x))
    np.testing.assert_array_equal(y, np.float32(np.clip(x * 256, -448, 448).astype(ml_dtypes.float8_e4m3fn)) / 256)
    np.testing.assert_array_equal(gradient, np.abs(x) <= 1.75)


@pytest.mark.parametrize(("size", "compiled"), [(100, False), (2**20, True)])
def test_only_large_tensors_are_compiled(size, compiled):
    traced = RUNNERS["graph"](lambda x: fake_quantize(x, "bfloat16")).get_concrete_function(tf.TensorSpec([size]))
    assert any(op.type == "PartitionedCall" for op in traced.graph.get_operations()) == compiled


def test_many_shapes_give_no_retracing_warning(caplog):
    for extra in range(7):
        assert fake_quantize(tf.fill([2**16 + extra], 1.1), "float8_e5m2")[-1] == 1
    assert "retracing" not in caplog.text


def test_variables_are_read_under_autograph_without_warnings(caplog):
    x, scale = keras.Variable(np.ones(2**16, np.float32)), tf.Variable(0.25)

    @tf.function
    def run():
        with tf.GradientTape() as tape:
            y = fake_quantize(x, "int8", "stochastic", scale=scale)
        return y, tape.gradient(y, x.value)

    np.testing.assert_array_equal(run(), np.ones((2, 2**16)))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_the_dtype_is_kept(dtype):
    y = fake_quantize(tf.constant([1.1], dtype), "float8_e5m2")
    assert (y.dtype, float(y[0])) == (dtype, 1)


@pytest.mark.parametrize(("runner", "size"), [("eager", 200), ("graph", 200), ("xla", 200), ("xla", 2**16)])
def test_stochastic_rounding_draws_afresh_and_follows_the_keras_seed(runner, size):
    def draws(seed):
        keras.utils.set_random_seed(seed)
        run = RUNNERS[runner](lambda x: [fake_quantize(x, "int8", "stochastic") for _ in range(2)])
        first = run(tf.fill([size], 0.5))
        keras.utils.set_random_seed(seed + 10)  # a traced function must outlive the state it was seeded from
        gc.collect()
        return [y.numpy().tobytes() for y in first + run(tf.fill([size], 0.5)) + run(tf.fill([size], 0.5))]

    assert (first := draws(1)) == draws(1)
    assert len({*first, *draws(2)}) == 12


def test_an_integer_seed_repeats_and_a_generator_advances():
    def draw(seed):
        return fake_quantize(tf.fill([200], 0.5), "int8", "stochastic", seed=seed).numpy().tobytes()

    generator = keras.random.SeedGenerator(3)
    assert draw(3) == draw(3) != draw(4)
    assert draw(generator) != draw(generator)


def test_stochastic_rounding_trains_inside_a_layer():
    rounder = keras.layers.Lambda(lambda x: fake_quantize(x, "float8_e5m2", "stochastic"))
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros"), rounder])
    model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=True)
    x = np.linspace(-1, 1, 1024)[np.random.default_rng(0).permutation(1024), None]
    model.fit(x, 1.1 * x, epochs=3, verbose=0)
    assert model.get_weights()[0].item() == pytest.approx(1.1, abs=0.02)


def test_every_op_has_a_gpu_kernel():
    def run(x):
        names = ["float8_e4m3fnuz", "float16_ftz", "posit8_1", "log2", "nvfp4", "block4_pow2_uint4", "dynamic_ternary"]
        return [formats.get(name).round(x, rounding) for name in names for rounding in formats.ROUNDINGS]

    graph = RUNNERS["graph"](run).get_concrete_function(tf.TensorSpec([None, 7])).graph
    used = {(op.type, op.node_def.attr["T"].type if "T" in op.node_def.attr else None) for op in graph.get_operations()}

    def on_gpu(op, dtype):
        return any(
            kernel.device_type in ("GPU", "DEFAULT")
            and all(dtype in rule.allowed_values.list.type for rule in kernel.constraint if rule.name == "T")
            for kernel in get_registered_kernels_for_op(op).kernel
        )

    if not tf.test.is_built_with_gpu_support():
        pytest.skip("this TensorFlow lists no GPU kernels")
    assert [(op, dtype) for op, dtype in used if not on_gpu(op, dtype)] == []

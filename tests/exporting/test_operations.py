"""Each common function of `keras.ops` exports to ONNX, or is refused by name."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import tfquant
from tests.models import as_if_trained, normal, run_onnx, sqnr

KERNEL = normal(3, 4, 4, seed=1)


def each(names, call):
    return {name: (lambda x, name=name: call(getattr(ops, name), x)) for name in names.split() if hasattr(ops, name)}


OPERATIONS = {
    **each(
        "abs arcsinh arctan ceil celu cos cosh elu erf exp exp2 expm1 floor gelu glu hard_shrink hard_sigmoid "
        "hard_silu hard_tanh leaky_relu log_sigmoid log_softmax nan_to_num negative normalize ones_like relu relu6 "
        "round selu sigmoid sign silu sin sinh soft_shrink softmax softplus softsign sparse_plus square "
        "squareplus stop_gradient tanh tanh_shrink tril triu trunc isfinite diff cbrt",
        lambda f, x: f(x),
    ),
    **each("arccosh log log10 log1p log2 reciprocal rsqrt sqrt", lambda f, x: f(ops.abs(x) + 1)),
    **each("arccos arcsin arctanh erfinv tan", lambda f, x: f(ops.tanh(x) * 0.9)),
    **each(
        "add equal greater less_equal logaddexp maximum minimum multiply not_equal subtract hypot isclose",
        lambda f, x: f(x, ops.flip(x, 1)),
    ),
    **each("divide divide_no_nan floor_divide mod", lambda f, x: f(x, ops.abs(ops.flip(x, 1)) + 0.5)),
    **each("logical_and logical_or logical_xor", lambda f, x: f(x > 0, x < 1)),
    **each(
        "amax argmax argmin argsort average count_nonzero cumprod cumsum expand_dims flip logsumexp max mean median "
        "min norm prod sort std sum var",
        lambda f, x: f(x, axis=1),
    ),
    **each("all any", lambda f, x: f(x > 0, axis=1)),
    **each("concatenate stack", lambda f, x: f([x, ops.relu(x)], axis=1)),
    **each("average_pool max_pool", lambda f, x: f(x, 2)),
    **each("conv conv_transpose depthwise_conv", lambda f, x: f(x, KERNEL, 2)),
    **each("dot matmul", lambda f, x: f(x, KERNEL[0])),
    **each("layer_normalization rms_normalization", lambda f, x: f(x, axis=-1)),
    **each("isinf isnan", lambda f, x: f(ops.log(ops.round(x)))),
    # The offset is for -0.0, which a grid gives in Keras and an integer cannot hold.
    "arctan2": lambda x: ops.arctan2(x + 0.013, ops.flip(x, 1)),
    "signbit": lambda x: ops.signbit(x + 0.013),
    "scalars": lambda x: (x - 1) / 3,
    "batch_normalization": lambda x: ops.batch_normalization(x, KERNEL[0, 0], abs(KERNEL[0, 1]), -1),
    "cast": lambda x: ops.cast(x * 3, "int32"),
    "clip": lambda x: ops.clip(x, -0.5, 1),
    "diagonal": lambda x: ops.diagonal(x[:, :4], axis1=1, axis2=2),
    "digitize": lambda x: ops.digitize(x, np.float32([-1, 0.1, 1])),
    "dot_product_attention": lambda x: ops.dot_product_attention(*[ops.expand_dims(x, 2)] * 3, is_causal=True),
    "einsum": lambda x: ops.einsum("bij,bkj->bik", x, x),
    "extract_patches": lambda x: ops.image.extract_patches(ops.expand_dims(x, -1), 2),
    "extract_sequences": lambda x: ops.extract_sequences(x, 2, 1),
    "fft": lambda x: ops.fft((x, x))[1],
    "fft2": lambda x: ops.fft2((x, x))[0],
    "get_item": lambda x: x[:, ::-2, None, 1:],
    "inv": lambda x: ops.inv(x[:, :4] + 5 * np.eye(4, dtype="float32")),
    "irfft": lambda x: ops.irfft((x, x)),
    "istft": lambda x: ops.istft((x, x), 6, 2, 6),
    "moments": lambda x: ops.moments(x, [1])[1],
    "moveaxis": lambda x: ops.moveaxis(x, 1, 2),
    "one_hot": lambda x: ops.one_hot(ops.argmax(x, -1), 4),
    "pad": lambda x: ops.pad(x, [[0, 0], [1, 2], [0, 0]], constant_values=0.3),
    "pad-reflect": lambda x: ops.pad(x, [[0, 0], [1, 2], [0, 0]], "reflect"),
    "pad-symmetric": lambda x: ops.pad(x, [[0, 0], [1, 2], [0, 0]], "symmetric"),
    "power": lambda x: ops.power(ops.abs(x), 1.5),
    "repeat": lambda x: ops.repeat(x, 2, axis=1),
    "reshape": lambda x: ops.reshape(x, (-1, 3, 8)),
    "resize": lambda x: ops.image.resize(ops.expand_dims(x, -1), (9, 5)),
    "resize-nearest": lambda x: ops.image.resize(ops.expand_dims(x, -1), (9, 5), "nearest"),
    "resize-bicubic": lambda x: ops.image.resize(ops.expand_dims(x, -1), (9, 5), "bicubic"),
    "rfft": lambda x: ops.rfft(x, 6)[1],
    "roll": lambda x: ops.roll(x, 2, axis=1),
    "split": lambda x: ops.split(x, [1, 3], axis=1)[1],
    "squeeze": lambda x: ops.squeeze(x[:, :1], 1),
    "stft": lambda x: ops.stft(ops.reshape(x, (-1, 24)), 8, 4, 8)[0],
    "take": lambda x: ops.take(x, np.array([3, 0, -1]), axis=1),
    "take_along_axis": lambda x: ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), axis=1),
    "tensordot": lambda x: ops.tensordot(x, KERNEL[0], 1),
    "tile": lambda x: ops.tile(x, (1, 2, 1)),
    "top_k": lambda x: ops.top_k(x, 2)[0],
    "trace": lambda x: ops.trace(x, axis1=1, axis2=2),
    "unstack": lambda x: ops.unstack(x, axis=1)[2],
    "where": lambda x: ops.where(x > 0, x, 0.1 * x),
}
REFUSED = {"erfinv", "inv", "istft"}
QUICK = ("expm1", "cumprod", "rfft", "inv")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in OPERATIONS]
)
@pytest.mark.filterwarnings("ignore::tfquant.TfquantWarning")  # Many have no integer kernel.
def test_operation(name, tmp_path):
    inputs, x = keras.Input((6, 4)), normal(16, 6, 4)
    result = ops.cast(OPERATIONS[name](L.Dense(4)(inputs)), "float32")
    quantized = tfquant.quantize(
        as_if_trained(keras.Model(inputs, result)), x, tfquant.Recipe.preset("int8").replace(repair=False)
    )
    if name in REFUSED:
        with pytest.raises(tfquant.TfquantError, match=rf"^{name}\w* uses .* Move it out of the model"):
            tfquant.export(quantized, tmp_path / "model.onnx", x)
    else:
        assert sqnr(quantized(x), run_onnx(tfquant.export(quantized, tmp_path / "model.onnx", x).path, x)[0]) > 35

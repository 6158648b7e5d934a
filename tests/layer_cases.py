"""One small model for each built-in Keras layer, and for each kind of operation."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from tests.models import normal

VECTOR, SEQUENCE, IMAGE, VOLUME = (6,), (6, 4), (6, 6, 3), (4, 4, 4, 2)
BY_RANK = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}


class Case(NamedTuple):
    body: object
    shape: tuple = IMAGE
    integer: bool = True
    """Whether onnxruntime must run all of it on integers."""

    def build(self):
        """The body between two dense layers, so that it sits inside integer work."""
        inputs = keras.Input(self.shape, name="features")
        y = self.body(L.Dense(self.shape[-1], name="before")(inputs))
        return keras.Model(inputs, L.Dense(3, name="after")(y)), normal(16, *self.shape)


def layer(name, *args, shape=IMAGE, integer=True, **kwargs):
    return Case(lambda x: getattr(L, name)(*args, **kwargs)(x), shape, integer)


def merge(name, integer=True, count=2, shape=SEQUENCE, **kwargs):
    return Case(lambda x: getattr(L, name)(**kwargs)([x, *(L.Dense(4)(x) for _ in range(count - 1))]), shape, integer)


def normed(make, shape=IMAGE, integer=True):
    return Case(lambda x: L.ReLU()(L.BatchNormalization()(make()(x))), shape, integer)


def recurrent(make, shape=SEQUENCE):
    return Case(lambda x: make()(x), shape, integer=False)


def attention(integer=True, options=None, **call):
    return Case(lambda x: L.MultiHeadAttention(2, 3, **options or {})(x, x, **call), SEQUENCE, integer)


def normalization(x):
    adapted = L.Normalization()
    adapted.adapt(normal(32, 6, 6, 3) * [1, 2, 1] + 0.5)
    return adapted(x)


CASES = {}
for rank, shape in BY_RANK.items():
    CASES |= {
        f"Conv{rank}D": normed(lambda r=rank: getattr(L, f"Conv{r}D")(4, 3, padding="same", use_bias=False), shape),
        f"Conv{rank}DTranspose": normed(lambda r=rank: getattr(L, f"Conv{r}DTranspose")(4, 2, 2), shape, False),
        f"MaxPooling{rank}D": layer(f"MaxPooling{rank}D", 2, shape=shape),
        f"AveragePooling{rank}D": layer(f"AveragePooling{rank}D", 2, shape=shape),
        f"GlobalMaxPooling{rank}D": layer(f"GlobalMaxPooling{rank}D", shape=shape),
        f"GlobalAveragePooling{rank}D": layer(f"GlobalAveragePooling{rank}D", shape=shape),
        f"AdaptiveMaxPooling{rank}D": layer(f"AdaptiveMaxPooling{rank}D", 2, shape=shape),
        f"AdaptiveAveragePooling{rank}D": layer(f"AdaptiveAveragePooling{rank}D", 2, shape=shape, integer=False),
        f"ZeroPadding{rank}D": layer(f"ZeroPadding{rank}D", 1, shape=shape),
        f"Cropping{rank}D": layer(f"Cropping{rank}D", 1, shape=shape),
        f"UpSampling{rank}D": layer(f"UpSampling{rank}D", 2, shape=shape),
        f"SpatialDropout{rank}D": layer(f"SpatialDropout{rank}D", 0.2, shape=shape),
        f"ConvLSTM{rank}D": recurrent(lambda r=rank: getattr(L, f"ConvLSTM{r}D")(2, 2), (2, *shape)),
    }
for rank in (1, 2):
    CASES |= {
        f"DepthwiseConv{rank}D": normed(
            lambda r=rank: getattr(L, f"DepthwiseConv{r}D")(3, depth_multiplier=2), BY_RANK[rank]
        ),
        f"SeparableConv{rank}D": normed(lambda r=rank: getattr(L, f"SeparableConv{r}D")(4, 3), BY_RANK[rank]),
    }
for name in ("sigmoid", "softmax", "relu", "relu6", "swish", "leaky_relu"):
    CASES[f"Activation-{name}"] = layer("Activation", name)
for name in (
    "tanh",
    "gelu",
    "hard_swish",
    "hard_sigmoid",
    "elu",
    "selu",
    "softplus",
    "softsign",
    "mish",
    "exponential",
):
    CASES[f"Activation-{name}"] = layer("Activation", name, integer=False)

CASES |= {
    "Conv2D-strided": layer("Conv2D", 4, 3, 2, "same", activation="relu"),
    "Conv2D-dilated": normed(lambda: L.Conv2D(4, 3, padding="same", dilation_rate=2)),
    "Conv2D-grouped": normed(lambda: L.Conv2D(6, 3, groups=3)),
    "Conv2D-channels-first": layer("Conv2D", 4, 2, data_format="channels_first", activation="relu6"),
    "Conv1D-causal": layer("Conv1D", 4, 2, padding="causal", dilation_rate=2, shape=SEQUENCE),
    "DepthwiseConv2D-dilated": normed(lambda: L.DepthwiseConv2D(3, padding="same", dilation_rate=2)),
    "Dense": normed(lambda: L.Dense(5, use_bias=False), VECTOR),
    "Dense-softmax": layer("Dense", 5, activation="softmax", shape=VECTOR),
    "TernaryDense": layer("TernaryDense", 5, shape=VECTOR, integer=False),
    "EinsumDense": layer("EinsumDense", "abc,cde->abde", (6, 2, 3), "relu", "de", shape=SEQUENCE),
    "EinsumDense-general": layer("EinsumDense", "abc,bcd->abd", (6, 3), None, "d", shape=SEQUENCE, integer=False),
    "MultiHeadAttention": attention(),
    "MultiHeadAttention-causal": attention(False, {"dropout": 0.1}, use_causal_mask=True),
    "MultiHeadAttention-image": Case(lambda x: L.MultiHeadAttention(2, 3)(x, x), IMAGE, False),
    "GroupedQueryAttention": Case(lambda x: L.GroupQueryAttention(3, 4, 2)(x, x), SEQUENCE, False),
    "Attention": merge("Attention", False),
    "AdditiveAttention": merge("AdditiveAttention", False),
    "SimpleRNN": recurrent(lambda: L.SimpleRNN(4)),
    "LSTM": recurrent(lambda: L.LSTM(4, return_sequences=True)),
    "GRU": recurrent(lambda: L.GRU(4)),
    "Bidirectional": recurrent(lambda: L.Bidirectional(L.LSTM(3))),
    "RNN": recurrent(lambda: L.RNN([L.SimpleRNNCell(3), L.GRUCell(3), L.LSTMCell(3)])),
    "TimeDistributed": Case(lambda x: L.TimeDistributed(L.Conv1D(4, 3, activation="relu"))(x)),
    "SpectralNormalization": Case(lambda x: L.SpectralNormalization(L.Dense(4))(x), VECTOR, False),
    "BatchNormalization": Case(lambda x: L.BatchNormalization()(L.ReLU()(x))),
    "BatchNormalization-vector": Case(lambda x: L.BatchNormalization()(L.ReLU()(x)), VECTOR),
    "BatchNormalization-axis": layer("BatchNormalization", axis=1, integer=False),
    "LayerNormalization": layer("LayerNormalization", integer=False),
    "GroupNormalization": layer("GroupNormalization", 2, shape=SEQUENCE, integer=False),
    "RMSNormalization": layer("RMSNormalization", integer=False),
    "UnitNormalization": layer("UnitNormalization", integer=False),
    "Normalization": Case(normalization),
    "Rescaling": layer("Rescaling", 0.5, -1),
    "Add": merge("Add", count=3),
    "Multiply": merge("Multiply"),
    "Subtract": merge("Subtract", False),
    "Average": merge("Average"),
    "Maximum": merge("Maximum"),
    "Minimum": merge("Minimum"),
    "Concatenate": merge("Concatenate"),
    "Dot": merge("Dot", axes=-1),
    "ReLU": Case(lambda x: L.Add()([L.ReLU()(x), x])),
    "ReLU-capped": layer("ReLU", 2.0, integer=False),
    "LeakyReLU": layer("LeakyReLU", 0.1),
    "PReLU": layer("PReLU", "ones", shared_axes=[1, 2], integer=False),
    "ELU": layer("ELU", integer=False),
    "Softmax": layer("Softmax"),
    "Reshape": layer("Reshape", (9, 12)),
    "Flatten": layer("Flatten"),
    "Permute": layer("Permute", (2, 1, 3)),
    "RepeatVector": layer("RepeatVector", 3, shape=VECTOR),
    "UpSampling2D-bilinear": layer("UpSampling2D", 2, interpolation="bilinear", integer=False),
    "Resizing": layer("Resizing", 9, 9, integer=False),
    "CenterCrop": layer("CenterCrop", 4, 4),
    "RandomCrop": layer("RandomCrop", 4, 4),
    "Identity": layer("Identity"),
    "ActivityRegularization": layer("ActivityRegularization", 0.01),
    "Masking": Case(lambda x: L.GlobalAveragePooling1D()(L.Masking()(x)), SEQUENCE, False),
    "Lambda": Case(lambda x: L.Lambda(lambda t: t[:, 1:] * 2.0)(x)),
    "Dropout": layer("Dropout", 0.2),
    "AlphaDropout": layer("AlphaDropout", 0.2),
    "GaussianDropout": layer("GaussianDropout", 0.2),
    "GaussianNoise": layer("GaussianNoise", 0.2),
    "operators": Case(lambda x: (x + L.Dense(3)(x))[:, 1:, ::2] * 0.5),
    "operators-hard-swish": Case(lambda x: x * (L.ReLU(6.0)(x + 3.0) * (1 / 6))),
    "ops-moves": Case(lambda x: ops.concatenate(ops.split(ops.transpose(x, (0, 2, 1, 3)), 2, 1), -1)),
    "ops-matmul": Case(lambda x: ops.softmax(ops.matmul(x, ops.swapaxes(x, 1, 2))), SEQUENCE),
    "ops-constant": Case(lambda x: ops.maximum(x, 0.3) + np.float32([1, 2, 3]), integer=False),
    "ops-float": Case(lambda x: ops.sqrt(ops.mean(ops.square(x), 1) + 1.0), integer=False),
}

AUGMENTATIONS = {
    **{name: {} for name in ("AugMix", "CutMix", "MixUp", "Mosaic", "RandAugment", "RandomFlip", "RandomGrayscale")},
    **{name: {} for name in ("RandomColorJitter", "RandomElasticTransform", "RandomErasing", "RandomGaussianBlur")},
    **{name: {} for name in ("RandomInvert", "RandomPerspective", "RandomShear")},
    **{f"Random{name}": {"factor": 0.2} for name in ("Brightness", "ColorDegeneration", "Contrast", "Hue", "Rotation")},
    **{f"Random{name}": {"factor": 0.2} for name in ("Saturation", "Sharpness")},
    "RandomPosterization": {"factor": 4, "value_range": (0, 5)},
    "RandomTranslation": {"height_factor": 0.1, "width_factor": 0.1},
    "RandomZoom": {"height_factor": 0.1},
}

WARNINGS = {
    "Activation-exponential": "no bounded range",
    "Masking": "exact value",
    "MultiHeadAttention-image": "scores stay float",
    "TernaryDense": "quantizes its own weights",
    "ops-float": "no runtime has an integer Sqrt",
    "custom_layer": "class is unknown",
    "tied_weights": "reads the weights of another layer",
}


def sweep(cases, quick=None):
    """Parameters for names or builders. Each may give its own warning, and those that are not `quick` are slow."""
    parameters = []
    for case in cases:
        name = getattr(case, "__name__", case)
        marks = [pytest.mark.filterwarnings(f"ignore:(?s).*{WARNINGS[name]}")] if name in WARNINGS else []
        marks += [pytest.mark.slow] * (quick is not None and name not in quick)
        parameters.append(pytest.param(case, marks=marks))
    return parameters


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)

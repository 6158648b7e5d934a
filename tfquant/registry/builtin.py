"""The config of every built-in Keras layer."""

import keras

from tfquant.registry.activations import activation_config, function_name
from tfquant.registry.config import UNEXPORTED, Axes, ConfigSource, QuantizeConfig, register

OWN = QuantizeConfig()
SAME = QuantizeConfig(output="same")


def _product(axes: Axes, family: str) -> ConfigSource:
    def config(layer: keras.Layer) -> QuantizeConfig:
        linear = layer.activation is None or function_name(layer.activation) == "linear"
        return QuantizeConfig(weights={"kernel": axes}, bias="bias", linear=linear, family=family)

    return config


def _einsum(layer: keras.layers.EinsumDense) -> QuantizeConfig:
    operands, result = layer.equation.split("->")
    source, kernel = operands.split(",")
    # onnxruntime fails on a batch of matrices that has a scale for each column.
    per_channel = result[-1] in kernel and not set(source) & set(kernel) & set(result)
    return QuantizeConfig(weights={"kernel": kernel.index(result[-1]) if per_channel else None}, family="dense")


def _resize(layer: keras.Layer) -> QuantizeConfig:
    return SAME if layer.interpolation == "nearest" and not getattr(layer, "pad_to_aspect_ratio", False) else OWN


def _float(reason: str) -> QuantizeConfig:
    return QuantizeConfig(output="float", reason=reason)


# "#D" stands for 1D, 2D and 3D, as far as Keras has them.
_CONFIGS: dict[str, ConfigSource] = {
    "Conv#D": _product(-1, "convolution"),
    "Conv#DTranspose": _product(-2, "convolution"),
    "DepthwiseConv#D": _product((-2, -1), "convolution"),
    "SeparableConv#D": QuantizeConfig(
        weights={"depthwise_kernel": (-2, -1), "pointwise_kernel": -1}, family="convolution"
    ),
    "Dense": _product(-1, "dense"),
    "EinsumDense": _einsum,
    "Embedding ReversibleEmbedding": QuantizeConfig(weights={"embeddings": None}, inputs=0, family="embedding"),
    "SimpleRNNCell LSTMCell GRUCell": QuantizeConfig(
        weights={"kernel": -1, "recurrent_kernel": -1}, inputs=1, family="recurrent"
    ),
    # These hold their weights in the layers inside them.
    "RNN SimpleRNN LSTM GRU Bidirectional StackedRNNCells": QuantizeConfig(inputs=1, family="recurrent"),
    "TimeDistributed Wrapper": OWN,
    "MultiHeadAttention GroupedQueryAttention": QuantizeConfig(inputs=2, family="dense"),
    "ConvLSTM#D": QuantizeConfig(inputs=1, family="recurrent"),
    "Attention AdditiveAttention Dot": QuantizeConfig(family="matmul"),
    "PReLU": QuantizeConfig(weights={"alpha": None}),
    "Activation ReLU Softmax": activation_config,
    "Multiply": QuantizeConfig(family="multiply"),
    "BatchNormalization": QuantizeConfig(family="batch_norm"),
    "Add Subtract Average LeakyReLU ELU AveragePooling#D GlobalAveragePooling#D AdaptiveAveragePooling#D": OWN,
    "LayerNormalization GroupNormalization RMSNormalization UnitNormalization": OWN,
    "UpSampling2D Resizing": _resize,
    "Concatenate Maximum Minimum MaxPooling#D GlobalMaxPooling#D AdaptiveMaxPooling#D": SAME,
    "Reshape Flatten Permute RepeatVector ZeroPadding#D Cropping#D UpSampling1D UpSampling3D": SAME,
    "InputLayer Identity ActivityRegularization": SAME,
    "Dropout SpatialDropout#D AlphaDropout GaussianDropout GaussianNoise": SAME,
    "AugMix CutMix MixUp Mosaic RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast "
    "RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert "
    "RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear "
    "RandomTranslation RandomZoom": QuantizeConfig(output="same", training_only=True),
    "CenterCrop RandomCrop": OWN,
    "Masking": _float("it compares its input with an exact value"),
    "Rescaling Normalization": _float("it does not scale float values along their last axis"),
    "AutoContrast ContrastLimitedAdaptiveHistogramEqualization Equalization Solarization MaxNumBoundingBoxes "
    "MelSpectrogram STFTSpectrogram Pipeline": _float("it is preprocessing"),
    "CategoryEncoding Discretization HashedCrossing Hashing IntegerLookup StringLookup TextVectorization": _float(
        "it works on categories"
    ),
    "Lambda": _float("its function is opaque; write it with keras.ops"),
    "FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper": _float("it is not made of Keras layers"),
    "SpectralNormalization": OWN,
    "TernaryDense": _float("it quantizes its own weights"),
}


def register_builtins() -> None:
    """Registers the layers that this release of Keras has."""
    for patterns, config in _CONFIGS.items():
        for name in {pattern.replace("#", rank) for pattern in patterns.split() for rank in "123"}:
            if hasattr(keras.layers, name):
                register(getattr(keras.layers, name), config)
    UNEXPORTED["ConvLSTMCell"] = QuantizeConfig(weights={"kernel": -1, "recurrent_kernel": -1})
    # The custom layers of keras.applications.
    UNEXPORTED["LayerScale"] = QuantizeConfig(weights={"gamma": None}, family="multiply")
    UNEXPORTED["StochasticDepth"] = UNEXPORTED["CustomScaleLayer"] = OWN

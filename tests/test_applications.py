"""One model of each keras.applications family runs its products on integers, and stays close to float."""

import keras
import numpy as np
import pytest

import tfquant
from tests.models import run_onnx, sqnr

SIZES = {
    **dict.fromkeys(("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "MobileNet"), 32),
    **dict.fromkeys(("MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2", "VGG16"), 32),
    **dict.fromkeys(("InceptionResNetV2", "InceptionV3", "Xception"), 75),
}


def with_settled_norms(model, images):
    """Random weights, with batch-norm statistics that fit them, so that the signal neither dies nor explodes.

    With few units at zero the network is not chaotic either, as a trained one is not, so its outputs can be checked.
    """
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
        if norm.center:
            norm.beta.assign(norm.beta + 1.9)
    model(images, training=True)
    return model


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(?s).*against the float model is 1[7-9]")  # Random weights can end just below 20.
@pytest.mark.parametrize("name", SIZES)
def test_family_exports_on_integer_kernels(name, tmp_path):
    shape = (SIZES[name], SIZES[name], 3)
    images = np.random.default_rng(0).uniform(0, 255, (16, *shape)).astype("float32")
    model = getattr(keras.applications, name)(weights=None, input_shape=shape, classes=10, classifier_activation=None)
    quantized = tfquant.quantize(with_settled_norms(model, images), images)

    report = tfquant.export(quantized, tmp_path / "model.onnx", images)

    assert sqnr(model(images), run_onnx(report.path, images)[0]) > 17
    assert [op for op in report.float_ops if any(kind in op.op for kind in ("Conv", "MatMul", "Gemm", "Einsum"))] == []
    assert report.size < 0.3 * 4 * model.count_params()

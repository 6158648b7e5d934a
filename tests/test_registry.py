import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import normal
from tests.structure_cases import Gain, custom_layer
from tfquant import QuantizeConfig, TfquantError, TfquantWarning
from tfquant.registry import config_for
from tfquant.registry.config import REGISTRY


class Projection(keras.Layer):
    def build(self, shape):
        self.matrix = self.add_weight(name="matrix", shape=(5, shape[-1]))
        self.offset = self.add_weight(name="offset", shape=(5,), initializer="random_normal")

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.matrix)) + self.offset


@pytest.fixture
def restore_registry():
    yield
    REGISTRY.pop(Projection, None)


def test_every_builtin_layer_is_classified():
    classes = {value for value in vars(keras.layers).values() if isinstance(value, type)}
    layers = {cls for cls in classes if issubclass(cls, keras.Layer) and cls is not keras.Layer}
    assert {cls.__name__ for cls in layers - set(REGISTRY)} == set()


def test_unknown_layers_stay_float_and_are_all_named():
    model, x = custom_layer()
    model = keras.Sequential([keras.Input((6,)), model, Gain(name="last")])
    with pytest.warns(TfquantWarning, match=r"(?s)gain: stays float.*last: stays float.*tfquant\.register"):
        tfquant.quantize(model, x)


def test_registering_puts_a_custom_layer_on_integers(restore_registry, tmp_path):
    tfquant.register(Projection, QuantizeConfig(weights={"matrix": 0}, bias="offset", linear=True))
    model = keras.Sequential([keras.Input((6,)), Projection(), L.BatchNormalization(), L.ReLU(), L.Dense(2)])
    report = tfquant.export(tfquant.quantize(model, normal(32, 6)), tmp_path / "model.onnx")
    assert report.float_ops == []
    assert all(gap.sqnr > 40 for gap in report.gaps.values())


def test_a_wrong_attribute_is_named(restore_registry):
    tfquant.register(Projection, QuantizeConfig(weights={"kernel": 0}))
    with pytest.raises(TfquantError, match="'projection' has no variable 'kernel'"):
        tfquant.quantize(keras.Sequential([keras.Input((6,)), Projection(name="projection")]))


def test_a_subclass_inherits_the_weights_but_not_the_arithmetic():
    class Squared(L.Dense):
        def call(self, x):
            return super().call(x) ** 2

    config = config_for(Squared(3))
    assert (dict(config.weights), config.linear) == ({"kernel": -1}, False)
    model = keras.Sequential([keras.Input((6,)), Squared(3), L.BatchNormalization(beta_initializer="ones")])
    x = normal(64, 6)
    np.testing.assert_allclose(tfquant.quantize(model, x, "w8a16")(x), model(x), atol=0.1)

"""Every name and nested model of the float model has its counterpart, in memory and in a file."""

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tests.owner.architectures import ARCHITECTURES, Residual, Subclassed, data_for, equalized, frozen_base, split
from tfquant import Recipe
from tfquant.graph import quantizers_in, read_record

# Without clipping, each tensor is as close to float as its bits allow.
RECIPE = Recipe.preset("w8a8").with_rules(tfquant.Rule(activation={"calibration": "minmax"}))


def pairs(model, quantized):
    """Each layer with its counterpart, and the two models that hold them."""
    assert [layer.name for layer in quantized.layers] == [layer.name for layer in model.layers]
    for layer in model.layers:
        yield layer, quantized.get_layer(layer.name), model, quantized
        if isinstance(layer, keras.Model):
            yield from pairs(layer, quantized.get_layer(layer.name))


def trained(model):
    return sorted(int(np.prod(x.shape)) for x in model.trainable_weights if x.name != "log_gain")


def assert_close(expected, actual):
    keras.tree.assert_same_structure(expected, actual)
    assert all(sqnr(*pair) > 22 for pair in zip(*map(keras.tree.flatten, (expected, actual)), strict=True))


def inputs_of(layer, holder, x):
    """What reaches the layer's first call in the float model."""
    seen, call = [], layer.call
    vars(layer)["call"] = lambda *args, **kwargs: (seen.append(args), call(*args, **kwargs))[1]
    holder(x)
    del vars(layer)["call"]
    return seen[0]


@pytest.fixture(params=ARCHITECTURES, ids=lambda build: build.__name__)
def case(request):
    model = as_if_trained(request.param())
    return model, tfquant.quantize(model, data := data_for(model), RECIPE), data


@pytest.mark.parametrize("suffix", [None, "keras", pytest.param("h5", marks=pytest.mark.slow)])
def test_outputs_weights_and_trainable_are_the_float_layers(case, suffix, tmp_path):
    model, quantized, data = case
    if suffix:
        quantized.save(tmp_path / f"model.{suffix}")
        quantized = tfquant.load(tmp_path / f"model.{suffix}", {"Residual": Residual, "Subclassed": Subclassed})
    inputs = {model: data}
    for layer, own, holder, own_holder in pairs(model, quantized):
        assert isinstance(own, keras.Model if isinstance(layer, keras.Model) else type(layer))
        assert own.trainable == layer.trainable
        if isinstance(layer, L.InputLayer):
            continue
        args = inputs_of(layer, model, data)
        expected = layer(*args)
        if isinstance(layer, keras.Model):
            inputs[layer] = args[0]
            assert_close(expected, own(*args))
            assert trained(own) == trained(layer)
        else:
            assert [x.size for x in own.get_weights()] == [x.size for x in layer.get_weights()]
            assert_close(expected, keras.Model(own_holder.input, own.output)(inputs[holder]))
        for value in not layer.trainable, layer.trainable:
            layer.trainable = own.trainable = value
            assert trained(quantized) == trained(model), layer.name


def test_a_frozen_layer_keeps_its_ranges_and_a_thawed_one_moves_them():
    model = as_if_trained(frozen_base())
    quantized = tfquant.quantize(model, x := data_for(model))
    quantized.get_layer("base").trainable = False
    inside = [weight for layer in quantized.get_layer("base").operations for weight in layer.weights]
    for thawed in False, True:
        quantized.get_layer("base").trainable = thawed
        before = [weight.numpy() for weight in inside]
        quantized.compile("adam", "mse")
        quantized.fit(x, normal(128, 2), verbose=0)
        moved = {weight.name for weight, old in zip(inside, before, strict=True) if (weight.numpy() != old).any()}
        assert moved >= {"kernel", "gamma", "scale"} if thawed else moved == set()
    assert all(quantizer.trainable for quantizer in quantizers_in(quantized))


def test_a_counterpart_has_its_layers_attributes_and_can_be_called():
    model = as_if_trained(split())
    quantized = tfquant.quantize(model, data_for(model), RECIPE.replace(equalize=False, compensate=False))
    scaling, separable, _, _, norm, dense = quantized.layers
    assert (scaling.scale, separable.filters, separable.kernel_size, dense.units) == (6, 4, (2, 2), 2)
    np.testing.assert_array_equal(separable.depthwise_kernel, model.layers[1].depthwise_kernel)
    np.testing.assert_array_equal(norm.moving_mean, model.layers[4].moving_mean)
    x = inputs_of(model.layers[5], model, data_for(model))[0]
    assert_close(model.layers[5](x), dense(x))
    dense.set_weights([np.zeros((4, 2)), np.zeros(2)])
    assert not np.any(quantized(data_for(model))) and model.layers[5].kernel.numpy().any()


def test_the_factors_of_equalization_do_not_show():
    model = as_if_trained(equalized())
    quantized = tfquant.quantize(model, x := data_for(model), RECIPE)
    assert read_record(quantized).gains
    hidden = model.layers[0](x)
    assert_close(model.layers[2](hidden), quantized.layers[2](hidden))


def test_the_summary_has_the_float_models_rows():
    model, lines = frozen_base(), []
    tfquant.quantize(model).summary(120, print_fn=lines.append, expand_nested=True, show_trainable=True)
    (text,) = lines
    names = [layer.name for layer in (*model.layers[:2], *model.layers[1].layers, *model.layers[2:])]
    assert sorted(names, key=lambda name: text.index(f" {name} (")) == names and "quantizer" not in text
    assert f"Total params: {model.count_params()}" in text and "Trainable params: 10" in text


def test_a_part_is_saved_and_exported_by_itself(tmp_path):
    model = as_if_trained(frozen_base())
    base = tfquant.quantize(model, x := data_for(model), "tflite-micro").get_layer("base")
    base.save(tmp_path / "base.keras")
    assert [layer.name for layer in tfquant.load(tmp_path / "base.keras").layers] == [x.name for x in base.layers]
    report = tfquant.export(tmp_path / "base.keras", tmp_path / "base.tflite", x, allow_float=False)
    assert report.runtime == "TFLite Micro" and sqnr(base(x), tfquant.run(report.path, x)) > 35

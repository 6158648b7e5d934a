"""What every layer and structure must pass: quantize, train, save, load, export, and agree with two runtimes."""

from contextlib import nullcontext

import keras
import numpy as np
import onnx
import pytest

import tfquant
from tests.layer_cases import AUGMENTATIONS, CASES, WARNINGS, sweep
from tests.models import as_if_trained, normal, run_onnx, run_openvino, sqnr
from tests.structure_cases import STRUCTURES
from tfquant.registry.config import REGISTRY


def outputs_of(model, data):
    return [np.asarray(y) for y in keras.tree.flatten(model(data, training=False))]


def check_contract(model, data, folder, *, integer=False, least_sqnr=25):
    as_if_trained(model)
    weights, expected = model.get_weights(), outputs_of(model, data)

    quantized = tfquant.quantize(model, data)
    for reference, actual in zip(expected, outputs_of(quantized, data), strict=True):
        assert least_sqnr < sqnr(reference, actual) < 100

    before = [variable.numpy() for variable in quantized.trainable_weights]
    targets = keras.tree.map_structure(lambda y: normal(*y.shape), model(data))
    quantized.compile(keras.optimizers.SGD(1e-2), keras.tree.map_structure(lambda _: "mae", targets))
    assert np.isfinite(quantized.train_on_batch(data, targets)).all()
    kernels = [(old, new) for old, new in zip(before, quantized.trainable_weights, strict=True) if new.ndim > 1]
    assert all((old != new.numpy()).any() for old, new in kernels)
    assert all(np.array_equal(old, new) for old, new in zip(weights, model.get_weights(), strict=True))

    trained = outputs_of(quantized, data)
    for name in ("model.keras", "model.h5"):
        quantized.save(folder / name)
        for reference, actual in zip(trained, outputs_of(tfquant.load(folder / name), data), strict=True):
            np.testing.assert_array_equal(actual, reference)

    report = tfquant.export(folder / "model.h5", folder / "model.onnx", data)
    onnx.checker.check_model(report.path, full_check=True)
    for run in run_onnx, run_openvino:
        for reference, actual in zip(trained, run(report.path, data), strict=True):
            assert sqnr(reference, actual) > 35, run.__name__
    if integer:
        assert report.float_ops == []
    return report


def expected_warning(name):
    return pytest.warns(tfquant.TfquantWarning, match=WARNINGS[name]) if name in WARNINGS else nullcontext()


# The other ranks and variants of a class take the same paths, and are a long sweep.
QUICK = [name for name in CASES if "-" not in name and "1D" not in name and "3D" not in name]
QUICK += ["MultiHeadAttention-causal", "Activation-swish"]
QUICK += ["dicts", "shared_layers", "subclassed", "reversible_embedding", "custom_layer", "unknown_size"]


@pytest.mark.parametrize("name", sweep(CASES, QUICK))
def test_layer(name, tmp_path):
    with expected_warning(name):
        report = check_contract(*CASES[name].build(), tmp_path, integer=CASES[name].integer)
    # The table in the docs is made from `integer`. The report names the layer under test, not the two around it.
    in_float = {op.layer for op in report.float_ops} - {"before", "after"}
    assert bool(in_float) != CASES[name].integer


@pytest.mark.parametrize("build", sweep(STRUCTURES, QUICK))
def test_structure(build, tmp_path):
    with expected_warning(build.__name__):
        check_contract(*build(), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_augmentation(name, tmp_path):
    layers = [getattr(keras.layers, name)(**AUGMENTATIONS[name]), keras.layers.Conv2D(4, 3)]
    check_contract(
        keras.Sequential([keras.Input((8, 8, 3)), *layers]), abs(normal(16, 8, 8, 3)), tmp_path, integer=True
    )


def test_every_quantized_layer_class_has_a_case():
    covered = {name.split("-")[0] for name in (*CASES, *AUGMENTATIONS)}
    in_structures = {"Embedding", "ReversibleEmbedding", "InputLayer"}
    in_other_cases = {"SimpleRNNCell", "GRUCell", "LSTMCell", "StackedRNNCells", "Wrapper"}
    quantized = {
        cls.__name__
        for cls, config in REGISTRY.items()
        if hasattr(keras.layers, cls.__name__) and cls.__module__.startswith("keras")
        if getattr(config, "output", None) != "float"
    }
    assert quantized - covered - in_structures - in_other_cases == set()

import itertools
import re

import keras
import numpy as np
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tfquant import Recipe, Rule, TfquantError
from tfquant.analysis.assignment import choose, total
from tfquant.analysis.widths import measure_widths
from tfquant.data import batches

ROWS, UNSEEN = normal(256, 16), normal(256, 16, seed=1)


def two_branches():
    """Layers of one size, of which the output hardly feels one."""
    x = keras.Input((16,))
    faint, strong = layers.Dense(16, name="faint"), layers.Dense(16, name="strong")
    model = keras.Model(x, layers.Add()([faint(x), strong(x)]))
    faint.kernel.assign(faint.kernel / 8)
    return as_if_trained(model)


def formats(model, recipe):
    return {layer.name: layer.weight for layer in tfquant.inspect(model, recipe).layers if layer.weight}


def reached(model, recipe, data=UNSEEN):
    return sqnr(model(data), tfquant.quantize(model, ROWS, recipe)(data))


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_agrees_with_trying_everything(seed):
    random = np.random.default_rng(seed)
    bits = np.array([2, 4, 5, 8])
    cost = np.outer(10 ** random.uniform(2, 7, 5) // 1, bits)
    noise = np.outer(10 ** random.uniform(-4, 0, 5), 4.0**-bits)
    budget = cost[:, 0].sum() * random.uniform(1, 4)
    options = [choice for choice in itertools.product(range(4), repeat=5) if total(cost, choice) <= budget]
    choice = choose(noise, cost, budget)
    assert total(cost, choice) <= budget
    assert total(noise, choice) <= min(total(noise, option) for option in options) * 1.002


def test_measures_the_rounding_that_quantize_uses():
    keras.utils.set_random_seed(0)
    model, images = small_cnn(), normal(32, 8, 8, 1)
    base = Recipe([Rule(weight="int4")], equalize=False)
    noise = measure_widths(model, base, None, lambda inputs: batches(images, inputs), ["conv1", "classifier"], [2, 4])
    for name, row in zip(["conv1", "classifier"], noise, strict=True):
        quantized = tfquant.quantize(model, images, Recipe([Rule(name=name, weight="int4")], equalize=False))
        assert -10 * np.log10(row[1]) == pytest.approx(sqnr(model(images), quantized(images)), abs=0.05)


def test_average_bits_go_where_they_matter(tmp_path):
    model = two_branches()
    before = model.get_weights()
    recipe = tfquant.search(model, iter([ROWS]), average_bits=4.5)
    # Eight times the amplitude is worth three bits.
    assert formats(model, recipe) == {"faint": "int3", "strong": "int6"}
    even = Recipe.preset("int8").with_rules(Rule(weight="int5"), Rule(name="faint", weight="int4"))
    assert reached(model, recipe) > reached(model, even) + 2
    assert all(map(np.array_equal, before, model.get_weights()))
    recipe.save(tmp_path / "recipe.json")
    assert '{"name": "faint", "weight": "int3"}' in (tmp_path / "recipe.json").read_text()


def test_max_bytes_uses_the_widths_that_files_store():
    model = two_branches()
    limit = tfquant.inspect(model).bytes - 1
    recipe = tfquant.search(model, ROWS, max_bytes=limit)
    assert formats(model, recipe) == {"faint": "int4", "strong": "int8_narrow"}


def test_min_sqnr_holds_for_the_real_model():
    model = two_branches()
    recipe = tfquant.search(model, ROWS, min_sqnr=24)
    assert 24 <= reached(model, recipe, ROWS) < 28
    assert tfquant.inspect(model, recipe).average_bits <= 4.5


def test_min_sqnr_recovers_from_a_hopeful_estimate(monkeypatch):
    monkeypatch.setattr("tfquant.analysis.searching.measure_widths", lambda *args: measure_widths(*args) / 8)
    model = two_branches()
    assert 24 <= reached(model, tfquant.search(model, ROWS, min_sqnr=24, bits=(3, 4, 5, 8)), ROWS) < 30


@pytest.mark.parametrize("budget", [{"average_bits": 1}, {"max_bytes": 10}, {"min_sqnr": 90}])
def test_an_impossible_budget_gives_the_nearest_possible(budget):
    model, (name,) = two_branches(), budget
    with pytest.raises(TfquantError, match="nearest possible") as error:
        tfquant.search(model, ROWS, bits=(3, 8), **budget)
    nearest = float(re.search(rf"{name}=(\d+(\.\d+)?)", str(error.value))[1])
    result = tfquant.inspect(model, recipe := tfquant.search(model, ROWS, bits=(3, 8), **{name: nearest}))
    actual = {"average_bits": result.average_bits, "max_bytes": result.bytes, "min_sqnr": reached(model, recipe, ROWS)}
    assert actual[name] == pytest.approx(nearest, abs=0.1)


def test_float_weights_stay_and_count():
    model, base = two_branches(), Recipe.preset("int8").with_rules(Rule(name="strong", skip=True))
    recipe = tfquant.search(model, ROWS, average_bits=18, recipe=base)
    assert formats(model, recipe) == {"faint": "int4", "strong": "float32"}


def test_a_name_that_nested_models_repeat():
    x = keras.Input((16,))
    faint, strong = (keras.Sequential([keras.Input((16,)), layers.Dense(16, name="d")], name=n) for n in "ab")
    faint.layers[0].kernel.assign(faint.layers[0].kernel / 8)
    model = as_if_trained(keras.Model(x, layers.Add()([faint(x), strong(x)])))
    recipe = tfquant.search(model, ROWS, average_bits=6, bits=(4, 8))
    assert formats(model, recipe) == {"d": "int4", "b_d": "int8_narrow"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a budget"),
        ({"max_arena": 9000}, "for a microcontroller"),
        ({"max_drop": 0.1}, "needs labels"),
        ({"average_bits": 4, "max_bytes": 100}, "exactly one"),
        ({"average_bits": float("nan")}, "finite number"),
        ({"max_bytes": "1MB"}, "finite number"),
        ({"average_bits": 4, "bits": (1, 4)}, "from 2 to 16"),
        ({"average_bits": 4, "recipe": "fp8"}, "no layer .* integer weights"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(TfquantError, match=message):
        tfquant.search(two_branches(), iter([ROWS]), **options)


@pytest.mark.parametrize("kind", ["stateful", "paired"])
def test_a_state_is_carried_as_quantize_carries_it(kind):
    frames, recipe = np.sin(np.arange(96, dtype="float32") / 5).reshape(24, 1, 4), Recipe.preset("int8")
    x, h = keras.Input((1, 4), batch_size=1, name="x"), keras.Input((8,), batch_size=1, name="h")
    if kind == "stateful":
        model = keras.Model(x, layers.Dense(2)(layers.SimpleRNN(8, stateful=True)(x)))
    else:
        state = layers.SimpleRNN(8, name="next_h")(x, initial_state=h)
        model, recipe = keras.Model([x, h], [layers.Dense(2)(state), state]), recipe.replace(states={"h": "next_h"})
    found = tfquant.search(model, iter(frames), min_sqnr=22, recipe=recipe)
    result = tfquant.compare(model, tfquant.quantize(model, frames, found), frames)
    assert result.sqnr >= 22 and result.average_bits < 7
    assert kind == "paired" or not model.layers[1].states[0].numpy().any()


def test_a_budget_is_spent_over_groups_and_tables():
    stack = [
        layers.Embedding(200, 64, name="table"),
        layers.Dense(64, "gelu", name="inner"),
        layers.Dense(8, name="head"),
    ]
    model = as_if_trained(keras.Sequential([keras.Input((6,), dtype="int32"), *stack]))
    ids = np.random.default_rng(0).integers(0, 200, (128, 6))
    budget = int(tfquant.inspect(model, "int4-groups").bytes * 0.8)
    recipe = tfquant.search(model, ids, max_bytes=budget, recipe="int4-groups")
    assert formats(model, recipe) == {"table": "int4", "inner": "uint8", "head": "int8_narrow"}
    assert tfquant.inspect(tfquant.quantize(model, ids, recipe)).bytes <= budget


def narrow_network():
    """Its kernels are so small that a scale for each channel is much of the file."""
    layers_ = [layers.Conv1D(64, 1, activation="relu"), layers.DepthwiseConv1D(3), layers.Conv1D(64, 1)]
    return as_if_trained(keras.Sequential([keras.Input((4, 4)), *layers_, layers.Flatten(), layers.Dense(4)]))


@pytest.mark.parametrize(("target", "suffix"), [("tflite-micro", "tflite"), ("onnxruntime", "onnx")])
def test_max_bytes_is_the_size_of_a_targets_file(target, suffix, tmp_path):
    model, x = narrow_network(), ROWS.reshape(-1, 4, 4)

    def size(recipe):
        return tfquant.export(tfquant.quantize(model, x, recipe), tmp_path / f"m.{suffix}").size

    with pytest.raises(TfquantError, match="nearest possible") as error:
        tfquant.search(model, x, max_bytes=1000, recipe=target)
    least = int(re.search(r"max_bytes=(\d+)", str(error.value))[1])
    recipe = tfquant.search(model, x, max_bytes=least + 700, recipe=target)
    assert least < size(recipe) <= least + 700 and '"granularity": "tensor"' in recipe.to_json()


def test_an_arena_is_met_or_refused_with_the_tensors_that_set_it(tmp_path):
    model, x = narrow_network(), ROWS.reshape(-1, 4, 4)
    with pytest.raises(TfquantError, match=r"At its peak it holds [\d,]+ bytes for \w+.*tfquant\.prune") as error:
        tfquant.search(model, x, max_arena=1000, recipe="tflite-micro")
    least = int(re.search(r"max_arena=(\d+)", str(error.value))[1])
    recipe = tfquant.search(model, x, max_arena=least, recipe="tflite-micro")
    assert tfquant.export(tfquant.quantize(model, x, recipe), tmp_path / "m.h").findings.arena_size == least


@pytest.mark.parametrize(("metric", "drop"), [(None, 0.04), ("mean_absolute_error", 0.03)])
def test_max_drop_bounds_a_metric_whichever_way_it_runs(metric, drop):
    model = two_branches()
    exact = np.asarray(model(ROWS))
    recipe = tfquant.search(model, ROWS, max_drop=drop, labels=exact if metric else exact.argmax(-1), metric=metric)
    y = np.asarray(tfquant.quantize(model, ROWS, recipe)(ROWS))
    assert (np.abs(y - exact).mean() if metric else np.mean(y.argmax(-1) != exact.argmax(-1))) <= drop
    assert tfquant.inspect(model, recipe).average_bits < 6
    with pytest.raises(TfquantError, match=r"costs more accuracy.*max_drop="):
        tfquant.search(model, (ROWS, exact.argmax(-1)), max_drop=0.01, average_bits=2)

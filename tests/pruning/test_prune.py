import re

import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.layer_cases import slow
from tests.models import as_if_trained, normal, small_cnn, sqnr
from tests.pruning.graphs import WIDTH, random_network
from tfquant import TfquantError
from tfquant._internals import all_layers
from tfquant.cli import main

IMAGES, UNSEEN, ROWS = normal(64, 8, 8, 2), normal(32, 8, 8, 2, seed=1), normal(512, 6)


def widths(model):
    sizes = {
        layer.name: getattr(layer, "filters", None) or getattr(layer, "units", None) for layer in all_layers(model)
    }
    return {name: size for name, size in sizes.items() if size}


def stack(*layers, shape=(6,)):
    return as_if_trained(keras.Sequential([keras.Input(shape), *layers]))


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 24))])
def test_dead_channels_go_without_any_change(seed):
    model = random_network(seed)
    before = model.get_weights()
    pruned = tfquant.prune(model, IMAGES, keep=0.5, verbose=False)
    np.testing.assert_allclose(pruned(UNSEEN), model(UNSEEN), rtol=1e-4, atol=1e-5)
    assert widths(pruned) == {name: min(size, WIDTH // 2) for name, size in widths(model).items()}
    assert all(map(np.array_equal, before, model.get_weights()))


@pytest.mark.filterwarnings("ignore:Quantizing:tfquant.TfquantWarning")  # Of the huge biases that kill channels.
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
def test_a_budget_that_is_accepted_is_met_by_the_file(seed, tmp_path):
    model, random = random_network(seed), np.random.default_rng(seed)

    def footprint(model, recipe):
        findings = tfquant.export(tfquant.quantize(model, IMAGES, recipe), tmp_path / "m.h").findings
        return np.array([findings.model_size, findings.arena_size])

    budgets = np.int64(footprint(model, "tflite-micro") * random.uniform(0.9, 1, 2))
    options = {"max_bytes": int(budgets[0]), "max_arena": int(budgets[1]), "recipe": "tflite-micro"}
    try:
        pruned = tfquant.prune(model, IMAGES, **options, verbose=False)
        assert pruned.count_params() > model.count_params() / 10
    except TfquantError as error:  # The input alone may set the arena. The figure that is offered must then hold.
        nearest = int(re.search(r"nearest possible is max_arena=(\d+)", str(error))[1])
        assert nearest > budgets[1]
        budgets[1] = options["max_arena"] = nearest
        pruned = tfquant.prune(model, IMAGES, **options, verbose=False)
    assert all(footprint(pruned, "tflite-micro") <= budgets)
    try:
        recipe = tfquant.search(model, IMAGES, **options)
    except TfquantError as error:
        name, nearest = re.search(r"nearest possible is (\w+)=(\d+)", str(error)).groups()
        assert int(nearest) > options[name]
    else:
        assert all(footprint(model, recipe) <= budgets)


@pytest.mark.parametrize("kind", ["dense", "no bias", "separable"])
def test_a_reader_makes_up_for_a_channel_that_repeats_another(kind):
    reader = {"dense": L.Conv1D(3, 1), "no bias": L.Conv1D(3, 1, use_bias=False), "separable": L.SeparableConv1D(3, 1)}
    model = stack(L.Dense(8, "relu"), reader[kind], L.BatchNormalization(), shape=(4, 6))
    first = model.layers[0]
    first.set_weights([np.concatenate([x[..., :4], 2 * x[..., :4]], -1) for x in first.get_weights()])
    pruned, x = tfquant.prune(model, normal(256, 4, 6), keep=0.5, verbose=False), normal(64, 4, 6, seed=1)
    assert sqnr(model(x), pruned(x)) > 30


def test_what_cannot_be_followed_is_left_alone_and_the_rest_keeps_its_structure(capsys, tmp_path):
    class Block(keras.Layer):
        def build(self, shape):
            self.inner, self.outer = L.Dense(8, name="in_block"), L.Dense(8)

        def call(self, x):
            return self.outer(self.inner(x)) + x

    base = keras.Sequential([keras.Input((6,)), L.Dense(8, "relu", name="free")], name="base")
    base.trainable = False
    layers = [L.Dense(8, name="normed"), L.LayerNormalization(), L.Dense(8, "softmax", name="shares")]
    model = stack(base, *layers, L.Dense(8, name="added"), Block(), L.Dense(4, name="head"))
    model.compile("sgd", "mse")
    pruned = tfquant.prune(model, ROWS, keep=0.25)
    assert widths(pruned) == widths(model) | {"free": 2}
    assert type(pruned) is keras.Sequential and not pruned.get_layer("base").trainable_weights and pruned.compiled
    assert re.search(r"free +8 +2\n.*normed +an output, or read by .* 8 +8", capsys.readouterr().out)


def test_ram_is_cut_at_the_peak_and_flash_where_the_weights_are(tmp_path):
    early = [L.Conv2D(16, 1, activation="relu", name="early"), L.MaxPooling2D(8)]
    model = stack(*early, L.Conv2D(64, 1, name="late"), L.Flatten(), L.Dense(64, name="head"), shape=(32, 32, 1))
    options = {"recipe": "tflite-micro", "input_type": "int8", "verbose": False}
    for_ram = widths(tfquant.prune(model, normal(32, 32, 32, 1), max_arena=14_000, **options))
    for_flash = widths(tfquant.prune(model, normal(32, 32, 32, 1), max_bytes=40_000, **options))
    assert for_ram["early"] in (9, 10) and for_ram["late"] == 64
    assert 30 <= for_flash["late"] <= 36


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either budgets or a share"),
        ({"keep": 0.5, "max_bytes": 900}, "either budgets or a share"),
        ({"keep": 50}, "such as 0.5"),
        ({"max_arena": 900}, "recipe='tflite-micro'"),
        ({"max_bytes": 10}, r"nearest possible is max_bytes=\d+"),
        ({"max_arena": 10, "recipe": "tflite-micro"}, r"nearest possible is max_arena=\d+\. At its peak"),
    ],
)
def test_bad_budgets(options, message):
    with pytest.raises(TfquantError, match=message):
        tfquant.prune(stack(L.Dense(4, "relu"), L.Dense(2)), ROWS, **options)


def test_the_command_writes_a_float_model_that_keras_opens(tmp_path, capsys):
    small_cnn().save(tmp_path / "float.keras")
    np.save(tmp_path / "x.npy", normal(32, 8, 8, 1))
    flags = ["--data", str(tmp_path / "x.npy"), "--keep", "0.5", "-o", str(tmp_path / "small.keras")]
    assert not main(["prune", str(tmp_path / "float.keras"), *flags])
    assert keras.models.load_model(tmp_path / "small.keras").count_params() < 0.6 * small_cnn().count_params()
    assert "Kept" in capsys.readouterr().out


def test_search_packs_only_the_kernels_that_the_arena_can_unpack(tmp_path):
    convolutions = [L.Conv2D(9, 3, activation="relu"), L.Conv2D(22, 3, 2, activation="relu"), L.Conv2D(32, 3, 2)]
    model = stack(*convolutions, L.Flatten(), L.Dense(10, name="head"), shape=(28, 28, 1))
    model.layers[2].kernel.assign(np.sign(model.layers[2].kernel) / 10)  # Four bits hold it exactly, which tempts.
    images, integers = normal(64, 28, 28, 1), {"input_type": "int8", "output_type": "int8"}

    def footprint(recipe):
        findings = tfquant.export(tfquant.quantize(model, images, recipe), tmp_path / "m.h", **integers).findings
        return findings.model_size, findings.arena_size

    only_head = tfquant.Rule(name="head", weight={"format": "int4", "granularity": "tensor"})
    size, arena = footprint(tfquant.Recipe.preset("tflite-micro").with_rules(only_head))
    options = {"recipe": "tflite-micro", "max_bytes": size, **integers}
    assert footprint(tfquant.search(model, images, **options))[1] > arena
    assert np.all(np.less_equal(footprint(tfquant.search(model, images, max_arena=arena, **options)), (size, arena)))

import functools
import json
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from keras import layers

import tfquant
from tests.models import as_if_trained, capped_sqnr, normal, small_cnn, sqnr
from tests.structure_cases import STRUCTURES
from tfquant import Recipe, Rule, TfquantError
from tfquant.graph import read_record

IMAGES = normal(96, 8, 8, 1)
ROWS = normal(256, 16)
INT8 = Recipe.preset("int8").replace(repair=False)
# The faults here are planted, for `compare` to find.
pytestmark = pytest.mark.filterwarnings("ignore::tfquant.TfquantWarning")


@functools.cache
def compared():
    keras.utils.set_random_seed(0)
    model = small_cnn()
    quantized = tfquant.quantize(model, IMAGES, "w4a8")
    labels = np.asarray(model(IMAGES + normal(*IMAGES.shape, seed=1))).argmax(-1)
    return model, quantized, labels, tfquant.compare(model, quantized, IMAGES, labels)


def by_name(result):
    return {layer.name: layer for layer in result.layers}


def mlp(*names):
    hidden = [layers.Dense(16, activation="relu", name=name) for name in names]
    return as_if_trained(keras.Sequential([keras.Input((16,), name="x"), *hidden, layers.Dense(8, name="out")]))


def with_outlier_channel(gain):
    """Computes what it did before: the next layer undoes the gain."""
    model = mlp("a", "b", "c")
    factors = np.where(np.arange(16) == 3, gain, 1)
    model.get_layer("b").set_weights([weight * factors for weight in model.get_layer("b").get_weights()])
    model.get_layer("c").kernel.assign(model.get_layer("c").kernel / factors[:, None])
    return model


def with_starved_concatenation():
    x = keras.Input((16,), name="x")
    loud, quiet = layers.Dense(8, name="loud"), layers.Dense(8, name="quiet")
    head = layers.Dense(8, name="out")
    model = keras.Model(x, head(layers.Concatenate(name="join")([loud(x), quiet(x)])))
    loud.kernel.assign(loud.kernel * 60)
    head.kernel.assign(head.kernel / np.repeat([60, 1], 8)[:, None])
    return as_if_trained(model)


def check_fault(model, recipe, quantized, culprit, gain):
    result = tfquant.compare(model, quantized, ROWS)
    assert result.worst[0].name == result.findings[0].layer == culprit
    repaired = tfquant.quantize(model, ROWS, recipe.with_rules(result.suggestions[0]))
    assert sqnr(model(ROWS), repaired(ROWS)) > sqnr(model(ROWS), quantized(ROWS)) + gain
    return result


def test_finds_and_repairs_an_outlier_channel():
    # Equalization would remove this fault, and 7-bit weights would add a second one in the next layer.
    recipe = INT8.replace(equalize=False).with_rules(Rule(name="c", weight="int8_narrow"))
    model = with_outlier_channel(100)
    result = check_fault(model, recipe, tfquant.quantize(model, ROWS, recipe), "b", gain=10)
    assert result.findings[0].role == "activation" and "widest channels" in result.findings[0].reason


def test_finds_and_repairs_a_starved_concatenation():
    model, recipe = with_starved_concatenation(), INT8.with_rules(Rule(name="out", weight="float32"))
    check_fault(model, recipe, tfquant.quantize(model, ROWS, recipe), "join", gain=20)


def test_blames_the_concatenation_for_a_range_that_it_shares():
    model, recipe = with_starved_concatenation(), INT8.with_rules(Rule(name="out", weight="float32"))
    # Without data, nothing warns against sharing.
    quantized = tfquant.quantize(model, recipe=recipe)
    tfquant.calibrate(quantized, ROWS)
    result = check_fault(model, recipe, quantized, "join", gain=20)
    assert by_name(result)["join"].grid_used < 0.05


def test_repairs_weights_that_share_a_scale():
    recipe = Recipe([Rule(weight={"format": "int8", "granularity": "tensor"})], equalize=False, repair=False)
    model = with_outlier_channel(100)
    model.get_layer("c").kernel.assign(model.get_layer("c").kernel * (np.arange(16) != 3)[:, None])
    check_fault(model, recipe, tfquant.quantize(model, ROWS, recipe), "b", gain=15)


def test_repairs_a_format_that_the_reader_asked_for():
    model, recipe = mlp("a", "b"), INT8.with_rules(Rule(name="b", input="uint3"))
    result = check_fault(model, recipe, tfquant.quantize(model, ROWS, recipe), "a", gain=10)
    assert result.suggestions[0] == Rule(name="b", input="uint8")


def test_repairs_clipping():
    model = mlp("a")
    recipe = INT8.with_rules(Rule(name="a", activation={"calibration": "percentile", "percentile": 90}))
    result = check_fault(model, recipe, tfquant.quantize(model, ROWS, recipe), "a", gain=10)
    assert by_name(result)["a"].clipped == pytest.approx(0.1, abs=0.005)


def test_end_to_end_figures():
    model, quantized, labels, result = compared()
    reference, actual = np.asarray(model(IMAGES)), np.asarray(quantized(IMAGES))
    assert result.samples == 96
    assert result.sqnr == pytest.approx(sqnr(reference, actual), abs=0.05)
    assert result.layers[-1].accumulated_sqnr == pytest.approx(result.sqnr, abs=0.01)
    assert result.agreement == np.mean(reference.argmax(-1) == actual.argmax(-1))
    assert result.metric.name == "accuracy"
    assert result.metric[1:] == pytest.approx([np.mean(y.argmax(-1) == labels) for y in (reference, actual)])
    assert result.bytes == tfquant.inspect(model, "w4a8").bytes
    assert sum(layer.share for layer in result.layers) == pytest.approx(1)


def test_input_figures_match_numpy():
    layer = compared()[3].layers[0]
    low, high = layer.range
    step = (high - low) / 255
    rounded = np.clip(np.rint(IMAGES / step) * step, low, high)
    assert layer.activations.sqnr == pytest.approx(sqnr(IMAGES, rounded), abs=0.01)
    assert layer.clipped == np.mean(np.abs(IMAGES - rounded) > step / 2)
    assert layer.grid_used == len(np.unique(np.rint(rounded / step))) / 256
    assert sum(layer.distribution.counts) == IMAGES.size


@pytest.mark.parametrize("role", ["weight", "activation"])
def test_alone_is_what_quantizing_only_that_part_gives(role):
    model, rule = mlp("a", "b", "c"), {"weight": "int4", "activation": "uint5"}
    apart = {"equalize": False, "correct_bias": False, "compensate": False}  # No layer makes up for another.
    whole = tfquant.quantize(model, ROWS, Recipe([Rule(**rule)], **apart))
    only = Recipe([Rule(name="b", **{role: rule[role]}, input="float32")], **apart)
    expected = capped_sqnr(model(ROWS), tfquant.quantize(model, ROWS, only)(ROWS))
    layer = by_name(tfquant.compare(model, whole, ROWS))["b"]
    assert getattr(layer, f"{role}s").output_sqnr == pytest.approx(expected, abs=0.01)


def test_equalization_is_not_taken_for_error():
    model = with_outlier_channel(20)
    quantized = tfquant.quantize(model, ROWS)
    assert max(read_record(quantized).gains["b"]) > 5
    result = tfquant.compare(model, quantized, ROWS)
    for layer in result.layers:
        errors = filter(None, (layer.weights, layer.activations))
        assert min(layer.accumulated_sqnr, *(min(error.sqnr, error.output_sqnr) for error in errors)) > 28
    # Independent errors add up.
    total = sum(10 ** (-e.output_sqnr / 10) for x in result.layers for e in (x.weights, x.activations) if e)
    assert -10 * np.log10(total) == pytest.approx(result.sqnr, abs=1)


def test_reads_paths_and_a_generator_with_labels(tmp_path):
    model, quantized, labels, result = compared()
    model.save(tmp_path / "float.keras")
    quantized.save(tmp_path / "quantized.h5")
    stream = ((IMAGES[i : i + 10], labels[i : i + 10]) for i in range(0, 96, 10))
    again = tfquant.compare(tmp_path / "float.keras", tmp_path / "quantized.h5", stream)
    assert again.to_dict() == result.to_dict()


def test_sensitivity_takes_a_bounded_sample():
    model = mlp()
    result = tfquant.compare(model, tfquant.quantize(model, ROWS), lambda: iter([ROWS] * 3))
    assert (result.samples, result.sensitivity_samples) == (768, 256)


@pytest.mark.parametrize(
    ("labels", "metric", "expected"),
    [
        (normal(256, 8), None, lambda labels, y: np.mean((labels - y) ** 2)),
        (normal(256, 8), "mae", lambda labels, y: np.mean(np.abs(labels - y))),
        (np.eye(8)[np.arange(256) % 8], "accuracy", lambda labels, y: np.mean(labels.argmax(1) == y.argmax(1))),
        (normal(256, 8) > 0, None, lambda labels, y: np.mean(labels == (y > 0))),
    ],
)
def test_metrics(labels, metric, expected):
    model = mlp()
    quantized = tfquant.quantize(model, ROWS, Recipe([Rule(weight="int3")]))
    score = tfquant.compare(model, quantized, ROWS, labels, metric=metric).metric
    assert score[1:] == pytest.approx([expected(labels, np.asarray(m(ROWS))) for m in (model, quantized)], rel=1e-5)


def test_quantizers_placed_by_hand():
    model = mlp()
    quantized = keras.Sequential([keras.Input((16,)), tfquant.Quantizer("int3", name="coarse"), *model.layers])
    tfquant.calibrate(quantized, ROWS)
    result = tfquant.compare(model, quantized, ROWS)
    assert result.worst[0].name == "coarse" and result.suggestions == []
    assert result.worst[0].activations.output_sqnr == pytest.approx(sqnr(model(ROWS), quantized(ROWS)), abs=0.01)


def test_text_and_json():
    result = compared()[3]
    plain = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert Rule.from_dict(plain["findings"][0]["rule"]) == result.suggestions[0]
    assert plain["layers"][1]["weights"]["output_sqnr"] == result.layers[1].weights.output_sqnr
    assert f"Try {result.suggestions[0]}" in str(result)
    row = next(line for line in str(result).splitlines() if line.startswith("conv1"))
    assert f"{result.layers[1].accumulated_sqnr:.1f}" in row


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = '"><script>alert(1)<img src=x onerror=y>{{7*7}}'
    model = mlp(name)
    model.name = "<script>"
    result = tfquant.compare(model, tfquant.quantize(model, ROWS), ROWS)
    result.save(tmp_path / "new" / "report.html")
    for page in map(Page, [(tmp_path / "new" / "report.html").read_text("utf-8"), result._repr_html_()]):
        assert {"script", "img", "link"}.isdisjoint(page.tags)
        assert {"src", "href", "onerror"}.isdisjoint(page.attributes)
        assert name in page.text
        assert page.tags.count("svg") == 1 + 3


def test_bad_input():
    model, quantized, labels, _ = compared()
    renamed = keras.models.clone_model(model)
    renamed.get_layer("depthwise").name = "other"
    for arguments, message in [
        ((quantized, model, IMAGES), "float model first"),
        ((model, tfquant.quantize(model), IMAGES), "no ranges yet"),
        ((mlp(), quantized, IMAGES), "differ in their inputs or outputs"),
        ((renamed, quantized, IMAGES), "no layer like the quantized model's 'depthwise'"),
        ((model, quantized, IMAGES, labels[:5]), "more samples than the 5 labels"),
        ((model, quantized, IMAGES[:5], labels), "96 labels for 5 samples"),
        ((model, quantized, IMAGES, normal(96, 3)), "do not fit"),
    ]:
        with pytest.raises(TfquantError, match=message):
            tfquant.compare(*arguments)
    with pytest.raises(TfquantError, match="needs labels"):
        tfquant.compare(model, quantized, IMAGES[:2], metric="mae")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["int8-symmetric", "w8a16", "w4a4", "ryzen-ai", "fp8"])
def test_every_preset(preset):
    model = small_cnn()
    quantized = tfquant.quantize(model, IMAGES, preset)
    result = tfquant.compare(model, quantized, IMAGES)
    assert result.sqnr == pytest.approx(sqnr(model(IMAGES), quantized(IMAGES)), abs=0.1)
    assert result.findings[0].layer in result._repr_html_()
    repaired = tfquant.quantize(model, IMAGES, Recipe.preset(preset).with_rules(*result.suggestions))
    assert sqnr(model(IMAGES), repaired(IMAGES)) > result.sqnr


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES)
def test_every_structure(structure):
    model, data = structure()
    as_if_trained(model)
    recipe = tfquant.search(model, data, average_bits=6, bits=(4, 8))
    quantized = tfquant.quantize(model, data, recipe)
    result = tfquant.compare(model, quantized, data)
    pairs = zip(*(keras.tree.flatten(m(data, training=False)) for m in (model, quantized)), strict=True)
    assert result.sqnr == pytest.approx(min(sqnr(*pair) for pair in pairs), abs=0.1)
    assert result.average_bits <= 6
    # No single cause is far worse than all of them together, as it would be if a layer met the wrong twin.
    errors = [error for layer in result.layers for error in (layer.weights, layer.activations) if error]
    # Token logits count by their KL divergence, against that of a blind guess.
    whole = result.sqnr if result.kl is None else 10 * np.log10(np.log(model.output.shape[-1]) / result.kl)
    assert whole - 3 < min(error.output_sqnr for error in errors) < whole + 15
    assert result.findings[0].layer in result._repr_html_()
    tfquant.inspect(model, recipe.with_rules(*result.suggestions))


def test_a_language_model_is_judged_by_kl_divergence(tmp_path):
    stack = [layers.Embedding(50, 8, "normal"), layers.LayerNormalization(), layers.Dense(50)]
    model = as_if_trained(keras.Sequential([keras.Input((6,), dtype="int32"), *stack]))
    ids = np.random.default_rng(0).integers(0, 50, (32, 6))
    quantized = tfquant.quantize(model, ids, "int8-dynamic")
    expected = np.mean(keras.losses.kl_divergence(*(keras.ops.softmax(np.float64(m(ids))) for m in (model, quantized))))
    result = tfquant.compare(model, quantized, ids)
    assert result.kl == pytest.approx(expected, rel=0.02)
    assert "KL divergence" in str(result) and "KL divergence" in result._repr_html_()
    assert compared()[3].kl is None


def test_compares_a_model_with_a_constant_operand():
    inputs, x = keras.Input((4,)), normal(32, 4)
    model = keras.Model(inputs, keras.layers.Dense(4)(inputs) + np.float32([0.3, -1.1, 2.7, 0.9]))
    quantized = tfquant.quantize(model, x)
    assert tfquant.compare(model, quantized, x).sqnr == pytest.approx(sqnr(model(x), quantized(x)), abs=0.01)

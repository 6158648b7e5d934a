import dataclasses

import keras
import pytest

import tfquant
from tests.models import normal, small_cnn
from tfquant import Recipe, Rule, TfquantError
from tfquant.recipe import Site, as_recipe, resolve
from tfquant.recipe.presets import PRESETS

CONV = Site(frozenset(["block1_conv"]), frozenset(["Conv2D", "convolution"]), frozenset(["first"]))


@pytest.mark.parametrize("name", PRESETS)
def test_presets_round_trip_through_json(name):
    recipe = Recipe.preset(name)
    assert Recipe.from_json(recipe.to_json()) == recipe
    assert hash(Recipe.from_json(recipe.to_json())) == hash(recipe)


def test_recipes_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Recipe.preset("int8").equalize = False
    with pytest.raises(TypeError):
        Rule(weight="int4").weight["format"] = "int8"


def test_later_rules_override_only_what_they_set():
    recipe = Recipe([Rule(weight={"format": "int8", "granularity": "tensor"}), Rule(name="block1_*", weight="int4")])
    weight = resolve(recipe, CONV)["weight"]
    assert (weight.format.name, weight.granularity) == ("int4", "tensor")


@pytest.mark.parametrize(
    ("selectors", "selected"),
    [
        ({"layer": keras.layers.Conv2D}, True),
        ({"layer": ["Dense", "convolution"]}, True),
        ({"name": "block?_conv", "position": "first"}, True),
        ({"name": "block1"}, False),
        ({"layer": "Conv2D", "position": "last"}, False),
    ],
)
def test_selectors(selectors, selected):
    assert Rule(**selectors).selects(CONV) == selected


def test_skip_and_float32_switch_quantization_off():
    int8 = Recipe.preset("int8")
    assert resolve(int8.with_rules(Rule(skip=True)), CONV) == {}
    assert resolve(int8.with_rules(Rule(weight="float32")), CONV)["weight"] is None


def test_a_rule_that_matches_nothing_is_an_error():
    with pytest.raises(TfquantError, match=r"matches no layer.*Did you mean 'classifier'"):
        tfquant.quantize(small_cnn(), recipe=Recipe.preset("int8").with_rules(Rule(name="clasifier", weight="int4")))


def test_four_bit_presets_keep_the_ends_at_eight_bits():
    quantized = tfquant.quantize(small_cnn(), normal(8, 8, 8, 1), "w4a4")
    weights = {name: quantized.get_layer(name).weight_precision.format.bits for name in ("conv1", "depthwise")}
    outputs = {
        x.sources[0][0]: x.precision.format.bits for x in quantized.operations if isinstance(x, tfquant.Quantizer)
    }
    assert weights == {"conv1": 8, "depthwise": 4}
    assert outputs == {"image": 8, "conv1": 4, "depthwise": 8, "pool": 8, "classifier": 8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"rule": []}', "'rule'. Did you mean 'rules'"),
        ('{"rules": [{"wieght": "int4"}]}', "'wieght'. Did you mean 'weight'"),
        ('{"rules": [{"weight": "imt4"}]}', "'imt4'.*'int4'"),
        ('{"rules": [{"weight": "int40"}]}', "2 to 16 bits"),
        ('{"rules": [{"weight": {"granularty": "tensor"}}]}', "Did you mean 'granularity'"),
        ('{"rules": [{"activation": {"calibration": "min-max"}}]}', "Did you mean 'minmax'"),
        ('{"rules": [{"name": 3}]}', "name is a string"),
        ('{"rules": ["int4"]}', "A rule is an object"),
        ('{"rules": {"weight": "int4"}}', "must be a list"),
        ('{"preset": "int-8"}', "Did you mean 'int8'"),
        ('{"preset": ["int8"]}', "Unknown preset"),
        ('{"equalize": "false"}', "true or false"),
        ('{"equalize": true, "equalize": false}', "given twice"),
        ('{"format_version": 99, "novelty": 1}', "newer tfquant"),
        ('{"rules": [],}', "not valid JSON.*line 1"),
        ('{"rules": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_recipes_name_the_key(text, message, tmp_path):
    (tmp_path / "recipe.json").write_text(text)
    with pytest.raises(TfquantError, match=message):
        as_recipe(tmp_path / "recipe.json")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation": {"granularity": "channel"}}, "Only weights"),
        ({"weight": "int32"}, "for biases only"),
        ({"gradient": "int8"}, "dynamic_int8"),
        ({"weight": {"format": "bfloat16", "zero_point": True}}, "cannot have a zero point"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises(TfquantError, match=message):
        resolve(Recipe.preset("int8").with_rules(Rule(**settings)), CONV)


def test_files_read_the_same_from_any_editor(tmp_path):
    recipe = Recipe.preset("w4a8").with_rules(Rule(name="größe", skip=True))
    path = tmp_path / "my récipe.JSON"
    path.write_bytes(recipe.to_json().replace("\n", "\r\n").encode("utf-8-sig"))
    assert as_recipe(str(path)) == recipe


def test_a_file_can_extend_a_preset():
    text = '{"preset": "w4a8", "equalize": false, "rules": [{"name": "stem", "weight": "int8"}]}'
    expected = Recipe.preset("w4a8").with_rules(Rule(name="stem", weight="int8")).replace(equalize=False)
    assert Recipe.from_json(text) == expected


def test_missing_huge_and_foreign_files(tmp_path):
    with pytest.raises(TfquantError, match="Cannot read the recipe"):
        as_recipe(tmp_path / "absent.json")
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(TfquantError, match="over 4 MB"):
        as_recipe(tmp_path / "huge.json")
    (tmp_path / "wide.json").write_text("{}", encoding="utf-16")
    with pytest.raises(TfquantError, match="as UTF-8"):
        as_recipe(tmp_path / "wide.json")

"""CSV files and DataFrames: read as they are meant, or refused with the flag that settles the doubt."""

import keras
import numpy as np
import pandas as pd
import pytest

import tfquant
from tests.models import normal, sqnr
from tfquant import TfquantError
from tfquant.cli import main
from tfquant.data import TableOptions, batches, read_data, read_labels

FEATURES = keras.Input((3,), name="features")
ROWS = [[1.5, -2, 300], [0.25, 5, 6]]


@pytest.fixture
def read(tmp_path):
    def read(text, inputs=FEATURES, encoding="utf-8", **options):
        (tmp_path / "data.CSV").write_bytes(text.encode(encoding))
        (batch,) = batches(read_data(tmp_path / "data.CSV", inputs, table=TableOptions(**options)), inputs)
        return batch

    return read


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,300\n0.25,5,6",
        "\ufeffa,b,c\r\n1.5, -2, 3e2\r\n\r\n.25,5,6\r\n,,\r\n",
        "a,b,c\r1.5,-2,300\r0.25,5,6\r",
        "a\tb\tc\t\n1.5\t-2\t300\t\n0.25\t5\t6\t\n",
        "\nGröße, cm;b;c\n1,500;-2;300\n0,25;5;6\n",
        '"a","b, c","d\ne"\n"1.5","-2","300"\n"0.25","5","6"\n',
        ",0,1,2\n0,1.5,-2,300\n1,0.25,5,6\n",
        "Unnamed: 0,a,b,c\n0,1.5,-2,300\n1,0.25,5,6\n",
        "a,b,c,Class\n1.5,-2,300,cat\n0.25,5,6,dog\n",
        "x,y,z\n1.5,-2,300\n0.25,5,6\n",
        "x,y,z,target\n1.5,-2,300,1\n0.25,5,6,0\n",
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text).inputs[0].tolist() == ROWS


@pytest.mark.parametrize(
    ("text", "flag", "options"),
    [
        ("0,1,2\n1.5,-2,300\n0.25,5,6\n", "--header", {"header": 1}),
        ("1.5,-2,300,cat\n0.25,5,6,dog\n", "--header", {"header": 0, "label": "4"}),
        ("My export\n\na;b;c\n1,5;-2;300\n0,25;5;6\n", "--header", {"header": 3}),
        ("a;b;c\n1.500;-2;300\n250.000;5;6\n", "--decimal", None),
        ('a,b,c\n"1,5",-2,300\n"0,25",5,6\n', "--decimal", {"decimal": ","}),
        ("1.5|-2|300\n0.25|5|6\n", "--columns", {"delimiter": "|", "header": 0}),
        ("id,a,b,label\n1.5,-2,300,0\n0.25,5,6,1\n", "--columns", {"columns": ("id", "a", "b")}),
        ("a,b,y\n1.5,-2,300\n0.25,5,6\n", "--columns", {"columns": ("a", "b", "y")}),
        ("x,y,z,activity\n1.5,-2,300,1\n0.25,5,6,2\n", "--label", {"label": "activity"}),
        ("class,a,b,target\n1.5,-2,300,1\n0.25,5,6,2\n", "--label", {"label": "target"}),
        ("t,c,b,a\n9,300,-2,1.5\n9,6,5,0.25\n", "--columns", {"columns": ("a", "b", "c")}),
    ],
)
def test_a_doubt_names_the_flag_that_settles_it(read, text, flag, options):
    with pytest.raises(TfquantError, match=flag):
        read(text)
    if options:
        assert read(text, **options).inputs[0].tolist() == ROWS


@pytest.mark.parametrize(("decimal", "first"), [(".", 1.234), (",", 1234)])
def test_the_decimal_mark_decides_about_thousands(read, decimal, first):
    assert read("1.234;5;6\n", decimal=decimal).inputs[0][0, 0] == np.float32(first)


def test_tables_give_labels_shapes_and_named_inputs(read, tmp_path):
    text = "label,b,a\n7,1,2\n8,3,4\n"
    batch = read(text, keras.Input((2, 1)))
    assert (batch.inputs[0].tolist(), batch.labels.tolist()) == ([[[1], [2]], [[3], [4]]], [7, 8])
    named = read(text, [keras.Input((1,), name="a"), keras.Input((), name="b")])
    assert [x.tolist() for x in named.inputs] == [[[2], [4]], [1, 3]]
    assert read_labels(tmp_path / "data.CSV").tolist() == [7, 8]
    assert read("0,1,2\n5,6,7\n", header=0).size == 2
    assert read("True,false,1\n").inputs[0].tolist() == [[1, 0, 1]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,c\n1,2,3\n4,,6", "line 3, column 'b': '' is not"),
        ("a,b,c\nNA,NA,NA\n4,5,6", "line 2, column 'a': 'NA' is not"),
        ("NA,NA,NA\n4,5,6", "line 1, column 1: 'NA' is not"),
        ("a,b,c\n1,2,3\n,,\n4,5,6", "line 3: it has no values"),
        ("a;b;c\n0,5;2;3\n1.234;5;6", "'1.234' is not a plain number such as 1234,5"),
        ("1,2,3\n4,5", "line 2: it has 2 columns and not 3"),
        ("1,2,3\n4,5,6,7", "line 2: it has 4 columns and not 3"),
        ("1,2,3,4", r"takes shape \(3,\), but .* has 4 columns"),
        ("a,b,c\n", "no rows of numbers"),
        ("é,b,c\n1,2,3", "not UTF-8"),
    ],
)
def test_a_bad_table_is_refused_by_line(read, text, message):
    with pytest.raises(TfquantError, match=message):
        read(text, encoding="cp1252")


def test_a_table_is_read_only_as_far_as_it_is_used(tmp_path):
    (tmp_path / "data.csv").write_text("1,2,3\n" * 50_000 + "broken\n")
    assert sum(batch.size for batch in batches(tmp_path / "data.csv", FEATURES, steps=2)) == 128


def test_a_dataframe_works_as_its_dict_does():
    frame = pd.DataFrame({"b": [0.5, 1.5], "city": ["Oslo", "Lima"], "a": [True, False], "other": [None, 1]})
    inputs = {name: keras.Input((1,), dtype=dtype) for name, dtype in {"a": None, "b": None, "city": "string"}.items()}
    for data in frame, dict(frame), (frame, np.arange(2)):
        (batch,) = batches(data, inputs)
        assert [x.tolist() for x in batch.inputs] == [[[1], [0]], [[0.5], [1.5]], [["Oslo"], ["Lima"]]]


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
def test_a_model_and_its_file_remember_their_columns(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.save("float.keras")
    frame = pd.DataFrame(x := normal(128, 3), columns=["höhe", "b", "c"]).assign(id=range(128))
    frame.to_csv("data.csv", index=False, sep=";", decimal=",")
    assert main(["quantize", "float.keras", "--data", "data.csv", "--columns", "höhe, b,c", "-o", "q.h5"]) == 0
    shuffled = frame[["c", "id", "höhe", "b"]]
    shuffled.to_csv("shuffled.csv")
    tfquant.export("q.h5", path := f"model.{suffix}", "shuffled.csv")

    for data in "shuffled.csv", shuffled, x:
        assert sqnr(model(x), tfquant.run(path, data)) > 30
    own = tfquant.load("q.h5")
    assert tfquant.calibrate(own, shuffled) == tfquant.calibrate(own, x)
    with pytest.raises(TfquantError, match="no column 'b', which the model was calibrated on"):
        tfquant.run(path, frame.rename(columns={"b": "B"}))

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

TUTORIALS = Path(__file__).parents[1] / "tutorials"


def run(name, folder, *arguments):
    """What the tutorial prints, by the words before each line's first percentage."""
    done = subprocess.run([sys.executable, TUTORIALS / name, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = re.findall(r"^(\S.*?) +([\d.]+)%", done.stdout, re.MULTILINE)
    return {title: float(percentage) for title, percentage in lines}


def test_ptq_then_export(tmp_path):
    scores = run("mnist_cnn_ptq.py", tmp_path, "--epochs", "1")
    assert scores["quantized accuracy"] > scores["float accuracy"] - 1 > 80
    assert list((tmp_path / "dump_results").rglob("*.bin"))

    exported = run("export_onnx.py", tmp_path)
    assert exported["quantized, in Keras"] == scores["quantized accuracy"]
    assert exported["quantized, onnxruntime"] == pytest.approx(scores["quantized accuracy"], abs=0.3)
    assert (tmp_path / "quantize_results/quantized_model.onnx").exists()


def test_qat(tmp_path):
    scores = run("mnist_cnn_qat.py", tmp_path, "--epochs", "1")
    assert scores["4 bits, after training"] > scores["float accuracy"] - 1 > 80
    assert (tmp_path / "quantize_results/qat_model.onnx").exists()


def test_debugging_leads_from_a_bad_model_to_a_good_one(tmp_path):
    scores = {title.removesuffix("accuracy").strip(): x for title, x in run("debug_accuracy.py", tmp_path).items()}
    assert scores["4 bits everywhere"] < scores["float"] - 5
    assert min(scores["fourth suggestions"], scores["search"]) > scores["float"] - 2
    assert {path.name for path in tmp_path.iterdir()} == {"report.html", "recipe.json"}


def test_transfer_learning_gains_by_unfreezing(tmp_path):
    scores = run("transfer_learning.py", tmp_path)
    assert scores["fine-tuned"] > scores["frozen base"] > 85
    with zipfile.ZipFile(tmp_path / "transfer.tflite") as packed:
        assert packed.read("labels.txt").split()[0] == b"five"


def test_from_fit_to_a_header(tmp_path):
    scores = run("microcontroller.py", tmp_path, "--epochs", "2")
    assert scores["quantized accuracy"] > scores["float accuracy"] - 1 > 80
    assert "#define MODEL_ARENA_SIZE" in (tmp_path / "model.h").read_text()


@pytest.mark.slow
def test_from_a_chips_flash_and_ram_to_a_header(tmp_path):
    scores = run("fit_a_chip.py", tmp_path, "--epochs", "2")
    assert scores["quantized accuracy"] > scores["float accuracy"] - 1.5 > 85
    sizes = dict(re.findall(r"#define MODEL_(ARENA|DATA)_SIZE (\d+)", (tmp_path / "model.h").read_text()))
    assert int(sizes["DATA"]) <= 16_000 and int(sizes["ARENA"]) <= 12_000


@pytest.mark.slow
def test_every_number_format_trains(tmp_path):
    scores = run("number_formats.py", tmp_path, "--epochs", "3")
    assert len(scores) == 6
    assert min(scores.values()) > 85
    assert (tmp_path / "number_formats.png").exists()

import pytest

from tests.test_docs import ROOT, run_examples
from tests.test_tutorials import run


@pytest.mark.slow
def test_a_language_model_goes_from_its_name_to_a_file(tmp_path):
    assert run("hugging_face.py", tmp_path)["the file picks the float model's token"] > 80
    assert (tmp_path / "language_model.onnx").stat().st_size < 130e6


@pytest.mark.slow
def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(ROOT / "docs/transformers.md")
    assert (tmp_path / "distilgpt2.onnx").exists()

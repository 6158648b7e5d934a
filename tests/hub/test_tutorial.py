import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from tests.test_docs import ROOT, run_examples
from tests.test_tutorials import TUTORIALS, run


@pytest.mark.slow
def test_a_language_model_goes_from_its_name_to_a_file(tmp_path):
    assert run("hugging_face.py", tmp_path)["the file picks the float model's token"] > 80
    assert (tmp_path / "language_model.onnx").stat().st_size < 90e6


@pytest.mark.slow
def test_the_examples_of_the_manual_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(ROOT / "docs/transformers.md")
    assert (tmp_path / "distilgpt2.onnx").exists()


def chat(folder, *arguments):
    done = subprocess.run(
        [sys.executable, TUTORIALS / "chat.py", *arguments], cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.slow
def test_a_language_model_goes_from_its_name_to_a_chat(tmp_path):
    assert "Paris" in chat(tmp_path)
    assert (tmp_path / "chat_model/model.onnx").stat().st_size < 100e6


@pytest.mark.slow
def test_two_commands_make_a_folder_that_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(" ".join(topics.values()).split()[:800]), encoding="utf-8-sig")
    run_examples(ROOT / "docs/language-models.md")
    assert "Paris" in chat(tmp_path, "--folder", "smollm")

import os
import subprocess
import sys

import pytest

from tfquant import TfquantError
from tfquant.files import protect, replacing


def test_a_draft_lies_beside_its_target_and_has_the_usual_rights(tmp_path):
    (tmp_path / "plain").write_text("")
    with replacing(tmp_path / "model.ONNX") as draft:
        assert (draft.parent, draft.suffix) == (tmp_path, ".onnx")
        draft.write_text("new")
    assert {path.name for path in tmp_path.iterdir()} == {"model.ONNX", "plain"}
    assert (tmp_path / "model.ONNX").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("make", ["touch", "mkdir"])
def test_a_failure_leaves_only_the_earlier_file(tmp_path, make):
    (tmp_path / "model").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "model") as draft:
        draft.unlink()
        getattr(draft, make)()
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_an_input_is_protected_under_any_name(tmp_path):
    given, saved = tmp_path / "float.h5", tmp_path / "saved"
    saved.mkdir()
    for path in (given, saved / "saved_model.pb", saved / "earlier.onnx"):
        path.touch()
    (tmp_path / "link.json").symlink_to(given)
    (tmp_path / "hard.json").hardlink_to(given)
    for output in ("saved/../float.h5", "link.json", "hard.json", "saved/saved_model.pb"):
        with pytest.raises(TfquantError, match="would overwrite the input"):
            protect(tmp_path / output, None, "int8", given, saved)
    for output in ("new.h5", "saved/earlier.onnx"):
        protect(tmp_path / output, given, saved)


def test_a_replaced_file_keeps_its_permissions_and_its_links(tmp_path):
    (deployed := tmp_path / "release 3").write_text("earlier")
    deployed.chmod(0o440)
    (tmp_path / "current").symlink_to(deployed.name)
    (link := tmp_path / "model.onnx").symlink_to("current")
    with replacing(link) as draft:
        assert (draft.suffix, draft.stat().st_mode & 0o077) == (".onnx", 0)
        draft.write_text("new")
    assert link.is_symlink() and (deployed.read_text(), deployed.stat().st_mode & 0o777) == ("new", 0o440)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TfquantError, match="a device or a pipe"), replacing(tmp_path / "pipe"):
        pass


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    script = """
import pathlib, resource, signal, keras, numpy as np, tfquant
from tfquant.model import save_model
x = np.random.default_rng(0).normal(size=(64, 64))
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256)])
quantized = tfquant.quantize(model, x)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
jobs = {"q.h5": save_model, "q.keras": save_model, "q.onnx": tfquant.export, "q.tflite": tfquant.export}
jobs["spool"] = lambda *_: tfquant.quantize(model, iter(x))
for name, write in jobs.items():
    pathlib.Path(name).write_text("earlier")
    try:
        write(quantized, name)
    except tfquant.TfquantError as error:
        print("Make room" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 5), done.stderr[-2000:]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"] * 5

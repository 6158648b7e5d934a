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

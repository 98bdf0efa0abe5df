import shutil

import numpy as np
import pytest

import chartfuse as cf
from chartfuse.engines import hub
from tests.cli.invocation import run_command
from tests.report.studies import make_encounters, write_study

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_saved_model_scores_from_a_directory_of_downloaded_models(
    tmp_path, capsys, monkeypatch, tiny_llm
):
    study = write_study(tmp_path, make_encounters(60), models={"preset": "tiny", "llm": tiny_llm})
    saved = cf.run(study, tmp_path / "out", methods="text-cls").out / "models/text-cls"
    expected = cf.predict(saved, study)["probability"]
    code, out, _ = run_command(capsys, "download", saved, "--out", tmp_path / "copies")
    assert code == 0 and f"export {hub.MIRROR_VARIABLE}=" in out
    moved = shutil.move(tmp_path / "copies", tmp_path / "moved")
    assert not any(path.is_symlink() for path in moved.rglob("*"))
    monkeypatch.setenv(hub.MIRROR_VARIABLE, str(moved))
    assert (
        cf.load(saved).run_context.model_pool.get_files("encoder").directory.is_relative_to(moved)
    )
    np.testing.assert_array_equal(cf.predict(saved, study)["probability"], expected)

    # The model pins a commit. A study asks for the latest, which that download did not name.
    with pytest.raises(cf.InputError, match="chartfuse download"):
        hub.locate_model(ENCODER)
    (tmp_path / "encounters.csv").unlink()
    assert [*cf.download(study, moved)] == [ENCODER]
    assert hub.locate_model(ENCODER).directory.is_relative_to(moved)


def test_an_unavailable_model_is_named_in_the_error(tmp_path, tiny_llm):
    models = {"llm": "not a name", "encoder": tiny_llm, "preset": "tiny"}
    with pytest.raises(cf.InputError, match="'not a name' is neither a directory nor a hub name"):
        cf.download(write_study(tmp_path, make_encounters(4), models=models), tmp_path / "copies")

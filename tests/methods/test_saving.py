import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import chartfuse as cf
from chartfuse.methods.saving import read_model
from tests.report.studies import make_encounters


@pytest.fixture
def model_directory(tmp_path):
    cohort = cf.Cohort(make_encounters(60), id="visit", patient="person", features=["age"])
    cf.method("structured").fit(cohort, cf.Task(labels=["died"])).save(tmp_path / "model")
    return tmp_path / "model"


def test_a_changed_weight_is_detected(model_directory):
    weights = (model_directory / "weights.safetensors").read_bytes()
    (model_directory / "weights.safetensors").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    with pytest.raises(cf.InputError, match="has changed"):
        cf.load(model_directory)


def test_a_model_of_the_first_release_still_reads_notes_verbatim(model_directory):
    assert not cf.load(model_directory).run_context.agents.verbatim
    content = json.loads((model_directory / "model.json").read_text())
    del content["workspace"]["agents"]["verbatim"], content["weights_crc32"], content["checksum"]
    (model_directory / "model.json").write_text(json.dumps(content | {"format_version": 1}))
    assert cf.load(model_directory).run_context.agents.verbatim


def test_any_changed_number_in_the_description_is_detected(model_directory):
    file = model_directory / "model.json"
    text = file.read_text()
    first_digits = [match.start() for match in re.finditer(r"(?<![\d.])\d", text)]
    assert len(first_digits) > 20
    for index in first_digits:
        file.write_text(f"{text[:index]}{int(text[index]) % 9 + 1}{text[index + 1 :]}")
        with pytest.raises(cf.InputError, match="damaged"):
            cf.load(model_directory)
    file.write_text(text.replace('"format_version": 2', '"format_version": 1'))
    with pytest.raises(cf.InputError, match="damaged"):
        cf.load(model_directory)


def test_other_line_ends_and_indentation_do_not_affect_the_checksum(model_directory):
    expected, file = cf.load(model_directory).describe(), model_directory / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=4), newline="\r\n")
    assert cf.load(model_directory).describe() == expected


def test_the_hashes_of_patients_are_outside_the_model(model_directory, tmp_path):
    training = read_model(model_directory)["extras"]["training"]
    assert len(training["patients"]) == 30
    content = b"".join(path.read_bytes() for path in model_directory.iterdir())
    assert training["salt"].encode() not in content
    assert not any(value.tobytes() in content for value in training["patients"])
    copy = shutil.copytree(model_directory, tmp_path / "copy")
    assert read_model(copy)["extras"]["training"].keys() == {"profile"}


def test_the_hashes_of_another_model_are_not_used(model_directory, tmp_path):
    model = cf.load(model_directory)
    model.fitted = replace(model.fitted, inner_auroc=0.123)  # This changes the checksum.
    model.save(tmp_path / "another", hashes=False)
    assert not (tmp_path / "another.training-hashes").exists()
    shutil.copy(tmp_path / "model.training-hashes", tmp_path / "another.training-hashes")
    assert "salt" not in read_model(tmp_path / "another")["extras"]["training"]


def test_a_version_1_model_uses_its_hashes_and_is_saved_again_without_them(tmp_path):
    stored = Path(__file__).parents[1] / "stored/auto"
    training = cf.load(stored).extras["training"]
    assert len(training["patients"]) == 52
    cf.load(stored).save(tmp_path / "again")
    assert training["salt"] not in (tmp_path / "again/model.json").read_text()
    assert cf.load(tmp_path / "again").extras["training"]["salt"] == training["salt"]

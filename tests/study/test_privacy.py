"""No chart leaves its documented files, and a model's files are never executed."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
import transformers as hf

import chartfuse as cf
from chartfuse.engines.hub import MIRROR_VARIABLE, locate_model
from chartfuse.methods.learners.early_fusion import EarlyFusionLearner
from chartfuse.methods.saving import read_model, write_model
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.study_file import Study
from tests.cli.invocation import run_command
from tests.report.studies import make_encounters, write_study
from tests.report.test_report_page import read_page_with_exports

MARKER = "Zqxmarkerzq"
NO_NETWORK = ["unshare", "--map-root-user", "--net"]
EVERY_COMMAND = """
import logging, sys
from chartfuse.cli import main
logging.basicConfig(level=logging.DEBUG)
overrides = [f"--set={setting}" for setting in sys.argv[1:]]
for arguments in (
    ["run", "study", "--out", "out", "--methods", "text-ngrams,image,auto,moma", *overrides],
    ["predict", "out/models/moma", "study", "--limit", "4", "--out", "risks.csv"],
    ["explain", "out/models/auto", "study", "--id", "V001", "--out", "case.html"],
):
    try:
        main(arguments)
    except SystemExit as exit_error:
        assert not exit_error.code
"""


def install_as_downloaded(directory, name, models_directory):
    shutil.copytree(directory, models_directory / name / ("0" * 40))
    (models_directory / name / "main").write_text("0" * 40)
    return name


@pytest.fixture(scope="module")
def traced_run(tmp_path_factory, tiny_llm, tiny_vision, tiny_encoder):
    """The commands, with local hub models, a marker in each note and no network."""
    if not shutil.which("strace") or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("needs strace, and the right to make a network namespace")
    directory = tmp_path_factory.mktemp("traced")
    write_demo(directory / "study", 30)
    notes = pl.read_csv(directory / "study/notes.csv")
    notes.with_columns(pl.col("text") + f" {MARKER}").write_csv(directory / "study/notes.csv")
    shutil.rmtree(directory / "study/annotations")
    study = (directory / "study/study.toml").read_text()
    (directory / "study/study.toml").write_text(re.sub("entities = .*", "", study))
    models = {"llm": tiny_llm, "vision": tiny_vision, "encoder": tiny_encoder}
    settings = ["agents.max_tokens=3", "validation.folds=2", "methods.moma.epochs=1"] + [
        f"models.{role}={install_as_downloaded(path, f'some/{role}', directory / 'models')}"
        for role, path in models.items()
    ]
    # Libraries disable telemetry in CI or by a variable, so those variables are removed.
    opt_out_variables = re.compile(
        r"CI|HF_.*|.*_OFFLINE|DO_NOT_TRACK|PYTEST.*|GITHUB_.*|.*_(PROXY|proxy)"
    )
    environment = {
        key: value for key, value in os.environ.items() if not opt_out_variables.fullmatch(key)
    }
    strace = ["strace", "-fqq", "--seccomp-bpf", "-e", "trace=%network", "-o", "calls"]
    process = subprocess.run(
        [*NO_NETWORK, *strace, sys.executable, "-c", EVERY_COMMAND, *settings],
        cwd=directory,
        env=environment | {MIRROR_VARIABLE: "models", "HOME": str(directory / "home")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return directory, process.stdout + process.stderr


def test_with_the_local_models_no_connection_is_attempted(traced_run):
    directory, _ = traced_run
    assert "openvino" in (directory / "out/models/moma/model.json").read_text()
    calls = (directory / "calls").read_text().splitlines()
    assert [call for call in calls if re.search(r"(connect|send\w*)\(.*AF_INET", call)] == []


def test_a_marker_in_the_notes_is_only_in_the_files_documented_to_hold_charts(traced_run):
    directory, output = traced_run
    files_with_marker = {
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.is_file() and MARKER.lower().encode() in path.read_bytes().lower()
    }
    assert files_with_marker == {"study/notes.csv", "out/summaries.jsonl", "case.html"}
    assert (
        MARKER.lower()
        not in (output + read_page_with_exports(directory / "out/report.html")).lower()
    )
    assert all(
        (directory / name).stat().st_mode & 0o077 == 0
        for name in files_with_marker - {"study/notes.csv"}
    )


@pytest.fixture
def study(tmp_path):
    note = pl.format("{} said {} that it hurts", pl.lit(MARKER), "visit")
    return write_study(tmp_path, make_encounters(60).with_columns(note=note))


@pytest.mark.parametrize("key", ["data.time", "data.image", "task.label.died.event"])
def test_a_column_of_notes_named_by_mistake_is_not_quoted(study, tmp_path, capsys, key):
    settings = [f"--set={key}=note", "--set=data.text=[]"]
    if "event" in key:
        settings += ["--set=task.label.died.horizon=9d", "--set=data.time=seen"]
        settings += ["--set=data.derive.seen=\"'2024-01-01'\""]
    code, out, err = run_command(capsys, "check", study, *settings)
    assert code == 2 and "a text of" in err and MARKER not in out + err


def test_a_library_s_message_is_in_no_log_or_traceback(study, capsys, caplog, monkeypatch):
    results = cf.run(study, study.parent / "out", methods="text-ngrams")

    def raise_with_note(learner, cohort, *arguments):
        raise ValueError(cohort.notes["text"][0])

    monkeypatch.setattr(EarlyFusionLearner, "prepare", raise_with_note)
    caplog.set_level(logging.DEBUG)
    arguments = ["predict", results.out / "models/text-ngrams", study]
    with pytest.raises(RuntimeError) as raised:
        cf.predict(*arguments[1:])
    code, out, err = run_command(capsys, *arguments, "--out", study.parent / "risks.csv")
    assert code == 1 and "ValueError in raise_with_note" in err
    assert cf.run(study, study.parent / "again", methods="text-ngrams").failures
    assert MARKER not in out + err + caplog.text + str(raised.getrepr(style="native"))
    monkeypatch.setenv("CHARTFUSE_DEBUG", "1")
    assert MARKER in run_command(capsys, *arguments, "--out", study.parent / "risks.csv")[2]


def test_a_formula_stays_text_in_every_csv_file(tmp_path):
    visits = make_encounters(60).with_columns(
        visit="=" + pl.col("visit"),
        died=pl.col("died").replace_strict({0: "-no", 1: "+yes"}),
        seen=pl.when(pl.int_range(60) == 7).then(pl.lit("@x")).otherwise(pl.lit("2024-01-01")),
    )
    visits = visits.rename({"died": "@died"})
    study = write_study(tmp_path, visits, data={"time": "seen"}, task={"labels": ["@died"]})
    overrides = {"task.label.@died.positive": "+yes", "methods.=m.method": "structured"}
    cf.run(study, tmp_path / "out", methods="=m", overrides=overrides)
    cf.predict(tmp_path / "out/models/=m", study, tmp_path / "out/risks.csv")
    written = {path.name: pl.read_csv(path) for path in (tmp_path / "out").glob("*.csv")}
    assert len(written) == 10
    for name, frame in written.items():
        cells = pl.concat(frame.select(pl.col(pl.String)).get_columns())
        assert not cells.str.contains(r"^\s*[=+\-@]").any(), name
        assert cells.str.starts_with("'").any(), name


@pytest.fixture
def custom_code_encoder(tiny_encoder, tmp_path):
    """An encoder of a kind that only its own code defines. That code leaves a trace."""
    directory = Path(shutil.copytree(tiny_encoder, tmp_path / "custom"))
    (directory / "own.py").write_text(
        "import pathlib\nfrom transformers import ModernBertConfig, ModernBertModel\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(ModernBertConfig):\n    model_type = 'own'\n"
        "class Model(ModernBertModel):\n    config_class = Config\n"
    )
    custom_config = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    config = json.loads((directory / "config.json").read_text()) | custom_config
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def test_a_model_s_code_runs_only_when_the_user_says_so(
    custom_code_encoder, study, tmp_path, monkeypatch
):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(cf.InputError, match=r"models\.trust_remote_code=true"):
        locate_model(str(custom_code_encoder)).load(hf.AutoModel)
    assert not (tmp_path / "ran").exists()
    trust = {"models.encoder": str(custom_code_encoder), "models.trust_remote_code": True}
    assert not cf.run(study, tmp_path / "out", methods="text-cls", overrides=trust).failures
    assert (tmp_path / "ran").exists()
    saved = tmp_path / "out/models/text-cls"
    with pytest.raises(cf.InputError, match=r"models\.trust_remote_code=true"):
        cf.load(saved)
    assert len(cf.predict(saved, study, overrides={"models.trust_remote_code": True})) == 120


def test_a_saved_model_names_no_server(study, tmp_path):
    saved = cf.run(study, tmp_path / "out", methods="structured").out / "models/structured"
    content = read_model(saved)
    forged = {"engine": "openai", "endpoint": "http://example.invalid", "api_key_env": "HOME"}
    content["workspace"]["models"] |= forged
    write_model(saved, content)
    models = cf.load(saved).run_context.models
    assert (models.endpoint, models.api_key_env) == (None, None)


def test_a_saved_model_names_no_code_to_import(study, tmp_path, capsys):
    saved = cf.run(study, tmp_path / "out", methods="structured").out / "models/structured"
    assert {path.name for path in saved.iterdir()} == {"model.json", "weights.safetensors"}
    content = read_model(saved)
    write_model(saved, content | {"learner": "this:s"})
    cf.load(saved)
    write_model(saved, content | {"method": "this:s"})
    with pytest.raises(cf.InputError, match="no method"):
        cf.load(saved)
    assert "Zen of Python" not in capsys.readouterr().out


def test_without_its_hashes_a_model_cannot_recognise_its_training_patients(study, tmp_path):
    model = cf.method("structured").fit(Study.read(study).read_cohort(), cf.Task(labels=["died"]))
    model.save(tmp_path / "kept")
    with pytest.raises(cf.InputError, match="trained on every labelled patient"):
        cf.evaluate(tmp_path / "kept", study, tmp_path / "out")
    cf.load(tmp_path / "kept").save(tmp_path / "shared", hashes=False)
    results = cf.evaluate(tmp_path / "shared", study, tmp_path / "out")
    assert results.predictions["id"].n_unique() == 60
    assert "could not be checked" in (results.out / "report.html").read_text()

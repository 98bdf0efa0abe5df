import json
import shutil
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.methods.learners.early_fusion import EarlyFusionLearner
from chartfuse.runtime.storage import lock_directory
from chartfuse.study import estimate
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.study_file import Study
from tests.cli.invocation import run_command

METHODS = ["structured", "text-ngrams", "moma"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return write_demo(tmp_path_factory.mktemp("study"), 60)


@pytest.fixture(scope="module")
def tiny_overrides(tiny_llm, tiny_vision):
    return {"models.llm": tiny_llm, "models.vision": tiny_vision, "agents.max_tokens": 6}


@pytest.fixture(scope="module")
def results(study, tiny_overrides, tmp_path_factory):
    return cf.run(
        study, tmp_path_factory.mktemp("out"), methods=METHODS[::-1], overrides=tiny_overrides
    )


def test_a_run_writes_every_file_with_owner_only_permissions(results, study):
    out = results.out
    assert not results.failures
    metrics, predictions = (pl.read_csv(out / name) for name in ("metrics.csv", "predictions.csv"))
    assert metrics["method"].unique(maintain_order=True).to_list() == METHODS
    assert predictions.columns == [
        "id",
        "method",
        "label",
        "fold",
        "truth",
        "predicted",
        "class",
        "probability",
    ]
    assert len(predictions) == 60 * 2 * len(METHODS)
    lines = [json.loads(line) for line in (out / "summaries.jsonl").read_text().splitlines()]
    assert list(lines[0]) == [
        "id",
        "agent",
        "messages",
        "text",
        "prompt_tokens",
        "new_tokens",
        "dropped",
    ]
    notes = dict(pl.read_csv(study.parent / "notes.csv")["visit", "text"].rows())
    summaries = {
        line["id"]: line["messages"][-1] for line in lines if line["agent"] == "aggregator"
    }
    assert all(note in summaries[visit]["content"] for visit, note in notes.items())
    stages = pl.read_csv(out / "timings.csv")["stage"]
    assert {"load", "images", "measurements", "aggregator", *METHODS} <= set(stages)
    files = [path for path in out.rglob("*") if path.is_file() and path.stat().st_size]
    assert out / "report.html" in files
    assert [path for path in files if path.stat().st_mode & 0o077] == []


def test_the_report_compares_moma_with_the_same_predictor_without_summaries(
    results, study, tiny_overrides, tmp_path
):
    settings = {"methods.moma.summaries": False, "run.cache": str(results.out / "cache")}
    ablated = cf.run(study, tmp_path, methods="moma", overrides=tiny_overrides | settings)
    full, reduced = (
        run.metrics.filter(method="moma", metric="auroc")["value"].item()
        for run in (results, ablated)
    )
    audit = results.evaluation.assessments["moma"].held_out.description["agent_audit"]
    gain = audit["gains"]["intensive_care"]
    assert (gain["with"], gain["without"]) == pytest.approx((full, reduced))
    assert gain["difference"][0] == pytest.approx(full - reduced)
    assert (audit["rescored"]["charts"], audit["rescored"]["changed"]) == (3, 0)
    assert audit["rescored"]["largest_changes"]["intensive_care"] < 0.005
    assert "What the agents add" in (results.out / "report.html").read_text()
    assert "What the agents add" not in (tmp_path / "report.html").read_text()


def test_a_repeated_run_generates_nothing_and_gives_the_same_predictions(
    results, study, tiny_overrides
):
    repeated = cf.run(study, results.out, methods=METHODS, overrides=tiny_overrides)
    agents = pl.read_csv(repeated.out / "timings.csv").filter(
        ~pl.col("stage").is_in(["load", "report", *METHODS])
    )
    assert len(agents) >= 4
    assert agents["items"].to_list() == agents["cached"].to_list()
    assert repeated.predictions.equals(results.predictions)


def test_later_commands_keep_the_summaries_and_the_results_of_agents(
    results, study, tiny_overrides, tmp_path
):
    out = shutil.copytree(results.out, tmp_path / "out")
    before = {name: (out / name).read_text() for name in ("summaries.jsonl", "metrics.csv")}
    repeated = cf.run(study, out, methods="structured")
    assert {name: (out / name).read_text() for name in before} == before
    assert repeated.run.evidence == results.run.evidence
    assert repeated.run.token_counts == results.run.token_counts
    assert "Evidence for the summaries" in (out / "report.html").read_text()
    cf.summarize(study, out, overrides=tiny_overrides)
    assert {name: (out / name).read_text() for name in before} == before
    with pytest.raises(cf.InputError, match="other data"):
        cf.summarize(study, out, limit=4, overrides=tiny_overrides)


def test_a_moved_model_gives_the_same_risks_in_a_new_process(study, tiny_overrides, tmp_path):
    settings = tiny_overrides | {
        "methods.moma.rank": 2,
        "methods.moma.learning_rate": 0.01,
        "validation.folds": 2,
    }
    cf.run(study, tmp_path / "out", methods="moma", overrides=settings)
    model = cf.load(tmp_path / "out/models/moma", tmp_path / "out/cache")
    expected = model.predict_proba(Study.read(study).read_cohort())["intensive_care"].ravel()
    shutil.move(tmp_path / "out/models/moma", tmp_path / "moved")
    arguments = ["predict", "moved", study, "--out", "risks.csv", "--cache", "out/cache"]
    subprocess.run([sys.executable, "-m", "chartfuse", *arguments], check=True, cwd=tmp_path)
    actual = pl.read_csv(tmp_path / "risks.csv")
    assert actual.columns == ["id", "label", "predicted", "class", "probability"]
    np.testing.assert_allclose(actual["probability"], expected, atol=1e-6)


def test_other_weights_are_refused_and_another_engine_is_warned_of(
    results, study, tiny_decoder, caplog
):
    saved = results.out / "models" / "moma"
    with pytest.raises(cf.InputError, match="has other weights"):
        cf.predict(saved, study, overrides={"models.llm": tiny_decoder("llama")})
    encounter_id = results.predictions["id"][0]
    cf.explain(saved, study, encounter_id, overrides={"models.precision": "bf16"})
    assert "scored with transformers in bfloat16" in caplog.text


def test_one_table_without_labels_is_scored_and_absent_tables_are_named(
    results, study, tmp_path, caplog
):
    pl.read_csv(study.parent / "encounters.csv").drop("intensive_care").write_csv(
        tmp_path / "new.csv"
    )
    assert len(cf.predict(results.out / "models/structured", tmp_path / "new.csv", limit=7)) == 14
    assert "trained with measurements" in caplog.text
    with pytest.raises(cf.InputError, match="overwrite the input"):
        cf.predict(results.out / "models/structured", tmp_path / "new.csv", tmp_path / "new.csv")


def test_summaries_need_no_labels(study, tiny_overrides, tmp_path, capsys):
    settings = [
        f"--set={key}={value}" for key, value in (tiny_overrides | {"task.labels": "[]"}).items()
    ]
    code, out, _ = run_command(
        capsys, "summarize", study, "--out", tmp_path, "--limit", 4, *settings
    )
    assert (code, out.split(":")[0]) == (0, "Summarised 4 encounters")
    assert (tmp_path / "summaries.jsonl").read_text().count('"agent": "aggregator"') == 4


def test_a_failing_method_stops_no_other_and_its_message_quotes_no_data(
    study, tmp_path, capsys, monkeypatch
):
    fit = EarlyFusionLearner.fit

    def fit_or_raise(learner, inputs, targets):
        if "structured" in inputs:
            raise ValueError("a patient's words")
        return fit(learner, inputs, targets)

    monkeypatch.setattr(EarlyFusionLearner, "fit", fit_or_raise)
    code, out, err = run_command(
        capsys, "run", study, "--out", tmp_path, "--methods", "structured,text-ngrams"
    )
    assert code == 1
    assert "structured failed: ValueError" in err
    assert "words" not in out + err
    assert set(pl.read_csv(tmp_path / "metrics.csv")["method"]) == {"text-ngrams"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.notes=gone.csv", "gone.csv"),
        ("data.features=['agee']", "Did you mean 'age'"),
        ("agents.max_token=3", "Did you mean 'max_tokens'"),
        ("data.id=patient", "P008"),
        ("data.where=intensive_care = 1", "only one class"),
        ("models.llm=not a model", "neither a directory nor a hub name"),
        ("run.methods=momma", "Did you mean 'moma'"),
        ("methods.moma.rnak=2", "Did you mean 'rank'"),
        ("methods.mine.rank=2", 'method = "moma"'),
        ("methods.moma.modalities=['note']", "Did you mean 'notes'"),
        ("agents.text.prompt=gone.txt", "prompt file"),
        ("agents", "KEY=VALUE"),
    ],
)
def test_invalid_input_exits_with_status_2_before_any_work(
    study, tiny_overrides, tmp_path, capsys, setting, message
):
    settings = [f"--set={key}={value}" for key, value in tiny_overrides.items()]
    code, _, err = run_command(
        capsys, "run", study, "--out", tmp_path / "out", *settings, "--set", setting
    )
    assert code == 2
    assert message in err
    assert not (tmp_path / "out" / "metrics.csv").exists()


def test_an_unreadable_image_is_named_and_left_out_of_every_method(tiny_overrides, tmp_path):
    study = write_demo(tmp_path, 30)
    invalid_image = min((tmp_path / "images").iterdir())
    invalid_image.write_bytes(b"not an image")
    cf.run(study, tmp_path / "out", methods=METHODS, overrides=tiny_overrides)
    assert invalid_image.name in (tmp_path / "out" / "left_out.csv").read_text()
    scored = pl.read_csv(tmp_path / "out" / "predictions.csv").group_by("method").agg("id")
    assert [(len(set(ids)), invalid_image.stem in ids) for ids in scored["id"]] == [(29, False)] * 3


def test_two_runs_cannot_share_an_output_directory(study, tmp_path):
    with lock_directory(tmp_path), pytest.raises(cf.InputError, match="Another run"):
        cf.run(study, tmp_path, methods="structured")


def test_a_long_run_asks_for_confirmation_and_caches_its_sample(
    study, tiny_overrides, tmp_path, monkeypatch
):
    for name, value in {
        "_INITIAL_SAMPLE_SIZES": (4,),
        "_MIN_TIMED_SECONDS": 0,
        "_MIN_LOGGED_SECONDS": 0,
        "_MIN_CONFIRMED_SECONDS": 0,
        "_MIN_SAMPLE_SECONDS": 0,
    }.items():
        monkeypatch.setattr(estimate, name, value)
    with pytest.raises(cf.InputError, match="cancelled after its estimate"):
        cf.run(study, tmp_path, methods="moma", overrides=tiny_overrides, confirm=lambda _: False)
    cf.summarize(study, tmp_path, overrides=tiny_overrides, confirm=lambda _: True)
    assert pl.read_csv(tmp_path / "timings.csv").filter(stage="aggregator")["items", "cached"].row(
        0
    ) == (60, 4)


def test_a_run_skips_a_sample_that_would_be_too_slow(study, tiny_overrides, tmp_path, monkeypatch):
    for name, value in {
        "_INITIAL_SAMPLE_SIZES": (4,),
        "_MIN_TIMED_SECONDS": 0,
        "_MIN_LOGGED_SECONDS": 0,
        "_MIN_CONFIRMED_SECONDS": 0,
        "_MAX_SAMPLE_SECONDS": 0,
    }.items():
        monkeypatch.setattr(estimate, name, value)
    with pytest.raises(cf.InputError, match="cancelled after its estimate"):
        cf.summarize(study, tmp_path, overrides=tiny_overrides, confirm=lambda _: False)
    assert not any(values.stat().st_size for values in tmp_path.glob("cache/values*"))

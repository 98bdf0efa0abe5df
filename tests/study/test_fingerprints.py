import shutil

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.cross_validator import CrossValidator

METHODS = ["structured", "text-cls"]


@pytest.fixture
def rerun(tmp_path, tiny_encoder, monkeypatch):
    """After a first run, a function that runs again and returns the methods that it fitted."""
    study, fitted, validate = write_demo(tmp_path / "study", 40), [], CrossValidator.cross_validate
    monkeypatch.setattr(
        CrossValidator,
        "cross_validate",
        lambda validator, pipeline: fitted.append(pipeline.name) or validate(validator, pipeline),
    )

    def run_study(replace=False, **overrides):
        fitted.clear()
        overrides |= {"models.encoder": tiny_encoder}
        out = tmp_path / "out"
        results = cf.run(study, out, methods=METHODS, overrides=overrides, replace=replace)
        assert not results.failures
        return list(fitted)

    assert run_study() == METHODS
    return run_study


def test_a_repeated_run_fits_nothing_and_writes_the_same(rerun, tmp_path):
    names = ["metrics.csv", "predictions.csv", "models/structured/model.json"]
    first = [(tmp_path / "out" / name).read_bytes() for name in names]
    stages = pl.read_csv(tmp_path / "out/timings.csv").filter(~pl.col("stage").is_in(["load"]))
    assert rerun() == []
    assert [(tmp_path / "out" / name).read_bytes() for name in names] == first
    repeated = stages.join(pl.read_csv(tmp_path / "out/timings.csv"), on="stage")
    assert repeated["cached_right"].to_list() == stages["items"].to_list()


@pytest.mark.parametrize(
    ("table", "column"),
    [("encounters", "intensive_care"), ("labs", "value")],
)
def test_one_changed_cell_is_another_study(rerun, tmp_path, table, column):
    path = tmp_path / "study" / f"{table}.csv"
    frame = pl.read_csv(path)
    frame[0, column] -= 1
    frame.write_csv(path)
    with pytest.raises(cf.InputError, match="--replace"):
        rerun()
    assert rerun(replace=True) == METHODS


def test_a_changed_setting_or_saved_model_fits_again(rerun, tmp_path):
    assert rerun(**{"methods.structured.modalities": ["variables"]}) == ["structured"]
    assert rerun() == ["structured"]
    shutil.rmtree(tmp_path / "out/models/text-cls")
    (tmp_path / "out/models/structured/weights.safetensors").write_bytes(b"")
    assert rerun() == METHODS
    assert rerun(replace=True, **{"validation.folds": 2}) == METHODS

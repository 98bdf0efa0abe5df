import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chartfuse as cf
from chartfuse.explanations.importance.sample import draw_pairs
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.learners.early_fusion import EarlyFusionLearner
from chartfuse.study.results import Results
from tests.planted_effects import EFFECTS, make_study, make_table

TABLE = make_table(500)


@pytest.fixture
def run_study(tmp_path, monkeypatch):
    monkeypatch.setattr(Results, "write", lambda _: None)
    return lambda table, method="linear", **keys: cf.run(
        make_study(table, ["stay"]), tmp_path, methods=method, overrides=keys, replace=True
    )


def test_a_model_that_reads_the_chart_whole_gets_a_surrogate(run_study, monkeypatch):
    monkeypatch.setattr(EarlyFusionLearner, "uses_cache_in_fit", True)
    table = run_study(TABLE).importance
    assert set(table["basis"]) == {"surrogate"}
    assert table.filter(kind="modality").height == 4
    top = table.filter(pl.col("kind") != "modality").head(len(EFFECTS))
    assert dict(top["name", "direction"].rows()) == {x: np.sign(EFFECTS[x]) for x in EFFECTS}


def test_importance_across_folds_does_not_depend_on_the_order_of_rows(run_study):
    first, second = (
        run_study(table, validation={"folds": 3}).importance for table in (TABLE, TABLE.reverse())
    )
    assert_frame_equal(first, second, abs_tol=1e-5)


def test_a_number_with_risk_at_both_ends_has_no_direction_and_a_curve_that_shows_it(run_study):
    table = TABLE.with_columns(stay=pl.col("harmful").abs() * 4 + pl.col("sodium") / 4)
    results = run_study(table, "structured-boosted")
    assert results.importance.filter(name="harmful")["direction"].item() == 0
    curve = results.effects.filter(name="harmful")["prediction"]
    assert min(curve[0], curve[-1]) > curve.min() + 3


def test_lasso_lists_only_the_inputs_that_it_selected(run_study):
    table = run_study(TABLE, "structured,structured-selected").coefficients
    names = set(table.filter(method="structured-selected")["name"])
    assert {"harmful", "protective", "lactate", "codes"} <= names
    assert len(table.filter(method="structured-selected")) < len(table.filter(method="structured"))


def test_a_large_cohort_is_sampled_with_its_rare_class_and_weights_that_restore_it():
    y = (np.arange(100_000) % 200 == 0).astype(int)
    targets = Targets((Label("y", ("0", "1")),), y[:, None], np.arange(len(y)))
    [pairs] = draw_pairs(targets, [np.arange(len(y))], 200_000, 50, seed=0)
    assert len(pairs.rows) == pytest.approx(2000, abs=5)
    assert set(np.flatnonzero(y)) <= set(pairs.rows)
    assert pairs.weights.sum() == pytest.approx(len(y), rel=0.01)
    assert np.average(y[pairs.rows], weights=pairs.weights) == pytest.approx(0.005, rel=0.01)
    assert y[pairs.donors].mean() == pytest.approx(0.005, abs=0.002)

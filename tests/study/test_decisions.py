"""Thresholds, comparators, importance and points, from one run with three kinds of label."""

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from sklearn.metrics import roc_auc_score

import chartfuse as cf
from chartfuse.study.results import Results
from tests.planted_effects import EFFECTS, NOISE, RARE_WORD, make_study, make_table

TABLE = make_table(1600).with_columns(
    # A lower score is worse, and a third of the encounters have none.
    old_score=pl.when(pl.col("id") % 3 > 0).then((-2 * pl.col("harmful")).round())
)
LABELS = ["died", "stay", "relapse"]
TASK = {
    "label": {"died": {"flag_share": 0.15}, "relapse": {"sensitivity": 0.8}},
    "scores": ["old_score"],
    "risks": ["risk"],
}
STUDY = make_study(TABLE, LABELS, **TASK)
TEST_ROWS = TABLE.filter(split="test")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    results = cf.run(STUDY, tmp_path_factory.mktemp("out"), methods="linear,points")
    assert not results.failures
    return results


def get_risks(results, method):
    table = results.predictions.filter(pl.col("class") == "1", method=method, label="died")
    return table.join(TABLE, "id").sort("id")


def test_the_rates_of_a_threshold_are_those_of_the_held_out_predictions(results):
    row = results.thresholds.filter("chosen", method="linear", label="died").row(0, named=True)
    table = get_risks(results, "linear")
    is_flagged, is_case = (
        table["probability"].to_numpy() >= row["threshold"],
        table["died"].to_numpy() == 1,
    )
    assert (
        table["flagged"].to_list() == (table["predicted"] == "1").to_list() == is_flagged.tolist()
    )
    odds = row["threshold"] / (1 - row["threshold"])
    expected = {
        "share_flagged": is_flagged.mean(),
        "sensitivity": is_flagged[is_case].mean(),
        "specificity": 1 - is_flagged[~is_case].mean(),
        "ppv": is_case[is_flagged].mean(),
        "npv": 1 - is_case[~is_flagged].mean(),
        "net_benefit": (is_flagged & is_case).mean() - odds * (is_flagged & ~is_case).mean(),
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert all(row[f"{name}_low"] < row[name] < row[f"{name}_high"] for name in expected)


def test_each_rule_meets_its_target_on_held_out_rows(results):
    chosen = results.thresholds.filter("chosen", pl.col("method").is_in(["linear", "risk"]))
    assert chosen.filter(label="died")["share_flagged"].to_list() == pytest.approx(
        [0.15] * 2, abs=0.04
    )
    assert chosen.filter(label="relapse")["sensitivity"].to_list() == pytest.approx(
        [0.8] * 2, abs=0.07
    )
    assert results.thresholds.filter(label="stay").is_empty()


def test_a_saved_model_flags_the_rows_that_were_flagged_in_the_test(results):
    scored = cf.predict(results.out / "models" / "linear", make_study(TEST_ROWS))
    columns = "id", "label", "class", "predicted", "flagged"
    expected = results.predictions.filter(method="linear").select(columns)
    assert_frame_equal(
        *(x.filter(pl.col("label") != "stay") for x in (scored.select(columns), expected))
    )


def test_a_threshold_on_a_number_is_refused():
    with pytest.raises(cf.InputError, match=r"task.label.stay.flag_share: .* is a number"):
        cf.check(make_study(TABLE, ["stay"], label={"stay": {"flag_share": 0.1}}))


def test_a_risk_is_judged_unchanged_and_only_on_the_labels_that_it_can_predict(results):
    table = get_risks(results, "risk")
    np.testing.assert_allclose(table["probability"], TEST_ROWS["risk"])
    assert set(results.predictions.filter(method="risk")["label"]) == {"died", "relapse"}


def test_a_score_is_calibrated_and_compared_on_the_rows_that_have_it(results):
    score, model = (
        get_risks(results, "old_score"),
        get_risks(results, "linear").drop_nulls("old_score"),
    )
    assert score["id"].to_list() == model["id"].to_list()
    assert score["probability"].mean() == pytest.approx(score["died"].mean(), abs=0.04)
    aurocs = [roc_auc_score(model["died"], x) for x in (model["probability"], -model["old_score"])]
    difference = results.differences.filter(
        method="linear", against="old_score", label="died", metric="auroc"
    )
    assert difference["value"].item() == pytest.approx(aurocs[0] - aurocs[1])
    assert set(results.predictions.filter(method="old_score")["label"]) == set(LABELS)


def test_a_comparator_is_never_recommended_saved_or_read_by_a_model(results):
    assert results.recommended == "linear"
    assert {path.name for path in (results.out / "models").iterdir()} == {"linear", "points"}
    assert "old_score" not in cf.load(results.out / "models" / "linear").variable_kinds


@pytest.mark.parametrize(
    ("labels", "task", "message"),
    [
        (["died"], {"scores": ["old_scor"]}, "old_score"),
        (["died"], {"scores": ["ward"]}, "'ward' holds categories"),
        (["died"], {"scores": ["died"]}, "'died' is a label"),
        (["died"], {"risks": ["old_score"]}, "outside 0 to 1"),
        (["stay"], {"risks": ["risk"]}, "needs a label with two classes"),
        (["died"], {"scores": ["risk"], "risks": ["risk"]}, "name a column twice"),
        (["died"], {"scores": ["linear"]}, "has the name of a method"),
        (["died"], {"scores": ["test_only"]}, "a number for 0 training patients"),
    ],
)
def test_an_invalid_comparator_is_refused_before_any_fit(labels, task, message):
    table = TABLE.head(100).with_columns(
        linear="risk", test_only=pl.when(split="test").then("risk")
    )
    with pytest.raises(cf.InputError, match=message):
        cf.check(make_study(table, labels, **task))


@pytest.mark.parametrize("label", LABELS)
def test_planted_effects_rank_first_with_their_signs_and_noise_holds_zero(results, label):
    table = results.importance.filter(pl.col("kind") != "modality", method="linear", label=label)
    planted = table.head(len(EFFECTS))
    assert dict(planted["name", "direction"].rows()) == {x: np.sign(EFFECTS[x]) for x in EFFECTS}
    assert (planted["low"] > 0).all()
    noise = table.filter(pl.col("name").is_in(NOISE))
    assert len(noise) == len(NOISE)
    # The interval of each kind of input misses by chance in 5% of studies.
    assert ((noise["low"] <= 0) & (noise["high"] >= 0)).sum() >= len(NOISE) - 1


def test_each_modality_and_kind_of_input_has_an_importance(results):
    table = results.importance.filter(method="linear", label="died")
    modalities = table.filter(pl.col("low") > 0, kind="modality")["name"]
    assert set(modalities) == {"variables", "measurements", "codes", "notes"}
    kinds = dict(table["name", "kind"].rows())
    assert [kinds[name] for name in EFFECTS] == ["variable", "variable", "test", "code", "word"]


def test_a_word_of_few_patients_is_in_no_output(results):
    assert not [
        path.name
        for path in results.out.glob("*.*")
        if path.is_file() and RARE_WORD in path.read_text()
    ]


def test_an_effect_curve_follows_the_planted_effect(results):
    curve = results.effects.filter(method="linear", label="stay", name="protective")
    assert np.polyfit(curve["value"], curve["prediction"], 1)[0] == pytest.approx(-1, abs=0.15)


def test_the_coefficients_recover_the_planted_effects(results):
    table = results.coefficients.filter(method="linear")
    code = {row["measure"]: row for row in table.filter(detail="K70").iter_rows(named=True)}
    for measure, expected in {
        "odds_ratio": np.exp(1.8),
        "hazard_ratio": np.exp(1.8),
        "difference": 1.8,
    }.items():
        assert (
            0.5 * expected
            < code[measure]["low"]
            < expected
            < code[measure]["high"]
            < 2.5 * expected
        )
    wards = table.filter(label="died", name="ward")
    assert len(wards) == 2
    assert (wards["low"] < 1).all() and (wards["high"] > 1).all()


def test_the_printed_score_gives_the_risks_of_the_model(results):
    def build_condition(item):
        if item.startswith("codes: "):
            return pl.any_horizontal(item.removeprefix("codes: ").split(" or "))
        name, *_, operator, cut = item.split()
        value = pl.col(name) + (10 if name in ("lactate", "sodium") else 0)
        return value < float(cut) if operator == "<" else value >= float(cut)

    items = results.points.filter(label="died")["item", "points"].rows()
    assert 4 <= len(items) <= 8
    total = pl.sum_horizontal(build_condition(item) * points for item, points in items)
    printed = results.points_to_risk.filter(label="died").select("total", "value", marked="flagged")
    table = get_risks(results, "points").with_columns(total=total.cast(int)).join(printed, "total")
    assert len(table) == len(TEST_ROWS)
    np.testing.assert_allclose(table["value"], table["probability"])
    assert table["marked"].to_list() == table["flagged"].to_list()
    assert roc_auc_score(table["died"], table["total"]) > 0.78
    page = (results.out / "points.html").read_text()
    assert all(item.replace("<", "&lt;") in page for item, _ in items)


def test_only_the_full_report_shows_a_threshold_with_small_counts(results):
    def read_row(name):
        return (results.out / name).read_text().split("Flag 1%")[1].split("</tr>")[0]

    assert "withheld" in read_row("report.html")
    assert "withheld" not in read_row("report-full.html")
    page = (results.out / "report.html").read_text()
    assert "linear beats old_score, which was calibrated inside the fold" in page
    assert all(title in page for title in ("Effect curves of", "Odds ratios in", "Bedside score"))


def test_a_rerun_keeps_the_tables_of_stored_methods(results, monkeypatch):
    monkeypatch.setattr(Results, "write", lambda _: None)
    monkeypatch.setattr("chartfuse.study.commands.run._fit_method", None)
    rerun = cf.run(STUDY, results.out, methods="points")
    assert not rerun.failures
    for name in ("thresholds", "importance", "coefficients", "points"):
        assert_frame_equal(getattr(rerun, name), getattr(results, name))


def test_held_out_labels_change_no_threshold_and_no_calibration_of_a_score(
    results, tmp_path, monkeypatch
):
    monkeypatch.setattr(Results, "write", lambda _: None)
    flipped = TABLE.with_columns(
        died=pl.when(split="test").then(1 - pl.col("died")).otherwise("died")
    )
    task = TASK | {"label": {"died": TASK["label"]["died"]}}
    first, second = (
        cf.run(make_study(table, **task), tmp_path, methods="structured", replace=True)
        for table in (TABLE, flipped)
    )
    assert_frame_equal(first.predictions.drop("truth"), second.predictions.drop("truth"))
    assert first.thresholds["threshold"].to_list() == second.thresholds["threshold"].to_list()


def test_external_validation_applies_the_saved_threshold_beside_the_comparators(
    results, tmp_path, monkeypatch
):
    monkeypatch.setattr(Results, "write", lambda _: None)
    study = make_study(TEST_ROWS, LABELS, scores=["old_score"])
    external = cf.evaluate(results.out / "models" / "linear", study, tmp_path)
    assert_frame_equal(
        *(x.thresholds.filter(method="linear", label="died") for x in (external, results))
    )
    assert (
        external.differences.filter(method="old_score", label="died", metric="auroc")["high"].item()
        < 0
    )


def test_check_gives_the_required_sample_size_beside_the_cohort():
    overview = cf.check(STUDY)
    size = overview.sample_size["stay"]
    # Three numbers, two more wards, two tests and two codes.
    assert (size.parameters, size.available) == (9, 800)
    assert size.required == max(size.criteria.values()) < overview.sample_size["died"].required
    assert f"stay needs {size.required} patients for 9 parameter(s)" in repr(overview)
    assert overview.comparators == {"old_score": 1066, "risk": 1600}

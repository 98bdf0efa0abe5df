import polars as pl
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import chartfuse as cf
from tests.report.studies import make_encounters, write_study


def test_the_metrics_can_be_recomputed_from_the_predictions(tmp_path):
    grade = (pl.col("age") // 20).clip(2, 4).replace_strict({2.0: "low", 3.0: "mid", 4.0: "top"})
    frame = make_encounters().with_columns(grade=pl.when(pl.int_range(400) % 10 > 0).then(grade))
    study = write_study(tmp_path, frame, task={"labels": ["died", "grade"]})
    cf.run(study, tmp_path / "out", methods="text-ngrams")
    metrics = pl.read_csv(tmp_path / "out/metrics.csv")
    rows = pl.read_csv(tmp_path / "out/predictions.csv", infer_schema=False).cast(
        {"probability": float}
    )
    assert ",".join(metrics.columns) == "method,label,metric,value,low,high"
    assert ",".join(rows.columns) == "id,method,label,fold,truth,predicted,class,probability"
    assert (len(rows), rows["truth"].null_count()) == (400 * 5, 40 * 3)
    value = {(label, metric): value for _, label, metric, value, *_ in metrics.rows()}

    died = rows.filter(pl.col("class") == "1")
    assert died["truth"].cast(int).to_list() == frame["died"].to_list()
    assert value["died", "auroc"] == pytest.approx(
        roc_auc_score(died["truth"], died["probability"])
    )
    folds = pl.Series(
        roc_auc_score(fold["truth"], fold["probability"]) for fold in died.partition_by("fold")
    )
    assert value["died", "auroc_fold_mean"] == pytest.approx(folds.mean())
    assert value["died", "auroc_fold_sd"] == pytest.approx(folds.std())
    graded = rows.filter(pl.col("class") == "low").drop_nulls("truth")
    macro_f1 = f1_score(graded["truth"], graded["predicted"], average="macro")
    assert value["grade", "macro_f1"] == pytest.approx(macro_f1)


@pytest.mark.parametrize("outcome", [0, 1, None])
def test_a_test_set_with_one_class_or_none_leaves_its_auroc_blank(tmp_path, outcome):
    late = pl.int_range(400) >= 394
    frame = make_encounters().with_columns(
        side=pl.when(late).then(pl.lit("test")).otherwise(pl.lit("train")),
        other=pl.when(late).then(outcome).otherwise("died"),
    )
    validation = {"folds": None, "split_column": "side"}
    study = write_study(tmp_path, frame, task={"labels": ["died", "other"]}, validation=validation)
    results = cf.run(study, tmp_path / "out")
    assert results.metrics.filter(label="other", metric="auroc")["value"].to_list() == [None, None]
    page = (tmp_path / "out/report.html").read_text()
    assert "cannot be judged" in page
    assert "nan" not in page.split("<body>")[1].lower().split()

import polars as pl
import pytest
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import chartfuse as cf
from tests.planted_effects import describe_data, make_study, make_table

TABLE = make_table(400)


def test_estimators_are_compared_like_methods_and_are_not_saved(tmp_path):
    tree = DecisionTreeClassifier(min_samples_leaf=20)
    methods = {"structured": "structured", "tree": tree, "margin": RidgeClassifier()}
    results = cf.run(
        make_study(TABLE), tmp_path, methods=methods, overrides={"run.baseline": "tree"}
    )
    aurocs = dict(results.metrics.filter(metric="auroc")["method", "value"].rows())
    assert aurocs.keys() == methods.keys()
    assert min(aurocs.values()) > 0.65
    assert set(results.differences["against"]) == {"tree"}
    assert "confused" in results.importance.filter(method="margin")["name"]
    assert [path.name for path in (tmp_path / "models").iterdir()] == ["structured"]
    assert (
        "tree is a scikit-learn estimator, so it was not saved"
        in (tmp_path / "report.html").read_text()
    )
    assert not hasattr(tree, "tree_")


def test_a_regressor_learns_every_kind_of_label(tmp_path):
    task = cf.Task(**make_study(TABLE, ["died", "stay", "relapse"])["task"])
    train, test = (TABLE.filter(split=side) for side in ("train", "test"))
    model = cf.method(make_pipeline(StandardScaler(), Ridge()), features=["structured"])
    outputs = model.fit(cf.Cohort(**describe_data(train)), task).predict_proba(
        cf.Cohort(**describe_data(test))
    )
    assert roc_auc_score(test["died"], outputs["died"][:, 1]) > 0.75
    assert (test["stay"] - outputs["stay"][:, 0]).std() < 0.7 * test["stay"].std()
    has_relapsed = test.select((pl.col("status") == 1) & (pl.col("days") < 365)).to_series()
    assert roc_auc_score(has_relapsed, outputs["relapse"][:, 0]) > 0.75
    with pytest.raises(cf.InputError, match="Pipeline cannot be saved"):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ([RidgeClassifier()], "RidgeClassifier only chooses among classes"),
        ([Ridge], "an instance of a scikit-learn classifier or regressor"),
        (StandardScaler(), "This is a StandardScaler"),
        ([Ridge(1), Ridge(2)], "two estimators of one class"),
    ],
)
def test_an_unsuitable_estimator_is_refused(methods, message, tmp_path):
    with pytest.raises(cf.InputError, match=message):
        cf.run(make_study(TABLE, ["stay"]), tmp_path, methods=methods)

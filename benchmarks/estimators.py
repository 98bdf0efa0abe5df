"""scikit-learn's estimator checks, and its model selection on public studies.

python benchmarks/estimators.py STUDIES [--methods structured,structured-boosted,auto]
"""

import argparse
import logging
from collections import Counter
from pathlib import Path

import pandas as pd
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import chartfuse as cf

FOLDS = KFold(3, shuffle=True, random_state=0)


def run_checks(method: str) -> None:
    """Print how many of scikit-learn's checks each estimator passes with `method`."""
    for estimator in (cf.Classifier(method), cf.Regressor(method)):
        results = check_estimator(estimator, on_fail=None, on_skip=None)
        print(estimator, dict(Counter(result["status"] for result in results)), flush=True)
        for result in results:
            if result["status"] != "passed":
                print(f"  {result['status']}: {result['check_name']}: {result['exception']}")


def run_model_selection(directory: Path) -> None:
    """Print the scores of a pipeline, a cross-validation and a grid search on two studies."""
    visits = pd.read_csv(directory / "triage/encounters.csv").query("split == 'train'")
    visits = visits.dropna(subset="admitted")
    columns = ["complaint", "age", "sex", "arrival", "injury", "mental", "heart_rate"]
    pipeline = make_pipeline(
        FunctionTransformer(lambda frame: frame[columns]),
        cf.Classifier("auto", text=["complaint"], preset="tiny"),
    )
    scores = cross_val_score(pipeline, visits, visits["admitted"], cv=FOLDS, scoring="roc_auc")
    print("triage, admitted, AUROC of a pipeline:", scores.round(3))
    stays = pd.read_csv(directory / "icu-48h/encounters.csv").query("split == 'train'")
    stays = stays.dropna(subset="days_in_hospital")
    search = GridSearchCV(
        cf.Regressor(features=["age", "sex", "unit", "saps", "sofa"]),
        {"method": ["structured", "structured-boosted"]},
        cv=FOLDS,
        scoring="neg_mean_absolute_error",
    ).fit(stays, stays["days_in_hospital"])
    print(
        "icu-48h, days in hospital, MAE by method:", -search.cv_results_["mean_test_score"].round(2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--methods", default="structured,structured-boosted,auto")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    run_model_selection(arguments.directory)
    for method in arguments.methods.split(","):
        run_checks(method)


if __name__ == "__main__":
    main()

"""The coverage and error of a numeric label's predictions, on a study's own split.

    python benchmarks/intervals.py STUDY LABEL [--methods structured,auto] [--folds 5]

LABEL is a numeric column of the encounters table, and is removed from the features. Coverage is
given overall and in each third of the estimates. The MAE is compared with that of the median of
each fold's training rows. `--folds` replaces the study's split with cross-validation.
"""

import argparse
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

import numpy as np
import polars as pl

import chartfuse as cf


def load_study(path: Path, label: str, fold_count: int | None) -> dict:
    """Return the tables of the study file `path`, with `label` as the only label."""
    tables = tomllib.loads(path.read_text("utf-8"))
    tables["data"]["features"] = [name for name in tables["data"]["features"] if name != label]
    tables["task"] = {"labels": [label], "label": {label: {"kind": "number"}}}
    return tables | ({"validation": {"folds": fold_count}} if fold_count else {})


def compute_median_mae(results: cf.Results) -> float:
    """Return the MAE of predicting the training median for each fold's test rows."""
    evaluation = results.evaluation
    values = evaluation.outcomes[0].format_targets(evaluation.targets.y[:, 0]).to_numpy()
    errors = [values[fold.test] - np.median(values[fold.train]) for fold in evaluation.splits.folds]
    return float(np.abs(np.concatenate(errors)).mean())


def summarize_predictions(predictions: pl.DataFrame, median_mae: float) -> pl.DataFrame:
    """Return a row of coverages and errors for each method in `predictions`."""
    is_covered = pl.col("truth").is_between("low", "high")
    third = (pl.col("predicted").rank("ordinal") - 1) * 3 // pl.len()
    mae = (pl.col("truth") - pl.col("predicted")).abs().mean()
    return predictions.group_by("method", maintain_order=True).agg(
        rows=pl.len(),
        coverage=is_covered.mean(),
        low_third=is_covered.filter(third == 0).mean(),
        middle_third=is_covered.filter(third == 1).mean(),
        high_third=is_covered.filter(third == 2).mean(),
        mae=mae,
        median_mae=median_mae,
        reduction=1 - mae / median_mae,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("label")
    parser.add_argument("--methods", default="structured,auto")
    parser.add_argument("--folds", type=int)
    arguments = parser.parse_args()
    path = arguments.study / "study.toml" if arguments.study.is_dir() else arguments.study
    study = load_study(path, arguments.label, arguments.folds)
    with tempfile.TemporaryDirectory() as output_directory, chdir(path.parent):
        results = cf.run(study, output_directory, methods=arguments.methods)
    with pl.Config(tbl_cols=-1, tbl_width_chars=140, float_precision=3):
        print(summarize_predictions(results.predictions, compute_median_mae(results)))


if __name__ == "__main__":
    main()

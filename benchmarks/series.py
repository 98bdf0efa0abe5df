"""`auto` against XGBoost on hand-made features of time series, side by side in one run.

    python -m benchmarks.series STUDY... [--development]

It needs xgboost. The peer has 500 trees of depth 4, on the variables, the hour, and each test's
first, last, mean, extremes, range, deviation, changes, count, age and recent windows. Each side is
timed from the cohort in memory to its test risks, after its imports. With --development, the test
rows are a quarter of the study's training patients.
"""

import argparse
import importlib
import time

import numpy as np
import polars as pl
from sklearn.metrics import average_precision_score, roc_auc_score

import chartfuse.methods.learners.auto  # noqa: F401  (imports are not timed)
from chartfuse.evaluation.splits import make_splits
from chartfuse.outcomes.folds import assign_folds
from chartfuse.outcomes.targets import build_targets
from chartfuse.parsing.offsets import convert_to_hours
from chartfuse.study.study_file import Study

RESAMPLE_COUNT = 200


def describe_test(name):
    """Return the features of the hourly column `name`, each from the hours up to its own."""
    value, hour = pl.col(name), pl.col("hour")
    last, count = value.forward_fill(), value.is_not_null().cum_sum()
    first = pl.when(count > 0).then(value.drop_nulls().first())
    least, greatest = value.cum_min().forward_fill(), value.cum_max().forward_fill()
    mean = value.cum_sum().forward_fill() / count
    features = [
        *(first, last, mean, least, greatest, greatest - least, last - first, count),
        ((value**2).cum_sum().forward_fill() / count - mean**2).clip(0).sqrt(),
        hour - pl.when(value.is_not_null()).then(hour).forward_fill(),
        last - last.shift(6),
        *(value.rolling_mean(hours, min_samples=1) for hours in (6, 24)),
        value.rolling_min(6, min_samples=1),
        value.rolling_max(6, min_samples=1),
    ]
    return [x.cast(pl.Float32).alias(f"{name} {index}") for index, x in enumerate(features)]


def compute_peer_features(cohort):
    hour = convert_to_hours(pl.col("time")).ceil().clip(0).cast(pl.Int64)
    rows = cohort.encounters.select(stay=cohort.encounter_ids, hour=hour)
    results = cohort.measurements.select(
        "name", "value", stay=rows["stay"].gather(cohort.measurements["row"]), hour=hour
    )
    hourly = results.pivot("name", index=["stay", "hour"], aggregate_function="mean")
    grid = rows.group_by("stay").agg(pl.int_range(pl.max("hour") + 1).alias("hour")).explode("hour")
    grid = grid.join(hourly, ["stay", "hour"], "left").sort("stay", "hour")
    tests = sorted(results["name"].unique())
    features = grid.group_by("stay").agg("hour", *(x for y in tests for x in describe_test(y)))
    features = features.explode(pl.exclude("stay"))
    table = rows.join(features, ["stay", "hour"], "left", maintain_order="left").drop("stay")
    variables = cohort.variables.to_dummies(pl.selectors.string())
    return table.hstack(variables).cast(pl.Float32).to_numpy()


def fit_xgboost(study, cohort, y, train, test):
    import xgboost

    features = compute_peer_features(cohort)
    model = xgboost.XGBClassifier(
        n_estimators=500, max_depth=4, learning_rate=0.03, subsample=0.8, colsample_bytree=0.5
    )
    return model.fit(features[train], y[train]).predict_proba(features[test])[:, 1]


def fit_auto(study, cohort, y, train, test):
    model = study.create_model("auto", study.create_run_context())
    (risks,) = model.fit(cohort.take(train), study.task).predict_proba(cohort.take(test)).values()
    return np.nan_to_num(risks[:, 1], nan=y[train].mean())  # A refused chart gets the prevalence.


def compute_paired_interval(y, risks, peer_risks, patients):
    _, indices = np.unique(patients, return_inverse=True)
    generator, count = np.random.default_rng(0), indices.max() + 1
    differences = []
    for _ in range(RESAMPLE_COUNT):
        weights = np.bincount(generator.integers(count, size=count), minlength=count)[indices]
        ours, theirs = (roc_auc_score(y, x, sample_weight=weights) for x in (risks, peer_risks))
        differences.append(ours - theirs)
    return np.quantile(differences, [0.025, 0.975])


def compare_methods(path, is_development):
    study = Study.read(path, {"task.scores": []})
    cohort = study.read_cohort()
    targets = build_targets(study.task, cohort)
    ((_, train, test, *_),) = make_splits(cohort, targets, study.validation, 0).folds
    if is_development:
        is_held_out = assign_folds(targets.take(train), 4, 1) == 0
        train, test = train[~is_held_out], train[is_held_out]
    y, risks = targets.y[:, 0], []
    for name, fit in {"auto": fit_auto, "XGBoost": fit_xgboost}.items():
        start_time = time.process_time()
        risks.append(fit(study, cohort, y, train, test))
        print(
            f"{path}, {name}: AUROC {roc_auc_score(y[test], risks[-1]):.4f}, "
            f"AUPRC {average_precision_score(y[test], risks[-1]):.4f}, "
            f"{time.process_time() - start_time:.0f} CPU seconds"
        )
    low, high = compute_paired_interval(y[test], *risks, targets.patients[test])
    print(f"difference in AUROC, 95% interval: {low:+.4f} to {high:+.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="+")
    parser.add_argument("--development", action="store_true")
    options = parser.parse_args()
    importlib.import_module("xgboost")  # Imports are not timed.
    for path in options.studies:
        compare_methods(path, options.development)


if __name__ == "__main__":
    main()

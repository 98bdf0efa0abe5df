"""`auto` against AutoGluon on a study's own test rows, in one run.

    python benchmarks/auto.py STUDY LABEL AUTOGLUON_PYTHON [--seconds 300]

AUTOGLUON_PYTHON is the interpreter of an environment with autogluon.tabular. Both get the same
variables and text, and a binary label. `auto` is timed as the whole `chartfuse run` command, with
an empty cache and its report; AutoGluon from reading its table to its test risks. Then each loads
its saved model and scores 10,000 rows, drawn from the study's with replacement if it has fewer.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import chartfuse as cf
from chartfuse.agents.charts import format_notes
from chartfuse.evaluation.splits import make_splits
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study

SCORING_ROW_COUNT, RESAMPLE_COUNT = 10_000, 2000


def compute_paired_interval(y, auto_risks, autogluon_risks, patients):
    rows = [np.flatnonzero(patients == patient) for patient in np.unique(patients)]
    rng, differences = np.random.default_rng(0), []
    for _ in range(RESAMPLE_COUNT):
        sample = np.concatenate([rows[index] for index in rng.integers(len(rows), size=len(rows))])
        differences.append(
            roc_auc_score(y[sample], auto_risks[sample])
            - roc_auc_score(y[sample], autogluon_risks[sample])
        )
    return np.quantile(differences, [0.025, 0.975])


def compare_methods(options, directory):
    settings = [f"task.labels=['{options.label}']", "task.label={}"]
    study = Study.read(options.study, settings)
    cohort = study.read_cohort()
    targets = build_targets(study.task, cohort)
    ((_, train, test),) = make_splits(cohort, targets, study.validation, 0).folds
    scoring_rows = np.resize(np.arange(len(cohort)), SCORING_ROW_COUNT)
    table = cohort.variables.with_columns(text=pl.Series(format_notes(cohort)), y=targets.y[:, 0])
    for name, part in {
        "train": table[train],
        "test": table[test].drop("y"),
        "scoring": table[scoring_rows].drop("y"),
    }.items():
        part.write_parquet(directory / f"{name}.parquet")

    started = time.perf_counter()
    command = [
        "run",
        options.study,
        "--methods",
        "auto",
        "--out",
        directory,
        *(f"--set={setting}" for setting in settings),
    ]
    subprocess.run([sys.executable, "-m", "chartfuse", *command], check=True, capture_output=True)
    fit_seconds = time.perf_counter() - started
    scoring_cohort = cohort.take(scoring_rows)
    # Warm up the imports, which AutoGluon's scoring time does not include either.
    cf.load(directory / "models/auto").predict_proba(cohort.take([0]))
    started = time.perf_counter()
    risks = cf.load(directory / "models/auto").predict_proba(scoring_cohort)[options.label]
    score_seconds = time.perf_counter() - started

    script = Path(__file__).with_name("auto_autogluon.py")
    subprocess.run([options.python, script, directory, str(options.seconds)], check=True)
    autogluon = json.loads((directory / "autogluon.json").read_text())
    y, auto_risks = targets.y[test, 0], risks[test, 1]
    autogluon_risks = np.array(autogluon["risks"])
    low, high = compute_paired_interval(y, auto_risks, autogluon_risks, targets.patients[test])
    print(f"AutoGluon's models: {', '.join(autogluon['models'])}")
    aurocs = roc_auc_score(y, auto_risks), roc_auc_score(y, autogluon_risks)
    print("AUROC: auto {:.4f}, AutoGluon {:.4f}".format(*aurocs))
    print(f"difference, 95% interval: {low:+.4f} to {high:+.4f}")
    for stage, seconds in {"fit": fit_seconds, "score": score_seconds}.items():
        baseline = autogluon[stage]
        print(f"{stage}: {seconds:.2f} s against {baseline:.2f} s, {baseline / seconds:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("study", "label", "python"):
        parser.add_argument(name)
    parser.add_argument("--seconds", type=int, default=300)
    with tempfile.TemporaryDirectory() as directory:
        compare_methods(parser.parse_args(), Path(directory))


if __name__ == "__main__":
    main()

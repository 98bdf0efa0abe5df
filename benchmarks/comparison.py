"""The two papers' comparison on the public studies.

    python benchmarks/comparison.py run STUDY OUT [--methods a,b] [--limit N] [--set KEY=VALUE]
    python benchmarks/comparison.py prompt STUDY OUT [--limit N] [--set KEY=VALUE]
    python benchmarks/comparison.py table STUDIES OUT

Each `run` and `prompt` adds a directory to OUT, and `table` merges all of them.
`run` is `chartfuse run`; its default is every method without a language model or fine-tuning.
`prompt` runs the language model only on a class-balanced sample of held-out encounters.
"""

import argparse
from pathlib import Path

import numpy as np
import polars as pl
from comparison_table import print_tables

import chartfuse as cf
from chartfuse.evaluation.splits import make_splits
from chartfuse.methods import registry
from chartfuse.outcomes.targets import build_targets
from chartfuse.runtime import progress
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.study.output_files import tabulate_predictions, write_csv
from chartfuse.study.study_file import Study

FROZEN_METHODS = [
    spec.name
    for spec in registry.list_methods().values()
    if not (spec.cost.tuned_role or "llm" in spec.cost.roles)
]
PROMPTING_METHODS = ["prompt-structured", "prompt-text", "prompt-both"]
CALIBRATION_ROWS_PER_CLASS = 3
"""With so few rows, calibration shifts the risks and keeps their order."""


def filter_runnable(study, cohort, names):
    run_context = study.create_run_context()
    return [
        name
        for name in names
        if not study.create_model(name, run_context).list_missing_inputs(cohort, study.task)
    ]


def run_study(study, options, directory):
    methods = options.methods or filter_runnable(
        study, study.read_cohort(options.limit), FROZEN_METHODS
    )
    results = cf.run(
        options.study, directory, methods=methods, limit=options.limit, overrides=options.set
    )
    if results.failures:
        raise SystemExit(f"Failed: {results.failures}")


def run_prompting(study, options, directory):
    cohort, run_context = study.read_cohort(), study.create_run_context(directory / "cache")
    targets, rng = build_targets(study.task, cohort), np.random.default_rng(study.run.seed)
    folds = make_splits(cohort, targets, study.validation, study.run.seed).folds
    classes, y = range(len(targets.labels[0].classes)), targets.y[:, 0]

    def sample_balanced(rows, size):
        return np.concatenate([rng.permutation(rows[y[rows] == index])[:size] for index in classes])

    held_out = np.concatenate([fold.test for fold in folds])
    sample_rows = sample_balanced(held_out, (options.limit or len(cohort)) // len(classes))
    calibration_cohort = cohort.take(
        sample_balanced(np.setdiff1d(folds[0].train, sample_rows), CALIBRATION_ROWS_PER_CLASS)
    )
    sample, frames = cohort.take(sample_rows), []
    for name in filter_runnable(
        study, cohort, options.methods.split(",") if options.methods else PROMPTING_METHODS
    ):
        model = study.create_model(name, run_context).fit(calibration_cohort, study.task)
        risks = list(model.predict_proba(sample).values())
        rows = tabulate_predictions(
            sample.encounters["id"], model.labels, risks, model.fitted.decide(risks)
        )
        frames.append(rows.with_columns(method=pl.lit(name)))
    write_csv(pl.concat(frames), directory / "predictions.csv")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["run", "prompt", "table"])
    parser.add_argument("study", type=Path, help="a study's directory; for `table`, its parent")
    parser.add_argument("out", type=Path)
    parser.add_argument("--methods")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    if options.action == "table":
        print_tables(options.study, options.out)
        return
    parts = [
        options.study.name,
        options.action,
        options.limit or "all",
        compute_cache_key(options.methods)[:6],
    ]
    with progress.display_progress():
        action = run_study if options.action == "run" else run_prompting
        action(
            Study.read(options.study, options.set), options, options.out / "_".join(map(str, parts))
        )


if __name__ == "__main__":
    main()

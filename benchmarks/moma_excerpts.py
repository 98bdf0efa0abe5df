"""The held-out AUROC of `moma` by default, against that with `agents.full_text`, paired.

    python benchmarks/moma_excerpts.py STUDY [--limit N] [--set KEY=VALUE]

The study has one binary label. Both runs share a cache, so the chart itself is encoded once.
"""

import argparse
import tempfile
from pathlib import Path

import polars as pl
from auto import compute_paired_interval
from estimate import measure_estimate
from sklearn.metrics import roc_auc_score

import chartfuse as cf
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--limit", type=int)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    study = Study.read(options.study)
    cohort = study.read_cohort()
    table = cohort.encounters.select("id", "patient", y=build_targets(study.task, cohort).y[:, 0])
    with tempfile.TemporaryDirectory() as directory:
        for name, full_text in [("default", "false"), ("full_text", "true")]:
            out = Path(directory, name)
            overrides = [f"run.cache={directory}/cache", f"agents.full_text={full_text}"]
            estimated, elapsed = measure_estimate(
                options.study,
                out,
                methods="moma",
                limit=options.limit,
                overrides=overrides + options.set,
            )
            details = cf.load(out / "models" / "moma").fitted.details
            print(
                f"{name}: {estimated:.0f} s estimated for {elapsed:.0f} s; {details['predictor']}"
            )
            predictions = pl.read_csv(out / "predictions.csv", infer_schema=False)
            risks = predictions.group_by("id").agg(pl.last("probability").cast(float).alias(name))
            table = table.join(risks, "id")
    y, default, full, patients = (
        table[x].to_numpy() for x in ("y", "default", "full_text", "patient")
    )
    low, high = compute_paired_interval(y, default, full, patients)
    print(
        f"{len(y)} held out: AUROC {roc_auc_score(y, default):.3f} by default,",
        f"{roc_auc_score(y, full):.3f} with full_text; difference {low:+.3f} to {high:+.3f}",
    )


if __name__ == "__main__":
    main()

"""Observed over expected before and after `recalibrate`, where the prevalence has doubled.

    python benchmarks/recalibration.py STUDIES [--studies injuries,icu-48h] [--splits 5]

A model is fitted to a random part of each study. From the rest, controls are dropped at random
until the prevalence is twice that of training. Half of those encounters recalibrate the model, and
the other half test it. For a time to an event, the durations are halved instead.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from deployment_data import StudyFrames

import chartfuse as cf

TRAINING_SIZES = {
    "injuries": 3000,
    "icu-48h": 1500,
    "pathology": 800,
    "heart-failure": 500,
    "breast-survival": 1000,
}


def double_risk(pool: StudyFrames, training: StudyFrames, seed: int) -> StudyFrames:
    """Return `pool` with twice the prevalence of `training`, or with its durations halved."""
    task, table = pool.tables["task"], pool.encounters
    [label] = task["labels"]
    if duration := task.get("label", {}).get(label, {}).get("duration"):
        return pool.select(table.with_columns(pl.col(duration["column"]) / 2))
    prevalence, cases = 2 * training.encounters[label].mean(), table.filter(pl.col(label) == 1)
    controls = table.filter(pl.col(label) == 0)
    controls = controls.sample(round(len(cases) * (1 - prevalence) / prevalence), seed=seed)
    return pool.select(pl.concat([cases, controls]))


def get_ratio(results: cf.Results, method: str) -> float:
    """Return observed over expected for `method`: the mean, for a time to an event."""
    return results.metrics.filter(method=method, metric="observed_expected")["value"][0]


def measure_split(frames: StudyFrames, training_size: int, seed: int) -> list[float]:
    """Return the cross-validated ratio before and after, and then both on the other half."""
    training, pool = frames.split(training_size, seed)
    model, site = training.fit_model(), double_risk(pool, training, seed)
    first, second = site.split(len(site.encounters) // 2, seed)
    with tempfile.TemporaryDirectory() as directory:
        results = cf.recalibrate(model, first.study, Path(directory, "recalibrated"))
        ratios = [get_ratio(results, "before"), get_ratio(results, "after")]
        for index, source in enumerate((model, results.model_directory)):
            tested = cf.evaluate(source, second.study, Path(directory, str(index)))
            ratios.append(get_ratio(tested, model.name))
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--studies", default=",".join(TRAINING_SIZES))
    parser.add_argument("--splits", type=int, default=5)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("study | cross-validated, before | after | other patients, before | after: mean (range)")
    for name in arguments.studies.split(","):
        frames, seeds = StudyFrames.read(arguments.directory / name), range(arguments.splits)
        ratios = np.array([measure_split(frames, TRAINING_SIZES[name], seed) for seed in seeds])
        cells = [f"{x.mean():.2f} ({x.min():.2f} to {x.max():.2f})" for x in ratios.T]
        print(" | ".join([name, *cells]), flush=True)


if __name__ == "__main__":
    main()

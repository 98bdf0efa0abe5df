"""The false alarms of `monitor`, and whether it finds faults, on public studies.

    python benchmarks/monitoring.py STUDIES [--studies injuries,icu-48h]

Each study is split at random five times. A model is fitted to one part, and 20 samples of the other
part are monitored with their labels, each in four periods. Each fault is then put into the last
period of one more sample of each split. It counts as found if that input has an alarm there.
"""

import argparse
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import polars as pl
from deployment_data import StudyFrames

import chartfuse as cf

SPLIT_COUNT, SAMPLES_PER_SPLIT, PERIOD_COUNT = 5, 20, 4
SIZES = {
    "injuries": (3000, 1000),
    "pathology": (800, 300),
    "triage": (600, 300),
    "heart-failure": (700, 300),
    "breast-survival": (1500, 600),
    "icu-48h": (1500, 300),
    "sepsis-hourly": (1000, 300),
}
"""The numbers of encounters for training and in a sample."""
UNIT_CHANGES = {
    "injuries": {"age": (12, 0)},
    "heart-failure": {"creatinine": (88.4, 0), "albumin": (10, 0), "temperature": (1.8, 32)},
    "icu-48h": {"Creatinine": (88.4, 0), "Glucose": (1 / 18, 0), "Weight": (2.2, 0)},
    "sepsis-hourly": {"Temp": (1.8, 32)},
}
"""The factor and the offset by which an input changes, while its stated unit does not."""
VANISHING_TESTS = {"icu-48h": ("Creatinine", "Lactate", "TroponinT"), "sepsis-hourly": ("WBC",)}
IS_LAST_PERIOD = pl.col("batch") == PERIOD_COUNT

type Fault = Callable[[StudyFrames], StudyFrames]


def draw_sample(pool: StudyFrames, size: int, seed: int) -> StudyFrames:
    """Return `size` encounters of `pool`, drawn by `seed`, with their period in `batch`."""
    sample = pool.select(pool.encounters.sample(size, shuffle=True, seed=seed))
    batch = pl.int_range(pl.len()) * PERIOD_COUNT // size + 1
    return replace(sample, encounters=sample.encounters.with_columns(batch=batch))


def change_input(name: str, change: Callable[[pl.Expr], pl.Expr]) -> Fault:
    """Return the fault that applies `change` to the column or test `name` in the last period."""

    def apply_fault(sample: StudyFrames) -> StudyFrames:
        field, column, condition = "encounters", name, IS_LAST_PERIOD
        if name not in sample.encounters:
            key, field = sample.tables["data"]["id"], "measurements"
            condition = pl.col(key).is_in(sample.encounters.filter(IS_LAST_PERIOD)[key].implode())
            if name not in sample.measurements:  # The table has a row for each result.
                column, condition = "value", condition & (pl.col("name") == name)
        changed = pl.when(condition).then(change(pl.col(column))).otherwise(column).alias(column)
        table = getattr(sample, field).with_columns(changed)
        return replace(sample, **{field: table.drop_nulls(column) if column == "value" else table})

    return apply_fault


def list_faults(name: str, frames: StudyFrames) -> Iterator[tuple[str, str, Fault]]:
    """Yield the description, the monitored input and the function of each fault of a study."""
    for column in frames.tables["data"].get("text", ()):
        yield "notes say SEE CHART", "notes", change_input(column, lambda _: pl.lit("SEE CHART"))
        yield "notes are empty", "notes", change_input(column, lambda _: pl.lit(None))
    for test, (factor, offset) in UNIT_CHANGES.get(name, {}).items():
        fault = change_input(test, lambda value, a=factor, b=offset: value * a + b)
        yield f"{test} changes unit", test, fault
    for test in VANISHING_TESTS.get(name, ()):
        yield f"{test} vanishes", test, change_input(test, lambda _: pl.lit(None))


def measure_study(directory: Path) -> None:
    """Print the false alarms and the found faults of the study in `directory`."""
    frames, (training_size, sample_size) = StudyFrames.read(directory), SIZES[directory.name]
    false_alarms, found = [], Counter[str]()
    for seed in range(SPLIT_COUNT):
        training, pool = frames.split(training_size, seed)
        model = training.fit_model()
        for index in range(SAMPLES_PER_SPLIT):
            result = cf.monitor(model, draw_sample(pool, sample_size, index).study, by="batch")
            false_alarms += result.alarms[:1]
        sample = draw_sample(pool, sample_size, SAMPLES_PER_SPLIT)
        for description, name, fault in list_faults(directory.name, frames):
            alarms = cf.monitor(model, fault(sample).study, by="batch").table.filter("alarm")
            names = alarms.filter(period=str(PERIOD_COUNT))["name"].str.to_lowercase()
            found[description] += name.lower() in names
    sample_count = SPLIT_COUNT * SAMPLES_PER_SPLIT
    print(
        f"{directory.name}: {len(false_alarms)} of {sample_count} unchanged samples raise an alarm"
    )
    for alarm in false_alarms:
        print(f"  false alarm: {alarm}")
    for description, count in found.items():
        print(f"  {description}: found in {count} of {SPLIT_COUNT}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--studies", default=",".join(SIZES))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name in arguments.studies.split(","):
        measure_study(arguments.directory / name)


if __name__ == "__main__":
    main()

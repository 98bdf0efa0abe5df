"""The cost of two causes and three horizons against a binary label, on one simulated cohort.

    OMP_NUM_THREADS=1 python -m benchmarks.survival_scale [--rows 100000] [--methods NAME...]

Each figure is for the whole `chartfuse run` command, with a fifth of the rows as the test set. The
binary label is the first cause by the last horizon, before censoring.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import tomlkit

from benchmarks.survival_data import HORIZON_DAYS, TASK, simulate_times

VARIABLE_COUNT = 20


def write_studies(directory, row_count):
    variables = np.random.default_rng(0).normal(size=(row_count, VARIABLE_COUNT)).round(3)
    days, statuses = simulate_times(variables, np.random.default_rng(1))
    all_days, causes = simulate_times(variables, np.random.default_rng(1), censoring_rate=1e-12)
    table = pl.DataFrame(variables)
    data = {"encounters": "encounters.parquet", "id": "id", "features": table.columns}
    table.with_columns(
        id=np.arange(row_count),
        days=days,
        status=np.array(["censored", "first", "second"])[statuses],
        binary=((causes == 1) & (all_days <= HORIZON_DAYS[-1])).astype(int),
        split=np.where(np.arange(row_count) % 5, "train", "test"),
    ).write_parquet(directory / "encounters.parquet")
    tasks = {"binary": {"labels": ["binary"]}, "survival": TASK.model_dump(exclude_unset=True)}
    for name, task in tasks.items():
        study = {"data": data, "task": task, "validation": {"split_column": "split"}}
        (directory / f"{name}.toml").write_text(tomlkit.dumps(study))


def measure_run(directory, name, method):
    """Return the CPU seconds, wall seconds and peak megabytes of one run."""
    options = ["--methods", method, "--out", directory / f"{name}-{method}"]
    command = [sys.executable, "-m", "chartfuse", "run", directory / f"{name}.toml", *options]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--methods", nargs="+", default=["structured", "auto"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_studies(Path(name), options.rows)
        for method in options.methods:
            results = [measure_run(Path(name), kind, method) for kind in ("binary", "survival")]
            for unit, binary, survival in zip(("CPU s", "s", "MB"), *results, strict=True):
                ratio = survival / binary
                print(
                    f"{method}: {survival:.0f} against {binary:.0f} {unit}, {ratio:.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()

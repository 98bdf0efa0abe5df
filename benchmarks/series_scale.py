"""How the cost of a run grows with the stays, their length, and the levels of a category.

    python -m benchmarks.series_scale stays STUDY
    python -m benchmarks.series_scale levels

`stays` takes a wide hourly study such as `sepsis-hourly`. It runs a tenth of the stays, all of
them, and that tenth with each record repeated ten times end to end. `levels` fits `auto` to a
synthetic category with five rows for each level. Each run is a process of its own, whose CPU time
and peak memory are given. Imports are not counted.
"""

import argparse
import resource
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl

import chartfuse as cf
import chartfuse.methods.learners.auto
import chartfuse.study.commands.run  # imports are not timed


def read_study(directory, step, repeat_count):
    """Return every `step`th stay, with its record `repeat_count` times before its outcome."""
    study = tomllib.loads((directory / "study.toml").read_text())
    data, label = study["data"], study["task"]["label"][study["task"]["labels"][0]]
    end, event = data["time"]["until"]["column"], label["event"]["column"]
    stays = pl.read_csv(directory / data["encounters"]).gather_every(step)
    hourly = pl.read_parquet(directory / data["measurements"].pop("path"))
    hourly, hour = hourly.join(stays[data["id"], end], data["id"]), data["measurements"]["time"]
    data["measurements"]["frame"] = pl.concat(
        hourly.with_columns(pl.col(hour["column"]) + index * pl.col(end)).drop(end)
        for index in range(repeat_count)
    )
    data["encounters"] = stays.with_columns(pl.col(end, event) + (repeat_count - 1) * pl.col(end))
    return study


def run_stays(directory, step, repeat_count):
    with tempfile.TemporaryDirectory() as output_directory:
        cf.run(read_study(directory, step, repeat_count), output_directory)


def fit_levels(level_count):
    generator = np.random.default_rng(0)
    levels = generator.integers(level_count, size=5 * level_count)
    numbers = generator.normal(size=len(levels))
    scores = generator.normal(size=level_count)[levels] + numbers
    outcomes = scores + generator.logistic(size=len(levels)) > 1
    table = pl.DataFrame({"code": [f"L{x}" for x in levels], "x": numbers, "y": outcomes})
    cf.method("auto").fit(cf.Cohort(table, features=["code", "x"]), cf.Task(labels=["y"]))


def measure_cost(function, *arguments):
    cpu, wall = time.process_time(), time.perf_counter()
    function(*arguments)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return time.process_time() - cpu, time.perf_counter() - wall, gigabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["stays", "levels"])
    parser.add_argument("study", nargs="?", type=Path)
    options = parser.parse_args()
    runs = {"2,000 levels": (fit_levels, 2000), "20,000 levels": (fit_levels, 20_000)}
    if options.part == "stays":
        sizes = {"a tenth": (10, 1), "all stays": (1, 1), "a tenth, ten times as long": (10, 10)}
        runs = {name: (run_stays, options.study, *size) for name, size in sizes.items()}
    costs = []
    for name, arguments in runs.items():
        with ProcessPoolExecutor(1) as pool:
            costs.append(cost := pool.submit(measure_cost, *arguments).result())
        print(
            f"{name}: {cost[0]:.1f} CPU seconds ({cost[0] / costs[0][0]:.1f}x), {cost[1]:.0f} s "
            f"elapsed, {cost[2]:.2f} GB ({cost[2] / costs[0][2]:.1f}x)",
            flush=True,
        )


if __name__ == "__main__":
    main()

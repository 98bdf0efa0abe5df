"""Time and peak memory of reading a large study and computing its structured features.

    python benchmarks/reading_scale.py --encounters 10000 100000

Each encounter has 10 notes of about 1,000 characters and 300 measurements of 60 tests, in CSV
files whose rows are not grouped by encounter. Each size is read in a separate process.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

HOUR = np.timedelta64(3600_000_000, "us")
CHUNK_ROWS = 1_000_000
WORDS = "pain fever cough stable denies reports plan improved chest left right mild severe".split()  # noqa: SIM905


def write_study(directory: Path, encounter_count: int) -> None:
    rng = np.random.default_rng(0)
    ends = np.datetime64("2020-01-01", "us") + rng.integers(0, 30_000, encounter_count) * HOUR
    ids = np.arange(encounter_count) + 10_000_000
    encounters = {
        "visit": ids,
        "patient": ids // 2,
        "end": ends,
        "age": rng.integers(18, 99, encounter_count),
    }
    append_rows(pl.DataFrame(encounters), directory / "encounters.csv")

    def generate_events(size: int) -> pl.DataFrame:
        """Return `size` events, about 2% of which are after the prediction time."""
        rows, seconds = rng.integers(0, encounter_count, size), rng.integers(-7_000, 350_000, size)
        return pl.DataFrame({"visit": ids[rows], "time": ends[rows] - seconds * (HOUR // 3600)})

    names = pl.Series([f"Laboratory test {number} (Blood)" for number in range(60)])
    for offset in range(0, 300 * encounter_count, CHUNK_ROWS):
        size = min(CHUNK_ROWS, 300 * encounter_count - offset)
        test, uniform = rng.integers(0, 60, size), pl.Series(rng.random(size))
        value = pl.Series(rng.normal(test + 5, 2).round(2)).cast(pl.String)
        value = value.set(uniform < 0.02, "<0.01").set(uniform < 0.01, "negative")
        results = generate_events(size).with_columns(
            name=names.gather(test), value=value, unit=pl.lit("mmol/L"), low=test + 2, high=test + 8
        )
        append_rows(results, directory / "measurements.csv")
    texts = pl.Series(
        [",\n".join(" ".join(rng.choice(WORDS, 16)) for _ in range(10)) for _ in range(500)]
    )
    for offset in range(0, 10 * encounter_count, CHUNK_ROWS // 10):
        size = min(CHUNK_ROWS // 10, 10 * encounter_count - offset)
        suffixes = pl.Series(np.arange(offset, offset + size)).cast(pl.String)
        notes = generate_events(size).with_columns(
            text=texts.gather(rng.integers(0, 500, size)) + suffixes
        )
        append_rows(notes, directory / "notes.csv")


def append_rows(rows: pl.DataFrame, path: Path) -> None:
    is_new = not path.exists()
    with path.open("ab") as file:
        rows.write_csv(file, include_header=is_new, datetime_format="%Y-%m-%d %H:%M:%S")


def measure_reading(directory: Path) -> dict[str, float]:
    from chartfuse import Cohort
    from chartfuse.features.facts import compute_facts

    def get_peak_gigabytes() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    start = time.perf_counter()
    tables = {name: directory / f"{name}.csv" for name in ("encounters", "notes", "measurements")}
    cohort = Cohort(**tables, id="visit", patient="patient", time="end", features=["age"])
    read_end, read_peak = time.perf_counter(), get_peak_gigabytes()
    facts = compute_facts(cohort)
    return {
        "measurements kept": len(cohort.measurements),
        "notes kept": len(cohort.notes),
        "feature columns": facts.values.shape[1],
        "reading s": round(read_end - start, 1),
        "features s": round(time.perf_counter() - read_end, 1),
        "peak GB after reading": round(read_peak, 2),
        "peak GB": round(get_peak_gigabytes(), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encounters", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument(
        "--keep", type=Path, help="A directory in which to keep the generated files."
    )
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure_reading(arguments.measure)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        for encounter_count in arguments.encounters:
            directory = Path(arguments.keep or scratch, str(encounter_count))
            if not directory.exists():
                directory.mkdir(parents=True)
                write_study(directory, encounter_count)
            size = sum(file.stat().st_size for file in directory.iterdir())
            print(f"{encounter_count:,} encounters, {size / 1e9:.2f} GB of CSV:", flush=True)
            subprocess.run([sys.executable, __file__, "--measure", directory], check=True)


if __name__ == "__main__":
    main()

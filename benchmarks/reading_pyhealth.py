"""Reading MIMIC-IV, beside PyHealth.

    python benchmarks/reading_pyhealth.py MIMIC_DIRECTORY PYTHON_WITH_PYHEALTH

Both read the same seven tables from the same files into memory, with no cache. Chartfuse also
links every event to each admission at which it was known. Runs alternate, each in a new process;
imports are timed separately.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time

TABLES = ["labevents", "diagnoses_icd", "procedures_icd", "prescriptions"]


def read_with_chartfuse(directory: str) -> tuple[float, int]:
    import chartfuse.readers.standards.mimic

    import_end = time.perf_counter()
    cohort = chartfuse.Cohort(format="mimic-iv", path=directory, time="end", tables=TABLES)
    stays = chartfuse.Cohort(
        format="mimic-iv", path=directory, unit="icu-stay", measurements=False, codes=False
    )
    return import_end, len(stays) + sum(step.count for step in cohort.flow if step.kind == "read")


def read_with_pyhealth(directory: str) -> tuple[float, int]:
    from pyhealth.datasets import MIMIC4EHRDataset

    import_end = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        dataset = MIMIC4EHRDataset(root=directory, tables=TABLES, cache_dir=cache)
        return import_end, len(dataset.global_event_df.collect())


def time_reader(python: str, reader: str, directory: str) -> dict[str, float]:
    command = [python, __file__, directory, python, "--only", reader]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("python")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        start = time.perf_counter()
        import_end, rows = globals()[f"read_with_{arguments.only}"](arguments.directory)
        seconds = {"import": import_end - start, "reading": time.perf_counter() - import_end}
        print("\n" + json.dumps({**seconds, "rows": rows}))
        return
    pythons = {"chartfuse": sys.executable, "pyhealth": arguments.python}
    runs = [
        {name: time_reader(python, name, arguments.directory) for name, python in pythons.items()}
        for _ in range(arguments.runs)
    ]
    medians = {
        name: {
            key: round(statistics.median(result[name][key] for result in runs), 2)
            for key in runs[0][name]
        }
        for name in pythons
    }
    print(json.dumps(medians, indent=2))
    print(f"Reading: {medians['pyhealth']['reading'] / medians['chartfuse']['reading']:.1f}x")


if __name__ == "__main__":
    main()

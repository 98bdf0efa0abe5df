"""The time of a command on a small input, against that of importing NumPy and Polars.

    python benchmarks/startup.py [--rounds 7]

The table has 300 made-up encounters, with variables and lab results. `predict` scores one chart.
The commands take turns, and each figure is the least elapsed time and the least CPU time of its
rounds.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

STUDY = """
[data]
encounters = "{0}.csv"
id = "visit"
features = ["age", "sex"]
measurements = "labs.csv"

[task]
labels = ["died"]
"""


def write_inputs(directory):
    generator, count = np.random.default_rng(0), 300
    ages, values = generator.integers(20, 90, count), generator.lognormal(size=(3, count)).round(2)
    died = generator.logistic(size=count) + ages / 20 + values[0] > 5
    sexes = generator.choice(["female", "male"], count)
    visits = pl.DataFrame({"visit": range(count), "age": ages, "sex": sexes, "died": died * 1})
    pl.concat(
        pl.DataFrame({"visit": range(count), "name": name, "value": results})
        for name, results in zip(("lactate", "creatinine", "bilirubin"), values, strict=True)
    ).write_csv(directory / "labs.csv")
    for name, table in {"visits": visits, "one": visits[:1]}.items():
        table.write_csv(directory / f"{name}.csv")
        (directory / f"{name}.toml").write_text(STUDY.format(name))


def time_command(arguments, directory):
    def read_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    (directory / "new.toml").unlink(missing_ok=True)
    wall, cpu = time.perf_counter(), read_cpu_seconds()
    subprocess.run([sys.executable, *arguments], cwd=directory, check=True, capture_output=True)
    return time.perf_counter() - wall, read_cpu_seconds() - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    commands = {
        "predict, structured": "predict out/models/structured one.toml --out risks.csv",
        "predict, auto": "predict out/models/auto one.toml --out risks.csv",
        "init": "init visits.csv --label died --out new.toml",
        "check": "check visits.toml",
    }
    runs = {"import numpy, polars": ["-c", "import numpy, polars"]}
    runs |= {name: ["-m", "chartfuse", *command.split()] for name, command in commands.items()}
    with tempfile.TemporaryDirectory() as name:
        write_inputs(directory := Path(name))
        training = "run visits.toml --out out --methods structured,auto --set validation.folds=2"
        time_command(["-m", "chartfuse", *training.split()], directory)
        rounds = [
            [time_command(arguments, directory) for arguments in runs.values()]
            for _ in range(parser.parse_args().rounds)
        ]
    seconds = np.min(rounds, axis=0)
    for name, (wall, cpu), ratios in zip(runs, seconds, seconds / seconds[0], strict=True):
        print(f"{name}: {wall:.2f} s ({ratios[0]:.1f}x), {cpu:.2f} CPU s ({ratios[1]:.1f}x)")


if __name__ == "__main__":
    main()

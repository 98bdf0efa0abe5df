"""Inject each kind of machine fault into a run, resume the run, and check its outputs.

    unshare --map-root-user --mount python benchmarks/faults.py --tmpfs [KEY=VALUE ...]

The study is the demo's, and KEY=VALUE overrides its keys. Exits 1 if any check fails.
"""

import argparse
import csv
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from chartfuse.cli import main as command
from chartfuse.methods.saving import read_model

METHODS = ("structured", "text-ngrams", "moma")
# Each run is a fork, so that its random moment falls in the work and not in these imports.
SLOW_TO_IMPORT = (
    "transformers.models.qwen3.modeling_qwen3",
    "transformers.models.auto.processing_auto",
    "chartfuse.study.commands.run",
    "chartfuse.methods.learners.early_fusion",
    "chartfuse.methods.learners.moma",
    "peft",
)
FORK = multiprocessing.get_context("fork")


class RunProcess:
    def __init__(self, arguments, output_directory, log):
        self.log = log
        self.process = FORK.Process(
            target=self._run_child, args=([*arguments, "--out", str(output_directory)],)
        )
        self.process.start()

    def _run_child(self, arguments):
        with self.log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        command(arguments)

    def send_signal_after(self, delay, signal_number):
        self.process.join(delay)
        if self.process.is_alive():
            os.kill(self.process.pid, signal_number)
        return self.wait_for_exit()

    def wait_for_exit(self):
        self.process.join()
        output = self.log.read_text()
        require_true("Traceback" not in output, f"a traceback:\n{output}")
        return self.process.exitcode, output


def require_true(condition, message):
    if not condition:
        sys.exit(f"FAILED: {message}")


def read_cache_offsets(output_directory):
    """Return the file offset of each cached value. A recomputed value has a new offset."""
    with tempfile.TemporaryDirectory() as copy:
        # A copy is read, since opening the index would run SQLite's crash recovery.
        for path in output_directory.glob("cache/index-*"):
            shutil.copy(path, copy)
        with closing(sqlite3.connect(Path(copy, "index-v1.sqlite"))) as index:
            if not index.execute("SELECT * FROM sqlite_master").fetchall():
                return {}
            return dict(index.execute("SELECT key, start FROM entries"))


def read_risks(output_directory):
    with (output_directory / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {(row["method"], row["id"], row["class"]): float(row["probability"]) for row in rows}


class FaultInjector:
    def __init__(self, root, encounter_count, settings):
        self.root, self.max_drift = root, 0.0
        writer = FORK.Process(target=_write_study, args=(root / "study", encounter_count))
        writer.start()
        writer.join()
        self.arguments = ["run", str(root / "study"), "--methods", ",".join(METHODS)]
        self.arguments += [f"--set={setting}" for setting in settings]
        start_time = time.monotonic()
        code, output = self.start_run(root / "reference").wait_for_exit()
        require_true(code == 0, output)
        self.seconds, self.expected = time.monotonic() - start_time, read_risks(root / "reference")

    def start_run(self, output_directory, name="log"):
        return RunProcess(self.arguments, output_directory, self.root / name)

    def require_complete_files(self, output_directory):
        for directory in output_directory.glob("models/[!.]*"):
            read_model(directory)
        if (output_directory / "predictions.csv").exists():
            actual = read_risks(output_directory).keys()
            methods = {method for method, *_ in actual}
            require_true(
                actual == {key for key in self.expected if key[0] in methods}, "part of a file"
            )
        if (output_directory / "report.html").exists():
            require_true(
                (output_directory / "report.html").read_text().rstrip().endswith("</html>"),
                "half a report",
            )
        if (output_directory / "summaries.jsonl").exists():
            list(map(json.loads, (output_directory / "summaries.jsonl").read_text().splitlines()))

    def resume_run(self, output_directory, retained):
        code, output = self.start_run(output_directory).wait_for_exit()
        require_true(code == 0, output)
        require_true(
            retained.items() <= read_cache_offsets(output_directory).items(),
            "finished work was done again",
        )
        actual = read_risks(output_directory)
        require_true(actual.keys() == self.expected.keys(), "the resumed result is not complete")
        require_true(
            not list(output_directory.glob("[!c]*/.partial-*"))
            + list(output_directory.glob(".partial-*")),
            "temporary files remain",
        )
        self.max_drift = max(
            self.max_drift, *(abs(actual[key] - self.expected[key]) for key in actual)
        )
        shutil.rmtree(output_directory)

    def inject_signal(self, signal_number, time_fraction):
        """Return whether the run was still in progress, and how many values it had cached."""
        code, output = self.start_run(output_directory := self.root / "stopped").send_signal_after(
            time_fraction * self.seconds, signal_number
        )
        if signal_number == signal.SIGINT and code:
            require_true(code == 130 and "Stopped" in output, f"exit {code}: {output}")
        self.require_complete_files(output_directory)
        self.resume_run(output_directory, retained := read_cache_offsets(output_directory))
        return code != 0, len(retained)

    def inject_full_disk(self, fraction):
        (disk := self.root / "disk").mkdir(exist_ok=True)
        files = (path for path in (self.root / "reference").rglob("*") if path.is_file())
        size = max(int(fraction * sum(path.stat().st_size for path in files)), 4096)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
        try:
            code, output = self.start_run(output_directory := disk / "out").wait_for_exit()
            require_true(code in (1, 2) and "ree some space" in output, f"exit {code}: {output}")
            self.require_complete_files(output_directory)
            subprocess.run(["mount", "-o", "remount,size=1g", "tmpfs", disk], check=True)
            self.resume_run(output_directory, read_cache_offsets(output_directory))
        finally:
            subprocess.run(["umount", disk], check=True)

    def inject_corruption(self, pattern, generator):
        """Overwrite part of the cache file that matches `pattern`; return the recomputed count."""
        shutil.copytree(self.root / "reference", output_directory := self.root / "damaged")
        before, (path,) = (
            read_cache_offsets(output_directory),
            output_directory.glob(f"cache/{pattern}"),
        )
        with path.open("rb+") as file:
            file.seek(generator.randrange(path.stat().st_size // 2))
            file.write(generator.randbytes(8192))
        require_true(
            self.start_run(output_directory).wait_for_exit()[0] == 0,
            f"no result with a damaged {path.name}",
        )
        recomputed = len(before.items() - read_cache_offsets(output_directory).items())
        self.resume_run(output_directory, read_cache_offsets(output_directory))
        return recomputed

    def inject_concurrent_run(self):
        runs = [
            self.start_run(output_directory := self.root / "shared", name)
            for name in ("first", "second")
        ]
        (code, _), (other_code, output) = sorted(run.wait_for_exit() for run in runs)
        require_true(
            (code, other_code) == (0, 2) and "Another run" in output,
            f"exits {code}, {other_code}: {output}",
        )
        require_true(
            read_risks(output_directory).keys() == self.expected.keys(),
            "the result is not complete",
        )


def _write_study(directory, encounter_count):
    from chartfuse.study.commands.demo import write_demo

    write_demo(directory, encounter_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--encounters", type=int, default=60)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--others", type=int, default=3, help="Trials of each other fault.")
    parser.add_argument("--tmpfs", action="store_true", help="Mount a small disk, and fill it.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    generator = random.Random(options.seed)
    for module in SLOW_TO_IMPORT:
        importlib.import_module(module)
    with tempfile.TemporaryDirectory() as root:
        injector = FaultInjector(Path(root), options.encounters, options.settings)
        print(
            f"A whole run: {injector.seconds:.1f} s, "
            f"{len(read_cache_offsets(Path(root, 'reference')))} values"
        )
        for signal_number, count in (
            (signal.SIGKILL, options.kills),
            (signal.SIGINT, options.others),
        ):
            retained = []
            while len(retained) < count:
                was_running, value_count = injector.inject_signal(signal_number, generator.random())
                retained += [value_count] * was_running
            print(
                f"{signal_number.name}: {count} resumed; values cached: {sorted(retained)}",
                flush=True,
            )
        for _ in range(options.others * options.tmpfs):
            injector.inject_full_disk(fraction := generator.random())
            print(f"A disk with room for {fraction:.0%}: named, and resumed", flush=True)
        for pattern in ("values-*.bin", "index-*.sqlite") * bool(options.others):
            recomputed = [
                injector.inject_corruption(pattern, generator) for _ in range(options.others)
            ]
            require_true("values" in pattern or not any(recomputed), "a damaged index lost values")
            print(f"Corrupt {pattern}: values recomputed: {recomputed}", flush=True)
        if options.others:
            injector.inject_concurrent_run()
            print("Two runs on one directory: one finished, one was refused")
        print(f"Greatest change in a risk: {injector.max_drift:.2g}")


if __name__ == "__main__":
    main()

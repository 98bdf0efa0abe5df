"""Every command and every method at several sizes, on a synthetic cohort.

    python benchmarks/wide.py commands|kinds|methods|agents [--sizes N ...] [--methods a,b]

An encounter has 6 variables, 10 lab results and a note of 40 words; one in ten has an image.
The pretrained models work on a sample: the notes repeat after --distinct of them, and the images
after 4. `commands` times each as a command, with its peak memory, and then from Python. `kinds`
fits and scores each other kind of outcome. Both also time the service. `methods` makes one run with
30% held out, and prints its stages beside the run's own estimate. `agents` has notes of 300 words
and nothing else, and shows how memory grows with the number of summaries.
"""

import argparse
import http.client
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from comparison import FROZEN_METHODS
from comparison_table import print_table
from estimate import measure_estimate
from PIL import Image
from serving import build_requests, encode_chart, post_request, start_service

import chartfuse as cf
from chartfuse.parsing.offsets import format_offset
from chartfuse.study.study_file import Study

STUDY = """
[data]
encounters = "encounters.csv"
id = "id"
features = ["x0", "x1", "x2", "x3", "x4", "ward"]
text = ["note"]
measurements = "labs.csv"
images = "images.csv"
[task]
labels = ["died"]
[validation]
split_column = "part"
[models]
preset = "tiny"
"""
KINDS = {
    "three classes": ["task.labels=['grade']"],
    "number": ["task.labels=['days']", "task.label.days.kind=number"],
    "time to an event": [
        "task.labels=['course']",
        "task.label.course={duration={column='days',unit='d'},status='status',"
        "censored='censored',horizons=['10d','30d']}",
    ],
    "repeated": [
        "data.time={offset='1h',every='1h',until={column='hours',unit='h'}}",
        "data.measurements={path='labs.csv',time={column='hour',unit='h'}}",
        "data.text=[]",
        "data.images=false",
        "task.labels=['event']",
        "task.label.event={event={column='onset',unit='h'},horizon='2h',follow_up_until='complete'}",
    ],
}
AUTO = ["methods.auto.modalities=['variables','measurements','notes']", "run.methods=['auto']"]
REQUEST_COUNT = 100
WORDS = """patient with no severe mild pain cough rash fever stable calm alert tired chest left
right lung heart kidney failure infection aspirin insulin oxygen fall fracture sepsis"""


def write_study(directory, size, distinct_note_count, length=40):
    rng, ids = np.random.default_rng(0), np.arange(size)
    words = rng.choice(WORDS.split(), (min(size, distinct_note_count), length))
    x, labs = rng.normal(size=(size, 5)), rng.normal(size=(size, 10))
    note_signal = ((words == "sepsis").sum(axis=1) - (words == "stable").sum(axis=1))[
        ids % len(words)
    ]
    severity = x[:, 0] + labs[:, 0] + note_signal / 2 + rng.logistic(size=size)
    columns = {
        "id": ids,
        **{f"x{index}": x[:, index].round(2) for index in range(5)},
        "ward": rng.choice(list("abcdefgh"), size),
        "note": pl.Series([" ".join(note) for note in words]).gather(ids % len(words)),
        "died": (severity > 1.5).astype(int),
        "part": np.where(ids % 10 < 3, "test", "train"),
        "grade": np.array(["low", "middle", "high"])[np.digitize(severity, [-1, 1])],
        "days": (20 * np.exp(-severity / 3)).round(2) + 0.01,
        "status": rng.choice(["censored", "death", "relapse"], size),
        "hours": 5,
        "onset": pl.Series(np.where(severity > 1.5, rng.uniform(2, 5, size), np.nan)).fill_nan(
            None
        ),
        "month": ids * 4 // size,
    }
    pl.DataFrame(columns).write_csv(directory / "encounters.csv")
    names = np.tile([f"test {index}" for index in range(10)], size)
    results = {"id": ids.repeat(10), "name": names, "value": labs.ravel().round(2)}
    pl.DataFrame(results).with_columns(low=-2, high=2, hour=pl.int_range(pl.len()) % 5).write_csv(
        directory / "labs.csv"
    )
    for index in range(4):
        Image.fromarray(rng.integers(0, 255, (64, 64), np.uint8)).save(directory / f"{index}.png")
    imaged_rows = rng.permutation(size)[: size // 10]
    paths = [f"{index % 4}.png" for index in imaged_rows]
    pl.DataFrame({"id": imaged_rows, "path": paths}).write_csv(directory / "images.csv")
    (directory / "study.toml").write_text(STUDY)
    return directory / "study.toml"


def time_command(*arguments):
    """A process's peak memory starts at its parent's, so it is started from a small parent."""
    parent = """import resource, subprocess, sys
process = subprocess.run(sys.argv[1:], capture_output=True, text=True)
if process.returncode not in ((0, 1) if "monitor" in sys.argv else (0,)):
    sys.exit(process.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    command, start_time = [sys.executable, "-m", "chartfuse", *arguments], time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", parent, *command]))
    return f"{time.perf_counter() - start_time:.1f} s, {peak / 2**20:.1f} GB"


def time_service(model, study, overrides):
    """Return the median latency of single charts."""
    cohort = Study.read(study, overrides).read_cohort(REQUEST_COUNT)
    charts = build_requests(cohort.expand_events().only(cf.load(model).modalities), cf.load(model))
    if cohort.uses_offsets:
        for chart in charts:
            for item in (*chart["measurements"], chart):
                item["time"] = format_offset(item.get("time", chart["time"]))
    with start_service(model) as (process, port):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        responses = [post_request(connection, encode_chart(x)) for x in charts[:REQUEST_COUNT]]
        gigabytes = process.memory_info().rss / 2**30
    if failures := [content for status, content, _ in responses if status != 200]:
        print(f"{len(failures)} refusals, such as {failures[0]}", file=sys.stderr)
    seconds = [seconds for status, _, seconds in responses if status == 200]
    return f"{1000 * np.median(seconds):.0f} ms, {gigabytes:.1f} GB"


def measure_kinds(study, _):
    """Time `run` as a command, and `predict` through each interface."""
    for kind, settings in KINDS.items():
        out, overrides = study.parent / kind, AUTO + settings
        model, options = out / "models/auto", [f"--set={override}" for override in overrides]
        yield f"{kind}: run", time_command("run", study, "--out", out, *options)
        options = [f"--set={override}" for override in settings]
        command = ["predict", model, study, "--out", out / "a.csv", *options]
        function = partial(cf.predict, model, study, out / "b.csv", overrides=settings)
        yield from time_jobs({f"{kind}: predict": (command, function)})
        yield f"{kind}: POST /predict", time_service(model, study, settings)


def measure_commands(study, _):
    """Time each command in its own process, and then its Python function."""
    get_path, overrides = study.parent.joinpath, AUTO
    model, table = get_path("run/models/auto"), get_path("encounters.csv")
    run = ["run", study, "--out", get_path("run"), *(f"--set={override}" for override in overrides)]
    jobs = {
        "init": (
            ["init", table, "--label", "died", "--out", get_path("a.toml")],
            lambda: cf.init(table, "died", out=get_path("b.toml")),
        ),
        "check": (["check", study], lambda: cf.check(study)),
        "run": (run, lambda: cf.run(study, get_path("run2"), overrides=overrides)),
        "run, again": (run, lambda: cf.run(study, get_path("run2"), overrides=overrides)),
        "predict": (
            ["predict", model, study, "--out", get_path("a.csv")],
            lambda: cf.predict(model, study, get_path("b.csv")),
        ),
        "evaluate": (
            ["evaluate", model, study, "--out", get_path("a")],
            lambda: cf.evaluate(model, study, get_path("b")),
        ),
        "explain": (
            ["explain", model, study, "--id", "7", "--out", get_path("a.html")],
            lambda: cf.explain(model, study, "7", get_path("b.html")),
        ),
        "recalibrate": (
            ["recalibrate", model, study, "--out", get_path("c")],
            lambda: cf.recalibrate(model, study, get_path("d")),
        ),
        "monitor": (
            ["monitor", model, study, "--by", "month", "--out", get_path("e")],
            lambda: cf.monitor(model, study, get_path("f"), by="month"),
        ),
    }
    if pl.read_csv(table).height < 1000:  # Its test rows have too few cases, and it refuses.
        del jobs["recalibrate"]
    yield from time_jobs(jobs)
    yield "POST /predict", time_service(model, study, [])


def measure_agents(study, arguments):
    get_path = study.parent.joinpath
    overrides = ["data.features=[]", "data.measurements=false", "data.images=false", *arguments.set]
    overrides += ["agents.max_tokens=32", "methods.moma.rank=0", "run.methods=['moma']"]
    options = [f"--set={override}" for override in overrides]
    question = "data.extract.broken.question=Is there a fracture?"
    jobs = {
        "check": (["check", study, *options], lambda: cf.check(study, overrides=overrides)),
        "prompts": (["prompts", study], lambda: cf.prompts(study)),
        "extract": (
            ["extract", study, "--out", get_path("e"), *options, f"--set={question}"],
            lambda: cf.extract(study, get_path("f"), overrides=[*overrides, question]),
        ),
        "summarize": (
            ["summarize", study, "--out", get_path("a"), *options],
            lambda: cf.summarize(study, get_path("b"), overrides=overrides),
        ),
        "run, moma": (
            ["run", study, "--out", get_path("c"), *options],
            lambda: cf.run(study, get_path("d"), overrides=overrides),
        ),
    }
    return time_jobs(jobs)


def time_jobs(jobs):
    for name, (arguments, function) in jobs.items():
        command_timing, start_time = time_command(*arguments), time.perf_counter()
        function()
        yield name, f"{command_timing}; {time.perf_counter() - start_time:.1f} s"


def measure_methods(study, arguments):
    start_time, out = time.perf_counter(), study.parent / "run"
    estimated, elapsed = measure_estimate(
        study, out, methods=arguments.methods, overrides=arguments.set
    )
    total_seconds = time.perf_counter() - start_time
    for stage, seconds in pl.read_csv(out / "timings.csv").select("stage", "seconds").iter_rows():
        yield stage, f"{seconds:.1f} s"
    yield (
        "The whole run",
        f"{total_seconds:.0f} s, {resource.getrusage(0).ru_maxrss / 2**20:.1f} GB",
    )
    yield "Its estimate", f"{estimated:.0f} s for {elapsed:.0f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["commands", "kinds", "methods", "agents"])
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 10_000, 100_000])
    parser.add_argument("--distinct", type=int, default=2000)
    parser.add_argument("--methods", default=",".join(FROZEN_METHODS))
    parser.add_argument("--set", action="append", default=[])
    arguments, cells = parser.parse_args(), defaultdict(dict)
    length = 300 if arguments.benchmark == "agents" else 40
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as directory:
            study = write_study(Path(directory), size, arguments.distinct, length)
            for name, cell in globals()[f"measure_{arguments.benchmark}"](study, arguments):
                cells[name][f"{size:,}"] = cell
                print(size, name, cell, file=sys.stderr)
    print_table("Encounters", cells, [f"{size:,}" for size in arguments.sizes])


if __name__ == "__main__":
    main()

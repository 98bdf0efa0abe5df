"""A run's own estimate, against the time that the run then takes.

python benchmarks/estimate.py STUDY METHODS [--limit N] [--set KEY=VALUE] [--warm N] [--serve]

With --warm, an earlier run on N encounters has filled the cache. With --serve, llama.cpp serves the
`tiny` preset's language model on this machine.
"""

import argparse
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import polars as pl
from llama_server import serve_model

import chartfuse as cf
from chartfuse.engines.settings import PRESETS


def measure_estimate(study, out, **options):
    """Run `study`, and return its estimated seconds and those elapsed since the estimate."""
    announcements = []
    with patch(
        "chartfuse.study.commands.run.announce_estimate",
        lambda seconds, _: announcements.extend([seconds, time.perf_counter()]),
    ):
        results = cf.run(study, out, **options)
    if results.failures:
        raise RuntimeError(results.failures)
    return announcements[0], time.perf_counter() - announcements[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("methods")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--warm", type=int)
    parser.add_argument("--serve", action="store_true")
    arguments, model = parser.parse_args(), PRESETS["tiny"]["llm"]
    server = serve_model(model, "--parallel", "4", "--ctx-size", "16384")
    with (
        tempfile.TemporaryDirectory() as directory,
        server if arguments.serve else nullcontext() as endpoint,
    ):
        out, overrides = Path(directory, "out"), [f"run.cache={directory}/cache", *arguments.set]
        if endpoint:
            overrides += ["models.engine=openai", f"models.endpoint={endpoint}"]
            overrides += [f"models.llm={model}", f"models.predictor={model}"]
        for name, limit in [("earlier", arguments.warm)] * bool(arguments.warm) + [
            ("out", arguments.limit)
        ]:
            estimated, elapsed = measure_estimate(
                arguments.study,
                Path(directory, name),
                methods=arguments.methods,
                limit=limit,
                overrides=overrides,
            )
            error = estimated / elapsed - 1
            print(f"{name} run: {estimated:.0f} s estimated for {elapsed:.0f} s, {error:+.0%}")
        stages = pl.read_csv(Path(out, "timings.csv")).select("stage", "seconds").iter_rows()
        print(", ".join(f"{stage} {seconds:.1f}" for stage, seconds in stages))


if __name__ == "__main__":
    main()

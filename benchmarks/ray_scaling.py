"""Two one-core Ray nodes against one, in one run.

    python benchmarks/ray_scaling.py STUDY [--summaries N] [--notes N] [--rows N]

The cluster is started here, in a network namespace, so the `tiny` models must be on disk. Each node
is pinned to a core of its own; the driver and Ray's own processes get none. Each run has new
workers with their models loaded, and an empty cache.
"""

import argparse
import os
import tempfile
import time
from contextlib import closing
from pathlib import Path

import ray_cluster

from chartfuse.agents import pipeline
from chartfuse.evaluation.splits import ValidationSettings, make_splits
from chartfuse.features.embedding import Embedder
from chartfuse.outcomes.targets import build_targets
from chartfuse.run_context import RunContext
from chartfuse.study.cross_validator import CrossValidator
from chartfuse.study.study_file import Study

WARM_UP_SIZE = 4


def build_stages(study, run_context, options):
    """Return each stage as a function of a cohort, with its warm-up size and its timed size."""
    embedder = Embedder(run_context.model_pool.get_files("encoder"), run_context, "mean", 512, 64)

    def validate_folds(cohort):
        targets, model = (
            build_targets(study.task, cohort),
            study.create_model(options.method, run_context),
        )
        splits = make_splits(cohort, targets, ValidationSettings(), 0)
        validator = CrossValidator(cohort, targets, splits)
        validator.cross_validate(model.build_pipeline(validator.cohort, study.task))

    def summarize_charts(cohort):
        pipeline.summarize_charts(cohort, study.task, run_context)

    def embed_notes(cohort):
        embedder.embed_windows(cohort.notes["text"].to_list())

    return [
        (summarize_charts, WARM_UP_SIZE, options.summaries),
        (embed_notes, WARM_UP_SIZE, options.notes),
        (validate_folds, 100, options.rows),
    ]


def wait_for_workers(run_context, worker_count):
    def report_pid(_):
        time.sleep(0.1)
        yield {0: os.getpid()}

    pids = set()
    while len(pids) < worker_count:
        pids |= {
            pid for batch in run_context.map_batches(report_pid, "ab", 1) for pid in batch.values()
        }


def time_stages(study, address, worker_count, options):
    full_cohort, seconds = study.read_cohort(), {}
    with closing(RunContext(study.models, study.agents, ray=address)) as run_context:
        wait_for_workers(run_context, worker_count)
        for stage, *sizes in build_stages(study, run_context, options):
            for seed, size in enumerate(sizes):
                cohort = full_cohort.sample(size, seed)
                with (
                    tempfile.TemporaryDirectory() as cache,
                    run_context.use_cache_directory(Path(cache)),
                ):
                    start_time = time.perf_counter()
                    stage(cohort)
                    elapsed = time.perf_counter() - start_time
            seconds[f"{stage.__name__}, {len(cohort)} encounters"] = elapsed
            print(f"{worker_count} worker(s), {stage.__name__}: {elapsed:.1f} s", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("--summaries", type=int, default=128)
    parser.add_argument("--notes", type=int, default=4000)
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument("--method", default="text-ngrams")
    options = parser.parse_args()
    ray_cluster.enter_namespace()
    study = Study.read(options.study, {"models.preset": "tiny", "agents.max_tokens": 32})
    timings = []
    with ray_cluster.start_cluster() as nodes:
        for worker_count, core in enumerate(sorted(os.sched_getaffinity(0))[:2], start=1):
            ray_cluster.add_node(nodes, core)
            timings.append(time_stages(study, nodes.address, worker_count, options))
    for name, single_seconds in timings[0].items():
        dual_seconds = timings[1][name]
        print(
            f"{name}: {single_seconds:.1f} s on one, {dual_seconds:.1f} s on two: "
            f"{single_seconds / dual_seconds:.2f}x"
        )


if __name__ == "__main__":
    main()

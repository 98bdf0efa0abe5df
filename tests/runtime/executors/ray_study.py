"""Runs a study on two Ray nodes. Mid-stage it kills the head's worker, and later the other node."""

import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil

import chartfuse as cf
from benchmarks import ray_cluster
from chartfuse.engines.model_pool import ModelPool
from chartfuse.methods.pipeline import Pipeline
from chartfuse.runtime import progress
from chartfuse.runtime.cache_store import CacheConnection
from chartfuse.runtime.executors import ray_nodes
from chartfuse.runtime.executors.tasks import WorkerLostError
from chartfuse.runtime.timings import Timings


def add_spy(owner, name, callback):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (callback(*arguments), original(*arguments))[1])


def kill_worker(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    (worker,) = [child for child in raylet.children() if child.name().startswith("ray::Worker")]
    worker.kill()


def main(study, output_directory, overrides):
    ray_cluster.enter_namespace()
    observations = {"written_keys": [], "driver_loads": [], "driver_fits": []}
    faults = {
        "entity encoder": lambda: kill_worker(head),
        "aggregator": lambda: nodes.remove_node(second, allow_graceful=False),
    }

    def record_write(_, batch):
        if "rescoring" not in started_stages:  # That stage repeats keys, in a cache of its own.
            observations["written_keys"] += batch
        for stage in faults.keys() & started_stages:
            faults.pop(stage)()

    started_stages = set()
    add_spy(Timings, "measure_stage", lambda _, name: started_stages.add(name))
    add_spy(CacheConnection, "write", record_write)
    add_spy(
        ModelPool,
        "get_or_load",
        lambda _, key, load: observations["driver_loads"].append(str(key[0])),
    )
    add_spy(Pipeline, "fit", lambda pipeline, *_: observations["driver_fits"].append(pipeline.name))
    with ray_cluster.start_cluster() as nodes, progress.display_progress():
        head, second = ray_cluster.add_node(nodes), ray_cluster.add_node(nodes)
        results = cf.run(
            study, output_directory, overrides=json.loads(overrides) | {"run.ray": nodes.address}
        )
        launcher, *_ = ray_nodes.list_launchers(nodes.address).values()
        import ray

        ray.shutdown()
        with suppress(WorkerLostError):
            launcher()
        observations["has_rejoined"] = ray.is_initialized()
    observations |= {"failures": results.failures, "pending_faults": list(faults)}
    Path(output_directory, "observations.json").write_text(json.dumps(observations))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Workers in child processes, as for several GPUs. The GPUs are mocked, so none is needed."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from chartfuse import InputError
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import ChartError
from chartfuse.runtime.executors import executor, gpu_processes, scheduler
from chartfuse.runtime.progress import log


@pytest.fixture(scope="module")
def run_context():
    import torch

    if torch.cuda.is_available():
        pytest.skip("these workers are given GPUs that do not exist")
    with pytest.MonkeyPatch.context() as patch, closing(RunContext(one_model=True)) as context:
        patch.setattr(gpu_processes, "list_visible_gpus", lambda: ["4", "7"])
        patch.setattr(executor, "_MIN_ITEMS_TO_START_WORKERS", 1)
        yield context


def collect_results(run_context, function, items, results=None, batch_size=2048):
    results = {} if results is None else results
    for batch in run_context.map_batches(function, items, batch_size):
        assert not batch.keys() & results.keys()
        results |= batch
    return [results[index] for index in range(len(items))]


def test_each_worker_sees_one_gpu_and_loads_its_model_once(run_context):
    def get_gpu_and_model(worker_context, items):
        import time

        model = worker_context.model_pool.get_or_load("model", lambda: os.urandom(8))
        time.sleep(0.1)
        yield dict.fromkeys(range(len(items)), (os.environ["CUDA_VISIBLE_DEVICES"], model))

    seen = set()
    for _ in range(100):  # The second worker may be slower to start.
        seen |= {
            *collect_results(
                run_context, partial(get_gpu_and_model, run_context), range(8), batch_size=1
            )
        }
        if len(seen) > 1:
            break
    seen |= {
        *collect_results(
            run_context, partial(get_gpu_and_model, run_context), range(8), batch_size=1
        )
    }
    assert sorted(gpu for gpu, _ in seen) == ["4", "7"]
    run_context.model_pool.get_or_load("a model of the driver's", object)
    assert seen.isdisjoint(
        collect_results(
            run_context, partial(get_gpu_and_model, run_context), range(8), batch_size=1
        )
    )


def test_a_worker_s_error_keeps_its_type_and_quotes_no_chart(run_context, caplog):
    def raise_after_result(error, items):
        log.warning("A remark.")
        yield {0: "done"}
        raise error

    results = {}
    with pytest.raises(ChartError, match="Too long"):
        collect_results(
            run_context, partial(raise_after_result, ChartError("Too long.")), [0], results
        )
    assert results == {0: "done"}
    assert ": A remark." in caplog.text
    with pytest.raises(ChartError, match="KeyError in raise_after_result") as failure:
        collect_results(run_context, partial(raise_after_result, KeyError("Mrs Doe")), [0])
    assert "Mrs Doe" not in str(failure.value)


def test_a_worker_s_cache_is_separate_and_is_deleted_after_its_batch(run_context):
    def write_to_cache(items):
        run_context.map_cached("stage", [("key",)], lambda _: [{0: "worker"}], items)
        yield {0: run_context.cache.directory}

    (directory,) = collect_results(run_context, write_to_cache, [0], batch_size=1)
    assert not directory.exists()
    assert run_context.map_cached(
        "stage", [("key",)], lambda _: [{0: "driver"}], [0], local=True
    ) == ["driver"]


def test_map_cached_sends_only_distinct_misses_to_the_workers(run_context):
    def tag_items(tag, items):
        yield {index: [tag, item, os.getpid()] for index, item in enumerate(items)}

    def map_items(tag, items):
        key_parts = [("tagged", item) for item in items]
        return run_context.map_cached(
            "tagging", key_parts, partial(tag_items, tag), items, batch_size=1
        )

    map_items("old", "b")
    tags, items, pids = zip(*map_items("new", "abca"), strict=True)
    assert (tags, items) == (("new", "old", "new", "new"), tuple("abca"))
    assert os.getpid() not in pids


def test_a_worker_ends_when_its_driver_s_pipe_closes():
    with closing(gpu_processes.ProcessConnection("4", 1)) as child:
        child._process.stdin.close()
        assert child._process.wait(60) == 0


def test_different_model_files_on_a_worker_are_rejected(run_context, tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    files = run_context.model_pool.locate(str(tmp_path))
    (tmp_path / "model.safetensors").write_text("others")
    with pytest.raises(InputError, match="A worker has other files"):
        collect_results(run_context, lambda items: [{0: files.name}], [0])


def test_a_killed_worker_s_finished_items_are_not_recomputed(run_context, tmp_path, monkeypatch):
    def double_items(directory, items):
        for index, item in enumerate(items):
            if item == "fatal" or (item == 9 and not Path(directory, "died").exists()):
                Path(directory, "died").touch()
                os.kill(os.getpid(), 9)
            Path(directory, str(item)).touch(exist_ok=False)
            yield {index: 2 * item}

    assert collect_results(run_context, partial(double_items, tmp_path), range(20)) == [
        *range(0, 40, 2)
    ]
    assert (tmp_path / "died").exists()
    monkeypatch.setattr(scheduler, "_MAX_FAILURES", 1)
    with pytest.raises(InputError, match=r"died on the same work.*finished work is kept"):
        collect_results(run_context, partial(double_items, tmp_path), ["fatal"])


def test_a_worker_on_a_different_platform_is_rejected(run_context, monkeypatch):
    monkeypatch.setattr(
        gpu_processes,
        "list_launchers",
        lambda: {"GPU 4": partial(gpu_processes.ProcessConnection, "4", 1)},
    )
    monkeypatch.setattr(RunContext, "describe_platform", lambda _: "Chartfuse in bfloat16 on cuda")
    run_context.close()
    with pytest.raises(InputError, match=r"on cpu .* and this command .* on cuda"):
        collect_results(run_context, lambda items: [{0: 0}], [0])


def test_workers_that_cannot_start_are_reported(run_context, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    run_context.close()
    with pytest.raises(InputError, match="No worker is left"):
        collect_results(run_context, lambda items: [{0: 0}], [0])

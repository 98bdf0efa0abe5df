"""Against a real two-node Ray cluster, in a network namespace."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import chartfuse as cf
from benchmarks.ray_cluster import UNSHARE_COMMAND
from chartfuse.study.commands.demo import write_demo

METHODS = ["structured", "text-entities-average", "prompt-text", "moma"]


@pytest.fixture(scope="module")
def runs(tiny_llm, tiny_vision, tiny_encoder, tmp_path_factory):
    if (
        sys.platform != "linux"
        or subprocess.run([*UNSHARE_COMMAND, "true"], check=False).returncode
    ):
        pytest.skip("this machine provides no network namespace, and Ray is run only inside one")
    directory = tmp_path_factory.mktemp("ray")
    study = write_demo(directory, 36)
    overrides = {
        "run.methods": METHODS,
        "validation.folds": 2,
        "models.llm": tiny_llm,
        "models.vision": tiny_vision,
        "models.encoder": tiny_encoder,
        "models.precision": "fp32",
        "agents.max_tokens": 4,
        "methods.moma.rank": 2,
        "methods.moma.max_steps": 2,
    }
    process = subprocess.run(
        [
            sys.executable,
            "-m",
            "tests.runtime.executors.ray_study",
            study,
            directory / "ray",
            json.dumps(overrides),
        ],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    cf.run(study, directory / "local", overrides=overrides)
    observations = json.loads((directory / "ray" / "observations.json").read_text())
    assert not observations["failures"]
    return SimpleNamespace(
        study=study,
        ray=directory / "ray",
        local=directory / "local",
        observations=observations,
        log=process.stderr,
    )


def test_the_results_are_those_of_one_machine_though_a_worker_and_a_node_are_killed(runs):
    assert not runs.observations["pending_faults"]
    assert "was lost. Its items are reassigned" in runs.log
    for read, name in ((pl.read_csv, "predictions.csv"), (pl.read_ndjson, "summaries.jsonl")):
        assert_frame_equal(read(runs.ray / name), read(runs.local / name), abs_tol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_saved_models_give_the_same_risks(runs, method):
    predictions = [
        cf.predict(
            output_directory / "models" / method,
            runs.study,
            limit=6,
            cache=output_directory / "cache",
        )
        for output_directory in (runs.ray, runs.local)
    ]
    assert_frame_equal(*predictions, abs_tol=1e-3)


def test_folds_run_on_workers_unless_the_fit_uses_the_cache(runs):
    assert set(runs.observations["driver_fits"]) == {"prompt-text"}


def test_the_driver_writes_each_result_once_and_loads_no_model(runs):
    assert (
        len(runs.observations["written_keys"]) == len(set(runs.observations["written_keys"])) > 100
    )
    assert not runs.observations["driver_loads"]


def test_a_worker_that_starts_after_the_shutdown_does_not_join_the_cluster_again(runs):
    assert not runs.observations["has_rejoined"]


def test_an_address_that_is_not_host_and_port_is_rejected(tmp_path):
    with pytest.raises(cf.InputError, match=r"run\.ray: write .* as HOST:PORT"):
        cf.run(write_demo(tmp_path, 12), tmp_path / "out", overrides={"run.ray": "local"})

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse import plugins
from chartfuse.methods import registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "ecg-plugin"
STUDY = """
[data]
encounters = "encounters.csv"
id = "visit"
extras = { ecg = "ecg.csv" }
[task]
labels = ["stroke"]
"""


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, EXAMPLE], check=True)
    return directory


@pytest.fixture
def installed_plugin(site_directory, monkeypatch):
    monkeypatch.syspath_prepend(site_directory)
    registry.list_methods.cache_clear()
    yield
    registry.list_methods.cache_clear()


@pytest.fixture
def study(tmp_path):
    stroke, rng = np.arange(60) % 2, np.random.default_rng(0)
    beats = [" ".join(map(str, rng.normal(800, 10 + 200 * y, 20).astype(int))) for y in stroke]
    table = pl.DataFrame({"visit": range(60), "stroke": stroke, "rr": beats})
    table.drop("rr").write_csv(tmp_path / "encounters.csv")
    table.drop("stroke").head(58).write_csv(tmp_path / "ecg.csv")
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path


def test_another_package_adds_a_method(installed_plugin, study):
    results = cf.run(study, study / "out", methods="ecg-rhythm")
    assert results.metrics.filter(metric="auroc")["value"].item() > 0.95
    assert cf.load(study / "out" / "models" / "ecg-rhythm").classes == {"stroke": ("0", "1")}


def test_another_package_adds_a_specialist(installed_plugin, study, tiny_llm):
    overrides = {"models.llm": tiny_llm, "models.engine": "transformers", "agents.max_tokens": 4}
    cf.summarize(study, study / "out", overrides=overrides)
    lines = map(json.loads, (study / "out" / "summaries.jsonl").read_text().splitlines())
    prompts = {
        line["id"]: line["messages"][-1]["content"]
        for line in lines
        if line["agent"] == "aggregator"
    }
    assert "Regular rhythm at 75" in prompts["0"]
    assert "Irregular rhythm" in prompts["1"]
    assert "rhythm" not in prompts["59"]


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no_such_module:METHOD", "No module named"),
        ("json:loads", "not a MethodSpec"),
        ("chartfuse_ecg:METHOD", "is already registered"),
    ],
)
def test_a_broken_plug_in_is_skipped_with_a_warning(
    installed_plugin, tmp_path, monkeypatch, caplog, target, cause
):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[chartfuse.methods]\nbroken = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert {"structured", "ecg-rhythm"} <= registry.list_methods().keys()
    assert target in caplog.text
    assert cause in caplog.text


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(cf.InputError, match="Did you mean 'fusion-moe'"):
        cf.method("fusion-mo")


def test_every_name_of_the_contract_resolves():
    assert all(getattr(plugins, name) is not None for name in plugins.__all__)
    assert not hasattr(plugins, "Recipe")


def test_listing_the_methods_imports_no_numerical_library():
    script = (
        "import sys, chartfuse.plugins, chartfuse.methods.registry as registry\n"
        "registry.list_methods()\n"
        "assert not {'numpy', 'polars', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

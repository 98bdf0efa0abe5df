"""A command on structured data starts without the libraries that take seconds to import."""

import subprocess
import sys

import chartfuse as cf
from benchmarks.startup import write_inputs

SCRIPT = """
import sys
import chartfuse as cf
cf.init("visits.csv", "died", out="new.toml")
cf.check("visits.toml")
cf.predict("model", "one.toml")
print(*sys.modules)
"""


def test_init_check_and_predict_import_no_slow_library(tmp_path):
    write_inputs(tmp_path)
    cohort = cf.Cohort(tmp_path / "visits.csv", id="visit", features=["age", "sex"])
    cf.method("auto").fit(cohort, cf.Task(labels=["died"])).save(tmp_path / "model")
    command = [sys.executable, "-c", SCRIPT]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    modules = set(output.stdout.split())
    assert "chartfuse.methods.heads.tree_ensemble" in modules
    assert not modules & {"torch", "sklearn", "lightgbm", "pandas", "scipy.stats", "transformers"}

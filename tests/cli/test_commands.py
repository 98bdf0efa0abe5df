import subprocess
import sys

import polars as pl

from tests.cli.invocation import run_command


def test_the_demo_overwrites_no_file_and_says_that_it_is_synthetic(tmp_path, capsys):
    code, out, _ = run_command(
        capsys, "demo", "--out", tmp_path, "--methods", "structured,text-ngrams"
    )
    assert (code, "synthetic" in out) == (0, True)
    assert pl.read_csv(tmp_path / "metrics.csv").filter(metric="auroc")["low"].min() > 0.5
    (tmp_path / "study.toml").write_text("# my own study")
    assert run_command(capsys, "demo", "--out", tmp_path)[0] == 2


def test_help_loads_no_heavy_library():
    script = (
        "import sys; from chartfuse.cli import build_app; build_app();"
        "assert not {'numpy', 'polars', 'pydantic', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_init_imports_no_numerical_solver():
    script = (
        "import sys, chartfuse.study.commands.init.draft;"
        "assert not {'scipy.linalg', 'scipy.sparse', 'sklearn', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_methods_lists_each_on_a_line(capsys):
    code, out, _ = run_command(capsys, "methods")
    assert code == 0
    assert {"moma", "moma-text-only", "structured"} <= {
        line.split()[0] for line in out.splitlines() if line.strip()
    }

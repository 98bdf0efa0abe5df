import subprocess
import sys
from pathlib import Path

import pytest

NAMESPACE = ["unshare", "--map-root-user", "--mount"]


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and mounts a small disk")
def test_a_run_resumes_after_a_kill_a_full_disk_and_a_damaged_cache(tiny_llm):
    can_mount = subprocess.run([*NAMESPACE, "true"]).returncode == 0
    script = [sys.executable, Path(__file__).parents[2] / "benchmarks/faults.py"]
    script = [*NAMESPACE, *script, "--tmpfs"] if can_mount else script
    settings = [f"models.llm={tiny_llm}", "models.engine=transformers", "agents.max_tokens=3"]
    settings += ["data.images=false", "validation.folds=2", "methods.moma.epochs=1"]
    sizes = ["--encounters=24", "--kills=1", "--others=1"]
    process = subprocess.run([*script, *sizes, *settings], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "SIGKILL: 1 resumed" in process.stdout and "one was refused" in process.stdout
    assert ("named, and resumed" in process.stdout) == can_mount

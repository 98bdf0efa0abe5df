"""The benchmarks are run manually, so this checks that their imports still resolve."""

import importlib
import sys
from pathlib import Path

import pytest

DIRECTORY = Path(__file__).parents[1] / "benchmarks"
# These import libraries that only they use, and that the development extra does not install.
EXCLUDED_NAMES = {"auto_autogluon", "evaluation_agreement"}
NAMES = sorted({path.stem for path in DIRECTORY.glob("*.py")} - EXCLUDED_NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_benchmark_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(DIRECTORY)
    try:
        assert Path(importlib.import_module(name).__file__).parent == DIRECTORY
    finally:
        for sibling in NAMES:
            sys.modules.pop(sibling, None)

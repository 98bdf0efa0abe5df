import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import import_module
from importlib.metadata import packages_distributions
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

import chartfuse as cf
from chartfuse.runtime import extras
from tests.sources import ROOT, SOURCE, list_imports

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
EXTRAS = {
    name: requirements
    for name, requirements in PROJECT["optional-dependencies"].items()
    if name != "dev"
}
REQUIREMENTS = [*PROJECT["dependencies"], *(item for extra in EXTRAS.values() for item in extra)]
LOADED_BY_OTHERS = {"accelerate", "bitsandbytes", "psycopg", "python-gdcm"}
"""By transformers, SQLAlchemy and pydicom, on our behalf."""


def normalize_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def test_every_import_is_declared_and_every_dependency_is_used():
    names = {target.partition(".")[0] for _, target in list_imports()}
    providers, declared = packages_distributions(), {*map(normalize_name, REQUIREMENTS)}
    used = set()
    for name in names - {"chartfuse", *sys.stdlib_module_names}:
        matching = declared & {*map(normalize_name, providers.get(name, ()))}
        assert matching, f"{name} is undeclared"
        used |= matching
    assert declared - used == LOADED_BY_OTHERS


def test_python_3_15_installs_all_but_the_libraries_without_a_build():
    requirements = [*map(Requirement, REQUIREMENTS)]
    for version, expected in (
        ("3.14", set()),
        ("3.15", {"openvino", "openvino-genai", "python-gdcm", "ray"}),
    ):
        environment = {"python_version": version}
        skipped = {r.name for r in requirements if r.marker and not r.marker.evaluate(environment)}
        assert skipped == expected


def test_a_library_without_a_build_names_the_python_that_has_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(extras, "sys", SimpleNamespace(version_info=(3, 15, 0)))
    message = r"ray, which has no build for Python 3\.15\. Install Chartfuse with Python 3\.14\.$"
    with pytest.raises(cf.InputError, match=message), extras.require_extra("ray"):
        import_module("ray")


def test_the_cuda_tests_need_only_pytorch_transformers_and_peft(tmp_path):
    absent = ["polars", "pydantic", "hypothesis", "openvino", "lightgbm", "PIL"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "import pathlib, tests.conftest, tests.engines.test_cuda, tests.tiny_models\n"
        f"tests.tiny_models.save_decoder(pathlib.Path({str(tmp_path)!r}), 'qwen3')"
    )
    process = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    assert (tmp_path / "tokenizer.json").is_file()


def test_the_wheel_holds_every_file_of_the_source(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("chartfuse/")}
    files = (item for item in SOURCE.rglob("*") if item.is_file() and item.suffix != ".pyc")
    assert packed == {file.relative_to(SOURCE).as_posix() for file in files}
    assert "chartfuse/py.typed" in packed


def test_without_the_extras_all_imports_and_the_service_says_how_to_install_its_own():
    absent = [normalize_name(item).replace("-", "_") for extra in EXTRAS.values() for item in extra]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from chartfuse import *\n"
        "from chartfuse.cli import main\n"
        "main(['serve', 'model', '--port', '0'])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, "pip install '.[serve]'" in process.stderr) == (2, True), (
        process.stderr
    )


def test_a_query_without_the_sql_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(cf.InputError, match=r"pip install .*\[sql\]"):
        cf.Cohort({"query": "SELECT 1"}, database="sqlite://")


def test_the_citation_is_of_this_version():
    assert f"\nversion: {PROJECT['version']}\n" in (ROOT / "CITATION.cff").read_text("utf-8")

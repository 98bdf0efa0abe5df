"""The manual's commands and code.

Each page's blocks are run in order, on small random models. Those that run a benchmark or the
tests, or stand after `<!-- not run: REASON -->`, are only checked against the real options.
"""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import typer

import chartfuse as cf
from chartfuse.cli import build_app, main
from chartfuse.engines.settings import PRESETS
from chartfuse.methods.model import Model
from chartfuse.methods.registry import list_methods
from chartfuse.run_context import RunContext
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.study_file import StudyTables
from scripts.reference import render_pages
from tests.report.studies import make_encounters
from tests.sources import ROOT

PAGES = [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob("*.md"))]
PAGES += [f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md"))]
SELF_CONTAINED_PAGES = ["README.md", "docs/tutorial.md", "docs/python.md"]
"""The other pages assume that a study has already been run."""
BLOCK = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    not_run: str
    language: str
    text: str


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def list_blocks(page):
    return [CodeBlock(*groups) for groups in BLOCK.findall(read_page(page))]


def list_runnable_blocks(page):
    return [
        block
        for block in list_blocks(page)
        if not block.not_run
        and not re.search("python (-m )?benchmarks|^pytest ", block.text, re.MULTILINE)
    ]


def split_commands(block):
    """Yield each command's words, without leading environment variables."""
    for line in block.text.replace("\\\n", " ").splitlines():
        if words := shlex.split(re.sub(r"^(\w+=\S+ )+", "", line), comments=True):
            yield words


def list_anchors(path):
    prose = BLOCK.sub("", path.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def parse_command(arguments):
    command = typer.main.get_command(build_app())
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    command.make_context("chartfuse", arguments)


def check_study(document):
    """Keys outside any table belong to [data]."""
    if "project" in document:
        return
    tables = {key: document.pop(key) for key in StudyTables.model_fields if key in document}
    data = document | tables.get("data", {})
    source = {} if "format" in data else {"encounters": "visits.csv"}
    study = StudyTables.parse(tables | {"data": source | data}, "the page")
    for name, settings in study.methods.items():
        Model(name, settings, RunContext())


@pytest.mark.parametrize("page", PAGES)
def test_its_commands_code_and_study_files_are_well_formed(page):
    for block in list_blocks(page):
        if block.language == "python":
            compile(block.text, page, "exec")
        elif block.language == "toml":
            check_study(tomllib.loads(block.text))
        elif block.language == "sh" and "chartfuse " in block.text:
            for words in split_commands(block):
                if words[0] == "chartfuse":
                    parse_command(words[1:])
        for script in re.findall(r"benchmarks/\w+\.py", block.text):
            assert (ROOT / script).is_file()


@pytest.mark.parametrize("page", PAGES)
def test_its_links_resolve(page):
    links = re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", BLOCK.sub("", read_page(page))
    )
    for name, anchor in links:
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


def test_the_index_links_to_every_page():
    index = read_page("docs/index.md")
    names = [path.name for path in ROOT.glob("docs/*.md") if path.name != "index.md"]
    assert [name for name in names if f"({name})" not in index] == []


def test_the_site_builds_with_every_page_in_its_navigation_and_search_index(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "zensical.toml", tmp_path)
    command = [sys.executable, "-m", "zensical", "build", "--strict"]
    subprocess.run(command, cwd=tmp_path, check=True)
    home_page = (tmp_path / "site" / "index.html").read_text("utf-8")
    navigation = home_page.partition("<article")[0]
    search_index = (tmp_path / "site" / "search.json").read_text("utf-8")
    for path in ROOT.glob("docs/*.md"):
        assert f"{path.stem}.html" in navigation
        assert f"{path.stem}.html" in search_index
    assert not re.search(r"<(script|link)[^>]+https?://", home_page)


def test_the_papers_page_names_every_method():
    page = read_page("docs/papers.md")
    endings = {name: "-" + name.rpartition("-")[2] for name in list_methods()}
    assert [
        n for n, end in endings.items() if f"`{n}`" not in page and f"`{end}`" not in page
    ] == []


def test_the_reference_pages_are_current():
    for name, text in render_pages().items():
        assert text == read_page(f"docs/{name}"), "Run `make docs`."


def run_command(words, monkeypatch):
    if words[0] == "cd":
        monkeypatch.chdir(words[1])
    elif words[0] == "cp":
        shutil.copy(*words[1:])
    else:
        assert words[0] == "chartfuse", f"Mark the block with {words[0]} as not run."
        short_replies = ["--set", "agents.max_tokens=4"] * (
            words[1] in ("demo", "run", "summarize")
        )
        with pytest.raises(SystemExit) as exit_info:
            main([*words[1:], *short_replies])
        assert exit_info.value.code == 0, words


@pytest.fixture(scope="module")
def small_presets(tiny_llm, tiny_vision, tiny_encoder):
    small = {"llm": str(tiny_llm), "vision": str(tiny_vision), "encoder": str(tiny_encoder)}
    with pytest.MonkeyPatch.context() as patch:
        for preset in PRESETS:
            patch.setitem(PRESETS, preset, small)
        yield


@pytest.fixture(scope="module")
def study_directory(small_presets, tmp_path_factory):
    """The demo's study and its results, and a hospital with other patients."""
    directory = tmp_path_factory.mktemp("study")
    overrides = {"agents.max_tokens": 4, "methods.moma.rank": 0}
    cf.run(
        write_demo(directory, 50), directory / "results", methods="auto,moma", overrides=overrides
    )
    write_demo(directory / "other-hospital", 80)
    return directory


def run_page(page, monkeypatch):
    names = {}
    for block in list_runnable_blocks(page):
        if block.language == "python":
            exec(compile(block.text, page, "exec"), names)
        elif block.language == "sh":
            for words in split_commands(block):
                run_command(words, monkeypatch)
        elif block.language == "toml" and (file := re.match(r"# (\S+\.toml)\n", block.text)):
            Path(file[1]).write_text(block.text, "utf-8")


@pytest.mark.parametrize("page", SELF_CONTAINED_PAGES)
def test_it_leads_to_a_report(page, small_presets, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page == "README.md":  # the reader's own files
        make_encounters(60).write_csv("visits.csv")
        make_encounters(5, seed=1).drop("died").write_csv("new.csv")
    run_page(page, monkeypatch)
    assert list(tmp_path.rglob("report.html"))
    assert not re.search(r"Scored \d+ of", capsys.readouterr().out)


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if page not in SELF_CONTAINED_PAGES
        and {block.language for block in list_runnable_blocks(page)} & {"sh", "python"}
    ],
)
def test_it_runs_as_written(page, study_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(study_directory, tmp_path / "here"))
    if page == "docs/checks.md":
        Path("study.toml").unlink()
        Path("extract").mkdir()
        make_encounters(60).write_csv("extract/visits.csv")
    before = set(tmp_path.rglob("*"))
    run_page(page, monkeypatch)
    assert set(tmp_path.rglob("*")) > before

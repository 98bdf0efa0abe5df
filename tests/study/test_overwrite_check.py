"""No command overwrites an input or earlier results, and each writes through symbolic links."""

import os
import shutil
import sqlite3
from contextlib import closing

import polars as pl
import pytest

import chartfuse as cf
from chartfuse.study.commands.demo import write_demo
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.study_file import Study
from tests.report.studies import make_encounters, write_study


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    study = write_demo(directory, 30)
    cf.run(study, directory / "out", methods="structured", overrides={"validation.folds": 2})
    (directory / "prompt.txt").write_text("Summarise.")
    return directory


@pytest.fixture
def directory(template, tmp_path):
    return shutil.copytree(template, tmp_path / "study")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "name",
    [
        *("labs.csv", "encounters.csv", "study.toml", "prompt.txt", "annotations/V001.ann"),
        *("out/models/structured/model.json", "out/models/structured/risks.csv"),
        *("out/predictions.csv", "images/../notes.csv"),
    ],
)
def test_predict_refuses_an_input_or_a_result(directory, name):
    with (directory / "study.toml").open("a") as file:
        file.write('\n[agents.text]\nprompt = "prompt.txt"\n')
    before = read_files(directory)
    with pytest.raises(cf.InputError, match="--out"):
        cf.predict(directory / "out/models/structured", directory, directory / name)
    assert read_files(directory) == before


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_a_link_to_an_input_is_refused(directory, tmp_path, make_link):
    model = directory / "out/models/structured"
    make_link(min((directory / "images").iterdir()), tmp_path / "page.html")
    with pytest.raises(cf.InputError, match="would overwrite the input"):
        cf.explain(model, directory, "V001", tmp_path / "page.html")
    (tmp_path / "new").mkdir()
    make_link(directory / "labs.csv", tmp_path / "new/timings.csv")
    for command, arguments in ((cf.run, ()), (cf.summarize, ()), (cf.evaluate, (model,))):
        with pytest.raises(cf.InputError, match="would overwrite the input"):
            command(*arguments, directory, tmp_path / "new", replace=True)


@pytest.mark.parametrize("name", ["metrics.csv", "left_out.csv"])
def test_a_run_refuses_an_input_with_the_name_of_a_result(tmp_path, name):
    study = write_study(tmp_path, make_encounters(40), data={"encounters": name})
    (tmp_path / "encounters.csv").rename(tmp_path / name)
    before = read_files(tmp_path)
    with pytest.raises(cf.InputError, match=f"overwrite the input .*{name}"):
        cf.run(study, tmp_path, replace=True)
    assert read_files(tmp_path) == before


def test_no_table_is_added_to_a_directory_of_shards(tmp_path):
    study = write_study(tmp_path, make_encounters(40), data={"encounters": "shards"})
    (tmp_path / "shards").mkdir()
    (tmp_path / "encounters.csv").rename(tmp_path / "shards/0.csv")
    with pytest.raises(cf.InputError, match="part of the input"):
        cf.run(study, tmp_path / "shards/results")


def test_init_with_force_does_not_overwrite_the_data(directory):
    table = directory / "encounters.csv"
    before = table.read_bytes()
    with pytest.raises(cf.InputError):
        cf.init(table, "intensive_care", table, force=True)
    assert table.read_bytes() == before


def test_a_standard_source_is_protected_but_earlier_outputs_in_it_are_not(tmp_path):
    (tmp_path / "person.csv").write_text("person_id\n1\n")
    (tmp_path / "risks.csv").write_text("id,label,predicted,class,probability\n")
    study = Study.read({"data": {"format": "omop", "path": str(tmp_path)}})
    check_outputs([tmp_path / "risks.csv"], [study])
    with pytest.raises(cf.InputError, match=r"person\.csv"):
        check_outputs([tmp_path / "person.csv"], [study])


def test_a_sqlite_database_is_an_input(tmp_path):
    with closing(sqlite3.connect(tmp_path / "ehr.db")) as connection:
        connection.execute("CREATE TABLE stays (age)")
    data = {"database": f"sqlite:///{tmp_path}/ehr.db", "encounters": {"query": "SELECT 1"}}
    with pytest.raises(cf.InputError, match="overwrite the input"):
        check_outputs([tmp_path / "ehr.db"], [Study.read({"data": data})])


def test_outputs_are_written_through_symbolic_links(directory, tmp_path):
    targets, out = tmp_path / "targets", tmp_path / "new"
    (targets / "model").mkdir(parents=True)
    (out / "models").mkdir(parents=True)
    (targets / "risks.csv").write_text("stale")
    links = {out / "risks.csv": "risks.csv", out / "metrics.csv": "metrics.csv"}
    links[out / "models/structured"] = "model"
    for link, name in links.items():
        link.symlink_to(targets / name)
    for _ in range(2):
        cf.run(
            directory, out, methods="structured", overrides={"validation.folds": 2}, replace=True
        )
    cf.predict(targets / "model", directory, out / "risks.csv")
    assert all(link.is_symlink() for link in links)
    assert len(pl.read_csv(targets / "risks.csv")) == 60
    assert set(pl.read_csv(targets / "metrics.csv")["method"]) == {"structured"}


def test_a_repeated_demo_keeps_edited_data(directory):
    (directory / "labs.csv").write_text("edited")
    (directory / "notes.csv").unlink()
    write_demo(directory, 30)
    assert (directory / "labs.csv").read_text() == "edited"
    assert len(pl.read_csv(directory / "notes.csv")) == 30

import tomllib

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.cli import main
from chartfuse.study.commands.init import init
from tests.readers import layouts

IDS = np.arange(120)
DIED = IDS % 4 == 0
VISITS = pl.DataFrame(
    {
        "Encounter ID": IDS + 500,
        "MRN": IDS // 2,
        "Last name": [f"name{index // 2}" for index in IDS],
        "DOB": "1950-01-31",
        "Admitted": [f"2024-01-{1 + index % 28:02} 10:00" for index in IDS],
        "Left": "2024-02-20 10:00",
        'Age "years"': 40 + IDS * 7 % 50,
        "Sex": np.where(IDS % 3, "F", "M"),
        "Length of stay": IDS * 11 % 9,
        "Unit": np.where(DIED, "morgue", "ward"),
        "Story": [f"fell at home on step {index % 30} and could not get up again" for index in IDS],
        "Status": np.where(DIED, "dead", "well"),
    }
)


def test_a_directory_of_tables_becomes_a_study_without_identifiers_or_leaks(tmp_path):
    (data := tmp_path / "data").mkdir()
    VISITS.write_csv(data / "visits.csv", separator=";")
    times = {"collected": "2023-12-30 08:00", "resulted": "2023-12-31 08:00"}
    pl.DataFrame({"mrn": IDS // 2, "test": "Na", "result": 140, **times}).write_csv(
        data / "labs.csv"
    )
    pl.DataFrame(
        {"encounter_id": IDS + 500, "NOTE_TEXT": "Stable.", "signed": "2023-12-31"}
    ).write_parquet(data / "n.parquet")
    (data / "wards.csv").write_text("ward,beds\na,1\n")
    before = set(data.iterdir())
    text = init(data, "status", tmp_path / "study.toml").read_text()
    assert set(data.iterdir()) == before
    assert tomllib.loads(text)["data"] == {
        **{
            "encounters": "data/visits.csv",
            "id": "Encounter ID",
            "patient": "MRN",
            "time": "Admitted",
        },
        "measurements": {
            "path": "data/labs.csv",
            "name": "test",
            "value": "result",
            "time": "resulted",
        },
        "notes": {"path": "data/n.parquet", "text": "NOTE_TEXT", "time": "signed"},
        **{"text": ["Story"], "features": ['Age "years"', "Sex"]},
    }
    for reason in (
        "'Last name': an identifier",
        "'Unit': a likely leak",
        "'Length of stay': by its name",
        "Not used: wards",
    ):
        assert reason in text
    assert cf.check(tmp_path).labels == {"Status": {"well": 90, "dead": 30}}


def test_this_encounter_s_diagnosis_is_left_out_and_an_earlier_one_is_kept(tmp_path):
    retained_columns = ["Admitting diagnosis", "prior_dx", "age_at_diagnosis"]
    columns = dict.fromkeys(["Diagnosis in ED", *retained_columns], IDS % 7)
    pl.DataFrame(columns | {"died": 1 * DIED}).write_csv(tmp_path / "visits.csv")
    text = init(tmp_path / "visits.csv", "died", tmp_path / "study.toml").read_text()
    assert tomllib.loads(text)["data"]["features"] == retained_columns
    assert "Left out 'Diagnosis in ED': a diagnosis" in text


def test_a_separate_table_of_labels_is_joined(tmp_path):
    VISITS.drop("Status").write_csv(tmp_path / "visits.csv")
    VISITS.select("Encounter ID", "Status").write_csv(tmp_path / "labels.csv")
    assert (
        tomllib.loads(init(tmp_path, "Status", tmp_path).read_text())["data"]["labels"]
        == "labels.csv"
    )


@pytest.mark.parametrize("standard", ["mimic-iv", "omop", "meds", "fhir"])
def test_a_standard_layout_is_recognised(tmp_path, standard):
    keys = layouts.WRITERS[standard](layouts.make_hospital(30), tmp_path)
    study = init(keys["path"], "death_in_hospital", tmp_path)
    assert tomllib.loads(study.read_text())["data"]["format"] == standard
    assert cf.check(study).labels == {"death_in_hospital": {"0": 25, "1": 5}}


def test_the_command_never_overwrites_and_applies_overrides(tmp_path, monkeypatch, capsys):
    def run_init(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main(["init", "visits.csv", *arguments])
        return exit_info.value.code or 0, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    VISITS.with_columns(Admitted=pl.lit("01/02/2024")).write_csv("visits.csv")
    assert "Did you mean 'Status'" in run_init("--label", "stats")[1]
    assert "day_first" in run_init("--label", "Status")[1]
    arguments = ("--label", "Status", "--set", "data.day_first=true")
    assert [
        run_init(*arguments)[0],
        run_init(*arguments)[0],
        run_init(*arguments, "--force")[0],
    ] == [0, 2, 0]


@pytest.mark.parametrize(
    ("name", "label"), [("ktas.csv", "KTAS_expert"), ("tcga-cdr.xlsx", "vital_status")]
)
def test_real_spreadsheets_run_as_they_are(shared_data, tmp_path, name, label):
    study = init(shared_data / "formats/spreadsheet-export" / name, label, tmp_path)
    results = cf.run(study, tmp_path / "out", methods="structured", limit=600)
    assert not results.failures and results.predictions["id"].n_unique() > 590

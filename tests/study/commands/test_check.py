import json

import numpy as np
import polars as pl
import pytest
from PIL import Image

from chartfuse import Cohort, Task
from chartfuse.cli import main
from chartfuse.diagnostics import checks
from chartfuse.diagnostics.checks import collect_findings
from chartfuse.outcomes.targets import build_targets

ROW_COUNT = 400
IDS = np.arange(ROW_COUNT)
DIED = IDS % 3 == 0


def make_noise(seed):
    return np.random.default_rng(seed).normal(size=ROW_COUNT)


def find_problems(columns=None, **keys):
    visits = pl.DataFrame({"id": IDS, "died": DIED, **(columns or {})}, nan_to_null=True)
    cohort = Cohort(visits, id="id", features=[n for n in columns or {} if n != "note"], **keys)
    return {
        (finding.kind, finding.subject): finding
        for finding in collect_findings(cohort, build_targets(Task(labels=["died"]), cohort))
    }


def test_noise_and_legitimate_predictors_are_not_flagged():
    words = np.random.default_rng(0).integers(0, 300, (ROW_COUNT, 20))
    columns = {f"x{n}": make_noise(n) for n in range(5)} | {"age": make_noise(9) + DIED}
    columns |= {
        "own": [f"v{n}" for n in IDS],
        "note": [" ".join(f"w{n}" for n in row) for row in words],
    }
    assert find_problems(columns, text=["note"]) == {}


@pytest.mark.parametrize(
    "cells",
    [
        make_noise(0) - 4 * DIED,
        np.where(DIED, 2, 1 + 2 * (IDS % 2)),
        np.where(DIED & (IDS % 5 < 3), "morgue", "ward"),
        np.where(DIED, make_noise(0), np.nan),
    ],
    ids=["number", "unordered code", "one value", "being filled"],
)
def test_a_column_that_leaks_the_label(cells):
    assert list(find_problems({"x": cells})) == [("leak", "x")]


@pytest.mark.parametrize("budget", [10**7, 1])
def test_a_phrase_is_shown_to_the_user_but_is_not_in_the_message(monkeypatch, budget):
    monkeypatch.setattr(checks, "_MAX_NOTE_BYTES", budget)
    notes = np.where(DIED, "began comfort care today", "care today began in comfort")
    leak = find_problems({"note": notes}, text=["note"])["leak", "note"]
    assert "comfort care" in leak.examples and "comfort" not in leak.message


def test_results_and_codes_that_leak_the_label():
    results = pl.DataFrame({"id": IDS, "name": "Status", "value": np.where(DIED, "DNR", "full")})
    scores = pl.DataFrame({"id": IDS, "name": "Score", "value": make_noise(0) + 5 * DIED})
    codes = pl.DataFrame(
        {"id": [*IDS, *IDS[DIED]], "code": ["I10"] * ROW_COUNT + ["Z66"] * DIED.sum()}
    )
    assert set(find_problems(measurements=[results, scores], codes=codes)) == {
        ("leak", name) for name in ("Status", "Score", "Z66")
    }


def test_missingness_that_predicts_the_label():
    is_present = make_noise(0) + DIED > 0.5
    notes = pl.DataFrame({"id": IDS[is_present], "text": "seen"})
    assert set(find_problems({"x": np.where(is_present, make_noise(1), np.nan)}, notes=notes)) == {
        ("missingness", "x"),
        ("missingness", "notes"),
    }


def test_the_same_note_or_image_under_two_patients(tmp_path):
    for name, shade in (("a", 1), ("copy", 1), ("b", 2)):
        Image.new("L", (9, 9), shade).save(tmp_path / f"{name}.png")
    images = pl.DataFrame(
        {"id": [0, 1, 2], "path": [str(tmp_path / f"{n}.png") for n in ("a", "copy", "b")]}
    )
    notes = pl.DataFrame(
        {"id": [3, 4, 5, 5, 6, 7], "text": ["long " * 20] * 2 + ["own " * 20] * 2 + ["pain"] * 2}
    )
    problems = find_problems(images=images, notes=notes)
    assert [problems["duplicate", name].examples for name in ("images", "notes")] == [
        ("0 = 1",),
        ("3 = 4",),
    ]


def test_two_units_and_too_few_events():
    results = pl.DataFrame(
        {
            "id": IDS,
            "name": np.where(IDS < 200, "Lymphocytes", "Albumin"),
            "value": np.where(IDS % 2, 4, 40),
            "unit": np.where(IDS < 200, *np.where(IDS % 2, [["K/uL"], ["g/dL"]], [["%"], ["g/L"]])),
        }
    )
    problems = find_problems({f"x{n}": make_noise(n) for n in range(14)}, measurements=results)
    assert "%, K/uL" in problems["units", "Lymphocytes"].message
    assert ("units", "Albumin") not in problems
    assert problems["few events", "died"].count == DIED.sum()


def test_the_command_prints_text_or_json_and_its_findings_reach_the_report(tmp_path, capsys):
    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*arguments, str(tmp_path)])
        assert not exit_info.value.code
        return capsys.readouterr().out

    visits = {"died": DIED, "age": IDS % 50, "note": np.where(DIED, "zebra", "horse")}
    pl.DataFrame(visits).write_csv(tmp_path / "v.csv")
    (tmp_path / "study.toml").write_text(
        '[data]\nencounters = "v.csv"\nwhere = "age > 0"\ntext = ["note"]\nfeatures = ["age"]\n'
        '[task]\nlabels = ["died"]\n[run]\nmethods = ["structured"]\n'
    )
    text, parsed = run_command("check"), json.loads(run_command("check", "--json"))
    assert "8 left out: do not meet data.where" in text and "zebra" in text
    assert parsed["modalities"]["notes"] == {"encounters": 392, "items": 392}
    assert parsed["findings"][0]["kind"] == "leak" and parsed["expected_seconds"]["structured"] > 0
    run_command("run", "--out", str(tmp_path / "out"))
    report = (tmp_path / "out/report.html").read_text()
    assert "A phrase in" in report and "zebra" not in report


def test_a_column_that_says_whether_another_was_right_is_a_leak():
    wrong = np.random.default_rng(0).random(ROW_COUNT) < 0.25
    columns = {"opinion": 1 * (DIED ^ wrong), "overruled": 1 * wrong, "sex": IDS % 2}
    leaks = find_problems(columns)
    assert [subject for kind, subject in leaks if kind == "leak"] == ["overruled"]
    assert "With 'opinion'" in leaks["leak", "overruled"].message

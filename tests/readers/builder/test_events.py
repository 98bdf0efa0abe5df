"""Tables of notes, measurements and codes."""

import polars as pl
import pytest

from chartfuse import Cohort, InputError

VISITS = pl.DataFrame(
    {"visit": ["01", "02"], "who": ["p", "p"], "at": ["2024-01-10 12:00", "2024-03-01 12:00"]}
)


def make_table(columns, *rows):
    return pl.DataFrame(rows, columns.split(), orient="row")


def make_cohort(**keys):
    return Cohort(VISITS, id="visit", patient="who", **keys)


def test_text_censored_and_missing_results():
    values = ["7,5", "<0,01", ">90", "positive", "2+", "??", "#DIV/0!", None, "10³"]
    cohort = make_cohort(
        measurements=make_table("visit name value", *(("01", "T", v) for v in values))
    )
    assert set(cohort.measurements.select("value", "text").rows()) == {
        *((7.5, None), (0.01, "<0,01"), (90, ">90")),
        *((None, "positive"), (None, "2+"), (None, "10³")),
    }
    assert [step.count for step in cohort.flow if "marked as missing" in step.reason] == [3]


def test_several_tables_with_their_own_names_and_filters_are_merged_in_time():
    labs = make_table(
        "CSN TEST RESULT AT ok", ("01", "Na", 140, "2024-01-09", 1), ("01", "K", 9, "2024-01-08", 0)
    )
    vitals = make_table("visit name value time", ("01", "Pulse", 80, "2024-01-08"))
    lab_settings = {
        "frame": labs,
        "id": "csn",
        "name": "test",
        "value": "result",
        "time": "at",
        "where": "ok = 1",
    }
    assert make_cohort(time="at", measurements=[lab_settings, vitals]).measurements[
        "name"
    ].to_list() == [
        "Pulse",
        "Na",
    ]


def test_a_note_in_numbered_rows_is_joined_without_its_later_addendum():
    lines = make_table(
        "visit note_id line time text",
        ("01", "n1", "10", "2024-01-09", "ten"),
        ("01", "n1", "2", None, "two "),
        ("01", "n1", "1", "2024-01-09", "one"),
        ("01", "n1", "11", "2024-01-20", "addendum: died"),
        ("01", "n2", "1", "2024-01-08", "other"),
    )
    assert make_cohort(time="at", notes=lines).notes["text"].to_list() == ["other", "one\ntwo ten"]


def test_a_shared_note_is_converted_to_text_for_each_encounter():
    notes = make_table(
        "who note_id time text",
        ("p", "n2", "2024-02-09", "plain"),
        ("p", "n1", "2024-01-09", "<p>No <b>pain</b>.</p>"),
    )
    assert make_cohort(time="at", notes=notes).notes.select("row", "text").rows() == [
        (0, "No pain."),
        (1, "No pain."),
        (1, "plain"),
    ]


def test_numbered_rows_without_a_note_id_start_a_note_at_each_first_line():
    lines = make_table("visit line text", ("01", 1, "a"), ("01", 2, "b"), ("01", 1, "c"))
    assert make_cohort(notes=lines).notes["text"].to_list() == ["a\nb", "c"]


def test_notes_are_filtered_by_kind_and_a_misspelled_kind_is_rejected():
    notes = make_table(
        "visit kind text", ("01", "Discharge Summary", "died"), ("01", "Nursing", "slept")
    )
    for rule in ({"kinds": "nursing"}, {"exclude_kinds": ["discharge summary", "autopsy"]}):
        assert make_cohort(notes={"frame": notes, **rule}).notes["text"].to_list() == ["slept"]
    for name in ("dischage summary", "discharge"):
        with pytest.raises(InputError, match="Did you mean 'discharge summary'"):
            make_cohort(notes={"frame": notes, "exclude_kinds": [name]})


def test_patient_level_events_are_linked_to_each_later_encounter():
    codes = make_table(
        "who time code",
        ("p", "2024-01-01", "I50"),
        ("p", "2024-02-20", "N18"),
        ("q", "2024-01-01", "X"),
    )
    assert make_cohort(time="at", codes=codes).codes.select("row", "code").rows() == [
        (0, "I50"),
        (1, "I50"),
        (1, "N18"),
    ]
    assert make_cohort(time="at", lookback="30d", codes=codes).codes["code"].to_list() == [
        "I50",
        "N18",
    ]
    with pytest.raises(InputError, match="later rows would reach earlier encounters"):
        make_cohort(codes=codes)


@pytest.mark.parametrize(
    ("identifier", "cause"), [("1", "Leading zeros"), ("x9", "no value of 'visit' matches")]
)
def test_unmatched_identifiers_raise_an_error(identifier, cause):
    with pytest.raises(InputError, match=cause):
        make_cohort(notes=make_table("visit text", (identifier, "a")))


def test_identifiers_as_pandas_and_r_write_them_still_match():
    notes = make_table("n text", ("12.0", "a"), ("1e+05", "b"))
    assert Cohort(pl.DataFrame({"n": [12, 100000]}), id="n", notes=notes).notes[
        "row"
    ].to_list() == [0, 1]


def test_extras_follow_the_prediction_time_too():
    ecg = make_table("visit time qrs", ("01", "2024-01-09", "120"), ("01", "2024-01-11", "180"))
    cohort = make_cohort(time="at", extras={"ecg": ecg})
    assert cohort.modalities == ("ecg",) and cohort.extras["ecg"].select("row", "qrs").rows() == [
        (0, 120)
    ]


def test_a_labels_table_joins_by_patient_and_never_overwrites():
    assert make_cohort(labels=make_table("who died", ("p", 1))).columns["died"].to_list() == [
        "1",
        "1",
    ]
    with pytest.raises(InputError, match="both have a column 'at'"):
        make_cohort(labels=make_table("visit at", ("01", 1)))

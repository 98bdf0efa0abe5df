from datetime import datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chartfuse as cf
from chartfuse.agents.charts import format_notes, format_structured_data
from chartfuse.agents.note_deduplication import deduplicate_sentences

ENCOUNTERS = pl.DataFrame(
    {
        "id": ["a", "b"],
        "timestamp": [datetime(2024, 1, 9)] * 2,
        "age": [71.0, None],
        "blood_group": ["A", "O"],
    }
)
COPIED_SENTENCE = "Known heart failure with an ejection fraction of 25%."


def make_cohort(**tables):
    return cf.Cohort(ENCOUNTERS, id="id", time="timestamp", **tables)


def make_daily_table(rows, columns):
    table = pl.DataFrame(rows, schema=["day", *columns], orient="row")
    return table.with_columns(id=pl.lit("a"), time=pl.datetime(2024, 1, "day", 12)).drop("day")


def test_long_copied_sentences_are_removed_and_short_sentences_are_kept():
    notes = [
        (2, "admission", f"{COPIED_SENTENCE} No fever.\n\n-----\nBreathless   at rest."),
        (8, "progress", f"{COPIED_SENTENCE} No fever. Walks again."),
    ]
    assert format_notes(make_cohort(notes=make_daily_table(notes, ["kind", "text"]))) == [
        f"[admission, 6 d earlier]\n{COPIED_SENTENCE} No fever.\nBreathless at rest.\n\n"
        "[progress]\nNo fever. Walks again.",
        "",
    ]


def format_last_note(*texts):
    notes = make_daily_table(list(enumerate(texts, 1)), ["text"])
    return (
        format_notes(make_cohort(notes=notes))[0].split("\n\n")[-1].removeprefix("[6 d earlier]\n")
    )


def test_a_wrapped_sentence_is_never_partly_removed():
    prefix = "There is no sign of consolidation or\n"
    assert format_last_note(prefix + "pneumothorax.", prefix + "effusion.") == prefix + "effusion."
    assert format_last_note(f"{prefix}EDEMA.", f"{prefix}MASS.") == f"{prefix}MASS."
    culture_prefix = "The cultures so far have grown no C. "
    assert (
        format_last_note(culture_prefix + "difficile.", culture_prefix + "albicans.")
        == culture_prefix + "albicans."
    )


def test_a_duplicate_is_detected_regardless_of_line_wrapping():
    assert (
        format_last_note(COPIED_SENTENCE, COPIED_SENTENCE.replace(" an ", "\nan ") + " Walks.")
        == "Walks."
    )


def test_a_sentence_under_another_heading_is_not_a_duplicate_and_new_items_keep_their_heading():
    diagnoses = f"Diagnoses:\n{COPIED_SENTENCE}"
    assert format_last_note(f"Family history:\n{COPIED_SENTENCE}", diagnoses) == diagnoses
    denies = "The patient denies all of the following:\n"
    assert (
        format_last_note(f"{denies}- {COPIED_SENTENCE}", f"{denies}- {COPIED_SENTENCE}\n- Cough")
        == f"{denies}- Cough"
    )
    assert (
        format_last_note(f"{denies}- {COPIED_SENTENCE}", f"Walks.\n{denies}- {COPIED_SENTENCE}")
        == "Walks."
    )


def test_a_recurring_finding_is_kept_in_the_last_note():
    clear, effusion = "There is no pleural effusion on either side.", "A large effusion has formed."
    assert format_last_note(clear, effusion, clear).endswith(clear)
    assert format_last_note(clear, effusion, clear, clear).endswith(clear)


def test_an_unchanged_section_is_removed_with_its_heading_and_a_changed_section_is_kept():
    unchanged = "# Allergies\nNo known allergies.\n# Assessment\n## Plan\n"
    assert (
        format_last_note(f"{unchanged}Rest.", f"{unchanged}Walk.") == "# Assessment\n## Plan\nWalk."
    )
    scan_template = "# Imaging of the day\n{} was done. Negative."
    assert format_last_note(
        scan_template.format("CT"), scan_template.format("MRI")
    ) == scan_template.format("MRI")


def test_findings_that_change_sides_are_not_duplicates():
    format_legs = "Left leg:\nPulses: {}\nRight leg:\nPulses: {}".format
    normal, abnormal = "Strong and regular down to the foot.", "Absent from the knee to the foot."
    assert format_last_note(
        format_legs(normal, abnormal), format_legs(abnormal, normal)
    ) == format_legs(abnormal, normal)


def test_the_last_item_of_a_list_keeps_its_heading():
    format_lists = "These procedures were done at the visit:\n- {}\n{}:\n- aspirin".format
    drugs = "The patient was prescribed the following medications"
    assert format_last_note(
        format_lists("biopsy", drugs), format_lists("suture", drugs)
    ).splitlines() == [
        "These procedures were done at the visit:",
        "- suture",
    ]


@given(st.text("aB1 .:#-\n", max_size=60))
def test_a_first_note_loses_no_character(text):
    assert list(deduplicate_sentences([text])) == [text]


def test_notes_are_compacted_unless_verbatim_is_set():
    text = (
        "III IIIIIlI I II11111 IIIIIIIIIIII INVASIVE CARCINOMA, grade III; ALL in remission, and\n"
        "no fever\ncough\nScores 1 1 1 1 1 1 1 1 1 1 1 1"
    )
    charts = make_cohort(notes=make_daily_table([(1, text)], ["text"]))
    assert format_notes(charts, verbatim=True)[0] == text
    assert format_notes(charts)[0] == (
        "invasive carcinoma, grade III; ALL in remission, and no fever\ncough\n"
        "Scores 1 1 1 1 1 1 1 1 1 1 1 1"
    )


@given(
    st.lists(
        st.lists(
            st.sampled_from(
                [COPIED_SENTENCE, "No fever.", "Creatinine rose to 2.4 mg/dL after contrast."]
            ),
            min_size=1,
        ),
        min_size=1,
        max_size=4,
    )
)
def test_every_distinct_sentence_reaches_the_text(chart):
    notes = make_daily_table(
        [(day + 1, " ".join(note)) for day, note in enumerate(chart)], ["text"]
    )
    text = format_notes(make_cohort(notes=notes))[0]
    assert all(sentence in text for note in chart for sentence in note)


def test_each_test_is_one_line_with_abnormal_tests_first():
    results = [
        (1, "Sodium", "139", "mmol/L", 135, 145),
        (1, "Creatinine", "1.0", "mg/dL", 0.6, 1.2),
        (3, "Creatinine", "2.4", "mg/dL", 0.6, 1.2),
        (1, "Potassium", "3.0", "mmol/L", 3.5, 5.0),
        (3, "Potassium", "4.1", "mmol/L", 3.5, 5.0),
        (1, "Culture", "positive", None, None, None),
        (3, "Culture", "negative", None, None, None),
        (3, "Troponin", "<0.01", "ng/mL", None, None),
    ]
    labs = make_daily_table(results, ["name", "value", "unit", "low", "high"])
    codes = make_daily_table(
        [(1, "I50", "Heart failure"), (2, "N17", None)], ["code", "description"]
    )
    texts = format_structured_data(
        make_cohort(features=["age", "blood_group"], measurements=labs, codes=codes)
    )
    assert texts[0].splitlines() == [
        "age: 71; blood group: a",
        "Abnormal:",
        "Creatinine 2.4 mg/dL high (5 d earlier, range 1 - 2.4, rising)",
        "Potassium 4.1 mmol/L (5 d earlier, range 3 - 4.1, rising, earlier low)",
        "Results:",
        "Culture negative (5 d earlier, earlier positive)",
        "Troponin <0.01 ng/mL",
        "Normal:",
        "Sodium 139",
        "Codes:",
        "Heart failure; N17",
    ]
    assert texts[1] == "blood group: o"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2], "Lactate 2"),
        ([1, 2], "Lactate 2 (range 1 - 2, rising)"),
        ([1, 2, 4], "Lactate 4 (range 1 - 4, rising, n=3)"),
        ([1, 6, 5, 2], "Lactate 2 (range 1 - 6, rising -> falling, n=4)"),
        ([4, 2, 2], "Lactate 2 (range 2 - 4, falling, n=3)"),
        ([2, 2, 2], "Lactate 2 (n=3)"),
    ],
)
def test_a_series_states_its_trend_and_its_count(values, expected):
    labs = pl.DataFrame({"id": "a", "name": "Lactate", "value": values}).with_row_index("hour")
    measurements = {"frame": labs, "time": {"column": "hour", "unit": "h"}}
    cohort = cf.Cohort(ENCOUNTERS, id="id", time="24h", measurements=measurements)
    assert format_structured_data(cohort)[0] == f"Results:\n{expected}"

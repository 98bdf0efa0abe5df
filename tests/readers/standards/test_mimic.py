"""MIMIC-IV results that are recorded only in `comments`."""

from chartfuse import Cohort
from tests.readers.layouts import HOUR, make_hospital, write_mimic, write_table

HOSPITAL = make_hospital(1)
STAY = HOSPITAL.stays[0]


def read_results(directory, table, columns, rows):
    keys = write_mimic(HOSPITAL, directory)
    times = [STAY.start + index * HOUR for index in range(len(rows))]
    write_table(
        keys["path"] / f"hosp/{table}.csv.gz",
        f"subject_id charttime storetime {columns}",
        [(STAY.patient, time, time, *row) for time, row in zip(times, rows, strict=True)],
    )
    return Cohort(**keys, time="end", tables=[table]).measurements.select("value", "text").rows()


def test_a_lab_result_is_the_first_sentence_of_its_comment(tmp_path):
    rows = [
        (1, None, None, "<0.01.  cTropnT > 0.10 ng/mL suggests Acute MI."),
        (1, "___", 0.3, "cTropnT > 0.10 ng/mL suggests Acute MI."),
        (1, "___", None, "GREATER THAN 500*."),
        (1, None, None, "NEG."),
        (1, None, None, "Using this patient's age, .  Estimated GFR = 68 if non African-American."),
        (1, None, None, "HOLD.  DISCARD GREATER THAN 8 HOURS OLD."),
        (1, None, None, "UNABLE TO REPORT."),
        (1, None, None, "___"),
    ]
    results = read_results(tmp_path, "labevents", "itemid value valuenum comments", rows)
    assert results == [(0.01, "<0.01"), (0.3, None), (500, ">500"), (None, "NEG"), (68, None)]


def test_a_gram_stain_is_its_comment_and_never_a_negative_culture(tmp_path):
    rows = [
        ("GRAM STAIN", None, "GRAM POSITIVE COCCI.      IN CLUSTERS.  "),
        ("GRAM STAIN", None, "___"),
        ("URINE CULTURE", "ESCHERICHIA COLI", "___"),
        ("URINE CULTURE", None, None),
        ("URINE CULTURE", None, "TEST CANCELLED, PATIENT CREDITED.  "),
        ("URINE CULTURE", "CANCELLED", None),
    ]
    columns = "test_name org_name comments spec_type_desc ab_name interpretation"
    results = read_results(
        tmp_path, "microbiologyevents", columns, [(*row, "URINE", None, None) for row in rows]
    )
    assert [text for _, text in results] == [
        "GRAM POSITIVE COCCI. IN CLUSTERS",
        "ESCHERICHIA COLI",
        "no organism reported",
    ]

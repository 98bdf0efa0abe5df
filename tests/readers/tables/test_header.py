"""The header is found below titles, and a data row is never taken for it."""

import pytest

from chartfuse import InputError
from chartfuse.readers.tables import open_file

COLUMNS = ["mrn", "name", "age", "disposition"]
ROWS = [
    ["90001", "Ann Lee", "71", "HOME"],
    ["90002", "Bob Roe", "64", "ADMITTED"],
    ["90003", "Cy Poe", "55", "HOME"],
]


def read_columns(directory, rows, expected, separator=","):
    path = directory / "stays.csv"
    path.write_text("".join(separator.join(row) + "\n" for row in rows))
    return open_file(path, expected).columns


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        ROWS[1:],
        [["Ab", row[1], "old", row[3]] for row in ROWS],
        [["Ab", "Bob Roe", "", "ADMITTED"], *ROWS[:1]],
        [ROWS[0], ["90002", '"Seen and\nADMITTED\ntoday"', "64", "HOME"]],
    ],
    ids=["second row", "first row", "no numbers", "empty number", "line of a note"],
)
def test_a_cell_equal_to_the_expected_name_is_no_header(tmp_path, rows, separator):
    assert read_columns(tmp_path, [COLUMNS, *rows], ["admitted"], separator) == COLUMNS


@pytest.mark.parametrize("expected", [["disposition"], ["absent"], []])
def test_export_details_are_skipped(tmp_path, expected):
    rows = [["Ward report"], ["Exported:", "2024-01-31"], ["Rows:", "3"], [], COLUMNS, *ROWS]
    assert read_columns(tmp_path, rows, expected) == COLUMNS


def test_names_are_found_below_a_full_row_of_descriptions(tmp_path):
    rows = [["Record", "Full name", "Years", "Outcome"], COLUMNS, *ROWS]
    assert read_columns(tmp_path, rows, ["disposition"]) == COLUMNS


def test_years_can_be_column_names(tmp_path):
    rows = [["mrn", "2023", "2024"], ["90001", "4", "5"], ["90002", "6", "7"]]
    assert read_columns(tmp_path, rows, []) == rows[0]


@pytest.mark.parametrize("rows", [ROWS, ROWS[1:]])
def test_a_missing_header_is_reported_without_quoting_cells(tmp_path, rows):
    with pytest.raises(InputError, match="has no header") as raised:
        read_columns(tmp_path, rows, ["admitted"])
    assert "9000" not in str(raised.value).replace(str(tmp_path), "")

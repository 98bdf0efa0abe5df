import polars as pl

from chartfuse.report.spreadsheet import format_csv


def test_formulas_are_escaped_and_numbers_are_not():
    frame = pl.DataFrame({"=head": ["=1+1", " @x", "-2+cmd", "-3e-7", "plain"], "n": [-1.5] * 5})
    cells = [line.split(",") for line in format_csv(frame).splitlines()]
    assert [first for first, _ in cells] == ["'=head", "'=1+1", "' @x", "'-2+cmd", "-3e-7", "plain"]
    assert cells[1][1] == "-1.5"

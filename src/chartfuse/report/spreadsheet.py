"""CSV that a spreadsheet can open without evaluating any cell as a formula."""

import polars as pl

_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
_NUMBER = r"^[+\-]\d+(\.\d+)?(e[+\-]?\d+)?$"


def format_csv(frame: pl.DataFrame, *, header: bool = True) -> str:
    """Return `frame` as CSV, with column names if `header`. Formulas get a leading apostrophe."""
    parts = [pl.DataFrame([frame.columns], orient="row"), frame] if header else [frame]
    return "".join(_escape_formulas(part).write_csv(include_header=False) for part in parts)


def _escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return frame.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())

"""Excel workbooks."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from chartfuse.cohort.column_names import normalize_column_name
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers import limits
from chartfuse.readers.files import File, check_expansion, open_bytes
from chartfuse.readers.tables.header import HEADER_SEARCH_ROWS, find_header
from chartfuse.readers.tables.table import Table, build_column_names
from chartfuse.runtime.errors import InputError, suggest_name

_MIDNIGHT = " 00:00:00"


def open_workbook(file: File, sheet: str | None, expected: Sequence[str]) -> Table:
    """Open the worksheet `sheet` of `file`; by default, the first with an `expected` column."""
    import fastexcel

    with open_bytes(file) as stream:
        content = stream.read()
        _check_size(content, file)
    try:
        book = fastexcel.read_excel(content)
        if sheet is not None and sheet not in book.sheet_names:
            raise InputError(
                f"{file} has no sheet {sheet!r}. {suggest_name(sheet, book.sheet_names)}"
            )
        title, cells = _select_sheet(book, [sheet] if sheet else book.sheet_names, expected)
    except fastexcel.FastExcelError as error:
        raise InputError(
            f"{file} cannot be read as a workbook ({str(error).splitlines()[0]}). "
            "Remove any password and save it again as .xlsx."
        ) from None
    name = f"{file} (sheet {title!r})" if len(book.sheet_names) > 1 else str(file)
    header_index = find_header(cells.head(HEADER_SEARCH_ROWS).rows(), expected, name)
    body = pl.DataFrame([_strip_midnights(column) for column in cells.slice(header_index + 1)])
    body.columns = build_column_names(cells.row(header_index), name)

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        yield body[columns].with_row_index(LINE_COLUMN, header_index + 2)

    return Table(name, body.columns, read_columns, typed=True)


def _select_sheet(
    book: Any, titles: list[str], expected: Sequence[str]
) -> tuple[str, pl.DataFrame]:
    """Return the first visible sheet that has an `expected` column, or else the first sheet."""
    expected_names = set(map(normalize_column_name, expected))
    fallback: list[tuple[str, pl.DataFrame]] = []
    for title in titles:
        loaded = book.load_sheet(title, header_row=None, skip_rows=0, dtypes="string")
        cells = loaded.to_polars()
        first_cells = {
            normalize_column_name(cell)
            for row in cells.head(HEADER_SEARCH_ROWS).rows()
            for cell in row
            if cell
        }
        if loaded.visible == "visible" and (first_cells & expected_names or not expected_names):
            return title, cells
        fallback = fallback or [(title, cells)]
    return fallback[0]


def _strip_midnights(cells: pl.Series) -> pl.Series:
    """Strip the time from `cells` if it is always midnight, which is how dates are stored."""
    timed = cells.filter(cells.str.contains(r"^\d{4}-\d\d-\d\d \d\d:"))
    return cells.str.strip_suffix(_MIDNIGHT) if timed.str.ends_with(_MIDNIGHT).all() else cells


def _check_size(content: bytes, file: File) -> None:
    """Limit the area of each sheet, because the reader allocates its whole bounding rectangle."""
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_expansion(file, len(content), sum(part.file_size for part in archive.infolist()))
        for part in archive.namelist():
            if (
                part.lower().endswith(".xml")
                and _compute_area(archive.read(part)) > limits.MAX_SHEET_CELLS
            ):
                raise InputError(
                    f"{file} has a sheet that spans over {limits.MAX_SHEET_CELLS:,} cells, which "
                    "is the limit. Delete the cells outside the table, or save it as CSV."
                )


def _compute_area(xml: bytes) -> int:
    cell_pattern = r"""<(?:\w+:)?c\s[^>]*\br=["'][A-Z]{1,3}\d{1,9}["'](?:[^>]*[^/>])?>"""
    tags = pl.Series([xml.decode("latin-1")]).str.extract_all(cell_pattern).explode().drop_nulls()
    if tags.is_empty():
        return 0
    addresses = tags.str.extract_groups(r"""\br=["']([A-Z]+)(\d+)""").struct.unnest()
    letters = max(addresses["1"].unique(), key=lambda text: (len(text), text))
    width = sum(26**power * (ord(letter) - 64) for power, letter in enumerate(letters[::-1]))
    return width * int(addresses["2"].cast(pl.Int64).sort()[-1])

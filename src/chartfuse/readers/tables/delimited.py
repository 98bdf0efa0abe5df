"""CSV and TSV files: their encoding, separator, header and rows.

Polars reads the blocks that conform to RFC 4180. It pads short rows and misparses unbalanced
quotes, so other blocks are read by the `csv` module, which can report the row number.
"""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO

import polars as pl

from chartfuse.cohort.column_names import normalize_column_name
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.numbers import infer_decimal_mark
from chartfuse.readers import limits
from chartfuse.readers.files import File, open_bytes, open_text, read_line
from chartfuse.readers.tables.header import HEADER_SEARCH_ROWS, find_header
from chartfuse.readers.tables.table import Table, build_cell_size_error, build_column_names
from chartfuse.runtime.errors import InputError

_SEPARATORS = "\t;|,"
_SAMPLE_CHARACTERS = 100_000
_SAMPLE_BYTES = 32_000_000
_SAMPLE_LINES = 1000
_NON_ASCII_WORD = re.compile(rb"(?<![\w\x80-\xff])\w*+[\x80-\xff][\w\x80-\xff]*")
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "cp874", "cp932", "gb18030", "cp949", "cp950", "koi8-r"),
    *(f"cp{code_page}" for code_page in range(1250, 1258)),
)
_DEFAULT_ENCODING = "cp1252"
_MIN_CONFIDENCE = 0.03
"""Symbols and isolated accents, as in "10³/µL", score below this in every code page."""
BLOCK_CHARACTERS = 1 << 23
_MAX_REGULAR_COLUMNS = 200
_NO_DATA = re.compile(r"(?i)[-=+`\x1a]*|\(?\d+ rows?(?:\(s\))?(?: affected| selected)?[).]?")
"""An empty row, a horizontal rule, or the row count that a database client prints."""
_TOTAL_LABEL = re.compile(r"(?i)(?:grand )?totals?:?")


def open_delimited(file: File, encoding: str | None, expected: Sequence[str]) -> Table:
    """Open `file`. `encoding` is detected if None, and the `expected` names identify the header."""
    encoding = encoding or _detect_encoding(file)
    with open_text(file, encoding) as stream:
        lines = [read_line(stream, file).lstrip("\ufeff") for _ in range(HEADER_SEARCH_ROWS)]
    line_indices, rows = _split_rows(lines, expected)
    header_index = line_indices[find_header(rows, expected, str(file))]
    separator = _detect_separator(lines[header_index])
    header = csv.reader(lines[header_index:], delimiter=separator, skipinitialspace=True)
    try:
        cells = next(header)
    except csv.Error as error:
        raise InputError(f"{file}: the header cannot be read ({error}).") from None
    while len(cells) > 1 and not cells[-1].strip():
        cells.pop()
    layout = _FileLayout(file, separator, build_column_names(cells, str(file)))

    def read_columns(columns: list[str]) -> Iterator[pl.DataFrame]:
        with open_text(file, encoding) as stream:
            for _ in range(header_index + header.line_num):
                stream.readline()
            yield from _read_records(stream, layout, columns, first_row=header_index + 2)

    return Table(
        str(file),
        layout.columns,
        read_columns,
        _detect_decimal_mark(lines[header_index + 1 :], separator),
    )


def _split_rows(lines: list[str], expected: Sequence[str]) -> tuple[list[int], list[list[str]]]:
    """Return each row's index in `lines` and its cells, by the likeliest separator."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_BYTES))
    names, candidates = set(map(normalize_column_name, expected)), []
    for separator in _SEPARATORS:
        truncated = (line[:_SAMPLE_CHARACTERS] for line in lines)
        reader = csv.reader(truncated, delimiter=separator, skipinitialspace=True)
        indices, rows = [0], []
        for row in reader:
            rows.append(row)
            indices.append(reader.line_num)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        has_name = any(
            normalize_column_name(cell) in names for row in rows for cell in row if len(cell) < 200
        )
        regularity = max(((count, width) for width, count in widths.items()), default=(0, 0))
        candidates.append(((has_name, regularity), indices, rows))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _detect_separator(header: str) -> str:
    """Detect the separator from `header` alone: commas and quotes in notes mislead the sniffer."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(re.sub(r'"[^"]*"', "x", header[:10_000]), _SEPARATORS).delimiter
    except csv.Error:
        return ","  # one column


def _detect_decimal_mark(lines: list[str], separator: str) -> str | None:
    cells = chain.from_iterable(line[:10_000].split(separator) for line in lines)
    stripped = pl.Series([cell.strip('" \n') for cell in cells], dtype=pl.String)
    return infer_decimal_mark(stripped, separator)


def _detect_encoding(file: File) -> str:
    """Return the name of the Python codec for `file`: Unicode, KOI8-R or a Windows code page."""
    import chardet

    with open_bytes(file) as stream:
        sample = stream.read(_SAMPLE_BYTES) + stream.readline(_SAMPLE_BYTES)
    # A table is mostly digits and ASCII codes, which would outweigh the language of its text.
    lines = islice((line for line in sample.splitlines() if not line.isascii()), _SAMPLE_LINES)
    words = dict.fromkeys(_NON_ASCII_WORD.findall(b"\n".join(lines)))
    result = chardet.detect(b" ".join(words), include_encodings=_ENCODINGS, compat_names=False)
    is_confident = not words or result["confidence"] >= _MIN_CONFIDENCE
    return (is_confident and result["encoding"]) or _DEFAULT_ENCODING


@dataclass(frozen=True)
class _FileLayout:
    file: File
    separator: str
    columns: list[str]


def _read_records(
    stream: IO[str], layout: _FileLayout, columns: list[str], first_row: int
) -> Iterator[pl.DataFrame]:
    """Yield batches of `columns`. Rows are numbered from `first_row`, as in a spreadsheet."""
    row, indices = first_row, [layout.columns.index(name) for name in columns]
    while block := _read_block(stream, layout.file):
        if _is_regular(block, layout):
            batch = pl.read_csv(
                block.encode(),
                has_header=False,
                separator=layout.separator,
                infer_schema=False,
                columns=sorted(indices),
                raise_if_empty=False,
            )
            batch.columns = [layout.columns[index] for index in sorted(indices)]
        else:
            records = list(_parse_irregular_block(block, stream, layout, row))
            cells = [[record[index] or None for record in records] for index in indices]
            batch = pl.DataFrame(cells, dict.fromkeys(columns, pl.String), orient="col")
        yield batch.with_row_index(LINE_COLUMN, row)
        row += len(batch)


def _read_block(stream: IO[str], file: File) -> str:
    """Read complete lines, ending outside a quoted cell unless a quote is unbalanced."""
    parts = [stream.read(BLOCK_CHARACTERS), read_line(stream, file)]
    quote_count, remaining = sum(part.count('"') for part in parts), BLOCK_CHARACTERS // 8
    while quote_count % 2 and remaining > 0 and (line := read_line(stream, file)):
        parts.append(line)
        quote_count, remaining = quote_count + line.count('"'), remaining - len(line)
    block = "".join(parts)
    return block if block.endswith("\n") or not block else block + "\n"


def _is_regular(block: str, layout: _FileLayout) -> bool:
    if not 1 < len(layout.columns) <= _MAX_REGULAR_COLUMNS:
        return False
    separator = re.escape(layout.separator).replace("\\\t", r"\t")
    cell = f'(?:(?:"[^"]*")+|[^"{separator}\\n]*)'
    pattern = rf"\A(?:{cell}(?:{separator}{cell}){{{len(layout.columns) - 1}}}\n)*\z"
    return bool(pl.Series([block]).str.contains(pattern)[0])


def _parse_irregular_block(
    block: str, stream: IO[str], layout: _FileLayout, row: int
) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_CELL_BYTES))
    pending = deque(line + "\n" for line in block.split("\n")[:-1])
    consumed: list[str] = []

    def read_next_line() -> str:
        consumed.append(pending.popleft() if pending else read_line(stream, layout.file))
        return consumed[-1]

    def create_reader() -> Iterator[list[str]]:
        lines = iter(read_next_line, "")
        return csv.reader(lines, delimiter=layout.separator, skipinitialspace=True, strict=True)

    reader = create_reader()
    while pending:
        consumed.clear()
        try:
            record = next(reader)
        except csv.Error as error:
            record = _split_unquoted(consumed, error, layout, row)
            pending.extendleft(reversed([line for line in consumed[1:] if line]))
            reader = create_reader()
        yield _match_header_width(record, layout, row)
        row += 1


def _split_unquoted(
    consumed: list[str], error: csv.Error, layout: _FileLayout, row: int
) -> list[str]:
    """Split the first of `consumed` without interpreting quotes, if each cell's are balanced.

    Databases export text such as `"dizzy" since Monday` without quoting it.
    """
    if "field limit" in str(error):
        raise build_cell_size_error(f"{layout.file}, row {row},")
    cells = consumed[0].removesuffix("\n").split(layout.separator)
    if len(cells) != len(layout.columns) or any(cell.count('"') % 2 for cell in cells):
        raise InputError(
            f"{layout.file}, row {row}: a quotation mark opens a cell and is not closed where the "
            'cell ends. The file may be truncated. Inside a quoted cell, write " as "".'
        )
    return cells


def _match_header_width(record: list[str], layout: _FileLayout, row: int) -> list[str]:
    """Return `record` padded or trimmed to the header's width, if that loses no data."""
    width = len(layout.columns)
    if len(record) == width:
        return record
    if _NO_DATA.fullmatch("".join(record).strip()):
        return [""] * width
    if len(record) < width and _TOTAL_LABEL.fullmatch(record[0].strip()):
        return [*record, *[""] * (width - len(record))]
    if len(record) > width and not "".join(record[width:]).strip():
        return record[:width]
    raise InputError(
        f"{layout.file}, row {row}: {len(record)} cell(s), where the header has {width}. "
        f"Put quotation marks around cells that contain {layout.separator!r} or a line break, and "
        "remove any footer. The file may also be truncated."
    )

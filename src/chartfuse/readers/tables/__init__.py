"""Opening a file, frame or query as a `Table`, which is read in batches.

To add a file format, write a module here and register its suffixes in `_OPENERS`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from chartfuse.readers.files import File, get_suffix, list_files
from chartfuse.readers.settings import DataSettings, TableSettings
from chartfuse.readers.tables.delimited import open_delimited
from chartfuse.readers.tables.frames import open_frame, open_parquet
from chartfuse.readers.tables.json_lines import open_json_lines
from chartfuse.readers.tables.sql import open_query
from chartfuse.readers.tables.table import Table
from chartfuse.readers.tables.workbook import open_workbook
from chartfuse.runtime.errors import InputError, suggest_name

__all__ = ["Table", "is_table", "open_file", "open_table"]

_OPENERS: dict[str, Callable[[File, TableSettings, Sequence[str]], Table]] = {
    ".csv .tsv .tab .psv": lambda file, settings, names: open_delimited(
        file, settings.encoding, names
    ),
    ".xlsx .xlsm .xls": lambda file, settings, names: open_workbook(file, settings.sheet, names),
    ".parquet .pq": lambda file, *_: open_parquet(file),
    ".jsonl .ndjson": lambda file, *_: open_json_lines(file),
}
_OPENER_BY_SUFFIX = {
    name: opener for suffixes, opener in _OPENERS.items() for name in suffixes.split()
}
_GENERIC_SUFFIXES = (".txt", ".dat", "")


def is_table(file: File) -> bool:
    """Return whether the suffix of `file` is that of a supported table format."""
    return get_suffix(file) in _OPENER_BY_SUFFIX


def open_table(
    table: TableSettings,
    key: str,
    data: DataSettings,
    study_directory: Path,
    expected: Sequence[str],
) -> Table:
    """Open `table`, the value of the study key `key`.

    `data` supplies the database of a query, and paths are relative to `study_directory`. The
    `expected` column names distinguish the header from title rows.
    """
    if table.frame is not None:
        return open_frame(table.frame, f"the {key.removeprefix('data.')} frame")
    if table.query is not None:
        return open_query(table.query, key, data)
    if table.path is None:
        raise InputError(f'{key} names no table. Add path = "..." or query = "...".')
    path = study_directory / Path(table.path).expanduser()
    if not path.exists():
        siblings = [file.name for file in path.parent.glob("*") if is_table(file)]
        raise InputError(
            f"{path} does not exist ({key}). Paths are relative to the study file. "
            + (suggest_name(path.name, siblings) if siblings else "")
        )
    files = [path] if path.suffix.lower() != ".zip" and path.is_file() else list_files(path)
    shards = [file for file in files if file == path or is_table(file)]
    if not shards:
        raise InputError(f"{path} contains no table ({key}).")
    return Table.concatenate([open_file(file, expected, table) for file in shards], str(path))


def open_file(
    file: File, expected: Sequence[str] = (), settings: TableSettings | None = None
) -> Table:
    """Open the table in `file`, with the sheet and encoding in `settings`.

    The `expected` column names distinguish the header from title rows.
    """
    file_type = ".csv" if get_suffix(file) in _GENERIC_SUFFIXES else get_suffix(file)
    if file_type not in _OPENER_BY_SUFFIX:
        raise InputError(
            f"{file}: {file_type} files are not read as tables. Save it as CSV, TSV, "
            "Excel (.xlsx), Parquet or JSON Lines."
        )
    return _OPENER_BY_SUFFIX[file_type](file, settings or TableSettings(), expected)

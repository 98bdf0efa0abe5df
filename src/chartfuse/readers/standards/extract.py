"""The directory or zip archive of named tables in which MIMIC-IV, OMOP or MEDS is published."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import polars as pl

from chartfuse.cohort.flow import FlowReason, FlowStep
from chartfuse.parsing.conventions import LINE_COLUMN, locate_cell_errors
from chartfuse.parsing.identifiers import IdentifierIndex, read_identifiers
from chartfuse.parsing.text import cast_to_text
from chartfuse.parsing.times import convert_midnights_to_dates, read_times
from chartfuse.readers.files import File, get_directory_name, get_stem, list_files
from chartfuse.readers.settings import DataSettings, TableSettings
from chartfuse.readers.tables import Table, is_table, open_file
from chartfuse.runtime.errors import InputError, suggest_name

CODING_DELAY = timedelta(days=1)
"""Diagnoses are coded after the stay, whatever date they are recorded with."""
_UTF_8 = TableSettings(encoding="utf-8")


@dataclass(frozen=True)
class EventMapping:
    """How one table of a standard source is converted to rows of one modality."""

    modality: str
    table: str
    columns: str
    """The columns to read, separated by spaces. A name that ends in "?" is optional."""
    convert: Callable[[pl.DataFrame], pl.DataFrame]
    """Converts a batch to `patient`, LINE_COLUMN and the columns of `modality`."""


@dataclass
class StandardExtract:
    """The tables of the standard source at `path`, read with the settings `data`.

    Cells are read as text, except in columns whose names end in "time" or "date". A `columns`
    argument has the format of `EventMapping.columns`.
    """

    path: Path
    data: DataSettings
    patient_column: str
    """The column that identifies the patient in every table."""
    flow: list[FlowStep] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.files: dict[str, list[File]] = {}
        for file in filter(is_table, list_files(self.path, depth=3)):
            self.files.setdefault(get_stem(file), []).append(file)
            if get_directory_name(file) != get_stem(file):  # a directory of shards is one table
                self.files.setdefault(f"{get_directory_name(file)}/", []).append(file)

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists, as a file or as a directory of shards."""
        return name in self.files or f"{name}/" in self.files

    def open_table(self, name: str, expected: Sequence[str] = ()) -> Table:
        """Open the table `name`. The `expected` column names identify its header."""
        if not self.has_table(name):
            raise InputError(
                f"{self.path} has no table {name!r}, which {self.data.format} needs. "
                "Check data.path and data.format."
            )
        # A table may be present both compressed and uncompressed.
        files = self.files.get(name, [])[:1] or self.files[f"{name}/"]
        settings = _UTF_8 if self.data.format == "mimic-iv" else None
        return Table.concatenate([open_file(file, expected, settings) for file in files], name)

    def read_table(self, name: str, columns: str) -> pl.DataFrame:
        """Return all rows of the table `name`, with LINE_COLUMN and `columns`."""
        return pl.concat(self.read_batches(name, columns))

    def read_optional_table(self, name: str, columns: str) -> pl.DataFrame:
        """Return `columns` of the table `name`, without rows if the table is absent."""
        if self.has_table(name):
            return self.read_table(name, columns).drop(LINE_COLUMN)
        return self._parse_columns(_build_empty_frame(columns), name).drop(LINE_COLUMN)

    def read_batches(
        self, name: str, columns: str, patients: IdentifierIndex | None = None, modality: str = ""
    ) -> Iterator[pl.DataFrame]:
        """Yield batches of the table `name`, with LINE_COLUMN and `columns`.

        With `patients`, the rows of other patients are dropped and counted in `flow` under
        `modality`.
        """
        empty_frame = _build_empty_frame(columns)
        table = self.open_table(name, empty_frame.columns)
        for column in columns.split():
            if not column.endswith("?"):
                table.require(column, f"format {self.data.format}")
        source_columns = {
            target: table.find(target) for target in empty_frame.drop(LINE_COLUMN).columns
        }
        for batch in table.read_batches([column for column in source_columns.values() if column]):
            aliases = [
                (pl.col(source) if source else pl.lit(None)).alias(target)
                for target, source in source_columns.items()
            ]
            batch = batch.select(*aliases, LINE_COLUMN)
            if patients is not None:
                batch = self._filter_patients(batch, patients, table.name, modality)
            yield self._parse_columns(batch, table.name)

    def bind_mappings(
        self, mappings: Sequence[EventMapping]
    ) -> Callable[[str, pl.Series], Iterator[Table]]:
        """Return a `Source.open_events` function for the `mappings` that `data.tables` selects."""
        selected = select_tables(self.data, [mapping.table for mapping in mappings])

        def open_events(modality: str, patients: pl.Series) -> Iterator[Table]:
            for mapping in mappings:
                if (
                    mapping.modality == modality
                    and mapping.table in selected
                    and self.has_table(mapping.table)
                ):
                    yield self._open_event_table(mapping, patients)

        return open_events

    def _open_event_table(self, mapping: EventMapping, patients: pl.Series) -> Table:
        columns = f"{self.patient_column} {mapping.columns}"

        def convert_batch(batch: pl.DataFrame) -> pl.DataFrame:
            return mapping.convert(batch.rename({self.patient_column: "patient"}))

        def read_columns(_: list[str]) -> Iterator[pl.DataFrame]:
            return map(
                convert_batch,
                self.read_batches(
                    mapping.table, columns, IdentifierIndex(patients), mapping.modality
                ),
            )

        output_columns = (
            convert_batch(self._parse_columns(_build_empty_frame(columns), mapping.table))
            .drop(LINE_COLUMN)
            .columns
        )
        return Table(f"{self.path} ({mapping.table})", output_columns, read_columns)

    def _filter_patients(
        self, batch: pl.DataFrame, patients: IdentifierIndex, source: str, modality: str
    ) -> pl.DataFrame:
        with locate_cell_errors(source, batch, self.patient_column):
            selected = batch.filter(patients.find_indices(batch[self.patient_column]).is_not_null())
        dropped_count = len(batch) - len(selected)
        self.flow += [
            FlowStep(modality, "rows read", dropped_count, "read"),
            FlowStep(modality, FlowReason.UNMATCHED_OWNER, dropped_count),
        ]
        return selected

    def _parse_columns(self, batch: pl.DataFrame, source: str) -> pl.DataFrame:
        columns = [batch[LINE_COLUMN]]
        for cells in batch.drop(LINE_COLUMN):
            with locate_cell_errors(source, batch, cells.name):
                if cells.name.endswith(("time", "date")):
                    is_omop = cells.name.endswith("_datetime")
                    times = _move_zoned_midnights(cells) if is_omop else cells
                    columns.append(
                        read_times(times, self.data.conventions).values.alias(cells.name)
                    )
                elif cells.name.endswith("id"):
                    distinct = cells.unique()
                    ids = read_identifiers(distinct)
                    is_unchanged = cells.dtype == pl.String and ids.equals(distinct)
                    columns.append(cells if is_unchanged else read_identifiers(cells))
                else:
                    text = cast_to_text(cells)
                    columns.append(text.set(text == "", None))
        return pl.DataFrame(columns)


def select_tables(data: DataSettings, supported: Iterable[str]) -> set[str]:
    """Return the tables that `data.tables` selects among `supported`; by default, all."""
    names = list(dict.fromkeys(supported))
    for name in data.tables:
        if name not in names:
            raise InputError(f"data.tables: {name!r} is not supported. {suggest_name(name, names)}")
    return set(data.tables or names)


def select_event_columns(batch: pl.DataFrame, **columns: pl.Expr | pl.Series | str) -> pl.DataFrame:
    """Return `patient`, LINE_COLUMN and the expressions `columns` of `batch`."""
    return batch.select("patient", LINE_COLUMN, **columns)


def coalesce_result(number_column: str, text: pl.Expr) -> pl.Expr:
    """Return the column `number_column`, or `text` if the number is null or only a bound."""
    is_censored = text.str.contains(r"(?i)^\s*(?:[<>≤≥]|(?:less|greater) than)")
    return pl.when(is_censored).then(text).otherwise(pl.coalesce(number_column, text))


def _move_zoned_midnights(cells: pl.Series) -> pl.Series:
    """Move local midnight to that day's end, before conversion to UTC makes it look exact."""
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        return convert_midnights_to_dates(cells.dt.cast_time_unit("us"))
    if cells.dtype == pl.String and (cells.str.len_bytes() > len("2020-01-01 00:00:00")).any():
        return cells.str.replace(r"([T ])00:00:00(?:\.0+)?( ?[Z+-])", "${1}23:59:59.999999${2}")
    return cells


def _build_empty_frame(columns: str) -> pl.DataFrame:
    names = [column.removesuffix("?") for column in columns.split()]
    return pl.DataFrame(schema=dict.fromkeys(names, pl.String) | {LINE_COLUMN: pl.UInt32})

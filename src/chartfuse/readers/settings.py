"""The settings of a study's [data] table. Their attribute docstrings are the user's reference."""

import codecs
import copy
import os
import zoneinfo
from collections.abc import Mapping
from datetime import date, timedelta
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from chartfuse.cohort.cohort import MODALITIES
from chartfuse.cohort.column_names import Names, find_column, wrap_in_tuple
from chartfuse.cohort.question import QuestionSettings
from chartfuse.cohort.table_schemas import EVENT_TABLES
from chartfuse.parsing.conventions import Conventions
from chartfuse.parsing.durations import DURATION_HINT, parse_duration, parse_unit
from chartfuse.readers.standards import FORMATS
from chartfuse.runtime.settings import Settings


def _coerce_table(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        return {"path": value}
    return {"frame": value} if hasattr(value, "lazy") or hasattr(value, "dtypes") else value


def _coerce_tables(value: Any) -> Any:
    if value is None or value is True:
        return None
    return () if value is False else wrap_in_tuple(value)


_PathString = Annotated[
    str, BeforeValidator(lambda path: str(path) if isinstance(path, os.PathLike) else path)
]


class TableSettings(Settings):
    """The location of a table."""

    path: _PathString | None = None
    """The path of a file, a zip archive, or a directory of shards, relative to the study file."""
    sheet: str | None = None
    """The worksheet of an Excel workbook.

    The default is the first sheet that has a column which the study names.
    """
    encoding: str | None = None
    """The encoding of a text file, such as "cp1250".

    By default, it is detected among UTF-8, UTF-16 and the Windows code pages.
    """
    query: str | None = None
    """A SQL query on `data.database`, which is read instead of `path`."""
    frame: Any = Field(default=None, exclude=True, repr=False)

    @property
    def has_source(self) -> bool:
        """Whether `path`, `query` or `frame` is set."""
        return any(source is not None for source in (self.path, self.query, self.frame))

    @field_validator("frame")
    @classmethod
    def _copy_frame(cls, frame: Any) -> Any:
        """A model may read the frame again later, so the caller's changes must not reach it."""
        return copy.copy(frame)

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError(f'{name!r} is not an encoding such as "cp1250"') from None


def _check_unit(unit: str) -> str:
    parse_unit(unit)
    return unit


_Unit = Annotated[str, AfterValidator(_check_unit)]
_CLOCK_WITH_UNIT = "clock is for a column of dates, and unit for a column of offsets. Remove one"


class OffsetColumn(Settings):
    """A column of offsets from the encounter's start."""

    column: str
    """The column of numbers, which can be negative."""
    unit: _Unit
    """The unit of the offsets: "s", "min", "h", "d", "w", "mo" or "y"."""


class TimeColumn(Settings):
    """A column of event times: dates with an optional column for the time of day, or offsets."""

    column: str
    """The column of times, dates or offsets."""
    clock: str | None = None
    """The column of times of day, if `column` has only dates."""
    unit: _Unit | None = None
    """The unit of `column`, such as "min", if it has offsets from the encounter's start."""

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        if self.clock and self.unit:
            raise ValueError(_CLOCK_WITH_UNIT)
        return self


def _parse_time_columns(value: Any) -> Any:
    entries = () if value is None else wrap_in_tuple(value)
    return [{"column": entry} if isinstance(entry, str) else entry for entry in entries]


TimeColumns = Annotated[tuple[TimeColumn, ...], BeforeValidator(_parse_time_columns)]


class EventSettings(TableSettings):
    """A table of notes, measurements, codes or images.

    A key that names a column defaults to the column with the key's own name.
    """

    id: str | None = None
    """The column of encounter identifiers. The default is the column that `data.id` names."""
    patient: str | None = None
    """The column of patient identifiers, for a table that has no encounter identifiers."""
    time: TimeColumns = ()
    """The time at which each row became known.

    Give a column, `{ column, clock }` for a date and its time of day, `{ column, unit }` for
    offsets from the encounter's start, or a list of those. With a list, the latest time counts, and
    a row in which the first is empty is undated.
    """
    wide: bool = False
    """Whether a table of measurements has a column for each test, instead of `name` and `value`."""
    columns: Names = ()
    """The tests of a wide table. The default is every column but the identifiers and the time."""
    kind: str | None = None
    """The column that gives the type of each note, code or image, such as "radiology"."""
    text: str | None = None
    """The column that contains the text of each note."""
    note_id: str | None = None
    """The column that identifies each note.

    Rows with the same value are joined into one note, and the value is the name of the note's BRAT
    file.
    """
    line: str | None = None
    """The column that orders the rows of a note which is split over several rows."""
    name: str | None = None
    """The column that names the test of each measurement."""
    value: str | None = None
    """The column that contains the result of each measurement, as a number or as text."""
    unit: str | None = None
    """The column that contains the unit of each measurement."""
    low: str | None = None
    """The column that contains the lower limit of each measurement's reference range."""
    high: str | None = None
    """The column that contains the upper limit of each measurement's reference range."""
    code: str | None = None
    """The column that contains each code, such as a diagnosis, procedure or drug."""
    description: str | None = None
    """The column that describes each code in words."""
    image: str | None = None
    """The column that contains the path of each image. The default is "path"."""
    report: str | None = None
    """The column that contains each image's report, which the agents read instead of the image."""
    known: bool = False
    """Whether rows without a time were known at the prediction time. If not, they are dropped."""
    kinds: Names = ()
    """If set, only rows of these kinds are read. For measurements, these are names of tests."""
    exclude_kinds: Names = ()
    """Rows of these kinds are dropped. For measurements, these are names of tests."""
    where: str | None = None
    """A SQL condition on the table's columns. Rows that do not meet it are dropped."""

    @property
    def uses_offsets(self) -> bool:
        """Whether `time` names offsets instead of dates."""
        return any(entry.unit for entry in self.time)

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.uses_offsets and not all(entry.unit for entry in self.time):
            raise ValueError("time mixes offsets and dates. Give every column a unit, or none")
        if self.columns and not self.wide:
            raise ValueError("columns names the tests of a wide table: add wide = true")
        if self.wide and not self.has_source:
            raise ValueError("wide = true describes a table of your own: add path or query")
        for key in ("name", "value", "unit", "low", "high"):
            if self.wide and getattr(self, key):
                raise ValueError(f"a wide table has a column for each test: remove {key}")
        return self


class TimeSettings(Settings):
    """The prediction time of each encounter."""

    column: str | None = None
    """The column of the encounters table from which the prediction time is counted.

    Without it, `offset` counts from the encounter's start, and events are timed by offsets.
    """
    clock: str | None = None
    """The column of times of day, if `column` has only dates. An empty cell counts as 00:00."""
    unit: _Unit | None = None
    """The unit of `column`, such as "h", if it has offsets from the encounter's start."""
    offset: str = "0h"
    """The duration from the time in `column` to the prediction, such as "24h"."""
    every: str | None = None
    """The interval, such as "1h", at which the prediction is repeated after the first."""
    until: TimeColumn | None = None
    """With `every`, the column of times, or `{ column, unit }`, after which no prediction is made.

    No model reads it.
    """

    @property
    def interval(self) -> timedelta | None:
        """The parsed `every`."""
        return parse_duration(self.every) if self.every else None

    @property
    def uses_offsets(self) -> bool:
        """Whether the prediction time is an offset from the encounter's start, and not a date."""
        return self.column is None or self.unit is not None

    @property
    def duration(self) -> timedelta:
        """The parsed `offset`."""
        return parse_duration(self.offset) or timedelta()

    def describe_rule(self) -> str:
        """Return the rule as text for a message, such as "'admitted' + 24h"."""
        start = repr(self.column) if self.column else "the encounter's start"
        return f"{start} + {self.offset}" + (f", and then every {self.every}" if self.every else "")

    @model_validator(mode="before")
    @classmethod
    def _accept_duration(cls, values: Any) -> Any:
        """Read `time = "48h"`, which arrives as a column, also after an override of one key."""
        if not isinstance(values, Mapping):
            return values
        if isinstance(values.get("until"), str):
            values = {**values, "until": {"column": values["until"]}}
        if parse_duration(str(values.get("column"))) is None:
            return values
        return {"offset": values["column"], **values, "column": None}

    @model_validator(mode="after")
    def _check_column(self) -> Self:
        if self.clock and self.unit:
            raise ValueError(_CLOCK_WITH_UNIT)
        if bool(self.every) != bool(self.until):
            raise ValueError(
                'repeated predictions need both keys: every = "1h", until = "discharged"'
            )
        if self.until and self.until.clock:
            raise ValueError("until takes no clock: join the columns under [data.derive]")
        has_offset = self.every or "offset" in self.model_fields_set
        if not self.column and (self.clock or self.unit or not has_offset):
            raise ValueError('give a column, or only an offset from the start such as "48h"')
        return self

    @field_validator("offset")
    @classmethod
    def _check_offset(cls, offset: str) -> str:
        if parse_duration(offset) is None:
            raise ValueError(f"{offset!r} is not {DURATION_HINT}")
        return offset

    @field_validator("every")
    @classmethod
    def _check_interval(cls, every: str | None) -> str | None:
        if every is not None and (parse_duration(every) or timedelta()) <= timedelta():
            raise ValueError(f"{every!r} is not {DURATION_HINT}")
        return every


_Table = Annotated[TableSettings, BeforeValidator(_coerce_table)]
_EventTable = Annotated[EventSettings, BeforeValidator(_coerce_table)]
_EventTables = Annotated[tuple[_EventTable, ...] | None, BeforeValidator(_coerce_tables)]


class DataSettings(Settings):
    """Where a study's tables are, and how they are read."""

    encounters: _Table | None = None
    """The table of encounters, with one row for each prediction."""
    format: Literal[FORMATS] | None = None  # type: ignore[valid-type]
    """The format of the standard source at `path`, which is read instead of `encounters`."""
    path: _PathString | None = None
    """The directory or zip archive of a standard source."""
    tables: Names = ()
    """The event tables to read from a standard source. By default, all supported ones are read."""
    unit: Literal["admission", "icu-stay"] = "admission"
    """For MIMIC-IV, whether an encounter is a hospital admission or an ICU stay."""
    xrays: _PathString | None = None
    """For MIMIC-IV, the directory of MIMIC-CXR-JPG, if it is not inside `path`."""
    note_sections: Names = ()
    """For MIMIC-IV, the history sections of the discharge note to treat as known on admission."""
    result_delays: dict[str, str] = {}  # noqa: RUF012
    """For a standard source, the time from sampling to result, by a phrase in the test's name.

    An example is `{ culture = "3d" }`. These override the default delays.
    """
    id: str | None = None
    """The column that identifies each encounter. The default is the row number."""
    patient: str | None = None
    """The column that identifies the patient, whose encounters stay on one side of every split.

    By default, each row is a separate patient.
    """
    time: TimeSettings | None = None
    """The prediction time. No later event is read.

    Give a column or `{ column, offset }`. In a study without dates, give a duration from the
    encounter's start, such as "48h", or `{ column, unit }`. Add `every` and `until` to repeat it.
    """
    lookback: str | OffsetColumn | None = None
    """How far back the chart is read.

    Give a duration such as "30d", a column of start times, or `{ column, unit }` for offsets.
    """
    where: str | None = None
    """A SQL condition that an encounter must meet to be in the cohort."""
    derive: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Columns to add to the encounters table, as SQL expressions by column name."""
    extract: dict[str, QuestionSettings] = {}  # noqa: RUF012
    """Columns that a language model extracts from the notes, as questions by column name."""
    labels: _Table | None = None
    """A table of labels, whose columns are joined to the encounters by id or else by patient."""
    text: Names = ()
    """The columns of the encounters table that contain free text. Each is read as a note."""
    image: Names = ()
    """The columns of the encounters table that contain image paths."""
    features: Names = ()
    """The columns of the encounters table that models read as structured variables.

    Apart from `text` and `image`, models read no other column.
    """
    categories: Names = ()
    """The `features` that are categorical although their values are numbers."""
    notes: _EventTables = None
    """One or more tables of notes. Set it to `false` to skip those of a standard source."""
    measurements: _EventTables = None
    """One or more tables of lab results and vital signs.

    Set it to `false` to skip those of a standard source.
    """
    codes: _EventTables = None
    """One or more tables of diagnoses, procedures and drugs.

    Set it to `false` to skip those of a standard source.
    """
    images: _EventTables = None
    """One or more tables of image paths. Set it to `false` to skip those of a standard source."""
    extras: dict[str, _EventTable] = {}  # noqa: RUF012
    """Further tables of events, by modality, for the specialists that plug-ins provide."""
    entities: _PathString | None = None
    """The directory of BRAT annotations of the notes."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Set it if a number such as 1,234 is ambiguous."""
    day_first: bool | None = None
    """Whether 01/02/2024 means 1 February. Set it if no other date in the column shows the order.
    """
    time_zone: str | None = None
    """The time zone of the times that do not state one, such as "Europe/Paris"."""
    date_origin: date | None = None
    """The day from which serial dates count: 1899-12-30 in spreadsheets, or 1960-01-01 in SAS."""
    allow_empty: Names = ()
    """The model's variables whose column may be empty in every row of a table to score."""
    database: str | None = None
    """The SQLAlchemy URL of the database on which queries run, without the password."""
    password_env: str = "CHARTFUSE_SQL_PASSWORD"
    """The name of the environment variable that contains the database's password."""

    @property
    def conventions(self) -> Conventions:
        """The keys that say how ambiguous numbers and dates are parsed."""
        return Conventions(
            self.decimal, self.day_first, self.time_zone, date_origin=self.date_origin
        )

    @property
    def key_columns(self) -> dict[str, str]:
        """The column names of `id`, `patient` and `time`, for those that are set."""
        time = self.time.column if self.time else None
        columns = {"id": self.id, "patient": self.patient, "time": time}
        return {key: column for key, column in columns.items() if column}

    @property
    def time_columns(self) -> list[str]:
        """The columns of the encounters table that bound the charts in time."""
        time = self.time
        names = time and time.column, time and time.until and time.until.column
        return [name for name in (*names, self.lookback_column) if name]

    @property
    def lookback_column(self) -> str | None:
        """The column that `lookback` names. None if it is a duration or is not set."""
        if isinstance(self.lookback, OffsetColumn):
            return self.lookback.column
        return self.lookback if self.lookback and parse_duration(self.lookback) is None else None

    @property
    def uses_offsets(self) -> bool:
        """Whether the study's times are offsets from each encounter's start, and not dates."""
        if self.time:
            return self.time.uses_offsets
        return any(table.uses_offsets for _, table in self._list_event_tables())

    def _list_event_tables(self) -> list[tuple[str, EventSettings]]:
        built_in = [(name, table) for name in EVENT_TABLES for table in getattr(self, name) or ()]
        return [*built_in, *self.extras.items()]

    def without_events(self) -> Self:
        """Return these settings without tables of events, to read only the encounters."""
        tables = dict.fromkeys(EVENT_TABLES, ())
        return self.model_copy(update={**tables, "extras": {}, "entities": None})

    @field_validator("time", mode="before")
    @classmethod
    def _accept_column_name(cls, value: Any) -> Any:
        return (
            value if value is None or isinstance(value, Mapping | Settings) else {"column": value}
        )

    @field_validator("lookback", mode="before")
    @classmethod
    def _check_lookback(cls, value: Any) -> Any:
        if isinstance(value, Mapping):  # so that an error names one alternative of the union
            return OffsetColumn.model_validate(value)
        if isinstance(value, str) and (
            value[:1] == "-" or (value[:1].isdigit() and parse_duration(value) is None)
        ):
            raise ValueError(f"{value!r} is not {DURATION_HINT}")
        return value

    @field_validator("result_delays")
    @classmethod
    def _check_result_delays(cls, delays: dict[str, str]) -> dict[str, str]:
        for phrase, delay in delays.items():
            if delay.startswith("-") or parse_duration(delay) is None:
                raise ValueError(f"{phrase}: {delay!r} is not {DURATION_HINT}")
        return delays

    @field_validator("time_zone")
    @classmethod
    def _check_zone(cls, name: str | None) -> str | None:
        if name and name not in zoneinfo.available_timezones():
            raise ValueError(f'{name!r} is not a time zone such as "Europe/Paris"')
        return name

    @field_validator("database")
    @classmethod
    def _reject_password(cls, url: str | None) -> str | None:
        if url and (
            urlsplit(url).password or any(word in url.lower() for word in ("password", "pwd"))
        ):
            raise ValueError(
                "a study file is shared, so it must not contain a password. Remove it from the URL "
                "and put it in the environment variable CHARTFUSE_SQL_PASSWORD"
            )
        return url

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.format) != bool(self.path):
            raise ValueError('a standard source needs both keys: format = "omop", path = "cdm/"')
        if bool(self.format) == (self.encounters is not None):
            raise ValueError('give either encounters = "encounters.csv", or format and path')
        if self.format != "mimic-iv" and (
            self.xrays or self.note_sections or self.unit != "admission"
        ):
            raise ValueError('unit, xrays and note_sections are for format = "mimic-iv"')
        if self.result_delays and not self.format:
            raise ValueError("result_delays applies to a standard source: add format, or remove it")
        if self.lookback and not (self.time or self.format):
            raise ValueError("lookback counts back from the prediction time: add time")
        if self.format and self.time and self.time.uses_offsets:
            offset = self.time.offset
            raise ValueError(
                f'{self.format} has dates: write time = {{ column = "start", offset = "{offset}" }}'
            )
        for name, table in self._list_event_tables():
            if table.wide and name != "measurements":
                raise ValueError(f"{name}: wide = true applies only to measurements")
        if self.time and self.time.until and find_column(self.time.until.column, self.features):
            raise ValueError(
                f"{self.time.until.column!r} is time.until, which is not known at the time of a "
                "prediction. Take it out of features"
            )
        for name in sorted(set(self.categories).difference(self.features)):
            raise ValueError(f"categories names {name!r}, which is not in features")
        for name in sorted(self.extras.keys() & set(MODALITIES)):
            raise ValueError(f"extras.{name} has the name of a built-in modality")
        return self

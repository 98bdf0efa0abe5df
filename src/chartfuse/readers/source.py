"""The interface between a reader and the cohort builder."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.readers.settings import DataSettings, EventSettings, TimeSettings
from chartfuse.readers.tables import Table
from chartfuse.runtime.errors import InputError


@dataclass(frozen=True)
class Feed:
    """One table of events of `modality`, and the `settings` by which it is read."""

    modality: str
    table: Table
    settings: EventSettings
    image_directory: Path
    """The directory that image paths are relative to."""
    is_standard: bool = False
    """Whether a standard source supplies the table, so that its columns are fixed."""
    is_request: bool = False
    """Whether it is part of a request, so that every row belongs to the only encounter."""
    is_column: bool = False
    """Whether its rows represent the text or image columns, to which no filter applies."""

    @property
    def key(self) -> str:
        """The study key of the table, for error messages."""
        return f"data.{self.modality}"


@dataclass(frozen=True)
class Source:
    """An opened table of encounters, with tables of events that are opened on request."""

    encounters: Table
    open_events: Callable[[str, pl.Series], Iterator[Table]] = lambda modality, patients: iter(())
    """Given a modality and the cohort's patients, yields tables of events.

    Each has a `patient` column and the default column names.
    """
    defaults: dict[str, Any] = field(default_factory=dict)
    """Values for the [data] keys that the study does not set."""
    flow: list[FlowStep] = field(default_factory=list)
    """The counts of rows that the reader dropped. It grows while the tables are read."""
    undated_is_known: bool = False
    """Whether a row without a time is static, rather than of unknown date."""
    has_labels: bool = False
    """Whether the source has already read `data.labels`."""
    feeds: Sequence[Feed] = ()
    """Tables of events that are not in the study: those of a request."""
    raw_encounters: RawEncounterTable | None = None
    """The rows of `encounters`, if they need no cleaning: those of a request."""

    def apply_defaults(self, data: DataSettings) -> DataSettings:
        """Return `data` with the source's defaults.

        The default prediction time is the encounter's start, at which the least can leak.
        """
        if data.format is None:
            return data
        if data.patient not in (None, "patient", self.defaults["patient"]):
            raise InputError(
                f"data.patient: {data.format} has its own patient column. Remove the key."
            )
        defaults = {**self.defaults, "time": TimeSettings(column="start")}
        return data.model_copy(
            update={key: value for key, value in defaults.items() if not getattr(data, key)}
        )

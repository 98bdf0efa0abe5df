"""The encounters of a study, with what was known about each at its prediction time."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from chartfuse.cohort.event_spans import SPAN, expand_events, take_events
from chartfuse.cohort.extraction import Extraction
from chartfuse.cohort.faults import Exclusion, Faults, InvalidChartsError, check_fault_limit
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import RawEncounterTable, SourceEncounters
from chartfuse.cohort.table_rules import TableRule
from chartfuse.cohort.table_schemas import EVENT_TABLES, SCHEMAS
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.runtime.errors import InputError, suggest_name

MODALITIES = ("notes", "variables", "measurements", "codes", "images", "entities")


@dataclass(frozen=True, eq=False)
class CohortOrigin:
    """The source of a cohort, from which a model can read it again by its own schema."""

    data: Any
    """The reader's `DataSettings`."""
    directory: Path
    """The directory that the paths in `data` are relative to."""
    modalities: frozenset[str] | None = None
    """The modalities that `Cohort.only` has kept. None stands for all."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Cohort:
    """The tables of a study's encounters. `chartfuse.Cohort` reads one from files or frames.

    In the tables of events, `row` is the encounter's index. They are sorted by `row` and then by
    `time`. A table that the study does not have is empty.

    With repeated predictions, each row is one prediction, and an event that several of them read
    is stored once. `expand_events` gives each row its whole chart.
    """

    encounters: pl.DataFrame
    """The columns id, patient and time. With repeated predictions, `id` names the prediction, as
    in "7 at 12h", and `encounter` and `start` are its encounter's id and start."""
    variables: pl.DataFrame
    """The study's `features`, with a row for each encounter, or no columns."""
    variable_kinds: dict[str, str]
    """The kind of each variable: "number", "category" or "yes/no"."""
    notes: pl.DataFrame
    measurements: pl.DataFrame
    codes: pl.DataFrame
    images: pl.DataFrame
    entities: pl.DataFrame
    annotated: bool
    """Whether the study provides entities, even if these encounters have no mention."""
    extras: dict[str, pl.DataFrame]
    """The tables of the modalities that plug-ins add."""
    flow: tuple[FlowStep, ...]
    """The counts of the rows that were read or left out."""
    layout: dict[str, Any]
    """The [data] keys that say how to read one table of new encounters."""
    raw_encounters: RawEncounterTable
    """The rows of these encounters in the user's table."""
    source_encounters: SourceEncounters
    """All the encounters of the source, before `where` and sampling."""
    source_indices: np.ndarray
    """The index of each encounter among those of the source."""
    faults: Faults = field(default_factory=dict)
    """The invalid charts. They keep their rows, so that results align, but no model reads them."""
    rules: dict[str, TableRule] = field(default_factory=dict)
    """How the encounters table and the tables of each modality were read."""
    extraction: Extraction = field(default_factory=Extraction)
    """The answers to `data.extract` with their quotes, once the notes have been read."""
    origin: CohortOrigin | None = None
    input_schema: object | None = None
    """At scoring, the `InputSchema` that was applied. It is only compared by identity."""

    def __len__(self) -> int:
        return len(self.encounters)

    def __repr__(self) -> str:
        size = f"{len(self):,} {self.row_noun}"
        return f"<Cohort of {size}: {', '.join(self.modalities) or 'no inputs'}>"

    @property
    def is_repeated(self) -> bool:
        """Whether the rows are repeated predictions, of which an encounter can have several."""
        return "encounter" in self.encounters.columns

    @property
    def row_noun(self) -> str:
        """What messages call the rows."""
        return "predictions" if self.is_repeated else "encounters"

    @property
    def encounter_ids(self) -> pl.Series:
        """The id of each row's encounter."""
        return self.encounters["encounter" if self.is_repeated else "id"]

    @property
    def has_shared_events(self) -> bool:
        """Whether some event is stored once for several rows."""
        tables = [*(getattr(self, name) for name in EVENT_TABLES), *self.extras.values()]
        return any(len(table) and SPAN in table.columns for table in tables)

    def expand_events(self) -> Self:
        """Return the cohort with a copy of each shared event for each row that reads it."""
        return self._map_events(expand_events) if self.has_shared_events else self

    def select_last_predictions(self) -> Self:
        """Return one row for each encounter: with repeated predictions, the last of them."""
        return self.take(self.select_last_rows(np.arange(len(self))))

    def select_last_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return those of the indices `rows` that are the last prediction of their encounter."""
        if not self.is_repeated:
            return rows
        rows = self.sort_rows_by_id(rows)
        return np.sort(rows[self.encounter_ids.gather(rows).is_last_distinct().to_numpy()])

    def _map_events(self, function: Callable[[pl.DataFrame], pl.DataFrame]) -> Self:
        tables: dict[str, Any] = {name: function(getattr(self, name)) for name in EVENT_TABLES}
        extras = {name: function(table) for name, table in self.extras.items()}
        return replace(self, **tables, extras=extras)

    @property
    def columns(self) -> pl.DataFrame:
        """The user's encounters table as text, for labels, splits and subgroups but not models."""
        return self.raw_encounters.frame.drop(LINE_COLUMN)

    @property
    def uses_offsets(self) -> bool:
        """Whether the `time` columns hold offsets, counted from 2000-01-01, and not dates."""
        return self.source_encounters.uses_offsets

    def read_column(self, name: str, key: str) -> pl.Series:
        """Return the column `name` as trimmed text. An error names the study key `key`."""
        return self.raw_encounters.read_text(name, key)

    @property
    def modalities(self) -> tuple[str, ...]:
        """The names of the modalities whose tables are not empty."""
        tables = {name: getattr(self, name) for name in MODALITIES} | self.extras
        return tuple(name for name, table in tables.items() if not table.is_empty())

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """Return the encounters at the indices `rows`, in that order."""
        all_indices = np.arange(len(self))
        indices = all_indices[np.asarray(rows)] if len(rows) else all_indices[:0]
        if np.array_equal(indices, all_indices):
            return self
        taken = self._map_events(lambda table: take_events(table, indices))
        return replace(
            taken,
            encounters=self.encounters[indices],
            variables=self.variables[indices] if self.variables.width else self.variables,
            entities=self.entities.filter(
                pl.col("note_id").is_in(taken.notes["note_id"].implode())
            ),
            raw_encounters=self.raw_encounters.take(indices),
            source_indices=self.source_indices[indices],
            extraction=self.extraction.take(indices),
        )

    def sort_rows_by_id(self, rows: np.ndarray) -> np.ndarray:
        """Return `rows` sorted by encounter id, so that a file's row order changes no result."""
        keys = ["encounter", "time"] if self.is_repeated else ["id"]
        return rows[self.encounters[rows].select(pl.arg_sort_by(keys)).to_series().to_numpy()]

    def sample(self, n: int, seed: int = 0) -> Self:
        """Return at most `n` encounters, in their order, drawn by `seed` and their ids alone."""
        ids = self.encounter_ids.unique().sort()
        if n >= len(ids):
            return self
        drawn = ids.gather(np.random.default_rng(seed).permutation(len(ids))[:n])
        sampled = self.take(self.encounter_ids.is_in(drawn.implode()).arg_true().to_numpy())
        step = FlowStep("encounters", f"not in the sample of {n:,}", len(ids) - n)
        return replace(sampled, flow=(*self.flow, step))

    def only(self, modalities: Iterable[str]) -> Self:
        """Return the cohort with all but `modalities` emptied. Notes and entities go together."""
        selected, valid_names = set(modalities), [*MODALITIES, *self.extras]
        for name in sorted(selected.difference(valid_names)):
            raise InputError(f"There is no modality {name!r}. {suggest_name(name, valid_names)}")
        if selected & {"notes", "entities"}:
            selected |= {"notes", "entities"}
        if selected >= set(self.modalities):
            return self
        emptied = [name for name in MODALITIES if name not in selected]
        changes: dict[str, Any] = {name: getattr(self, name).clear() for name in emptied}
        if "variables" not in selected:
            changes |= {"variables": pl.DataFrame(), "variable_kinds": {}}
        if self.origin:
            previous = selected if self.origin.modalities is None else self.origin.modalities
            changes["origin"] = replace(self.origin, modalities=frozenset(selected & previous))
        extras = {name: table for name, table in self.extras.items() if name in selected}
        annotated = self.annotated and "notes" in selected
        return replace(self, **changes, extras=extras, annotated=annotated)

    def with_variables(self, kinds: Mapping[str, str]) -> Self:
        """Return the cohort with exactly the variables in `kinds`, each read as its kind."""
        if list(kinds.items()) == list(self.variable_kinds.items()):
            return self
        columns = [
            self.raw_encounters.read_variable(*item, "the model reads it") for item in kinds.items()
        ]
        return replace(self, variables=pl.DataFrame(columns), variable_kinds=dict(kinds))

    def with_origin(self, origin: CohortOrigin) -> Self:
        """Return the cohort with `origin` as its source."""
        return replace(self, origin=origin)

    @property
    def is_invalid(self) -> np.ndarray:
        """Whether each encounter is named in `faults`."""
        return self.encounters["id"].is_in(list(self.faults)).to_numpy()

    def with_faults(self, faults: Faults) -> Self:
        """Return the cohort with the additional `faults`, after `check_fault_count`."""
        if not faults:
            return self
        marked = replace(self, faults={**self.faults, **faults})
        marked.check_fault_count()
        return marked

    def check_fault_count(self, faults: Faults | None = None) -> None:
        """Raise InputError if `faults`, by default the cohort's, exceed the limit for training.

        At scoring there is no limit, since one chart's risk must not depend on the others.
        """
        if self.input_schema is None:
            check_fault_limit(self._get_present_faults() if faults is None else faults, len(self))

    def drop_invalid_charts(self) -> Self:
        """Return the cohort without its invalid charts, which its `faults` still name."""
        if not (faults := self._get_present_faults()):
            return replace(self, faults={}) if self.faults else self
        if len(faults) == len(self):
            raise InvalidChartsError(faults)
        reasons = Counter(
            str(cause) if isinstance(cause, Exclusion) else "a bad chart"
            for cause in faults.values()
        )
        flow = (*self.flow, *(FlowStep("encounters", *item) for item in reasons.items()))
        return replace(self.take(np.flatnonzero(~self.is_invalid)), faults=faults, flow=flow)

    def require_valid_charts(self) -> None:
        """Raise InvalidChartsError if any of the encounters is named in `faults`."""
        if faults := self._get_present_faults():
            raise InvalidChartsError(faults)

    def _get_present_faults(self) -> Faults:
        """Return `faults` without those of encounters that are no longer in the cohort."""
        ids = set(self.encounters["id"].filter(self.is_invalid)) if self.faults else set()
        return {key: cause for key, cause in self.faults.items() if key in ids}


def concatenate_charts(charts: Sequence[Cohort]) -> Cohort:
    """Return `charts`, cohorts of one encounter with the same variables, as one cohort to score.

    Their indices become their ids, which are therefore unique. The raw table, the layout and the
    schema are those of the first chart.
    """
    if len(charts) == 1:
        return charts[0]
    first = charts[0]
    tables: dict[str, Any] = {
        name: _concatenate_events([getattr(chart, name) for chart in charts]) for name in SCHEMAS
    }
    extras = {
        name: _concatenate_events([other.extras.get(name, table.clear()) for other in charts])
        for chart in charts
        for name, table in chart.extras.items()
    }
    ids = pl.Series([str(index) for index in range(len(charts))])
    repeated_rows = np.zeros(len(charts), dtype=int)
    return replace(
        first,
        **tables,
        encounters=pl.concat(chart.encounters for chart in charts).with_columns(id=ids),
        variables=pl.concat(chart.variables for chart in charts),
        annotated=all(chart.annotated for chart in charts),
        extras=extras,
        raw_encounters=first.raw_encounters.take(repeated_rows),
        source_indices=first.source_indices[repeated_rows],
        extraction=first.extraction.take(repeated_rows),
    )


def _concatenate_events(tables: list[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `tables`, with each one's index as its `row` and as a suffix of its note ids."""
    events = pl.concat(tables, how="diagonal_relaxed", rechunk=True)
    rows = pl.Series(np.repeat(np.arange(len(tables), dtype=np.uint32), [*map(len, tables)]))
    if "row" in events.columns:
        events = events.with_columns(row=rows)
    if "note_id" in events.columns:
        events = events.with_columns(pl.col("note_id") + " " + rows.cast(pl.String))
    return events

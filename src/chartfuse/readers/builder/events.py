"""Linking tables of notes, measurements, codes and images to the encounters."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np
import polars as pl

from chartfuse.cohort import midnight
from chartfuse.cohort.faults import emit_warning
from chartfuse.cohort.flow import FlowStep
from chartfuse.cohort.raw_encounter_table import SourceEncounters
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.cohort.table_rules import TableRule
from chartfuse.cohort.timeline import EventLinks, Timeline
from chartfuse.parsing.conventions import LINE_COLUMN, Conventions
from chartfuse.parsing.offsets import rebase_offsets
from chartfuse.parsing.times import TIME, Times, is_midnight
from chartfuse.readers.builder import ambiguity
from chartfuse.readers.builder.event_cells import (
    ROLES,
    LinkedEvents,
    get_default_column,
    parse_events,
)
from chartfuse.readers.builder.event_rows import (
    OWNER,
    EventFilter,
    Owners,
    get_kind_role,
    normalize_kinds,
    stream_rows,
)
from chartfuse.readers.builder.time_columns import (
    drop_extra_time_roles,
    get_time_roles,
    read_latest_times,
)
from chartfuse.readers.settings import DataSettings, EventSettings
from chartfuse.readers.source import Feed
from chartfuse.runtime.errors import InputError

_NUMBER_ROLES = ("value", "low", "high")
_FORMATS_WITH_LOCAL_DATES = ("fhir", "omop")
"""Their readers convert local midnight to a date, so a remaining 00:00 in UTC is a time."""


def list_expected_columns(modality: str, settings: EventSettings, data: DataSettings) -> list[str]:
    """Return the column names that `settings` and `data` expect in a table of `modality`."""
    roles = [role for group in ROLES.get(modality, ()) for role in group]
    names = [getattr(settings, role) or get_default_column(role) for role in roles]
    if settings.wide:
        names = list(settings.columns)
    names += get_time_roles(settings.time).values() or ["time"]
    return [*names, *filter(None, (settings.id, settings.patient, data.id, data.patient))]


@dataclass
class EventReader:
    """Reads tables of events for `encounters`, and counts the dropped rows in `flow`.

    At scoring it applies the rules of `schema`. In training it infers them from the data.
    """

    data: DataSettings
    encounters: pl.DataFrame
    source: SourceEncounters
    """The encounters in the source, including those that the study excludes."""
    source_indices: np.ndarray
    """The index of each of `encounters` in `source`."""
    timeline: Timeline
    flow: list[FlowStep]
    schema: InputSchema | None = None
    faults: dict[str, str] = field(default_factory=dict)
    """By id, the encounters that have a row whose time or number cannot be read."""
    rules: dict[str, TableRule] = field(default_factory=dict)
    """By modality, how its tables were read."""

    def read_feeds(self, modality: str, feeds: Iterator[Feed]) -> list[pl.DataFrame]:
        """Return the tables that the `feeds` of `modality` give, each sorted by row and time."""
        event_filter = EventFilter(
            self.schema.get_rule(modality) if self.schema else None, self.flow
        )
        results = [self._read_feed(feed, event_filter) for feed in feeds]
        event_filter.check_spelling()
        tables = [table for table, _ in results]
        if results and not self.schema:
            filters = event_filter.build_rule_fields(tables, list(self.data.key_columns.values()))
            self.rules[modality] = TableRule.merge([rule for _, rule in results], **filters)
        return tables

    def _read_feed(self, feed: Feed, event_filter: EventFilter) -> tuple[pl.DataFrame, TableRule]:
        conventions = feed.table.get_conventions(self.data.conventions)
        if feed.is_standard:
            conventions = replace(conventions, decimal=".")
        if rule := event_filter.model_rule:
            conventions = rule.complete_conventions(conventions)
        owners, encounter_owners = self._find_owners(feed)
        roles = _find_roles(
            feed, owners.column if owners else None, event_filter.requires_kind(feed)
        )
        where = event_filter.add_feed(feed, roles)
        batches = stream_rows(feed, roles, owners, where, conventions, self.flow)
        batches = (event_filter.filter_kinds(batch, feed) for batch in batches)
        rows = pl.concat(batches, how="vertical_relaxed", rechunk=False)
        times = self._read_times(rows, feed, roles, conventions, encounter_owners)
        rule = rule or self._infer_rule(rows, times.values, feed, conventions)
        values = self._resolve_midnights(rows, times.values, feed, rule, encounter_owners)
        rows, times = rows.with_columns(time=values), times._replace(values=values)
        links = self._link_events(
            feed, rows, times, encounter_owners, rule.known or feed.settings.known
        )
        if self.schema and conventions.decimal is None:
            self._flag_ambiguous_numbers(rows, links, feed, roles, conventions)
            conventions = replace(conventions, decimal=".")
        roles = drop_extra_time_roles(roles)
        linked = LinkedEvents(feed, roles, rows.drop(OWNER).to_dict(), links.events, conventions)
        del rows, times, values  # so that each column is freed as soon as it has been read
        return parse_events(linked, links.rows, self.flow), rule

    def _find_owners(self, feed: Feed) -> tuple[Owners | None, np.ndarray]:
        """Return the owners of the rows of `feed`, and the index of each encounter's owner."""
        if feed.is_request:
            return None, np.zeros(1, dtype=int)
        table, settings = feed.table, feed.settings
        by_id = table.require(settings.id, f"{feed.key}.id") if settings.id else None
        by_patient = (
            table.require(settings.patient, f"{feed.key}.patient") if settings.patient else None
        )
        if not by_id and not by_patient:
            by_id = table.find(self.data.id) if self.data.id else None
            by_patient = table.find(self.data.patient) if self.data.patient else None
        if (column := by_id or by_patient) is None:
            if not (name := self.data.id or self.data.patient):
                raise InputError(
                    f"{feed.key} is linked by identifier: add id or patient to [data]."
                )
            column = table.require(name, f"to link {feed.key}; or name the column: id = ...")
        level = "id" if by_id else "patient"
        owner_ids, owner_indices = self.encounters[level], np.arange(len(self.encounters))
        if level == "patient":
            owner_ids = owner_ids.unique(maintain_order=True)
            owner_indices = (
                self.encounters[level]
                .replace_strict(owner_ids, np.arange(len(owner_ids)))
                .to_numpy()
            )
        if settings.uses_offsets and level == "patient":
            patients = self.source.encounters["patient"]
            if (patients.is_duplicated() & patients.is_in(owner_ids.implode())).any():
                raise InputError(
                    f"{table.name} is linked by patient, and a patient has several encounters, so "
                    f"its offsets have no single start. Name its encounter column: {feed.key}.id."
                )
        if (
            self.timeline.until is None
            and len(owner_ids) < len(owner_indices)
            and not settings.known
        ):
            raise InputError(
                f"{table.name} is linked by patient, and a patient has several encounters, so "
                "later rows would reach earlier encounters. Add time under [data], or an id "
                "column; or set known = true if every row was known before each of them."
            )
        return Owners(
            column, owner_ids, self.source.encounters[level], is_scoring=bool(self.schema)
        ), owner_indices

    def _read_times(
        self,
        rows: pl.DataFrame,
        feed: Feed,
        roles: dict[str, str],
        conventions: Conventions,
        encounter_owners: np.ndarray,
    ) -> Times:
        if "time" not in roles:
            return Times(pl.Series(dtype=TIME).clear(len(rows)), None)
        name, units = feed.table.name, [entry.unit for entry in feed.settings.time if entry.unit]
        self.source.check_time_kind(bool(units), f"{name}, column {roles['time']!r} ({feed.key}),")
        times, causes = read_latest_times(rows, roles, conventions, name, units, bool(self.schema))
        if units and self.source.starts is not None:
            # Each owner has one encounter, so its index is that encounter's.
            starts = self.source.starts.gather(self.source_indices).gather(rows[OWNER])
            times = Times(rebase_offsets(times.values, starts), None)
        if causes:
            by_owner = dict(zip(rows[OWNER].gather(list(causes)), causes.values(), strict=True))
            for row in np.flatnonzero(np.isin(encounter_owners, list(by_owner))).tolist():
                self.faults[self.encounters["id"][row]] = by_owner[encounter_owners[row]]
        if self.schema and self.timeline.until is None and times.values.count():
            self.schema.reject_missing_time(feed.table.name)
        if "note_id" in roles and times.values.has_nulls():
            return times._replace(values=_fill_line_times(rows, times.values))
        return times

    def _infer_rule(
        self, rows: pl.DataFrame, times: pl.Series, feed: Feed, conventions: Conventions
    ) -> TableRule:
        """Infer the rule for reading a training table from its `rows` and `times`."""
        until, cells = self.timeline.until, rows.to_dict()
        fields: dict[str, object] = {"known": feed.settings.known or until is None}
        if "time" in cells:
            fields["day_first"] = ambiguity.detect_day_first(cells["time"], conventions)
        if "value" in cells and not feed.is_standard:
            fields["decimal"] = ambiguity.detect_decimal(cells["value"], conventions)
        if until is not None and not feed.settings.uses_offsets:
            interval = (self.data.time and self.data.time.interval) or timedelta()
            fields["dates_only"] = not (
                interval.seconds
                or midnight.has_time_of_day(until)
                or midnight.has_time_of_day(times)
            )
            if len(hourly := midnight.is_whole_hour(times).arg_true()):
                row_kinds = _get_kinds(rows.select(pl.col("^(?:kind|name)$"), OWNER)[hourly], feed)
                fields["clock_kinds"] = midnight.find_clock_kinds(times[hourly], row_kinds)
        return TableRule.model_validate(fields)

    def _resolve_midnights(
        self,
        rows: pl.DataFrame,
        times: pl.Series,
        feed: Feed,
        rule: TableRule,
        encounter_owners: np.ndarray,
    ) -> pl.Series:
        until = self.timeline.until
        is_resolved = feed.is_standard and self.data.format in _FORMATS_WITH_LOCAL_DATES
        if until is None or is_resolved or feed.settings.uses_offsets:
            return times
        if not midnight.has_midnight(times):
            return times
        frame = pl.DataFrame({"owner": rows[OWNER], "time": times})
        if rule.clock_kinds:
            frame = frame.with_columns(kind=_get_kinds(rows, feed))
        is_at_midnight = is_midnight(until).fill_null(False).to_numpy()
        return midnight.resolve_midnights(frame, rule, encounter_owners[is_at_midnight])

    def _link_events(
        self,
        feed: Feed,
        rows: pl.DataFrame,
        times: Times,
        owners: np.ndarray,
        undated_is_known: bool,
    ) -> EventLinks:
        if feed.is_request and self.timeline.until is None and not times.values.count():
            return EventLinks(np.zeros(len(rows), np.uint32), np.arange(len(rows)), {})
        links = self.timeline.link_events(
            owners, rows[OWNER].to_numpy(), times, undated_is_known, feed.table.name
        )
        self.flow.extend(FlowStep(feed.modality, *item) for item in links.left_out.items())
        if len(rows) and not len(links.rows) and not (feed.is_standard or feed.is_request):
            reason = max(links.left_out, key=lambda text: links.left_out[text])
            hint = (
                " Name its column of times with time = ..." if times.values.is_null().all() else ""
            )
            emit_warning(f"{feed.table.name}: every row is left out: {reason}.{hint}")
        return links

    def _flag_ambiguous_numbers(
        self,
        rows: pl.DataFrame,
        links: EventLinks,
        feed: Feed,
        roles: dict[str, str],
        conventions: Conventions,
    ) -> None:
        for role in roles.keys() & _NUMBER_ROLES:
            name = feed.table.name
            causes = ambiguity.find_ambiguous_numbers(rows, role, conventions, name, roles[role])
            for link in np.flatnonzero(np.isin(links.events, list(causes))) if causes else ():
                encounter = self.encounters["id"][int(links.rows[link])]
                self.faults[encounter] = causes[links.events[link]]


def _find_roles(feed: Feed, owner: str | None, requires_kind: bool) -> dict[str, str]:
    """Return the table's column for each role that it fills."""
    table, roles = feed.table, {}
    required, optional = ROLES.get(feed.modality, ((), ()))
    if feed.settings.wide:  # a column called unit or low is a test
        optional = ()
    if requires_kind:
        required = (*required, get_kind_role(feed.modality))
    columns = {role: getattr(feed.settings, role) for role in (*required, *optional)}
    time_roles = {"time": None} | get_time_roles(feed.settings.time)
    for role, configured in (columns | time_roles).items():
        if configured or role in required or table.find(get_default_column(role)):
            key = f"{feed.key}.{'time' if role in time_roles else role}"
            roles[role] = table.require(configured or get_default_column(role), key)
    if feed.modality not in ROLES:
        reserved = (owner, "row", *roles, *roles.values())
        roles |= {column: column for column in table.columns if column not in reserved}
    return roles


def _get_kinds(rows: pl.DataFrame, feed: Feed) -> pl.Series:
    if (role := get_kind_role(feed.modality)) in rows.columns:
        return normalize_kinds(rows[role])
    return pl.repeat(None, len(rows), dtype=pl.String, eager=True)


def _fill_line_times(rows: pl.DataFrame, times: pl.Series) -> pl.Series:
    """Return `times`, in which an undated line of a note has the time of the line before it."""
    time = pl.col("time")
    if "line" in rows.columns:
        line = pl.col("line").cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False)
        carried = time.forward_fill().over(OWNER, "note_id", order_by=(line, LINE_COLUMN))
    else:  # any line may be the one before, so the latest time is the safe one
        carried = time.fill_null(time.max().over(OWNER, "note_id"))
    filled = pl.when(pl.col("note_id").is_null()).then(time).otherwise(carried)
    return rows.with_columns(time=times).select(filled).to_series()

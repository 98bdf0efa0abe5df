"""The [task.label.NAME] table."""

from datetime import date, datetime, timedelta
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from chartfuse.cohort.column_names import Names, wrap_in_tuple
from chartfuse.parsing.durations import DURATION_HINT, parse_duration
from chartfuse.readers.settings import OffsetColumn
from chartfuse.runtime.settings import Settings

_CLASS_KEYS = ("classes", "groups", "positive")
THRESHOLD_KEYS = ("flag_share", "sensitivity", "threshold")
_TIME_KEYS = ("event", "competing", "horizon", "follow_up_until", "start", "end")


class ThresholdRule(NamedTuple):
    """The key that chooses a threshold, and its value."""

    name: str
    target: float


class LabelSettings(Settings):
    """How one label is read from a column or made from dates."""

    kind: Literal["classes", "number"] | None = None
    """Whether the label's column holds classes or a number. By default, it is a number if it has
    over 10 distinct values, all of them numeric, and no `classes` or `groups`."""
    classes: dict[str, str] = {}  # noqa: RUF012  (pydantic copies defaults)
    """The classes in order, as a list or as a table that gives the meaning of each."""
    groups: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    """The cell values that make up each class, such as scores grouped by severity."""
    positive: str | None = None
    """Which of two classes to predict. It is required unless they are 0/1, yes/no or true/false."""
    event: Names = ()
    """The event of a label made from dates: a column of times, or "readmission". If several are
    listed, the earliest counts. Here and in the keys below, `{ column, unit }` names a column of
    offsets from the encounter's start."""
    horizon: str | None = None
    """How long after the prediction time an event counts, as a duration ("90d") or as a column of
    times ("end")."""
    horizons: tuple[str, ...] = ()
    """The durations, such as ["1y", "5y"], by which the risk of each cause is predicted. They make
    the label a time to an event, which is read from `event`, or from `duration` and `status`."""
    duration: OffsetColumn | None = None
    """The column of times from the prediction time to the event or to censoring, with its unit."""
    status: str | None = None
    """The column that says how `duration` ended. Each value but `censored` is a cause."""
    censored: Names = ()
    """The value of `status` that means no event, or a list of them. A status of 0/1 needs none."""
    competing: Names | None = None
    """The columns of times that rule the event out, so that the label is 0. The default is the
    date of death."""
    follow_up_until: str | None = None
    """The last day on which events were recorded, or a column that holds it for each row.
    "complete" means that an event which is blank never happened."""
    start: str = "start"
    """The column of admission times from which readmissions are found."""
    end: str | None = None
    """The column of discharge times. The default is `end`, or else the prediction time."""
    episode_gap: str = "4h"
    """A stay that starts within this time of the previous one's end continues its episode."""
    among: str | None = None
    """A SQL condition on the stays that count as readmissions. By default, unplanned inpatient
    stays count."""
    flag_share: float | None = Field(default=None, gt=0, lt=1)
    """The threshold flags this fraction of the encounters. Set at most one of `flag_share`,
    `sensitivity` and `threshold`."""
    sensitivity: float | None = Field(default=None, gt=0, le=1)
    """The threshold is the highest that finds this fraction of the cases."""
    threshold: float | None = Field(default=None, gt=0, lt=1)
    """The calibrated risk from which an encounter is flagged."""
    units: dict[str, str] = {}  # noqa: RUF012
    """The unit of each column of offsets, by column. `{ column, unit }` sets it."""

    @property
    def threshold_rule(self) -> ThresholdRule | None:
        """The one of `flag_share`, `sensitivity` and `threshold` that is set, if any."""
        keys = [key for key in THRESHOLD_KEYS if getattr(self, key)]
        return ThresholdRule(keys[0], getattr(self, keys[0])) if keys else None

    @model_validator(mode="before")
    @classmethod
    def _collect_units(cls, values: Any) -> Any:
        """Replace each `{ column, unit }` in `values` by its column, and add it to `units`."""
        if not isinstance(values, dict):
            return values
        units: dict[str, str] = {}

        def convert_entry(entry: Any) -> Any:
            if isinstance(entry, list | tuple):
                return [*map(convert_entry, entry)]
            if not isinstance(entry, dict):
                return entry
            offsets = OffsetColumn.model_validate(entry)
            units[offsets.column] = offsets.unit
            return offsets.column

        columns = {key: convert_entry(values[key]) for key in _TIME_KEYS if key in values}
        return values | columns | ({"units": values.get("units", {}) | units} if units else {})

    @property
    def source_columns(self) -> tuple[str, ...]:
        """The columns that give the label away, apart from one that has its name."""
        duration = (self.duration.column, str(self.status)) if self.duration else ()
        return (*self.event, *(self.competing or ()), *duration)

    @field_validator("horizons", "censored", mode="before")
    @classmethod
    def _convert_to_texts(cls, value: Any) -> Any:
        return [*map(str, wrap_in_tuple(value))]

    @field_validator("horizons")
    @classmethod
    def _sort_horizons(cls, horizons: tuple[str, ...]) -> tuple[str, ...]:
        by_length: dict[timedelta, str] = {}
        for horizon in horizons:
            if (length := parse_duration(horizon)) is None:
                raise ValueError(f"{horizon!r} is not {DURATION_HINT}")
            if length <= timedelta():
                raise ValueError(f"the horizon {horizon!r} is not positive")
            if length in by_length:
                raise ValueError(f"{by_length[length]!r} and {horizon!r} are the same horizon")
            by_length[length] = horizon
        return tuple(by_length[length] for length in sorted(by_length))

    @field_validator("episode_gap")
    @classmethod
    def _check_episode_gap(cls, gap: str) -> str:
        if gap.startswith("-") or parse_duration(gap) is None:
            raise ValueError(f"{gap!r} is not {DURATION_HINT}")
        return gap

    @field_validator("classes", mode="before")
    @classmethod
    def _normalize_classes(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            value = dict.fromkeys(value, "")
        return {str(key): text for key, text in value.items()} if isinstance(value, dict) else value

    @field_validator("groups", mode="before")
    @classmethod
    def _normalize_groups(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: [*map(str, wrap_in_tuple(cells))] for name, cells in value.items()}

    @field_validator("positive", "follow_up_until", mode="before")
    @classmethod
    def _convert_to_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, int | float | date | datetime) else value

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.duration or self.status or self.censored:
            if not (self.duration and self.status and self.horizons):
                raise ValueError(
                    "a label made from a duration needs duration, status and horizons: duration = "
                    '{ column = "days", unit = "d" }, status = "status", horizons = ["1y", "5y"]'
                )
            self._reject_keys("duration", "event", "competing", "follow_up_until")
        if self.horizons:
            self._reject_keys("horizons", "horizon", "kind", *_CLASS_KEYS)
            if not (self.event or self.duration):
                raise ValueError("horizons needs event, or else duration and status")
        if self.kind == "number":
            self._reject_keys('kind = "number"', "event", "horizon", *_CLASS_KEYS)
        return self

    @model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if rule := self.threshold_rule:
            self._reject_keys(rule.name, *(key for key in THRESHOLD_KEYS if key != rule.name))
        return self

    def _reject_keys(self, setting: str, *keys: str) -> None:
        if conflicts := [key for key in keys if getattr(self, key)]:
            raise ValueError(f"{setting} cannot be combined with {' or '.join(conflicts)}")

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        needs_event = self.horizon or self.follow_up_until or self.competing
        if (self.event and not (self.horizon or self.horizons)) or (needs_event and not self.event):
            raise ValueError(
                'a label made from dates needs both event and horizon: event = "death", '
                'horizon = "90d"'
            )
        if self.event and (self.positive or len(self.classes) not in (0, 2)):
            raise ValueError("a label made from dates has two classes, the event's last")
        values = [value.lower() for group in self.groups.values() for value in group]
        if len(set(values)) < len(values):
            raise ValueError("groups puts one value in two classes")
        return self

"""The cohort flow: how many rows of each table were read, and how many were left out and why."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal, Self


class FlowReason(StrEnum):
    """The reasons that code tests for. Any other reason is text for display only."""

    UNMATCHED_OWNER = "belong to nobody in the cohort"
    UNKNOWN_TEST = "are of a test that was rare or unseen in training"


@dataclass(frozen=True)
class FlowStep:
    """A count of rows of one table, with what happened to them."""

    table: str
    """The encounters table, a modality, or the display name of a label."""
    reason: FlowReason | str
    """It never contains a patient's text or identifier."""
    count: int
    kind: Literal["read", "left out", "note"] = "left out"
    label: str | None = None
    """The name of the label, if the rows are encounters for which it is unknown."""

    @classmethod
    def for_label(cls, label: str, reason: str, count: int) -> Self:
        """Return the step for `count` encounters whose `label` is unknown because of `reason`."""
        return cls(f"label {label}", reason, count, label=label)

    def __str__(self) -> str:
        verb = " left out:" if self.kind == "left out" else ""
        return f"{self.table}: {self.count:,}{verb} {self.reason}"


def merge_flow_steps(steps: Iterable[FlowStep]) -> tuple[FlowStep, ...]:
    """Return `steps` grouped by table, with duplicates summed and zero counts dropped."""
    counts: Counter[FlowStep] = Counter()
    for step in steps:
        counts[replace(step, count=0)] += int(step.count)
    tables = list(dict.fromkeys(step.table for step in counts))
    merged = [replace(step, count=count) for step, count in counts.items() if count]
    return tuple(sorted(merged, key=lambda step: (tables.index(step.table), step.kind != "read")))

"""The input of the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import polars as pl

from chartfuse.cohort.profile import Profile, compute_profile
from chartfuse.diagnostics.finding import Finding
from chartfuse.evaluation.alarms import ALARM_SCHEMA
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.operating_points import PointAssessment
from chartfuse.runtime.timings import Timings


@dataclass
class ReportInput:
    """The results and circumstances of a run, before disclosure control."""

    evaluation: Evaluation
    question: str | None
    settings: dict[str, Any]
    """The tables of the study."""
    timings: Timings
    synthetic: bool = False
    findings: Sequence[Finding] = ()
    """The results of the data checks. Their `examples` hold patient text, and are never shown."""
    training: Profile | None = None
    """In an external validation, the cohort that the model was trained on."""
    cautions: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """By method, the error message."""
    evidence: dict[str, dict[str, Counter[str]]] = field(default_factory=dict)
    """By method and agent, the counts of the evidence check."""
    token_counts: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By method with agents, the prompt tokens and the generated tokens."""
    pending: list[str] = field(default_factory=list)
    """The methods of the run that have neither finished nor failed."""
    earlier_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By method that was kept from an earlier run, the tables of `settings` that differed then."""
    run_date: date = field(default_factory=date.today)
    alarms: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    """By method, the alarm metrics of each label that has them."""
    operating_points: dict[str, dict[str, list[PointAssessment]]] = field(default_factory=dict)
    """By method and label, the performance of each threshold."""

    def tabulate_alarms(self) -> pl.DataFrame:
        """Return the alarm metrics of the methods that have results."""
        tables = (x for name in self.evaluation.assessments for x in self.alarms.get(name, ()))
        return pl.concat([ALARM_SCHEMA.to_frame(), *tables])

    @cached_property
    def profiles(self) -> dict[str, Profile]:
        """The inputs on each side of the split, by the side's name."""
        cohort, splits = self.evaluation.cohort, self.evaluation.splits
        held_out = cohort.take(splits.test_rows)
        if self.training:
            return {
                "Training": self.training,
                "This cohort": compute_profile(held_out, self.training),
            }
        if splits.kind in ("folds", "external"):
            return {"All": compute_profile(held_out)}
        training = compute_profile(cohort.take(splits.folds[0].train))
        return {"Training": training, "Test": compute_profile(held_out, training)}

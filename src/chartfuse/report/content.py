"""What the report may show of a run. This is the only step that applies disclosure control."""

from collections import Counter
from typing import NamedTuple

import polars as pl

from chartfuse.cohort.profile import MIN_CELL_COUNT, Profile
from chartfuse.diagnostics.shift import LARGE_SHIFT, Shift, compute_shifts
from chartfuse.evaluation.cohort_summary import CohortSummary
from chartfuse.evaluation.counts import CountAudit
from chartfuse.evaluation.disclosure import DisclosedCount, Disclosure
from chartfuse.evaluation.evaluation import find_ablations, select_by_fold
from chartfuse.evaluation.label_summary import LabelSummary
from chartfuse.report.decision_summary import DecisionSummary
from chartfuse.report.input import ReportInput
from chartfuse.report.linking import FLAG_TITLES
from chartfuse.report.notices import list_notices
from chartfuse.report.sections.extraction import describe_extraction

_MAX_SHIFTS = 12


class EvidenceSummary(NamedTuple):
    """The evidence check of one agent's texts."""

    text_count: DisclosedCount
    flagged_text_count: DisclosedCount
    sentence_count: DisclosedCount
    flag_rates: dict[str, float]
    """The fraction of sentences with each kind of flag, with any ("flagged"), and "dropped"."""


class ReportContent:
    """Everything in `run` that a section may show.

    Every count is a `DisclosedCount` and every metric a `DisclosedMetric`. Sections get neither the
    cohort nor the predictions, so none of them can show a small count unless the report `is_full`.
    """

    def __init__(self, run: ReportInput, *, is_full: bool = False) -> None:
        self.is_full, self.run_date = is_full, run.run_date
        self.disclosure = disclosure = Disclosure(is_full)
        evaluation, sides = run.evaluation, list(run.profiles.values())
        assessments, splits = evaluation.assessments, evaluation.splits
        self.question, self.settings, self.is_synthetic = run.question, run.settings, run.synthetic
        self.timings, self.token_counts = run.timings, run.token_counts
        self.earlier_settings, self.run_cautions = run.earlier_settings, run.cautions
        self.row_noun = evaluation.cohort.row_noun
        self.pending_methods, self.split_kind = run.pending, splits.kind
        # An error message can name a patient's file, so it is shown only on the terminal.
        self.failed_methods = [name for name in run.failures if name not in assessments]
        self.design = {
            "folds": f"{len(splits.folds)}-fold cross-validation by patient",
            "temporal": "Temporal validation on encounters from "
            f"{run.settings.get('validation', {}).get('test_from')}",
            "column": "Validation on a test set that the study names",
            "external": "External validation of a saved model",
        }[splits.kind]

        self.descriptions = {
            name: result.held_out.description for name, result in assessments.items()
        }
        """By method, in the order in which they ran."""
        self.inner_scores = {
            name: result.held_out.inner_auroc for name, result in assessments.items()
        }
        self.selected, self.recommended = evaluation.selected, evaluation.recommended
        self.primary, self.baseline = evaluation.primary, evaluation.baseline
        self.predictable_labels = evaluation.list_predictable_labels()
        self.is_selected_by_fold = bool(select_by_fold(assessments))
        self.notices = list(list_notices(run.synthetic, self.descriptions.values()))

        audit, ablations = CountAudit(evaluation, sides, disclosure), find_ablations(assessments)
        self.cohort = CohortSummary(evaluation, run.profiles, audit)
        self.labels = [
            LabelSummary(evaluation, outcome, audit, ablations)
            for outcome in evaluation.outcomes
            if assessments
        ]
        """Empty if no method has finished."""
        self.decisions = DecisionSummary(evaluation, run.operating_points, disclosure)
        # The count of events in the whole cohort is not the one that the metrics are based on.
        self.findings = [
            (
                finding.message,
                disclosure.disclose_count(finding.count)
                if finding.count and finding.kind != "few events"
                else None,
            )
            for finding in run.findings
        ]
        label_names = [outcome.label.name for outcome in evaluation.outcomes]
        self.extraction_pins = [x.model for x in evaluation.cohort.extraction.questions.values()]
        """The name and revision of the language model behind each extracted variable."""
        self.extracted = describe_extraction(evaluation.cohort, label_names, disclosure)
        self.evidence = {
            method: {
                agent: _summarize_evidence(counts, disclosure) for agent, counts in agents.items()
            }
            for method, agents in run.evidence.items()
            if agents
        }
        caught, missed = pl.col("caught"), pl.col("events") - pl.col("caught")
        is_small = pl.any_horizontal(x.is_between(1, MIN_CELL_COUNT - 1) for x in (caught, missed))
        self.alarms = run.tabulate_alarms().select(
            pl.exclude("events", "caught"),
            is_withheld=is_small & (pl.col("metric") != "alarms_per_100_days") & (not is_full),
        )
        changes = compute_shifts(*sides) if len(sides) > 1 else []
        # In a small sample, a large standardized difference can arise by chance.
        min_size = max(LARGE_SHIFT, 3 * sum(1 / side["encounters"] for side in sides) ** 0.5)
        self.shifted_inputs = [change.name for change in changes if abs(change.size) >= min_size]
        self.largest_shifts = [
            (
                change.name,
                None if _is_disclosive(change, sides, audit) else change.size,
                abs(change.size) >= LARGE_SHIFT,
            )
            for change in changes[:_MAX_SHIFTS]
            if run.training
        ]
        """In an external validation: input name, shift unless withheld, and whether it is large."""

    def list_roles(self, method: str) -> list[str]:
        """Return the roles that distinguish `method` from the other methods."""
        roles = {
            "recommended": self.recommended,
            "primary": self.primary,
            "baseline": self.baseline,
        }
        return [role for role in roles if roles[role] == method and len(self.descriptions) > 1]


def _summarize_evidence(counts: Counter[str], disclosure: Disclosure) -> EvidenceSummary:
    sentence_count = counts["sentences"] or float("nan")
    return EvidenceSummary(
        disclosure.disclose_count(counts["texts"]),
        disclosure.disclose_share(counts["flagged texts"], counts["texts"]),
        disclosure.disclose_count(counts["sentences"]),
        {kind: counts[kind] / sentence_count for kind in ("flagged", *FLAG_TITLES, "dropped")},
    )


def _is_disclosive(change: Shift, sides: list[Profile], audit: CountAudit) -> bool:
    """Return whether the size of `change` would disclose a count that Table 1 suppresses."""
    for side, count in enumerate(change.counts):
        levels = [] if change.variable is None else audit.get_levels(change.variable, side).bounds
        is_in_range = any(low < high and low <= count <= high for low, high in levels)
        share = audit.disclosure.disclose_share(count, sides[side]["encounters"])
        if is_in_range or not share.is_exact:
            return True
    return False

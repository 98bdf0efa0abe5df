"""`chartfuse check`: what a study's data holds, and what could invalidate its results."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import get_spans, merge_spans
from chartfuse.cohort.faults import Faults
from chartfuse.cohort.flow import FlowStep, merge_flow_steps
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.diagnostics.checks import collect_findings
from chartfuse.diagnostics.finding import Finding, condense_findings
from chartfuse.diagnostics.patients import infer_patients
from chartfuse.diagnostics.sample_size import SampleSize, estimate_sample_sizes
from chartfuse.evaluation.splits import make_splits
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers.images import check_images
from chartfuse.runtime.progress import format_duration
from chartfuse.runtime.settings import Overrides
from chartfuse.study.commands.extract import omit_extracted_columns
from chartfuse.study.comparators import check_comparator_names, read_comparators
from chartfuse.study.estimate import estimate_methods
from chartfuse.study.output_files import replace_unprintable
from chartfuse.study.study_file import Study, StudySource


@dataclass(frozen=True)
class ModalityCoverage:
    """The amount of one modality in a cohort."""

    encounters: int
    """The number of encounters that have the modality."""
    items: int
    """The number of rows, counted for each encounter that reads them, or of filled variables."""


@dataclass(frozen=True, repr=False)
class StudyOverview:
    """The result of `check`. Printing it gives the same text as the command."""

    encounters: int
    """The number of encounters."""
    patients: int
    """The number of patients."""
    flow: tuple[FlowStep, ...]
    """The counts of everything that was read or left out."""
    bad_charts: Faults
    """The reason why each invalid chart is left out, by encounter identifier."""
    labels: dict[str, dict[str, int]]
    """The number of encounters in each class or other stratum, by label."""
    folds: dict[str, dict[str, int]]
    """The numbers of `train` and `test` encounters, by fold."""
    modalities: dict[str, ModalityCoverage]
    """The coverage of each modality that is present."""
    variables: dict[str, str]
    """The kind that each variable is read as."""
    findings: list[Finding]
    """Suspected leaks and other problems, with the most serious first."""
    expected_seconds: dict[str, float]
    """The rough run time of each method with an empty cache."""
    sample_size: dict[str, SampleSize]
    """The number of patients that Riley's criteria ask for, by label."""
    comparators: dict[str, int]
    """The number of encounters that have each column of `task.scores` and `task.risks`."""
    row_noun: str = "encounters"
    """What the counts of encounters count: "predictions" if these are repeated."""

    def __repr__(self) -> str:
        sections = {
            "Flow": map(str, self.flow),
            "Labels": self._format_labels(),
            "Inputs": self._format_inputs(),
            "Scores in use": (
                f"{name}: known for {count:,} {self.row_noun}"
                for name, count in self.comparators.items()
            ),
            "Sample size for a regression on the structured inputs, by Riley's criteria": (
                f"{label} {size}" for label, size in self.sample_size.items()
            ),
            "Findings": self._format_findings(),
            "Expected run time, roughly": (
                f"{name}: {format_duration(max(seconds, 1))}"
                for name, seconds in self.expected_seconds.items()
            ),
        }
        lines = [f"{self.encounters:,} {self.row_noun} of {self.patients:,} patients"]
        for title, section in sections.items():
            if body := [f"  {replace_unprintable(line)}" for line in section]:
                lines += ["", title, *body]
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        """Return the fields as values that `json.dumps` accepts."""
        return asdict(self)

    def _format_labels(self) -> Iterator[str]:
        for label, counts in self.labels.items():
            total = sum(counts.values())
            shares = (f"{name}: {count:,} ({count / total:.0%})" for name, count in counts.items())
            yield f"{label}, known for {total:,}. {'; '.join(shares)}"
        if len(self.folds) > 1:
            yield f"{len(self.folds)} folds, by patient"
        else:
            yield from map(
                "{train:,} to train on, {test:,} to test".format_map, self.folds.values()
            )

    def _format_inputs(self) -> Iterator[str]:
        for name, coverage in self.modalities.items():
            share = coverage.encounters / self.encounters
            rows = f"{coverage.encounters:,} {self.row_noun}"
            yield f"{name}: {coverage.items:,} for {rows} ({share:.0%})"
        for kind in dict.fromkeys(self.variables.values()):
            names = (name for name in self.variables if self.variables[name] == kind)
            yield f"read as {kind}: {', '.join(names)}"
        if not self.modalities:
            yield "None. Name features, text, notes, measurements, codes or images under [data]."

    def _format_findings(self) -> Iterator[str]:
        for finding in condense_findings(self.findings):
            count = "" if finding.count is None else f" ({finding.count:,})"
            yield f"{finding.kind}{count}: {finding.message}"
            if finding.examples:
                yield "    such as: " + "; ".join(finding.examples)
        if not self.findings:
            yield "None."


def check(
    study: StudySource, *, limit: int | None = None, overrides: Overrides | None = None
) -> StudyOverview:
    """Read the data of `study` as `run` would, and describe it without fitting a model.

    `study` is a study file, its directory, or its tables as a dictionary. `limit` is the size of a
    seeded sample of encounters, and `overrides` sets study keys. The result holds the cohort flow,
    the sample size, the findings and the expected run time.
    A mistake that would stop `run` raises the same
    `InputError` here.
    """
    parsed_study = Study.read(study, overrides)
    cohort = parsed_study.read_cohort(limit)
    if parsed_study.data.extract:
        parsed_study, cohort = omit_extracted_columns(parsed_study, cohort)
    cohort = infer_patients(cohort, parsed_study.task.labels)
    return run_on_valid_charts(cohort, partial(_build_overview, parsed_study))


def _build_overview(study: Study, cohort: Cohort) -> StudyOverview:
    check_images(cohort)
    cohort = ValueSchema.fit(cohort).apply(cohort)
    cohort.require_valid_charts()
    targets, flow, folds = None, list(cohort.flow), {}
    sample_size, comparators = {}, {}
    if study.task.labels:
        targets = build_targets(study.task, cohort)
        splits = make_splits(cohort, targets, study.validation, study.run.seed)
        flow += [*targets.flow, *(replace(step, table=cohort.row_noun) for step in splits.flow)]
        folds = {
            fold.name: {"train": len(fold.train), "test": len(fold.test)} for fold in splits.folds
        }
        training_rows = splits.folds[0].train if splits.refit_rows is None else splits.refit_rows
        expected_r2 = study.validation.expected_r2
        sample_size = estimate_sample_sizes(cohort, targets, training_rows, expected_r2)
        comparators = read_comparators(study.task, cohort, targets, splits)
        if comparators and cohort.modalities:
            check_comparator_names(study.task, study.list_method_names(cohort))
    return StudyOverview(
        encounters=len(cohort),
        row_noun=cohort.row_noun,
        patients=cohort.encounters["patient"].n_unique(),
        flow=merge_flow_steps(flow),
        bad_charts=cohort.faults,
        labels=_count_strata(targets) if targets else {},
        folds=folds,
        modalities={name: _measure_coverage(cohort, name) for name in cohort.modalities},
        variables=cohort.variable_kinds,
        findings=collect_findings(cohort, targets),
        expected_seconds=estimate_methods(study, cohort, targets.labels)
        if targets and cohort.modalities
        else {},
        sample_size=sample_size,
        comparators={name: int((~np.isnan(x)).sum()) for name, x in comparators.items()},
    )


def _count_strata(targets: Targets) -> dict[str, dict[str, int]]:
    outcomes = map(get_outcome, targets.labels)
    return {
        outcome.label.name: dict(
            zip(outcome.stratum_names, outcome.count_strata(y).tolist(), strict=True)
        )
        for outcome, y in zip(outcomes, targets.y.T, strict=True)
    }


def _measure_coverage(cohort: Cohort, modality: str) -> ModalityCoverage:
    if modality == "variables":
        is_filled = np.column_stack([cells.is_not_null() for cells in cohort.variables])
        return ModalityCoverage(int(is_filled.any(axis=1).sum()), int(is_filled.sum()))
    table = cohort.extras[modality] if modality in cohort.extras else getattr(cohort, modality)
    rows = cohort.notes.join(table, on="note_id", how="semi") if modality == "entities" else table
    return ModalityCoverage(len(merge_spans(*get_spans(rows.sort("row")))), len(table))

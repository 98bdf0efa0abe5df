"""Building the `Targets` of a task, by reading each label through its outcome."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from chartfuse.cohort import column_names
from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.flow import FlowStep, merge_flow_steps
from chartfuse.labels.censoring import estimate_weights
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import FollowUp, Label, LabelColumn, Targets
from chartfuse.labels.task import Task
from chartfuse.outcomes.registry import get_outcome, select_outcome_class
from chartfuse.runtime.errors import InputError


def build_targets(task: Task, cohort: Cohort, labels: Sequence[Label] | None = None) -> Targets:
    """Return the targets that `task` defines for `cohort`.

    With `labels`, which are a fitted model's, return those labels in that model's encoding.
    """
    saved_labels = {label.name: label for label in labels or ()}
    if not (names := tuple(saved_labels) or task.labels):
        raise InputError('The task has no label. Name its column: labels = ["died"].')
    columns = [_read_label(task, cohort, name, saved_labels.get(name)) for name in names]
    times = cohort.encounters["time"]
    known_at = [column.known_at for column in columns if column.known_at is not None]
    targets = Targets(
        labels=tuple(column.label for column in columns),
        y=np.column_stack([column.y for column in columns]),
        patients=cohort.encounters["patient"].to_numpy().astype(str),
        times=None if cohort.uses_offsets or times.is_null().all() else times.to_numpy(),
        label_known_at=np.fmax.reduce(known_at) if known_at else None,
        flow=merge_flow_steps(
            FlowStep.for_label(column.label.name, reason, count)
            for column in columns
            for reason, count in column.unknown_counts.items()
        ),
        follow_up=_stack_follow_up(columns, cohort),
        censoring_scores=_stack_censoring_scores(columns),
    )
    return replace(targets, weights=estimate_weights(targets))


def fit_target_labels(targets: Targets) -> Targets:
    """Return `targets` with labels whose parameters are learned from its rows alone."""
    pairs = zip(map(get_outcome, targets.labels), targets.y.T, strict=True)
    return replace(targets, labels=tuple(outcome.fit_label(y) for outcome, y in pairs))


def select_label(targets: Targets, index: int) -> Targets:
    """Return the label at `index` of `targets`, with its weights and the patients and times."""
    weights = None if targets.weights is None else targets.weights[:, [index]]
    labels, y = (targets.labels[index],), targets.y[:, [index]]
    return Targets(labels, y, targets.patients, targets.times, weights=weights)


def _read_label(task: Task, cohort: Cohort, name: str, saved_label: Label | None) -> LabelColumn:
    settings = task.label.get(name, LabelSettings())
    input_columns = [*cohort.variable_kinds, *cohort.layout.get("text", ())]
    for source_column in (name, *settings.source_columns):
        if column_names.find_column(source_column, input_columns):
            raise InputError(
                f"{source_column!r} gives the label, so a model must not read it. "
                "Take it out of data.features and data.text."
            )
    if saved_label:
        return get_outcome(saved_label).read_target(cohort, name, settings, saved_label)
    column = select_outcome_class(cohort, name, settings).read_target(cohort, name, settings, None)
    if (rule := settings.threshold_rule) and not get_outcome(column.label).predicts_risks:
        raise InputError(
            f"task.label.{name}.{rule.name}: a threshold applies to a risk, and {name!r} is a "
            "number. Remove the key, or derive a label with classes under [data.derive]."
        )
    return column._replace(label=get_outcome(column.label).fit_label(column.y))


def _stack_censoring_scores(columns: list[LabelColumn]) -> np.ndarray | None:
    scores, zeros = [column.censoring_scores for column in columns], np.zeros(len(columns[0].y))
    stacked = np.column_stack([zeros if values is None else values for values in scores])
    return stacked if stacked.any() else None


def _stack_follow_up(columns: list[LabelColumn], cohort: Cohort) -> FollowUp | None:
    """Return the follow-up of all `columns`, or None if no encounter is censored."""
    frames = [column.follow_up for column in columns]
    censored = [frame for frame in frames if frame is not None and frame["censored"].any()]
    if not censored:
        return None
    uncensored = censored[0].with_columns(censored=False)
    arrays = {
        name: np.column_stack([(uncensored if frame is None else frame)[name] for frame in frames])
        for name in uncensored.columns
    }
    covariates = enumerate([cohort.encounters["time"], *cohort.variables])
    return FollowUp(
        **arrays, covariates=pl.DataFrame({str(index): values for index, values in covariates})
    )

"""The counts that several tables of the report share, audited together for disclosure."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import polars as pl

from chartfuse.cohort.profile import Profile
from chartfuse.evaluation.assessment import LabelAssessment
from chartfuse.evaluation.disclosure import DisclosedPartition, Disclosure, Partition
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.subgroups import Breakdown, GroupAssessment
from chartfuse.outcomes.base import Outcome

_MAX_LISTED_LEVELS = 6
_MAX_AUDITED_VARIABLES = 30
type _Partitions = Iterator[tuple[Hashable, Partition]]


class CountAudit:
    """The counts of `evaluation` that `disclosure` allows. `profiles` are Table 1's columns."""

    def __init__(
        self, evaluation: Evaluation, profiles: Sequence[Profile], disclosure: Disclosure
    ) -> None:
        self.disclosure = disclosure
        self._evaluation, self._profiles = evaluation, profiles
        sides = [evaluation.splits.folds[0].train, evaluation.splits.test_rows][-len(profiles) :]
        self.sides = [evaluation.cohort.select_last_rows(rows) for rows in sides]
        """The cohort's rows in each column of Table 1; none for a saved model's training data."""
        self._counts = disclosure.audit_partitions(dict(self._iter_partitions()))

    def get_strata(self, label: str, side: int = -1) -> DisclosedPartition:
        """Return the encounters on `side` in each stratum of `label`, then those with no label."""
        return self._counts["strata", label, side % len(self.sides)]

    def list_levels(self, variable: str) -> list[str]:
        """Return the values of `variable` that Table 1 lists; none if it is numeric."""
        return list(self._profiles[0]["variables"][variable].get("levels", {}))[:_MAX_LISTED_LEVELS]

    def get_levels(self, variable: str, side: int) -> DisclosedPartition:
        """Return the encounters on `side` with each listed value of `variable`, another or none."""
        if audited := self._counts.get(("levels", variable, side)):
            return audited
        profile = self._profiles[side]
        summary = profile["variables"].get(variable, {"known": 0})
        counts = [summary.get("levels", {}).get(level, 0) for level in self.list_levels(variable)]
        missing_count = profile["encounters"] - summary["known"]
        return self.disclosure.audit_counts(
            [*counts, summary["known"] - sum(counts), missing_count]
        )

    def get_unknown_reasons(self, label: str) -> DisclosedPartition | None:
        """Return the encounters without `label`, by the exclusion steps of the targets' flow."""
        return self._counts.get(("reasons", label))

    def get_folds(self, label: str | None = None, stratum: int | None = None) -> DisclosedPartition:
        """Return the encounters in each fold: all of them, or those in `stratum` of `label`."""
        return self._counts["folds", label, stratum]

    def get_group_sizes(self, label: str, column: int) -> DisclosedPartition:
        """Return the encounters with `label` in each group of the subgroup column at `column`."""
        return self._counts["groups", label, column]

    def get_confusion(
        self, method: str | None, outcome: Outcome, *group: int
    ) -> list[DisclosedPartition]:
        """Return each row of the confusion matrix of `method` for `outcome`.

        A `method` of None is `Evaluation.assess_selection`. `group` is empty for all held-out rows,
        or else the index of a subgroup column and the index of a reportable group in it.
        """
        label = outcome.label.name
        keys = [
            ("confusion", method, label, *group, stratum)
            for stratum in range(outcome.agreement_shape[0])
        ]
        if keys[0] in self._counts:
            return [self._counts[key] for key in keys]
        result = self._evaluation.compute_breakdowns(str(method), label)[group[0]].groups[group[1]]
        return [
            self.disclosure.audit_counts(np.bincount(row.cells, minlength=row.cell_count).tolist())
            for _, row in _partition_confusion((), outcome, result)
        ]

    def _iter_partitions(self) -> _Partitions:
        """Yield the partitions in order of precedence: later ones are the first to lose detail."""
        evaluation, folds = self._evaluation, self._evaluation.splits.folds
        labels = [
            (outcome.label.name, outcome.assign_strata(y), len(outcome.stratum_names))
            for outcome, y in zip(evaluation.outcomes, evaluation.targets.y.T, strict=True)
        ]
        for side, rows in enumerate(self.sides):
            for name, strata, count in labels:
                # The modulus maps UNKNOWN, which is -1, to the last cell.
                yield ("strata", name, side), Partition(rows, strata[rows] % (count + 1), count + 1)
        yield from self._partition_unknown_labels()
        selection = {None: evaluation.assess_selection()} if evaluation.assessments else {}
        for method, assessment in (*selection.items(), *evaluation.assessments.items()):
            for name, result in assessment.labels.items():
                yield from _partition_confusion((method, name), result.outcome, result)
        yield from self._partition_variables()
        for method in evaluation.subgroup_methods:
            for outcome in evaluation.outcomes:
                breakdowns = evaluation.compute_breakdowns(method, outcome.label.name)
                for column, breakdown in enumerate(breakdowns):
                    yield from _partition_groups(method, outcome, column, breakdown)
        rows, cells, _, _ = all_folds = _concatenate_cells([fold.test for fold in folds])
        yield ("folds", None, None), all_folds
        for name, strata, count in labels:
            for stratum in range(count):
                mask = strata[rows] == stratum
                yield ("folds", name, stratum), Partition(rows[mask], cells[mask], len(folds))

    def _partition_unknown_labels(self) -> _Partitions:
        targets = self._evaluation.targets
        yield "unlabelled", _concatenate_cells([np.flatnonzero(~targets.is_known.any(axis=1))])
        for label, is_known in zip(targets.labels, targets.is_known.T, strict=True):
            steps = [step for step in targets.flow if step.label == label.name]
            counts = [step.count for step in steps if step.kind == "left out"]
            if counts and sum(counts) == len(rows := np.flatnonzero(~is_known)):
                # Only the total relates these cells to others, so rows can be assigned arbitrarily.
                cells = np.repeat(np.arange(len(counts)), counts)
                yield ("reasons", label.name), Partition(rows, cells, len(counts))

    def _partition_variables(self) -> _Partitions:
        """Yield the subgroup columns, then up to `_MAX_AUDITED_VARIABLES` categorical variables."""
        variables, summaries = self._evaluation.cohort.variables, self._profiles[0]["variables"]
        columns = [grouping.column for grouping in self._evaluation.groupings]
        categorical = [name for name in summaries if "levels" in summaries[name]]
        for name in dict.fromkeys([*columns, *categorical[:_MAX_AUDITED_VARIABLES]]):
            if name not in summaries or name not in variables.columns:
                continue
            levels, values = self.list_levels(name), variables[name]
            text = values.cast(pl.String)
            text = text.str.strip_suffix(".0") if values.dtype.is_numeric() else text
            indices = text.cast(pl.Enum(levels), strict=False).to_physical().cast(pl.Int64)
            cells = indices.fill_null(len(levels)).to_numpy() + values.is_null().to_numpy()
            for side, rows in enumerate(self.sides):
                if len(rows):
                    partition = Partition(rows, cells[rows], len(levels) + 2, is_category=True)
                    yield ("levels", name, side), partition


def _concatenate_cells(cell_rows: Sequence[np.ndarray], *, is_category: bool = False) -> Partition:
    cells = np.repeat(np.arange(len(cell_rows)), [len(rows) for rows in cell_rows])
    return Partition(np.concatenate(cell_rows), cells, len(cell_rows), is_category)


def _partition_confusion(
    key: tuple[Hashable, ...], outcome: Outcome, *results: LabelAssessment | GroupAssessment
) -> _Partitions:
    """Yield each row of the confusion matrix of `results` together, as `outcome` defines it."""
    rows = np.concatenate([result.rows for result in results])
    observed, predicted = np.hstack(
        [outcome.assign_agreement_cells(result.predictions) for result in results]
    )
    row_count, column_count = outcome.agreement_shape
    for stratum in range(row_count):
        mask = observed == stratum
        yield ("confusion", *key, stratum), Partition(rows[mask], predicted[mask], column_count)


def _partition_groups(
    method: str, outcome: Outcome, column: int, breakdown: Breakdown
) -> _Partitions:
    label, groups = outcome.label.name, breakdown.groups
    sizes = _concatenate_cells([group.rows for group in groups], is_category=True)
    yield ("groups", label, column), sizes
    if outcome.evaluator.layout.case_stratum is None and outcome.agreement_shape[0] > 1:
        return  # The page shows neither counts nor rates by stratum for these groups.
    # The other groups' cells are not on the page, but their sum is the total less those that are.
    if others := [group for group in groups if not group.is_reportable]:
        yield from _partition_confusion((method, label, column, "others"), outcome, *others)
    for index, group in enumerate(groups):
        if group.is_reportable:
            yield from _partition_confusion((method, label, column, index), outcome, group)

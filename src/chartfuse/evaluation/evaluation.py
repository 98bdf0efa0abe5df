"""All methods of a run, evaluated and compared on the same held-out rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.evaluation.assessment import Assessment, HeldOutPredictions, assess_predictions
from chartfuse.evaluation.groups import Grouping, Subgroup, assign_groups
from chartfuse.evaluation.splits import Splits
from chartfuse.evaluation.subgroups import Breakdown, compute_breakdowns
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.estimates import Difference, correct_holm
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.outcomes.registry import get_outcome

_SIMPLE_METHODS = ("structured", "text-ngrams", "image")
type Assessments = Mapping[str, Assessment]


class Ablation(NamedTuple):
    """Two methods, of which `method` also reads `added_modalities`."""

    added_modalities: str
    method: str
    reduced_method: str
    is_exact: bool
    """Whether the methods differ only in their modalities."""


class Evaluation:
    """The assessments of methods that predicted `targets` of `cohort` under `splits`.

    `seed` determines the bootstrap resamples. `subgroups`, `primary` and `baseline` are the study's
    settings of those names.
    """

    def __init__(
        self,
        cohort: Cohort,
        targets: Targets,
        splits: Splits,
        *,
        seed: int = 0,
        subgroups: tuple[str | Subgroup, ...] = (),
        primary: str | None = None,
        baseline: str | None = None,
    ) -> None:
        self.cohort, self.splits, self.seed = cohort, splits, seed
        self.targets = splits.reweight_targets(targets)
        self.outcomes = [get_outcome(label) for label in targets.labels]
        self.assessments: dict[str, Assessment] = {}
        self._subgroups, self._primary, self._baseline = subgroups, primary, baseline
        self._breakdowns: dict[tuple[str, str], list[Breakdown]] = {}
        self._nested: dict[tuple[str, ...], Assessment] = {}
        self.is_complete = True
        """False while some of the run's methods have not finished."""

    def add_predictions(self, held_out: HeldOutPredictions) -> None:
        """Assess `held_out`, replacing any earlier assessment of its method."""
        self.assessments[held_out.method] = assess_predictions(held_out, self.targets, self.seed)
        self._nested.clear()
        self._breakdowns = {k: v for k, v in self._breakdowns.items() if k[0] != held_out.method}

    @property
    def selected(self) -> str | None:
        """The method with the best inner validation score."""
        return next(iter(rank_methods(self.assessments)), None)

    @property
    def recommended(self) -> str | None:
        """The selected method, if the run is complete and it beats chance on some label."""
        return self.selected if self.is_complete and self.list_predictable_labels() else None

    @property
    def primary(self) -> str | None:
        """The study's primary method, if it has an assessment."""
        return self._primary if self._primary in self.assessments else None

    @property
    def baseline(self) -> str | None:
        """The study's baseline, or else the best simple method, or else the cheapest method."""
        simple = (name for name in rank_methods(self.assessments) if name in _SIMPLE_METHODS)
        candidates = self._baseline, *simple, *self.assessments
        return next((name for name in candidates if name in self.assessments), None)

    @property
    def baseline_pairs(self) -> list[tuple[str, str]]:
        """Each other method, paired with the baseline."""
        baseline = str(self.baseline)
        return [(name, baseline) for name in self.assessments if name != baseline]

    @property
    def comparator_pairs(self) -> list[tuple[str, str]]:
        """The selected method, paired with each column of `task.scores` and `task.risks`."""
        return [
            (str(self.selected), name)
            for name, result in self.assessments.items()
            if result.held_out.is_comparator
        ]

    @property
    def subgroup_methods(self) -> list[str]:
        """The methods whose performance is reported by subgroup."""
        return [name for name in dict.fromkeys([self.selected, self.primary]) if name]

    @cached_property
    def groupings(self) -> list[Grouping]:
        """The groups of each of the study's subgroup columns."""
        return [assign_groups(self.cohort, subgroup) for subgroup in self._subgroups]

    def assess_selection(self) -> Assessment:
        """Return the lower of the selected method's own and its nested assessment."""
        return min(
            self.assessments[str(self.selected)],
            self._assess_nested(),
            key=lambda assessment: np.nansum(
                [result.primary_estimate.value for result in assessment.labels.values()]
            ),
        )

    def _assess_nested(self) -> Assessment:
        """Assess each fold's predictions by the method that its own training rows select.

        Under cross-validation `selected` depends on every fold's labels, so its own metrics are
        optimistic.
        """
        methods = select_by_fold(self.assessments)
        key = tuple(methods.values())
        if len(set(key)) < 2:
            return self.assessments[key[0] if key else str(self.selected)]
        if key not in self._nested:
            held_out = merge_folds(self.assessments, methods)
            self._nested[key] = assess_predictions(held_out, self.targets, self.seed)
        return self._nested[key]

    def list_predictable_labels(self) -> list[str]:
        """Return the labels for which the selected method's interval lies above chance."""
        if not self.assessments:
            return []
        assessments = self._assess_nested(), self.assessments[str(self.selected)]
        return [
            outcome.label.name
            for outcome in self.outcomes
            if all(
                assessment.labels[outcome.label.name].primary_estimate.low
                > outcome.evaluator.chance_level
                for assessment in assessments
            )
        ]

    def compute_breakdowns(self, method: str, label: str) -> list[Breakdown]:
        """Return the performance of `method` for `label` in each of `groupings`, with caching."""
        if (method, label) not in self._breakdowns:
            assessment = self.assessments[method]
            self._breakdowns[method, label] = compute_breakdowns(
                assessment.labels[label], self.groupings, assessment.bootstrap
            )
        return self._breakdowns[method, label]

    def tabulate_metrics(self) -> pl.DataFrame:
        """Return the rows of metrics.csv."""
        names = dict.fromkeys(("method", "label", "metric"), pl.String)
        schema = names | dict.fromkeys(("value", "low", "high"), pl.Float64)
        rows = []
        for method, outcome, key, suffix, *numbers in self._iter_metric_rows():
            cells = outcome.evaluator.tabulate_key(key)
            row = dict(zip(schema, (method, outcome.label.name, None, *numbers), strict=True))
            rows.append(row | cells | {"metric": f"{cells['metric']}{suffix}"})
        schema |= {name: pl.String for row in rows for name in row if name not in schema}
        return pl.DataFrame(rows, schema).fill_nan(None)

    def _iter_metric_rows(
        self,
    ) -> Iterator[tuple[str, Outcome, MetricKey, str, float, float, float]]:
        nested_method = self.selected if select_by_fold(self.assessments) else None
        for method, assessment in self.assessments.items():
            for label, result in assessment.labels.items():
                outcome = result.outcome
                for key, estimate in result.metrics.items():
                    yield method, outcome, key, "", estimate.value, estimate.low, estimate.high
                for key in result.metrics if result.fold_metrics else ():
                    for name, value in zip(
                        ("mean", "sd"), result.summarize_folds(key), strict=True
                    ):
                        yield method, outcome, key, f"_fold_{name}", value, np.nan, np.nan
                if method == nested_method:
                    for key, nested in self._assess_nested().labels[label].metrics.items():
                        yield method, outcome, key, "_nested", nested.value, nested.low, nested.high

    def tabulate_differences(self) -> pl.DataFrame:
        """Return each method's paired differences from the baseline, then `comparator_pairs`."""
        other_pairs = [pair for pair in self.comparator_pairs if pair[1] != self.baseline]
        rows = [
            (*pair, outcome.label.name, metric.name, *difference[:5])
            for pairs in (self.baseline_pairs, other_pairs)
            for outcome in self.outcomes
            for metric in outcome.evaluator.select_metrics("differences")
            for pair, difference in zip(
                pairs,
                compute_differences(self.assessments, pairs, outcome.label.name, metric.key),
                strict=True,
            )
        ]
        names = dict.fromkeys(("method", "against", "label", "metric"), pl.String)
        numbers = dict.fromkeys(("value", "low", "high", "p", "p_holm"), pl.Float64)
        return pl.DataFrame(rows, names | numbers, orient="row").fill_nan(None)


def rank_methods(assessments: Assessments) -> list[str]:
    """Return the methods of `assessments` by descending inner validation score.

    Ties keep their order, in which the cheapest method is first. Held-out rows have no effect.
    """
    return sorted(
        assessments, key=lambda name: -np.nan_to_num(assessments[name].held_out.inner_auroc or 0.0)
    )


def select_by_fold(assessments: Assessments) -> dict[str, str]:
    """Return, by fold name, the method with the best inner score on that fold's training rows.

    The result is empty unless several `assessments` were cross-validated.
    """
    scores = {
        name: result.held_out.inner_auroc_by_fold
        for name, result in assessments.items()
        if not result.held_out.is_comparator
    }
    folds = next(iter(scores.values()), {})
    if len(scores) < 2 or len(folds) < 2:
        return {}
    return {
        fold: max(scores, key=lambda name: np.nan_to_num(scores[name].get(fold) or 0.0))
        for fold in folds
    }


def merge_folds(assessments: Assessments, methods: dict[str, str]) -> HeldOutPredictions:
    """Return each fold's predictions in `assessments` from the method that `methods` names."""
    first = next(iter(assessments.values())).held_out
    probabilities = [table.copy() for table in first.probabilities]
    predicted = first.predicted.copy()
    for fold, method in methods.items():
        source, rows = assessments[method].held_out, np.asarray(first.folds) == fold
        predicted[rows] = source.predicted[rows]
        for table, source_table in zip(probabilities, source.probabilities, strict=True):
            table[rows] = source_table[rows]
    return replace(first, probabilities=probabilities, predicted=predicted)


def compute_differences(
    assessments: Assessments, pairs: Sequence[tuple[str, str]], label: str, key: MetricKey
) -> list[Difference]:
    """Return the metric `key` of `label` for the first minus the second method of each of `pairs`.

    The methods name entries of `assessments`. Holm's correction is over the pairs. Each pair is
    compared on the rows that both predicted.
    """
    differences = [
        first.estimate_shared_rows(label, second)[key].subtract(
            second.estimate_shared_rows(label, first)[key]
        )
        for first, second in ((assessments[name] for name in pair) for pair in pairs)
    ]
    corrected = correct_holm(np.array([difference.p for difference in differences]))
    return [
        difference._replace(p_holm=p) for difference, p in zip(differences, corrected, strict=True)
    ]


def find_ablations(assessments: Assessments) -> list[Ablation]:
    """Return the pairs of methods in `assessments` that show what a modality adds.

    These are the exact ablations and, for each step in modalities that has none, the best method
    on each side.
    """
    descriptions = {name: result.held_out.description for name, result in assessments.items()}
    modalities = {
        name: frozenset(description["modalities"]) - {"entities"}
        for name, description in descriptions.items()
        if description.get("modalities")
    }
    exact_pairs = [
        (full, reduced)
        for full, reduced in permutations(modalities, 2)
        if modalities[reduced] < modalities[full]
        and _get_design(descriptions[full]) == _get_design(descriptions[reduced])
    ]
    exact_steps = {(modalities[full], modalities[reduced]) for full, reduced in exact_pairs}
    ranking = rank_methods(assessments)
    best = {
        inputs: next(name for name in ranking if modalities.get(name) == inputs)
        for inputs in modalities.values()
    }
    nearest_pairs = [
        (best[superset], best[subset])
        for superset, subset in permutations(best, 2)
        if subset < superset
        and (superset, subset) not in exact_steps
        and not any(subset < between < superset for between in best)
    ]
    return [
        Ablation(
            ", ".join(sorted(modalities[full] - modalities[reduced])),
            full,
            reduced,
            (full, reduced) in exact_pairs,
        )
        for full, reduced in exact_pairs + nearest_pairs
    ]


def _get_design(description: dict[str, Any]) -> tuple[Any, ...]:
    """Return the learner and settings of a method's `description`, without its modalities."""
    settings = description.get("settings", {})
    learner = description.get("learner", description.get("method"))
    return learner, {key: value for key, value in settings.items() if key != "modalities"}

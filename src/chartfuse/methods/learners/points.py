"""`points`: a bedside score of a few yes/no items, each with a whole number of points."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, override

import numpy as np
from pydantic import Field
from scipy import sparse

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.features.fact_columns import get_numbers, round_to_step, select_facts
from chartfuse.features.facts import COUNT, MISSING, ColumnKey, Facts
from chartfuse.features.matrices import count_pairs, count_patients_per_column
from chartfuse.features.union import FeatureUnion, create_block_union
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import FittedHead, fit_labels
from chartfuse.methods.heads.points import PointsHead, predict_totals
from chartfuse.methods.learner import FitResult, Inputs, MethodSettings, Prediction, State
from chartfuse.methods.learners.feature_learner import FeatureLearner, FittedFeatures
from chartfuse.outcomes.registry import get_outcome

_BLOCK = "structured"
_BEDSIDE_STATISTIC = re.compile("$|last|least|greatest")
"""A variable, or a result that can be read off a chart without arithmetic."""
_CUT_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98)
_MAX_DISCRETE_VALUES = 16


class PointsSettings(MethodSettings):
    """The settings of `PointsLearner`."""

    max_items: int = Field(default=8, ge=1, le=30)
    """The score has at most this many items."""
    max_points: int = Field(default=5, ge=1, le=20)
    """An item adds or subtracts at most this many points."""
    max_values: int = Field(default=5, ge=1)
    """An item lists at most this many categories of one variable, or codes of one kind."""
    selected: tuple[str, ...] | None = None
    """The variables, tests, codes or kinds of code that items may use. The default is all."""


class Item(NamedTuple):
    """A yes/no question about a chart. A missing value is a no. Stored as a JSON list."""

    source: str
    details: Sequence[str]
    """One statistic of a number, or else the categories or codes of which any one is a yes."""
    cut: float | None = None
    is_below: bool = False
    """Whether a number is a yes below `cut`, and not from `cut` on."""

    def __str__(self) -> str:
        if self.cut is None:
            return f"{self.source}: {' or '.join(self.details)}"
        name = f"{self.source} ({self.details[0]})" if self.details[0] else self.source
        return f"{name} {'<' if self.is_below else '≥'} {self.cut:.10g}"

    def list_keys(self) -> list[ColumnKey]:
        """Return the keys of the facts that the item reads."""
        return [(self.source, detail, self.cut is not None) for detail in self.details]


class Score(NamedTuple):
    """The score of one label. `weights` are the intercepts and slopes on the total."""

    items: list[Item]
    points: list[int]
    weights: np.ndarray


@dataclass(frozen=True)
class FittedPoints(FittedFeatures):
    """The fitted state of `PointsLearner`."""

    scores: list[Score]
    """One for each label."""


class PointsLearner(FeatureLearner[FittedPoints]):
    """Turns the structured inputs into candidate items, from which `PointsHead` selects."""

    Settings = PointsSettings

    @override
    def create_features(self) -> FeatureUnion:
        return create_block_union([_BLOCK], self.task.language, selected=self.settings.selected)

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedPoints]:
        features, facts = self.create_features().fit(inputs, targets.patients), inputs[_BLOCK]
        state = features.get_structured_state()
        items = list(_list_candidates(facts, state.columns.list_keys() if state else []))
        is_met = _evaluate_items(facts, items)
        is_frequent = count_patients_per_column(is_met, targets.patients) >= MIN_CELL_COUNT
        items = [items[index] for index in np.flatnonzero(is_frequent)]
        flags = (index for index, item in enumerate(items) if item.cut is None)
        groups = [np.array([*group]) for _, group in groupby(flags, lambda x: items[x].source)]
        limits = self.settings.model_dump(include={"max_items", "max_points", "max_values"})
        head = PointsHead([group for group in groups if len(group) > 2], **limits)
        heads, out_of_fold = fit_labels(head, [is_met[:, is_frequent]], targets, self.seed)
        fitted = FittedPoints(features, [_build_score(head, items) for head in heads])
        return FitResult(fitted, out_of_fold)

    @override
    def predict(
        self, fitted: FittedPoints, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        values = []
        for score, label in zip(fitted.scores, labels, strict=True):
            totals = _evaluate_items(inputs[_BLOCK], score.items) @ np.array(score.points, float)
            values.append(predict_totals(score.weights, totals, get_outcome(label)))
        return Prediction(values)

    @override
    def to_state(self, fitted: FittedPoints) -> State:
        scores = [score._asdict() for score in fitted.scores]
        return {"sources": fitted.features.to_stored(), "scores": scores}

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedPoints:
        scores = [
            Score([Item(*item) for item in score["items"]], score["points"], score["weights"])
            for score in state["scores"]
        ]
        return FittedPoints(self.create_features().restore(state["sources"]), scores)


def _list_candidates(facts: Facts, keys: list[ColumnKey]) -> Iterator[Item]:
    numeric = [key for key in keys if key[2] and _BEDSIDE_STATISTIC.match(key[1])]
    # Of statistics that are equal, as with one result for each test, the first is selected.
    numeric.sort(key=lambda key: (key[0].lower(), not key[1].startswith("last")))
    columns = select_facts(facts, numeric)
    for index, (source, detail, _) in enumerate(numeric):
        numbers = get_numbers(columns, index)
        numbers = numbers[~np.isnan(numbers)]
        cuts = np.unique(numbers)[1:]
        if len(cuts) >= _MAX_DISCRETE_VALUES:
            quantiles = np.quantile(numbers, _CUT_QUANTILES)
            span = quantiles[-3] - quantiles[2] or np.ptp(numbers)
            cuts = np.unique(round_to_step(quantiles, span))
        # The item is the rarer side, so a missing value scores like a typical one.
        yield from (
            Item(source, [detail], x, bool(np.mean(numbers < x) < 0.5)) for x in cuts.tolist()
        )
    for source, detail, is_numeric in keys:
        if not is_numeric and detail not in (COUNT, MISSING):
            yield Item(source, [detail])


def _evaluate_items(facts: Facts, items: Sequence[Item]) -> sparse.csr_array:
    """Return rows of `facts` by `items`, with an entry of 1 for each yes."""
    keys = list(dict.fromkeys(key for item in items for key in item.list_keys()))
    columns, index_by_key = select_facts(facts, keys), {key: i for i, key in enumerate(keys)}
    rows = []
    for item in items:
        indices = [index_by_key[key] for key in item.list_keys()]
        entries = np.concatenate([np.arange(*columns.indptr[x : x + 2]) for x in indices])
        if item.cut is not None:
            entries = entries[(columns.data[entries] < item.cut) == item.is_below]
        rows.append(np.unique(columns.indices[entries]))
    item_indices = np.repeat(np.arange(len(items)), np.array([*map(len, rows)], int))
    return count_pairs(np.concatenate([[], *rows]), item_indices, (len(facts), len(items)))


def _build_score(head: FittedHead, candidates: list[Item]) -> Score:
    """Return the items of `head` in the order of `candidates`, which groups them by source."""
    pairs = sorted(zip(head["items"], head["points"], strict=True))
    items = [
        candidates[columns[0]]._replace(details=[candidates[x].details[0] for x in columns])
        for columns, _ in pairs
    ]
    return Score(items, [points for _, points in pairs], head["weights"])

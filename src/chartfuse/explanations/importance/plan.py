"""The measurement of importance in one study: what each fold predicts, and how they combine."""

from collections.abc import Sequence

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.explanations.importance.analysis import ImportanceAnalysis, TableRow
from chartfuse.explanations.importance.input_table import InputTable, tabulate_facts, tabulate_words
from chartfuse.explanations.importance.sample import DonorPairs, draw_pairs
from chartfuse.explanations.importance.swaps import MAX_SWAPPED_INPUTS, Swap, find_facts
from chartfuse.features.facts import compute_facts
from chartfuse.labels.targets import Targets
from chartfuse.methods.learner import Inputs, Scores
from chartfuse.methods.pipeline import Pipeline
from chartfuse.methods.registry import STRUCTURED_MODALITIES


class ImportancePlan:
    """The sample of each fold's `test_rows` of `cohort` and `targets` that all methods share.

    `draw_pairs` describes `training_row_count` and `seed`.
    """

    def __init__(
        self,
        cohort: Cohort,
        targets: Targets,
        test_rows: Sequence[np.ndarray],
        training_row_count: int,
        seed: int,
    ) -> None:
        input_count = cohort.variables.width + cohort.measurements["name"].n_unique()
        swap_count = len(cohort.modalities) + input_count * (input_count <= MAX_SWAPPED_INPUTS)
        self.fold_pairs = draw_pairs(targets, test_rows, training_row_count, swap_count or 1, seed)
        starts = np.cumsum([0, *map(len, test_rows[:-1])])
        shifted = [
            (pairs.rows + start, pairs.donors + start, pairs.weights)
            for pairs, start in zip(self.fold_pairs, starts, strict=True)
        ]
        self._pairs = DonorPairs(*map(np.concatenate, zip(*shifted, strict=True)))
        self._cohort, self._targets = cohort, targets.take(np.concatenate(test_rows))
        self._sampled_rows = np.concatenate(test_rows)[np.unique(self._pairs.rows)]
        self._patients = targets.patients[self._sampled_rows]
        self._words: InputTable | None = None

    def tabulate(
        self,
        pipeline: Pipeline,
        inputs: Inputs,
        swaps: list[Swap],
        values: Sequence[Scores],
        swapped: Sequence[Scores],
    ) -> dict[str, list[TableRow]]:
        """Return the rows of "importance" and "effects" for `pipeline` and its prepared `inputs`.

        For each fold, `values` has the held-out predictions, and `swapped` those under `swaps`.
        """
        tables: dict[str, list[TableRow]] = {"importance": [], "effects": []}
        if not len(rows := self._sampled_rows):
            return tables
        cohort, facts, parts = pipeline.select_inputs(self._cohort), find_facts(inputs), []
        if set(STRUCTURED_MODALITIES) & set(cohort.modalities):
            facts = compute_facts(cohort.take(rows)) if facts is None else facts[rows]
            parts.append(tabulate_facts(facts, cohort, self._patients))
        if "notes" in cohort.modalities:
            self._words = self._words or tabulate_words(cohort.only(["notes"]).take(rows))
            parts.append(self._words)
        folds = np.repeat(np.arange(len(values)), [len(pairs.rows) for pairs in self.fold_pairs])
        table = InputTable.concatenate(parts, len(rows))
        analysis = ImportanceAnalysis(self._targets, self._pairs, folds, swaps, table, facts)
        for index in range(len(self._targets.labels)):
            importance, effects = analysis.tabulate_label(
                index,
                np.concatenate([scores[index] for scores in values])[self._pairs.rows],
                np.concatenate([scores[index] for scores in swapped], axis=1),
            )
            tables["importance"] += importance
            tables["effects"] += effects
        return tables

"""Fitting one method to each fold of a study, in this process or on workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from chartfuse.agents.generation import Generation, ReindexedGenerations
from chartfuse.cohort import Cohort
from chartfuse.cohort.input_reference import InputReference
from chartfuse.cohort.training_reference import describe_training
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.splits import Splits
from chartfuse.explanations.coefficients import tabulate_coefficients
from chartfuse.explanations.importance.plan import ImportancePlan
from chartfuse.explanations.importance.sample import DonorPairs
from chartfuse.explanations.importance.swaps import Swap, list_swaps, predict_swaps
from chartfuse.explanations.points_table import tabulate_points, tabulate_totals
from chartfuse.labels.targets import Targets
from chartfuse.methods.calibration import OperatingPoints
from chartfuse.methods.display_reference import build_display_reference
from chartfuse.methods.learner import Inputs, Prediction, Scores, merge_generations, take_rows
from chartfuse.methods.pipeline import FittedPipeline, Pipeline
from chartfuse.runtime.progress import track_progress


@dataclass(frozen=True)
class _FoldTask:
    train_rows: np.ndarray
    test_rows: np.ndarray
    """Empty for the final refit."""
    weights: np.ndarray | None
    """The censoring weights of `train_rows`, estimated without the test rows."""
    is_saved: bool
    """Whether the run saves this fit."""
    pairs: DonorPairs | None = None
    """The test rows on which importance is measured."""


@dataclass(frozen=True)
class _FoldResult:
    inner_auroc: float | None
    fit_generations: Sequence[Generation]
    prediction: Prediction
    decisions: np.ndarray
    fitted: Any
    """For the saved fit, its `FittedPipeline`, or that one's state if it comes from a worker."""
    operating_points: OperatingPoints
    swapped: Scores
    """The result of `predict_swaps`."""


class CrossValidator:
    """Validates methods on the `splits` of `cohort` and its `targets`.

    Its own `cohort` holds the encounters that some fold uses, sorted by id, so that the order of
    the rows in a file changes no result. `seed` draws the rows on which importance is measured.
    """

    def __init__(self, cohort: Cohort, targets: Targets, splits: Splits, seed: int = 0) -> None:
        self._folds = splits.folds
        used_rows = np.unique(
            np.concatenate([np.r_[fold.train, fold.test] for fold in self._folds])
        )
        self._rows = cohort.sort_rows_by_id(used_rows)
        positions = np.full(len(cohort), -1)
        positions[self._rows] = np.arange(len(used_rows))
        self.cohort = cohort.take(self._rows)
        self._targets = replace(targets, follow_up=None).take(self._rows)
        fits = [
            (fold.train, fold.test, fold.estimate_training_weights(targets)) for fold in self._folds
        ]
        if splits.refit_rows is not None:
            fits.append((splits.refit_rows, np.arange(0), targets.weights))
        self._tasks: list[_FoldTask] = []
        for number, (train, test, weights) in enumerate(fits, start=1):
            rows = np.sort(positions[train])
            row_weights = None if weights is None else weights[self._rows[rows]]
            test_rows = np.sort(positions[test])
            self._tasks.append(_FoldTask(rows, test_rows, row_weights, number == len(fits)))
        self._test_rows = [task.test_rows for task in self._tasks[: len(self._folds)]]
        self._importance = ImportancePlan(
            self.cohort,
            replace(splits.reweight_targets(targets), follow_up=None).take(self._rows),
            self._test_rows,
            sum(len(task.train_rows) for task in self._tasks),
            seed,
        )
        for index, pairs in enumerate(self._importance.fold_pairs):
            self._tasks[index] = replace(self._tasks[index], pairs=pairs)
        self._training = describe_training(cohort.take(fits[-1][0]))

    def cross_validate(self, pipeline: Pipeline) -> tuple[HeldOutPredictions, FittedPipeline]:
        """Return the held-out predictions of `pipeline`, and the fit that is to be saved."""
        prepared, folds = pipeline.prepare(self.cohort), self._folds
        swaps = list_swaps(pipeline, prepared.inputs, pipeline.select_inputs(self.cohort))
        results, fitted = self._run_tasks(pipeline, prepared.inputs, swaps)
        generations = [prepared.generations]
        for result in results:
            generations += [result.fit_generations, result.prediction.generations]
        fold_results = results[: len(folds)]
        rows = self._rows[np.concatenate(self._test_rows)]
        order = np.argsort(rows)
        fold_names = np.repeat([fold.name for fold in folds], [len(fold.test) for fold in folds])
        values_by_label = zip(*(result.prediction.values for result in fold_results), strict=True)
        inner_aurocs = {
            fold.name: result.inner_auroc for fold, result in zip(folds, fold_results, strict=True)
        }
        defined_aurocs = [auroc for auroc in inner_aurocs.values() if auroc is not None]
        held_out = HeldOutPredictions(
            method=pipeline.name,
            rows=rows[order],
            folds=fold_names[order],
            probabilities=[np.concatenate(values)[order] for values in values_by_label],
            predicted=np.concatenate([result.decisions for result in fold_results])[order],
            inner_auroc=float(np.mean(defined_aurocs)) if defined_aurocs else None,
            inner_auroc_by_fold=inner_aurocs,
            description=fitted.describe(),
            generations=ReindexedGenerations(
                merge_generations(pipeline.learner.run_context, generations), self._rows
            ),
            operating_points_by_fold={
                fold.name: result.operating_points
                for fold, result in zip(folds, fold_results, strict=True)
            },
            tables=self._describe_model(fitted, prepared.inputs, swaps, fold_results),
        )
        return held_out, replace(fitted, extras={**fitted.extras, **self._describe(pipeline)})

    def _describe(self, pipeline: Pipeline) -> dict[str, Any]:
        """Describe the rows of the saved fit: all their inputs, and those that `pipeline` reads."""
        cohort, rows = pipeline.select_inputs(self.cohort), self._tasks[-1].train_rows
        inputs = pipeline.learner.run_context.memoize(
            cohort, "input reference", lambda: InputReference.fit(cohort.take(rows))
        )
        display = pipeline.learner.run_context.memoize(
            cohort, "display reference", lambda: build_display_reference(cohort.take(rows))
        )
        return {"training": self._training, "inputs": inputs, "display": display}

    def _describe_model(
        self, fitted: FittedPipeline, inputs: Inputs, swaps: list[Swap], results: list[_FoldResult]
    ) -> dict[str, list[dict[str, Any]]]:
        """Return the importance in the folds' `results`, and the tables of the saved fit."""
        values, swapped = [x.prediction.values for x in results], [x.swapped for x in results]
        task = self._tasks[-1]
        targets = replace(self._targets.take(task.train_rows), weights=task.weights)
        return self._importance.tabulate(fitted.pipeline, inputs, swaps, values, swapped) | {
            "coefficients": list(tabulate_coefficients(fitted, inputs, task.train_rows, targets)),
            "points": list(tabulate_points(fitted)),
            "points_to_risk": list(tabulate_totals(fitted)),
        }

    def _run_tasks(
        self, pipeline: Pipeline, inputs: Inputs, swaps: list[Swap]
    ) -> tuple[list[_FoldResult], FittedPipeline]:
        """Return the result of each task in order, and the fit of the last one."""
        run_context = pipeline.learner.run_context
        # A learner that queries a model while it fits stays here, and its queries are distributed.
        is_distributed = (
            bool(run_context.executor.ray_address or pipeline.spec.cost.tuned_role)
            and not pipeline.learner.uses_cache_in_fit
            and pipeline.spec.can_be_saved
            and run_context.executor.has_workers()
        )
        fit_folds = partial(_fit_folds, pipeline, inputs, self._targets, swaps, is_distributed)
        results: dict[int, _FoldResult] = {}
        with track_progress(pipeline.name, len(self._tasks)) as advance:
            for batch in run_context.map_batches(
                fit_folds, self._tasks, 1, local=not is_distributed
            ):
                advance(len(batch.keys() - results.keys()))
                results |= batch
        ordered = [results[index] for index in range(len(self._tasks))]
        fitted = ordered[-1].fitted
        return ordered, pipeline.restore(fitted) if is_distributed else fitted


def _fit_folds(
    pipeline: Pipeline,
    inputs: Inputs,
    targets: Targets,
    swaps: list[Swap],
    is_distributed: bool,
    tasks: Sequence[_FoldTask],
) -> Iterator[dict[int, _FoldResult]]:
    def fit_fold(task: _FoldTask) -> _FoldResult:  # Its own frame frees each fit before the next.
        training_targets = replace(targets.take(task.train_rows), weights=task.weights)
        result = pipeline.fit(take_rows(inputs, task.train_rows), training_targets)
        fitted, prediction, decisions = result.fitted, Prediction([]), np.arange(0)
        swapped = []
        if task.pairs is not None:
            test_inputs = take_rows(inputs, task.test_rows)
            prediction = fitted.predict_prepared(test_inputs)
            decisions = fitted.decide(prediction.values)
            swapped = predict_swaps(fitted, test_inputs, prediction.values, task.pairs, swaps)
        saved = (fitted.to_state() if is_distributed else fitted) if task.is_saved else None
        return _FoldResult(
            fitted.inner_auroc,
            result.generations,
            prediction,
            decisions,
            saved,
            fitted.operating_points,
            swapped,
        )

    return ({index: fit_fold(task)} for index, task in enumerate(tasks))

"""What a method's agents add to its accuracy, and whether their text and its risks repeat."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.methods.learner import Inputs, Prediction, Scores, State
from chartfuse.methods.pipeline import FittedPipeline, Pipeline
from chartfuse.runtime.timings import Timings
from chartfuse.study.cross_validator import CrossValidator

_SAMPLE_FRACTION, _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 0.05, 2, 16
_STAGE = "rescoring"


def audit_agents(
    fitted: FittedPipeline,
    held_out: HeldOutPredictions,
    validator: CrossValidator,
    evaluation: Evaluation,
) -> dict[str, Any]:
    """Return JSON values on the agents of `fitted`, whose `held_out` came from `validator`.

    `rescored` compares two scorings of a sample. If the method can run without its agents, `gains`
    has, by label, the paired difference that they make to the primary metric of `evaluation`.
    """
    pipeline = fitted.pipeline
    audit: dict[str, Any] = {"rescored": _rescore_sample(fitted, validator.cohort)}
    if learner := pipeline.learner.remove_agents():
        with learner.run_context.timings.ignore_items():
            ablated, _ = validator.cross_validate(replace(pipeline, learner=learner))
        full, reduced = (
            assess_predictions(predictions, evaluation.targets, evaluation.seed).labels
            for predictions in (held_out, ablated)
        )
        audit["gains"] = {
            label: {
                "with": full[label].primary_estimate.value,
                "without": reduced[label].primary_estimate.value,
                "difference": full[label].primary_estimate.subtract(
                    reduced[label].primary_estimate
                )[:4],
            }
            for label in full
        }
    return audit


def _rescore_sample(fitted: FittedPipeline, cohort: Cohort) -> dict[str, Any]:
    """Score a sample of `cohort` from the run's cache, and then from a cache of its own.

    The second scoring generates every text again, in another batch. A rerun finds both cached.
    """
    learner = fitted.pipeline.learner
    run_context, rng = learner.run_context, np.random.default_rng(learner.seed)
    size = int(np.clip(_SAMPLE_FRACTION * len(cohort), _MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE))
    sample = cohort.take(np.sort(rng.permutation(len(cohort))[:size]))
    with run_context.timings.ignore_items():
        first = _score_sample(fitted, sample)
    with (
        run_context.timings.measure_stage(_STAGE),
        run_context.use_cache_directory(run_context.cache.directory / _STAGE, Timings()),
    ):
        second = _score_sample(fitted, sample)
    pairs = zip(fitted.labels, first.values, second.values, strict=True)
    return {
        "charts": len(sample),
        "changed": len({row for row, _ in _list_texts(first) ^ _list_texts(second)}),
        "largest_changes": {
            label.name: float(np.abs(after - before).max()) for label, before, after in pairs
        },
    }


def _score_sample(fitted: FittedPipeline, sample: Cohort) -> Prediction:
    """With a cluster, a worker scores `sample`, because the driver may have no room for a model."""
    pipeline, learner = fitted.pipeline, fitted.pipeline.learner
    if not learner.run_context.executor.ray_address or learner.uses_cache_in_fit:
        return fitted.predict(sample)
    prepared, predict = (
        fitted.prepare(sample),
        partial(_predict_inputs, pipeline, fitted.to_state()),
    )
    batches = list(learner.run_context.map_batches(predict, [prepared.inputs], 1))
    return Prediction(next(batch[0] for batch in batches if batch), prepared.generations)


def _predict_inputs(
    pipeline: Pipeline, state: State, items: Sequence[Inputs]
) -> Iterator[dict[int, Scores]]:
    fitted = pipeline.restore(state)
    return ({index: fitted.predict_prepared(inputs).values} for index, inputs in enumerate(items))


def _list_texts(prediction: Prediction) -> set[tuple[int, str]]:
    return {(generation.row, generation.text) for generation in prediction.generations}

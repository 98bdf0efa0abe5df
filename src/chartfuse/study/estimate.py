"""Estimating a command's run time, from each method's registered cost and from a timed sample."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.isolation import run_or_raise_faults
from chartfuse.labels.targets import Label
from chartfuse.methods.model import Model
from chartfuse.methods.pipeline import Pipeline
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import format_duration, log
from chartfuse.study.method_cost import count_note_bytes, estimate_method
from chartfuse.study.study_file import Study

ConfirmCallback = Callable[[str], bool]
"""A function that asks the user a question, and returns whether to continue."""

_MIN_LOGGED_SECONDS, _MIN_CONFIRMED_SECONDS = 60, 3600
_INITIAL_SAMPLE_SIZES, _MAX_CACHED_SAMPLES = (32, 16, 8, 4), 3
_MIN_TIMED_SECONDS, _MIN_SAMPLE_SECONDS, _MAX_SAMPLE_SECONDS = 60, 10, 300
_BYTES_PER_MEASUREMENT = 10
_SECONDS_PER_MODEL_LOAD = 3


def estimate_methods(
    study: Study, cohort: Cohort, labels: Sequence[Label] = ()
) -> dict[str, float]:
    """Return the seconds that each method of `study` takes on `cohort` with an empty cache.

    Nothing is loaded or timed. A stage that several methods share counts for the first of them.
    `labels` rule out the methods that cannot predict them.
    """
    run_context, seconds, counted_stages = study.create_run_context(), {}, set[Hashable]()
    for name in study.list_method_names(cohort, labels):
        estimate = estimate_method(study, cohort, study.create_model(name, run_context))
        stages = estimate.prepare_seconds
        seconds[name] = estimate.validation_seconds + sum(
            stages[key] + _SECONDS_PER_MODEL_LOAD for key in stages.keys() - counted_stages
        )
        counted_stages.update(stages)
    return seconds


def estimate_run(study: Study, cohort: Cohort, pipelines: Mapping[Model, Pipeline]) -> float:
    """Return the seconds to validate the `pipelines` of `study` on `cohort`.

    The label-free stages that look slow are timed on a sample.
    """
    estimates = {model: estimate_method(study, cohort, model) for model in pipelines}
    slow_models = [
        model
        for model, estimate in estimates.items()
        if sum(estimate.prepare_seconds.values()) > _get_min_timed_seconds(study)
    ]
    stages = {
        key: seconds
        for estimate in estimates.values()
        for key, seconds in estimate.prepare_seconds.items()
    }

    def prepare_slow_methods(sample: Cohort) -> None:
        for model in slow_models:
            pipelines[model].learner.prepare_cohort(model.select_modalities(sample))

    slow_stages = {key for model in slow_models for key in estimates[model].prepare_seconds}
    prepare_seconds = 0.0
    if size := _choose_sample_size(study, cohort, sum(stages[key] for key in slow_stages)):
        run_context = slow_models[0].run_context
        prepare_seconds = _time_sample(cohort, size, run_context, prepare_slow_methods)
        stages = {key: stages[key] for key in stages.keys() - slow_stages}
    prepare_seconds += sum(stages.values()) + _SECONDS_PER_MODEL_LOAD * len(stages)
    return prepare_seconds + sum(estimate.validation_seconds for estimate in estimates.values())


def estimate_summaries(
    study: Study, cohort: Cohort, run_context: RunContext, summarize: Callable[[Cohort], object]
) -> float:
    """Return the seconds that `summarize` takes on the `cohort` of `study` in `run_context`."""
    estimate = estimate_method(study, cohort, Model("moma", {}, run_context))
    seconds = sum(estimate.prepare_seconds.values())
    size = _choose_sample_size(study, cohort, seconds)
    return _time_sample(cohort, size, run_context, summarize) if size else seconds


def announce_estimate(seconds: float, confirm: ConfirmCallback | None) -> None:
    """Log `seconds` if over a minute. Over an hour, raise InputError unless `confirm` agrees."""
    if seconds < _MIN_LOGGED_SECONDS:
        return
    log.info("This will take about %s.", format_duration(seconds))
    if seconds > _MIN_CONFIRMED_SECONDS and confirm and not confirm("Continue?"):
        raise InputError(
            "The run was cancelled after its estimate. For a shorter run, use --limit, --methods, "
            "a smaller models.preset or a lower agents.max_tokens."
        )


def _get_min_timed_seconds(study: Study) -> float:
    """A server's speed is unknown, so its work is timed even if it looks short."""
    return _MIN_SAMPLE_SECONDS if study.models.endpoint else _MIN_TIMED_SECONDS


def _choose_sample_size(study: Study, cohort: Cohort, seconds: float) -> int:
    """Return the size of the first sample to time, for work of about `seconds`, or 0 for none.

    A large model on a local CPU could spend an hour on a large sample before any estimate.
    """
    is_remote = bool(study.run.ray or study.models.endpoint)
    sizes = (
        size
        for size in _INITIAL_SAMPLE_SIZES
        if 4 * size <= len(cohort)
        and (is_remote or seconds * size / len(cohort) <= _MAX_SAMPLE_SECONDS)
    )
    return next(sizes, 0) if seconds > _get_min_timed_seconds(study) else 0


def _time_sample(
    cohort: Cohort, sample_size: int, run_context: RunContext, function: Callable[[Cohort], object]
) -> float:
    """Extrapolate the seconds that `function` still takes on `cohort`, from samples.

    The samples' results are cached. Their size doubles from `sample_size` until fixed costs are
    negligible.
    """
    remaining, timings = _sort_by_chart_size(cohort), run_context.timings
    seconds, cached_sample_count = 0.0, 0
    # A run that was stopped after its estimate has left its samples in the cache.
    while 2 * sample_size <= len(remaining) and cached_sample_count < _MAX_CACHED_SAMPLES:
        indices = (2 * np.arange(sample_size) + 1) * len(remaining) // (2 * sample_size)
        rows, remaining = np.sort(remaining[indices]), np.delete(remaining, indices)
        computed_before, seconds_before = timings.count_misses(), timings.sum_seconds()
        with timings.discount_items():
            run_or_raise_faults(cohort.take(rows), function)
        if timings.count_misses() == computed_before:
            cached_sample_count += 1
            continue
        elapsed = timings.sum_seconds() - seconds_before
        seconds = elapsed * len(remaining) / sample_size
        if elapsed > _MIN_SAMPLE_SECONDS:
            break
        sample_size *= 2
    return seconds


def _sort_by_chart_size(cohort: Cohort) -> np.ndarray:
    """Return the rows by image count and then text size, so a systematic sample is stratified."""
    measurement_counts = np.bincount(cohort.measurements["row"], minlength=len(cohort))
    text_bytes = count_note_bytes(cohort) + _BYTES_PER_MEASUREMENT * measurement_counts
    image_counts = np.bincount(cohort.images["row"], minlength=len(cohort))
    return np.lexsort([cohort.encounters["id"].rank().to_numpy(), text_bytes, image_counts])

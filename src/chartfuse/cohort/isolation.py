"""Attribution of errors and warnings to the charts that cause them, by bisection."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from polars.exceptions import PanicException

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.faults import (
    InvalidChartsError,
    collect_warnings,
    emit_warning,
    get_max_fault_count,
)
from chartfuse.runtime.errors import (
    EXPECTED_ERRORS,
    ChartError,
    InputError,
    InternalError,
    describe_error,
)
from chartfuse.runtime.progress import log

_MAX_LOGGED_FAULTS = 20
_MAX_ISOLATED_FAULTS = 20
"""The limit in training. Each fault costs several calls of a model that may be slow to load."""
_TRAINING_PROBE_COUNT = 3
_SCORING_PROBE_COUNT = 20


@dataclass(frozen=True)
class IsolationResult[T]:
    """What a function returned, raised and warned of, by the index of the chart."""

    results: list[tuple[np.ndarray, T]] = field(default_factory=list)
    """The indices and the return value of each batch that succeeded, in the order of the input."""
    errors: dict[int, InputError | InternalError] = field(default_factory=dict)
    """Redacted, and without a traceback, whose frames would keep the batch in memory."""
    warnings: dict[int, list[str]] = field(default_factory=dict)


def _may_be_chart_error(error: BaseException) -> bool:
    """Return whether a chart may have caused `error`, unlike a setting, a disk or a server."""
    return isinstance(error, ChartError) or (
        isinstance(error, Exception) and not isinstance(error, EXPECTED_ERRORS)
    )


def _redact_error(error: Exception | PanicException) -> InputError | InternalError:
    """Return a copy of `error` without its traceback, and without a library's message."""
    if isinstance(error, InvalidChartsError):
        return InputError(" ".join(error.faults.values()))
    error_type = InputError if isinstance(error, InputError) else InternalError
    return error_type(describe_error(error))


def isolate_failures[T](
    batches: Iterable[np.ndarray],
    function: Callable[[np.ndarray], T],
    *,
    is_chart_error: Callable[[BaseException], bool] = _may_be_chart_error,
    max_errors: int | None = None,
    trace_warnings: bool = False,
    ignored_warnings: Collection[str] = (),
) -> IsolationResult[T]:
    """Call `function` on each of `batches`, and bisect those that fail down to single charts.

    Args:
        batches: Arrays of chart indices.
        function: Takes such an array. Its result for a chart must not depend on the others.
        is_chart_error: Whether to bisect for an exception. Any other exception propagates.
        max_errors: The search stops as soon as there are more errors than this.
        trace_warnings: Whether to bisect for the messages of `emit_warning` too, and to return
            them instead of logging them.
        ignored_warnings: Messages that concern every chart, and are neither traced nor returned.
    """
    isolated: IsolationResult[T] = IsolationResult()
    stack = [batch for batch in batches if len(batch)][::-1]
    while stack and (max_errors is None or len(isolated.errors) <= max_errors):
        batch, error = stack.pop(), None
        collector: AbstractContextManager[list[str]] = (
            collect_warnings() if trace_warnings else nullcontext([])
        )
        with collector as messages:
            try:
                result = function(batch)
            except (Exception, PanicException) as exception:
                if not is_chart_error(exception):
                    raise
                error = _redact_error(exception)
        warnings = [message for message in messages if message not in ignored_warnings]
        if len(batch) > 1 and (error or warnings):
            stack += np.array_split(batch, 2)[::-1]
            continue
        if warnings:
            isolated.warnings[int(batch[0])] = warnings
        if error:
            isolated.errors[int(batch[0])] = error
        else:
            isolated.results.append((batch, result))
    return isolated


def run_or_raise_faults[T](cohort: Cohort, function: Callable[[Cohort], T]) -> T:
    """Return `function(cohort)`, or raise InvalidChartsError for the charts on which it fails.

    The result of `function` for a chart must not depend on the others. The work on the valid
    charts stays in the cache, so a retry without the invalid ones does not repeat it. A failure on
    every chart, or in training on too many, is raised as it is.
    """
    try:
        return function(cohort)
    except Exception as error:
        if not _may_be_chart_error(error):
            raise
        failure = error if isinstance(error, ChartError) else InternalError.from_error(error)

    def run_batch(rows: np.ndarray) -> None:
        function(cohort.take(rows))

    chart_count, is_scoring = len(cohort), cohort.input_schema is not None
    max_faults = (
        chart_count if is_scoring else min(get_max_fault_count(chart_count), _MAX_ISOLATED_FAULTS)
    )
    probe_count = _SCORING_PROBE_COUNT if is_scoring else _TRAINING_PROBE_COUNT
    probes = np.unique(np.linspace(0, chart_count - 1, probe_count, dtype=int))
    probe_errors = (isolate_failures([np.array([row])], run_batch).errors for row in probes)
    if not max_faults or chart_count < 2 or all(probe_errors):
        raise failure from None
    # The message of `failure` may quote a chart, which the server's log must not.
    log.info("A step failed. Searching %s charts for the cause.", f"{chart_count:,}")
    halves = np.array_split(np.arange(chart_count), 2)
    errors = isolate_failures(halves, run_batch, max_errors=max_faults).errors
    faults = {cohort.encounters["id"][row]: str(error) for row, error in errors.items()}
    if not faults or len(faults) > max_faults:
        cohort.check_fault_count(faults)
        raise failure from None
    raise InvalidChartsError(faults)


def run_on_valid_charts[T](cohort: Cohort, function: Callable[[Cohort], T]) -> T:
    """Return the result of `function` on the valid charts of `cohort`, and log the others.

    If `function` raises InvalidChartsError, it is called again without the charts named there.
    """
    cohort.check_fault_count()
    logged_count = 0
    while True:
        valid = cohort.drop_invalid_charts()
        new_faults = list(islice(valid.faults.items(), logged_count, None))
        _log_faults(new_faults, len(new_faults) if cohort.input_schema else _MAX_LOGGED_FAULTS)
        logged_count = len(valid.faults)
        try:
            return function(valid)
        except InvalidChartsError as error:
            if error.faults.keys() <= cohort.faults.keys():
                raise
            cohort = cohort.with_faults(error.faults)


def _log_faults(faults: list[tuple[str, str]], max_count: int) -> None:
    """Log the first `max_count` of `faults`, pairs of id and cause, with one line per cause."""
    ids_by_cause: dict[str, list[str]] = {}
    for encounter_id, cause in faults[:max_count]:
        ids_by_cause.setdefault(cause, []).append(repr(encounter_id))
    for cause, ids in ids_by_cause.items():
        subject = "Encounter {} is" if len(ids) == 1 else "Encounters {} are"
        emit_warning(f"{subject.format(', '.join(ids))} left out: {cause}")
    if len(faults) > max_count:
        emit_warning(f"{len(faults) - max_count:,} more encounters are left out.")

"""Bisection attributes each error and each warning to its chart."""

import numpy as np
import pytest

from chartfuse.cohort.faults import emit_warning
from chartfuse.cohort.isolation import isolate_failures
from chartfuse.runtime.errors import InternalError

BATCHES = [np.arange(8)]


def double_indices(indices):
    emit_warning("concerns every chart")
    if 5 in indices:
        emit_warning("concerns chart 5")
    if 2 in indices:
        raise KeyError("Secretword")
    return 2 * indices


def test_results_errors_and_warnings_are_returned_by_index(caplog):
    isolated = isolate_failures(
        BATCHES, double_indices, trace_warnings=True, ignored_warnings=["concerns every chart"]
    )
    indices, results = map(np.concatenate, zip(*isolated.results, strict=True))
    assert indices.tolist() == [0, 1, 3, 4, 5, 6, 7] and (results == 2 * indices).all()
    assert list(isolated.errors) == [2] and isinstance(isolated.errors[2], InternalError)
    assert "Secretword" not in str(isolated.errors[2])
    assert isolated.warnings == {5: ["concerns chart 5"]} and not caplog.text


def test_untraced_warnings_are_logged_and_cause_no_bisection(caplog):
    isolated = isolate_failures([np.arange(4, 8)], double_indices)
    assert len(isolated.results) == 1 and not isolated.warnings
    assert "concerns chart 5" in caplog.text


def test_an_error_that_no_chart_caused_propagates():
    with pytest.raises(KeyError):
        isolate_failures(BATCHES, double_indices, is_chart_error=lambda _: False)


def test_the_search_stops_once_max_errors_is_exceeded():
    assert list(isolate_failures(BATCHES, lambda _: 1 / 0, max_errors=2).errors) == [0, 1, 2]

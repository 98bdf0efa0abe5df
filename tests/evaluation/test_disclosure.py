import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chartfuse.evaluation.disclosure import (
    Partition,
    audit_counts,
    audit_partitions,
    disclose_share,
)
from chartfuse.evaluation.label_summary import disclose_metrics
from chartfuse.evaluation.subgroups import GroupAssessment
from chartfuse.labels.targets import Label
from chartfuse.outcomes.classification.metrics import METRICS, compute_metrics
from chartfuse.outcomes.estimates import Estimate
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.registry import get_outcome
from chartfuse.report.formatting import format_metric


def format_shares(counts):
    return [cell.format_share() for cell in audit_counts(counts).cells]


@given(st.lists(st.integers(0, 40) | st.integers(0, 5000), min_size=1, max_size=6))
def test_counts_are_true_and_none_from_1_to_10_is_shown(counts):
    for count, shown in zip(counts, format_shares(counts), strict=True):
        if shown == "withheld":
            assert 0 < min(filter(None, counts)) < 11
            continue
        number = int(re.search(r"[\d,]+", shown)[0].replace(",", ""))
        if 0 < count < 11:
            assert shown == "<11"
        else:
            assert 11 <= number <= count if shown.startswith("≥") else number == count


def test_a_hidden_count_cannot_be_found_by_subtraction():
    shown = {tuple(format_shares([200 - rare, 50, rare])) for rare in range(1, 11)}
    assert shown == {("≥190 (≥76%)", "50 (20.0%)", "<11")}
    assert disclose_share(97, 100).format_share() == "≥90 (≥90%)"


@settings(max_examples=40)
@given(st.integers(0, 10**6))
def test_no_sum_or_difference_of_exact_counts_gives_a_hidden_one(seed):
    rng = np.random.default_rng(seed)
    rows, fine = np.arange(150), rng.choice(8, 150, p=rng.dirichlet(np.ones(8)))
    groupings = [rng.integers(3, size=8)[fine] for _ in range(3)] + [fine]
    audited = audit_partitions(dict(enumerate(Partition(rows, cells, 8) for cells in groupings)))
    exact, suppressed = [np.ones(150)], []
    for counts, cells in zip(audited.values(), groupings, strict=True):
        for index, (low, high) in enumerate(counts.bounds):
            mask = cells == index
            assert low <= mask.sum() <= high
            exact += [mask] * (low == high)
            suppressed += [mask] * bool(0 < mask.sum() < 11)
    rank = np.linalg.matrix_rank(exact)
    assert all(np.linalg.matrix_rank([*exact, mask]) == rank + 1 for mask in suppressed)


@pytest.mark.parametrize("counts", [[10, 10], [11, 1], [10, 10, 10]])
def test_bounds_that_would_leave_one_solution_are_not_shown(counts):
    assert set(format_shares(counts)) == {"withheld"}


def format_decision_metrics(matrix):
    """Return, by name, the text and the true value of each metric of the confusion `matrix`."""
    count = len(matrix)
    y, decisions = np.divmod(np.repeat(np.arange(count**2), np.ravel(matrix)), count)
    classes, risks, rows = (
        tuple("abc"[:count]),
        np.full((len(y), count), 1 / count),
        np.arange(len(y)),
    )
    predictions = LabelPredictions(classes, y, risks, decisions, rows, len(y))
    values = compute_metrics(predictions, include_slow=False)
    estimates = {key: Estimate(value, np.zeros(0)) for key, value in values.items()}
    metrics = disclose_metrics(
        get_outcome(Label("y", classes)).evaluator,
        GroupAssessment("all", rows, predictions, estimates, is_reportable=True),
        [audit_counts(row) for row in np.array(matrix).tolist()],
    )
    names = {metric.name for metric in METRICS if metric.scope != "risks"}
    return {
        str(key): (str(format_metric(metrics[key], 2)), value)
        for key, value in values.items()
        if key.name in names and (key.name != "f1" or key.class_name)
    }


def test_no_metric_discloses_a_suppressed_count():
    shown = [format_decision_metrics([[150, 30], [missed, 40 - missed]]) for missed in range(1, 11)]
    assert len({tuple(cell for cell, _ in cells.values()) for cells in shown}) == 1
    assert (shown[0]["recall"][0], shown[0]["specificity"][0]) == ("withheld", "0.83")
    assert format_decision_metrics([[150, 30], [2, 7]])["precision"][0] == "withheld"
    multiclass = format_decision_metrics([[50, 3, 4], [20, 40, 5], [0, 20, 30]])
    assert (multiclass["macro_f1"][0][0], multiclass["micro_f1"][0][0]) == ("0", "w")


@given(st.sampled_from([2, 3]), st.lists(st.integers(0, 40), min_size=9, max_size=9))
def test_a_metric_is_true_or_withheld(count, cells):
    matrix = np.reshape(cells[: count**2], (count, count)) + 11 * np.eye(count, dtype=int)
    for cell, value in format_decision_metrics(matrix).values():
        assert cell in ("withheld", f"{value:.2f}")

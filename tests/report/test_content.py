import numpy as np
import pytest

from chartfuse.cohort.cohort import Cohort
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.outcomes.metrics import MetricKey
from chartfuse.report.content import ReportContent
from chartfuse.report.input import ReportInput
from tests.report.runs import add_method, build_run, render_text


def format_confusion_row(content, index):
    return list(map(str, content.labels[0].confusion_matrices["structured"][index]))


def test_sections_get_neither_the_run_nor_its_patients():
    run = build_run({"y": np.arange(100) % 2})
    add_method(run, np.linspace(0.1, 0.9, 100))
    content = ReportContent(run)
    for part in (content, content.cohort, content.cohort.flow, *content.labels):
        assert not any(
            isinstance(value, ReportInput | Evaluation | Cohort) for value in vars(part).values()
        )


def test_table_1_withholds_the_difference_beside_a_suppressed_count_and_gives_the_others():
    ward = np.repeat(list("abcabc"), [100, 80, 20, 63, 30, 7])
    run = build_run({"y": np.arange(300) % 2, "ward": ward}, train_count=200, features=["ward"])
    text = render_text(run)
    assert "c 20 (10.0%) <11 withheld" in text
    assert "a 100 (50.0%) ≥60 (≥60%) withheld" in text
    assert "b 80 (40.0%) 30 (30.0%) −0.21" in text


@pytest.mark.parametrize("rare_count", [2, 5, 9])
def test_table_1_less_a_subgroup_does_not_disclose_a_suppressed_count(rare_count):
    # Table 1 pools g and h as other values, and the subgroups list g.
    site = np.repeat(list("abcdefgh"), [40, 39, 38, 37, 36, 35, 22 - rare_count, rare_count])
    y = np.arange(len(site)) % 2
    run = build_run({"y": y, "site": site}, fold_count=2, features=["site"], subgroups=("site",))
    add_method(run, 0.3 + 0.4 * y)
    text = render_text(run)
    assert "(other values) 22 (8.9%)" in text
    assert "g too small to judge ≥12" in text


@pytest.mark.parametrize("missed_count", [1, 4, 10])
def test_subgroup_rates_do_not_disclose_a_suppressed_cell_of_another_group(missed_count):
    site = np.repeat(list("abab"), [60, 40, 100, 100])
    rows = np.arange(300)
    y = (rows < 100).astype(int)
    # Thirty cases are missed in all, which the confusion matrix shows.
    is_missed = (rows < 30 - missed_count) | ((rows >= 60) & (rows < 60 + missed_count))
    is_flagged = np.where(y == 1, ~is_missed, rows % 4 == 0)
    run = build_run({"y": y, "site": site}, subgroups=("site",))
    add_method(run, np.where(is_flagged, 0.7, 0.2))
    content = ReportContent(run)
    assert format_confusion_row(content, 1) == ["30", "70"]
    metrics = content.labels[0].breakdowns["structured"][0].groups[0].metrics
    assert metrics[MetricKey("recall")].is_suppressed
    assert np.isnan(metrics[MetricKey("recall")].value)
    assert not metrics[MetricKey("specificity")].is_suppressed
    assert "withheld" in render_text(run).partition("Calibration and errors")[2]


def test_the_confusion_matrix_does_not_disclose_the_suppressed_number_of_unknown_labels():
    y = [None] * 4 + [0] * 146 + [1] * 50
    run = build_run({"y": y})
    add_method(run, np.where(np.arange(200) % 3 == 0, 0.7, 0.2))
    content = ReportContent(run)
    assert [str(count) for _, (count,) in content.cohort.targets[0].strata] == ["≥140", "50", "<11"]
    assert format_confusion_row(content, 0) == ["≥92", "48"]

"""Runs whose held-out predictions are given by the test."""

import html
import re

import numpy as np
import polars as pl

import chartfuse as cf
from chartfuse.evaluation.assessment import HeldOutPredictions
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.splits import Fold, Splits
from chartfuse.outcomes.targets import build_targets
from chartfuse.report.input import ReportInput
from chartfuse.report.report import render_report
from chartfuse.runtime.timings import Timings


def build_run(columns, *, train_count=0, fold_count=1, features=(), subgroups=()):
    """Return a run without methods on `columns`, whose label is `y`.

    The first `train_count` rows are for training; the rest are held out in `fold_count` folds.
    """
    frame = pl.DataFrame(columns).with_columns(constant=1.5)
    patient = "person" if "person" in columns else None
    cohort = cf.Cohort(encounters=frame, patient=patient, features=["constant", *features])
    rows = np.arange(len(frame))
    splits = Splits("column", [Fold("0", rows[:train_count], rows[train_count:])], rows, [])
    if fold_count > 1:
        masks = [rows % fold_count == index for index in range(fold_count)]
        folds = [Fold(str(index), rows[~mask], rows[mask]) for index, mask in enumerate(masks)]
        splits = Splits("folds", folds, rows, [])
    elif not train_count:
        splits = Splits("external", splits.folds, rows, [])
    targets = build_targets(cf.Task(labels=["y"]), cohort)
    return ReportInput(
        Evaluation(cohort, targets, splits, subgroups=subgroups), None, {}, Timings()
    )


def add_method(run, risk, name="structured", **fields):
    """Add the held-out rows of `risk`, which has one risk or one row of risks per encounter."""
    splits = run.evaluation.splits
    risks = (np.c_[1 - risk, risk] if risk.ndim == 1 else risk)[splits.test_rows]
    folds = (splits.test_rows % len(splits.folds)).astype(str)
    predicted = risks.argmax(axis=1)[:, None]
    run.evaluation.add_predictions(
        HeldOutPredictions(name, splits.test_rows, folds, [risks], predicted, **fields)
    )


def render_text(run):
    """Return the report's visible text, with single spaces between its elements."""
    page = str(render_report(run)).partition("</style>")[2]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page)).split())

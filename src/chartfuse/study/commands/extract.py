"""`chartfuse extract`: the answers to the questions of `data.extract`, each with its quote."""

import os
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chartfuse.agents.extraction.extractor import answer_questions, collect_reviews, fit_questions
from chartfuse.agents.extraction.sampling import select_for_review
from chartfuse.cohort import Cohort
from chartfuse.cohort.column_names import find_column
from chartfuse.cohort.faults import emit_warning
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.readers.reviews import Reviews, open_reviews, read_reviews
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides
from chartfuse.study.output_files import replace_unprintable, write_csv
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.study_file import Study, StudySource

EXTRACTED_FILE, SHEET_FILE, AGREEMENT_FILE = "extracted.csv", "review.csv", "agreement.csv"
_AGREEMENT_COLUMNS = ("name", "metric", "class", "value", "low", "high", "charts", "is_random")


def extract(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    sample: int | None = None,
    reviewed: Any = None,
    limit: int | None = None,
    overrides: Overrides | None = None,
) -> pl.DataFrame:
    """Answer the questions in `[data.extract]` of `study` from each chart's notes.

    The study needs no task. The result has the columns `id`, `name`, `value`, `probability` and
    `quote`, and is written to extracted.csv in the directory `out`. The value is null if the chart
    does not say. An invalid chart has no probability either, and the reason is logged.

    `sample` is the number of charts to write to review.csv for each question, with a blank column
    `reviewed`. `reviewed` is such a table after review, as a path or a data frame. The answers are
    then fitted to it, and their agreement with it is written to agreement.csv. `limit` is the size
    of a seeded sample of encounters, and `overrides` sets study keys.
    """
    if sample is not None and sample < 1:
        raise InputError(f"sample: {sample} is not a number of charts. Give 1 or more.")
    parsed_study, path = Study.read(study, overrides), Path(out)
    if not (data := parsed_study.data).extract:
        raise InputError(
            "The study has no question. Add a table such as [data.extract.smoker], with "
            'question = "Does the patient smoke?".'
        )
    reviews = collect_reviews(data, parsed_study.directory, data.extract, reviewed)
    review_files = [
        parsed_study.directory / x.reviewed for x in data.extract.values() if x.reviewed
    ]
    review_files += [Path(reviewed)] if isinstance(reviewed, str | os.PathLike) else []
    check_outputs([path / EXTRACTED_FILE, path / AGREEMENT_FILE], [parsed_study, *review_files])
    if sample:
        check_outputs([path / SHEET_FILE], [parsed_study])
    cohort = parsed_study.read_cohort(limit)
    with closing(parsed_study.create_run_context(path / "cache")) as run_context:
        cohort = answer_questions(cohort, fit_questions(cohort, reviews, run_context), run_context)
    run_on_valid_charts(cohort, len)  # This logs the invalid charts.
    table = _tabulate_answers(cohort)
    write_csv(table, path / EXTRACTED_FILE)
    _write_agreement(cohort, path / AGREEMENT_FILE)
    if sample:
        _write_sheet(parsed_study, table, reviews, sample, path / SHEET_FILE)
    return table


def describe_outputs(answers: pl.DataFrame, directory: Path, *, has_sheet: bool) -> str:
    """Return a summary for the terminal of the `answers` that `extract` wrote to `directory`."""
    path, lines = directory / AGREEMENT_FILE, []
    metrics = pl.read_csv(path, infer_schema=False).rows(named=True) if _is_agreement(path) else []
    for (name,), rows in answers.group_by("name", maintain_order=True):
        lines.append(f"{name}: {rows['quote'].count():,} of {len(rows):,} charts state an answer.")
        for row in (row for row in metrics if row["name"] == name):
            title = " of ".join(filter(None, (row["metric"], row["class"])))
            sample = (
                "random charts" if row["is_random"] == "true" else "charts, not a random sample"
            )
            values = "{value} ({low} to {high}) on {charts}".format(**row)
            lines.append(f"  {title}: {values} {sample}")
    lines.append(f"Answers: {directory / EXTRACTED_FILE}")
    if has_sheet:
        lines.append(f"Fill in {directory / SHEET_FILE}, and pass it as --reviewed.")
    return "\n".join(map(replace_unprintable, lines))


def omit_extracted_columns(study: Study, cohort: Cohort) -> tuple[Study, Cohort]:
    """Return `study` and its `cohort` without the extracted labels and variables, for `check`."""
    data = study.data
    collect_reviews(data, study.directory, data.extract)
    emit_warning(
        f"No language model is run, so {', '.join(data.extract)} are left out of the variables, "
        "the labels, data.where and the expected time. `chartfuse extract` shows their values."
    )
    labels = tuple(name for name in study.task.labels if not find_column(name, data.extract))
    kinds = {x: y for x, y in cohort.variable_kinds.items() if not find_column(x, data.extract)}
    task = study.task.model_copy(update={"labels": labels})
    return study.model_copy(update={"task": task}), cohort.with_variables(kinds)


def _tabulate_answers(cohort: Cohort) -> pl.DataFrame:
    """Return a row for each encounter and question, with those of an encounter together."""
    ids = cohort.encounters.select("id")
    frames = [
        ids.with_columns(name=pl.lit(name)).hstack(answers)
        for name, answers in cohort.extraction.answers.items()
    ]
    return pl.concat(frames)[np.arange(len(frames) * len(ids)).reshape(len(frames), -1).T.ravel()]


def _write_agreement(cohort: Cohort, path: Path) -> None:
    """Write the agreement of each reviewed question of `cohort`, or delete an outdated file."""
    rows = [
        (name, *metric, agreement.chart_count, agreement.is_random)
        for name, question in cohort.extraction.questions.items()
        if (agreement := question.agreement)
        for metric in agreement.metrics
    ]
    if rows:
        table = pl.DataFrame(rows, _AGREEMENT_COLUMNS, orient="row", infer_schema_length=None)
        write_csv(table.with_columns(pl.col(pl.Float64).round(3)), path)
    elif _is_agreement(path):
        path.unlink()


def _is_agreement(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(",".join(_AGREEMENT_COLUMNS).encode())


def _write_sheet(
    study: Study, table: pl.DataFrame, reviews: Mapping[str, Reviews], count: int, path: Path
) -> None:
    """Write `count` rows of `table` for each question, after the reviewed rows in `path`."""
    parts, earlier = [], {}
    if path.exists():
        sheet = open_reviews(path, study.data, Path())
        parts, earlier = [sheet.frame.drop(LINE_COLUMN)], read_reviews(sheet, study.data.extract)
    for name, settings in study.data.extract.items():
        answers = table.filter(name=name).drop_nulls("probability")
        ids = select_for_review(answers, count, {*reviews[name], *earlier.get(name, ())})
        rows = pl.DataFrame({"id": ids}, {"id": pl.String}).join(
            answers, on="id", maintain_order="left"
        )
        rows.insert_column(2, pl.lit(settings.question).alias("question"))
        parts.append(rows.with_columns(reviewed=pl.lit(None, pl.String)))
    write_csv(pl.concat(parts, how="diagonal_relaxed"), path)

"""Prepares the questions of `data.extract`, and adds their answers to a cohort."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.extraction.candidates import Candidate
from chartfuse.agents.extraction.learning import learn_from_reviews
from chartfuse.agents.extraction.prompts import get_prompt
from chartfuse.agents.extraction.query import generate_synonyms
from chartfuse.agents.extraction.reading import read_charts
from chartfuse.agents.extraction.scoring import PRIOR_WEIGHTS, choose_candidate
from chartfuse.cohort import Cohort
from chartfuse.cohort.extraction import ANSWER_SCHEMA, Extraction, split_condition
from chartfuse.cohort.faults import InvalidChartsError, emit_warning
from chartfuse.cohort.isolation import run_or_raise_faults
from chartfuse.cohort.question import FittedQuestion
from chartfuse.readers.builder.extracted_columns import fill_columns, filter_encounters
from chartfuse.readers.reviews import Reviews, open_reviews, read_reviews
from chartfuse.readers.settings import DataSettings
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import log

_ROWS_PER_BATCH = 2048
_PROBABILITY_DECIMALS = 3


def extract_variables(
    cohort: Cohort, run_context: RunContext, names: Collection[str] | None = None
) -> Cohort:
    """Return `cohort` with the answers to its `data.extract`, and filtered by `data.where` on them.

    `names` limits the questions. Those that the cohort has answers to are not asked again.
    """
    if not (cohort.origin and cohort.origin.data.extract):
        return cohort
    data, directory = cohort.origin.data, cohort.origin.directory
    pending = [
        name
        for name in (data.extract if names is None else names)
        if name not in cohort.extraction.questions
    ]
    reviews = collect_reviews(data, directory, pending)
    cohort = answer_questions(cohort, fit_questions(cohort, reviews, run_context), run_context)
    return filter_encounters(cohort, split_condition(data.where, data.extract)[1])


def collect_reviews(
    data: DataSettings, directory: Path, names: Collection[str], source: Any = None
) -> dict[str, Reviews]:
    """Return the reviews of each of the questions `names` of `data`.

    They are those in `source`, a frame or a path, or else in the question's `reviewed` table.
    """
    reviews = {}
    if source is not None:
        reviews = read_reviews(table := open_reviews(source, data, Path()), data.extract)
        if not reviews:
            raise InputError(f"{table.source}: the column 'reviewed' is empty. Fill it in.")
    for name in names:
        if name not in reviews and (path := data.extract[name].reviewed):
            table = open_reviews(path, data, directory)
            rows = table.read_text("name", "reviewed").str.to_lowercase() == name.lower()
            selected = table.take(rows.arg_true().to_numpy())
            if not (found := read_reviews(selected, data.extract)):
                raise InputError(f"data.extract.{name}.reviewed: {path} has no review of {name}.")
            reviews |= found
    return {name: reviews.get(name, {}) for name in names}


def fit_questions(
    cohort: Cohort, reviews: Mapping[str, Reviews], run_context: RunContext
) -> dict[str, FittedQuestion]:
    """Return the questions of `cohort` that are keys of `reviews`, each fitted to its reviews."""
    if not (reviews and cohort.origin):
        return {}
    if cohort.notes.is_empty() and not cohort.input_schema:
        raise InputError("data.extract: no encounter has a note. Name text or notes under [data].")
    rows_by_name = {name: _find_reviewed_rows(cohort, name, reviews[name]) for name in reviews}
    client = LanguageModelClient(run_context)
    settings = [cohort.origin.data.extract[name] for name in reviews]
    questions = {
        name: FittedQuestion(
            settings=item.model_copy(update={"reviewed": None}),
            model=client.files.create_pin(),
            prompt=get_prompt("answer"),
            synonyms=synonyms,
            weights=PRIOR_WEIGHTS,
        )
        for name, item, synonyms in zip(
            reviews, settings, generate_synonyms(settings, client), strict=True
        )
    }
    valid_ids = cohort.encounters["id"].filter(~cohort.is_invalid)
    for name, rows in rows_by_name.items():
        if len(rows):
            reviewed = cohort.take(rows)
            candidates = read_charts(reviewed, {name: questions[name]}, client)[name]
            charts = zip(reviewed.encounters["patient"], candidates, strict=True)
            readings = dict(zip(reviewed.encounters["id"], charts, strict=True))
            questions[name] = learn_from_reviews(
                questions[name], reviews[name], readings, valid_ids
            )
    return questions


def _find_reviewed_rows(cohort: Cohort, name: str, reviews: Reviews) -> np.ndarray:
    is_reviewed = cohort.encounters["id"].is_in(pl.Series(list(reviews), dtype=pl.String).implode())
    rows = np.flatnonzero(is_reviewed.to_numpy() & ~cohort.is_invalid)
    if reviews and not len(rows):
        raise InputError(f"No review of {name} has the id of one of the study's encounters.")
    if unused_count := len(reviews) - len(rows):
        emit_warning(f"{unused_count:,} reviews of {name} are of no encounter in the cohort.")
    return rows


def answer_questions(
    cohort: Cohort, questions: Mapping[str, FittedQuestion], run_context: RunContext
) -> Cohort:
    """Return `cohort` with the answers to `questions` as columns.

    A chart on which the language model fails is marked in `faults`, and has no answers.
    """
    asked = cohort.extraction.questions
    if not (questions := {name: x for name, x in questions.items() if asked.get(name) != x}):
        return cohort
    client = LanguageModelClient(run_context)

    def answer_charts(charts: Cohort) -> list[list[tuple[Any, ...]]]:
        readings = read_charts(charts, questions, client)
        return [[_choose_answer(x, questions[name]) for x in readings[name]] for name in questions]

    answers: dict[str, list[tuple[Any, ...]]] = {
        name: [(None, None, None)] * len(cohort) for name in questions
    }
    start = 0
    while start < len(cohort):
        rows = start + np.flatnonzero(~cohort.is_invalid[start : start + _ROWS_PER_BATCH])
        try:
            results = run_or_raise_faults(cohort.take(rows), answer_charts)
        except InvalidChartsError as error:
            cohort = cohort.with_faults(error.faults)
            continue
        for name, result in zip(questions, results, strict=True):
            for row, answer in zip(rows, result, strict=True):
                answers[name][row] = answer
        start += _ROWS_PER_BATCH
        if len(cohort) > _ROWS_PER_BATCH:
            log.info("Read %s of %s charts.", f"{min(start, len(cohort)):,}", f"{len(cohort):,}")
    frames = {name: pl.DataFrame(answers[name], ANSWER_SCHEMA, orient="row") for name in questions}
    return fill_columns(cohort, Extraction(questions, frames))


def _choose_answer(candidates: list[Candidate], question: FittedQuestion) -> tuple[Any, ...]:
    (value, quote, _), probability = choose_candidate(candidates, question.weights)
    return value or question.settings.default, round(probability, _PROBABILITY_DECIMALS), quote

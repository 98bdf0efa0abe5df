"""`chartfuse summarize`: the specialists and the aggregator, without a fit."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import polars as pl

from chartfuse.agents import pipeline
from chartfuse.agents.extraction.extractor import extract_variables
from chartfuse.agents.generation import Generation, ReindexedGenerations
from chartfuse.cohort import Cohort
from chartfuse.cohort.identifiers import restore_id_type
from chartfuse.cohort.isolation import run_on_valid_charts, run_or_raise_faults
from chartfuse.run_context import RunContext
from chartfuse.runtime.settings import Overrides
from chartfuse.study.estimate import ConfirmCallback, announce_estimate, estimate_summaries
from chartfuse.study.output_files import write_left_out, write_timings
from chartfuse.study.results_directory import ResultsDirectory, open_results_directory
from chartfuse.study.study_file import Study, StudySource

_AUTHOR = ".summarize"
"""The owner of this command's lines in summaries.jsonl. No method's name starts with a dot."""


def summarize(
    study: StudySource,
    out: str | os.PathLike[str],
    *,
    limit: int | None = None,
    overrides: Overrides | None = None,
    confirm: ConfirmCallback | None = None,
    replace: bool = False,
) -> pl.DataFrame:
    """Summarise each chart of `study`, and return a frame of each `id` and `summary`.

    The study needs no labels. The files summaries.jsonl and timings.csv are written to the
    directory `out`. The summary of an invalid chart is null, and left_out.csv gives the reason.
    `limit` is the size of a seeded sample of encounters, and `overrides` sets study keys. `confirm`
    is a function that is called with a question before a run of over an hour, and returns whether
    to continue. Results for other data in `out` raise `InputError`, unless `replace` is true, which
    deletes them.
    """
    parsed_study, path = Study.read(study, overrides), Path(out)
    cohort, run_context = (
        parsed_study.read_cohort(limit),
        parsed_study.create_run_context(path / "cache"),
    )
    with open_results_directory(path, cohort, [parsed_study], replace=replace) as directory:
        cohort = extract_variables(cohort, run_context)
        summaries = run_on_valid_charts(
            cohort, partial(_summarize_cohort, parsed_study, run_context, directory, confirm)
        )
    table = cohort.encounters.select("id").join(summaries, "id", "left", maintain_order="left")
    return table if cohort.is_repeated else restore_id_type(table, cohort)


def _summarize_cohort(
    study: Study,
    run_context: RunContext,
    directory: ResultsDirectory,
    confirm: ConfirmCallback | None,
    cohort: Cohort,
) -> pl.DataFrame:
    pipeline.locate_agent_models(cohort, study.task, run_context)
    summarize_charts = partial(pipeline.summarize_charts, task=study.task, run_context=run_context)
    texts: list[pl.Series] = []

    def generate_summaries() -> Iterator[Generation]:
        for rows in pipeline.split_into_batches(cohort):
            part = run_or_raise_faults(cohort.take(rows), summarize_charts)
            texts.append(pl.Series(part.texts, dtype=pl.String))
            yield from ReindexedGenerations(part.generations, rows)

    announce_estimate(estimate_summaries(study, cohort, run_context, summarize_charts), confirm)
    directory.start_writing(directory.faults)
    directory.write_summaries(_AUTHOR, cohort, generate_summaries())
    write_left_out({**directory.faults, **cohort.faults}, directory.path)
    earlier_stages = directory.earlier_stages if directory.records else {}
    write_timings(earlier_stages | run_context.timings.stages, directory.path / "timings.csv")
    return cohort.encounters.select("id", summary=pl.concat(texts))

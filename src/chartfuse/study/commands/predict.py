"""`chartfuse predict`: risks for new encounters, from a fitted model."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import polars as pl

from chartfuse.cohort.identifiers import restore_id_type
from chartfuse.runtime.progress import log
from chartfuse.runtime.settings import Overrides
from chartfuse.study.output_files import add_prediction_times, tabulate_predictions, write_csv
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.scoring_inputs import DataSource, ModelSource, read_scoring_inputs


def predict(
    model: ModelSource,
    data: DataSource,
    out: str | os.PathLike[str] | None = None,
    *,
    limit: int | None = None,
    overrides: Overrides | None = None,
    cache: str | os.PathLike[str] | None = None,
) -> pl.DataFrame:
    """Score `data`, which needs no labels, with `model`: a saved model's directory or a fitted one.

    `data` is a study, a `Cohort`, or a single table as a path or a data frame. The result has the
    columns `id`, `label`, `predicted`, `class` and `probability`, and is also written to the CSV
    file `out` if that is given. A time to an event adds the column `horizon`, and a number adds
    `low` and `high`. A chart that cannot be scored has no `predicted` and no `probability`, and the
    reason is logged.

    `limit` is the size of a seeded sample of encounters, and `overrides` sets study keys. `cache`
    is a directory in which to keep summaries and embeddings. Of a study, only `[data]`, the cache,
    the cluster and the server apply, because the model has its own task, pretrained models, prompts
    and prediction time.
    """
    cache_directory = Path(cache) if cache else None
    inputs = read_scoring_inputs(model, data, overrides, cache_directory)
    model = inputs.model
    if out is not None:
        check_outputs([Path(out)], inputs.sources)
    if limit is not None:
        inputs = replace(inputs, charts=inputs.charts.sample(limit, model.seed))
    for step in inputs.charts.flow:
        if step.kind != "read":
            log.info("%s", step)
    model.warn_about_missing_modalities(inputs.charts)
    with (
        model.run_context.use_cache_directory(cache_directory)
        if cache_directory and not inputs.model_directory
        else nullcontext()
    ):
        cohort = inputs.cohort
        risks = list(model.predict_proba(cohort).values())
    table = tabulate_predictions(
        cohort.encounters["id"],
        model.labels,
        risks,
        model.fitted.decide(risks),
        flags=model.fitted.flag(risks),
    )
    table = restore_id_type(add_prediction_times(table, cohort), cohort)
    if out is not None:
        write_csv(table, Path(out))
    return table

"""The structured features and the embeddings of a cohort, as data frames."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.identifiers import restore_id_type
from chartfuse.cohort.isolation import run_on_valid_charts, run_or_raise_faults
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.features.extractors.structured import StructuredBlock
from chartfuse.features.facts import COUNT, MISSING, ColumnKey, Facts
from chartfuse.features.union import create_block_union
from chartfuse.readers.frame_cohort import is_frame, read_training_frame
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides, parse_overrides
from chartfuse.study.output_files import add_prediction_times
from chartfuse.study.scoring_inputs import DataSource, ModelSource, is_study, read_scoring_inputs
from chartfuse.study.study_file import Study

_BLOCK_BY_MODALITY = {"notes": "document", "images": "image"}


def featurize(data: DataSource, model: ModelSource | None = None, **keys: Any) -> pl.DataFrame:
    """Return the `id` and the unscaled structured features of each encounter of `data`.

    `data` is a study, a `Cohort`, or a data frame that is read by the [data] `keys`. A missing
    number is null, and a category or a code is a column of 0 and 1. An invalid chart has only
    nulls. No label is read.

    The columns are those that at least five patients have. With `model`, a saved model's directory
    or a fitted one, they are that model's, so that new data gets the columns of its training data.
    """
    if model is None:
        cohort = _read_cohort(data, keys)[0]
        cohort, state = ValueSchema.fit(cohort).apply(cohort), None
    else:
        inputs = read_scoring_inputs(model, data, {f"data.{key}": x for key, x in keys.items()})
        cohort, state = inputs.cohort, inputs.model.fitted.get_structured_state()
        if state is None:
            raise InputError(f"The model {inputs.model.name} has no structured features.")

    def tabulate_features(valid: Cohort) -> pl.DataFrame:
        block = StructuredBlock()
        facts = block.prepare(valid, RunContext(), state)
        columns = (state or block.fit(facts, valid.encounters["patient"].to_numpy())).columns
        return valid.encounters.select("id").hstack(_tabulate_facts(facts, columns.list_keys()))

    return _align_rows(run_on_valid_charts(cohort, tabulate_features), cohort)


def embed(
    data: DataSource,
    *,
    preset: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    overrides: Overrides | None = None,
    **keys: Any,
) -> pl.DataFrame:
    """Return the `id` and the embeddings of each encounter of `data`, from the frozen encoders.

    `data` is a study, a `Cohort`, or a data frame that is read by the [data] `keys`. The columns
    `notes_0`, `notes_1`, ... hold the mean vector of an encounter's notes, and `images_0`, ... that
    of its images. They are null where it has none.

    `preset` selects the encoders, and `overrides` sets study keys such as `models.encoder`. `cache`
    is a directory in which to keep the embeddings.
    """
    cohort, study = _read_cohort(data, keys, overrides, preset)
    modalities = [name for name in _BLOCK_BY_MODALITY if name in cohort.modalities]
    if not modalities:
        raise InputError('The data has no notes or images to embed. Name them, as in text="note".')
    union = create_block_union(map(_BLOCK_BY_MODALITY.__getitem__, modalities), study.task.language)

    def tabulate_vectors(valid: Cohort) -> pl.DataFrame:
        inputs = run_or_raise_faults(valid, lambda charts: union.prepare(charts, run_context))
        table = valid.encounters.select("id")
        for modality, (name, block) in zip(modalities, union.extractors.items(), strict=True):
            is_present = block.get_presence_mask(inputs[name])[:, None]
            vectors = np.where(is_present, block.pool_vectors(inputs[name]), np.nan)
            names = [f"{modality}_{index}" for index in range(vectors.shape[1])]
            table = table.hstack(pl.DataFrame(vectors, names, orient="row").fill_nan(None))
        return table

    with closing(study.create_run_context(Path(cache) if cache else None)) as run_context:
        return _align_rows(run_on_valid_charts(cohort, tabulate_vectors), cohort)


def _read_cohort(
    data: DataSource,
    keys: dict[str, Any],
    overrides: Overrides | None = None,
    preset: str | None = None,
) -> tuple[Cohort, Study]:
    """Return the cohort of `data`, and the study that has its pretrained models."""
    source = data if is_study(data) else {"data": {"encounters": "."}}
    presets = {"models.preset": preset} if preset else {}
    study = Study.read(source, {**parse_overrides(overrides), **presets})
    if is_frame(data):
        return read_training_frame(data, keys), study
    if keys:
        raise InputError(f"The keys {', '.join(keys)} apply only to a data frame. Remove them.")
    if not (is_study(data) or isinstance(data, Cohort)):
        raise InputError("The data must be a study, a chartfuse.Cohort or a data frame.")
    return (data if isinstance(data, Cohort) else study.read_cohort()), study


def _tabulate_facts(facts: Facts, keys: list[ColumnKey]) -> list[pl.Series]:
    """Return the columns `keys` of `facts`. No flag of a missing or rare value is included."""
    matrix, columns = facts.values.tocsc(), {}
    index_by_key = {key: index for index, key in enumerate(facts.columns.iter_rows())}
    for key in keys:
        source, detail, is_numeric = key
        if detail in (MISSING, "(rare)"):
            continue
        values = np.full(len(facts), np.nan if is_numeric else 0.0)
        if (index := index_by_key.get(key)) is not None:
            entries = slice(*matrix.indptr[index : index + 2])
            values[matrix.indices[entries]] = matrix.data[entries]
        name = f"{source}: {detail}" if detail else source
        while name == "id" or name in columns:
            name += "_"
        if is_numeric:
            columns[name] = pl.Series(name, values, nan_to_null=True)
        else:
            is_log_count = detail == COUNT and not np.isin(values, (0, 1)).all()
            counts = np.expm1(values).round() if is_log_count else values
            columns[name] = pl.Series(name, counts.astype(np.int32))
    return list(columns.values())


def _align_rows(table: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    """Return `table`, whose `id` names rows of `cohort`, with one row for each of those."""
    table = cohort.encounters.select("id").join(table, "id", "left", maintain_order="left")
    return restore_id_type(add_prediction_times(table, cohort), cohort)

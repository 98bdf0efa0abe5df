"""`chartfuse explain`: one encounter's risk, and the evidence for it."""

import os
from dataclasses import replace
from pathlib import Path

import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.training_reference import (
    describe_unchecked_overlap,
    match_training_charts,
    match_training_patients,
)
from chartfuse.explanations.attributions import explain_chart
from chartfuse.explanations.explanation import Explanation
from chartfuse.explanations.history import compute_history
from chartfuse.explanations.input_warnings import list_unusual_inputs
from chartfuse.explanations.model_inputs import describe_inputs
from chartfuse.methods.saving import hash_model
from chartfuse.parsing.conventions import InvalidCellError
from chartfuse.parsing.durations import parse_duration
from chartfuse.parsing.times import read_times
from chartfuse.report.explanation_page import render_explanation
from chartfuse.report.rendering import embed_in_iframe
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides
from chartfuse.runtime.storage import MODELS_DIRECTORY
from chartfuse.study.output_files import write_text
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.scoring_inputs import DataSource, ModelSource, read_scoring_inputs


class NotebookExplanation(Explanation):
    """An explanation that a notebook displays as the patient's page."""

    def _repr_html_(self) -> str:
        return embed_in_iframe(render_explanation(self))


def explain(
    model: ModelSource,
    study: DataSource,
    id: str | int,
    out: str | os.PathLike[str] | None = None,
    *,
    time: str | None = None,
    overrides: Overrides | None = None,
) -> Explanation:
    """Explain the risk that a saved model gives one encounter.

    `model` is a saved model's directory or a fitted model. `id` identifies an encounter of `study`,
    which is a study, a `Cohort`, or a single table as a path or a data frame.
    If the study repeats predictions, `time` selects one by an offset such as "17h" or by an
    ISO 8601 time, and the default is the encounter's last.

    `overrides` sets study keys. If `out` is given, the explanation is also written to that HTML
    file. The file contains the patient's chart, so only its owner can read it. A notebook displays
    the returned explanation as the same page.
    """
    if out is not None and Path(out).suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--out: {out} is not the name of an HTML file. Use one such as patient.html."
        )
    inputs = read_scoring_inputs(model, study, overrides, _find_run_cache(model))
    saved_model, parsed_study, cohort = inputs.model, inputs.study, inputs.charts
    if out is not None:
        check_outputs([Path(out)], inputs.sources)
    predictions = _select_until(_select_encounter(cohort, str(id).strip()), time)
    predictions = saved_model.input_schema.complete_extraction(predictions)
    encounter = predictions.select_last_predictions()
    training = saved_model.extras["training"]
    is_seen = bool(
        (match_training_patients(encounter, training) | match_training_charts(encounter, training))[
            0
        ]
    )
    trained_on = None if describe_unchecked_overlap(encounter, training) else is_seen
    model_inputs = describe_inputs(saved_model)
    explanation = replace(
        explain_chart(saved_model, encounter, model_inputs),
        synthetic=parsed_study.synthetic,
        trained_on=trained_on,
        warnings=list_unusual_inputs(encounter, saved_model, model_inputs),
        model_version=hash_model(Path(model)) if isinstance(model, str | os.PathLike) else None,
    )
    if cohort.is_repeated:
        explanation = replace(explanation, history=compute_history(saved_model, predictions))
    if out is not None:
        write_text(render_explanation(explanation), Path(out))
    return NotebookExplanation(**vars(explanation))


def _select_until(predictions: Cohort, time: str | None) -> Cohort:
    """Return those of one encounter's `predictions` that are not after `time`."""
    if time is None:
        return predictions
    if not predictions.is_repeated:
        raise InputError("--time selects one of repeated predictions, and data.time has no every.")
    rows = predictions.encounters
    if (offset := parse_duration(time)) is not None:
        limit = rows["start"][0] + offset
    else:
        try:
            limit = read_times(pl.Series([time]), predictions.raw_encounters.conventions).values[0]
        except InvalidCellError as error:
            raise InputError(f"--time: {error.value!r} {error.cause}") from None
    if not len(indices := (rows["time"] <= limit).arg_true()):
        raise InputError(f"--time: {time} is before the first prediction, {rows['id'][0]}.")
    return predictions.take(indices.to_numpy())


def _find_run_cache(model: ModelSource) -> Path | None:
    """The cache of the model's own run holds exactly the summaries that were validated."""
    if not isinstance(model, str | os.PathLike):
        return None
    parent = Path(model).resolve().parent
    cache = parent.parent / "cache"
    return cache if parent.name == MODELS_DIRECTORY and os.access(cache, os.W_OK) else None


def _select_encounter(cohort: Cohort, encounter_id: str) -> Cohort:
    rows = (cohort.encounter_ids == encounter_id).arg_true()
    if len(rows):
        return cohort.take(rows.to_numpy())
    is_patient = cohort.encounters["patient"] == encounter_id
    if len(encounter_ids := cohort.encounter_ids.filter(is_patient).unique(maintain_order=True)):
        hint = f"That is a patient, whose encounters are: {', '.join(encounter_ids[:20])}."
    else:
        column = cohort.layout.get("id")
        id_source = f"the {column!r}" if column else "the row number, from 1,"
        hint = f"Give {id_source} of an encounter that the study keeps."
    raise InputError(f"--id: the study has no encounter {encounter_id!r}. {hint}")

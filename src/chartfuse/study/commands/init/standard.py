"""Drafting a study for MIMIC-IV, OMOP, MEDS or FHIR."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.labels.targets import Label
from chartfuse.outcomes.registry import get_outcome
from chartfuse.readers.files import get_stem, list_files
from chartfuse.readers.standards import FORMATS, import_reader
from chartfuse.readers.standards.admissions import HISTORY_COLUMNS, LENGTH_OF_STAY
from chartfuse.readers.tables import is_table
from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.study.commands.init.columns import list_columns
from chartfuse.study.commands.init.draft import StudyDraft
from chartfuse.study.commands.init.inputs import (
    draft_inputs,
    draft_task,
    draft_validation_and_methods,
)

_ADMISSION_COLUMNS = ("age", "sex", "race", "type", "class", "admission_type", "admission_location")
_EVENT_LABEL = re.compile(
    r"(?P<event>death|died|mortality|readmission|readmitted)"
    r"(?:_(?:(?P<days>\d+)_?d(?:ays)?|(?P<stay>in_hospital)))?"
)
_EXAMPLE_LABELS = ("death_in_hospital", "death_90d", "readmission_30d")
_MIN_CASE_COUNT = 5


def detect_standard_format(source: Path) -> str | None:
    """Return the standard format of `source`, or of the one zip archive in it that has one."""
    return _locate_source(source, FORMATS)[1]


def _locate_source(source: Path, formats: Sequence[str]) -> tuple[Path, str | None]:
    def detect_format(path: Path) -> str | None:
        files = list_files(path, depth=4)
        return next(
            (name for name in formats if import_reader(name).matches_format(path, files)), None
        )

    if (standard := detect_format(source)) or not source.is_dir():
        return source, standard
    archives = [
        (file, standard)
        for file in list_files(source, depth=2)
        if isinstance(file, Path) and file.suffix.lower() == ".zip"
        if (standard := detect_format(file))
    ]
    if len(archives) > 1:
        names = ", ".join(archive.name for archive, _ in archives)
        raise InputError(
            f"{source} holds several standard sources: {names}. Give init one of them."
        )
    return archives[0] if archives else (source, None)


def draft_standard_study(draft: StudyDraft, source: Path, standard: str, labels: list[str]) -> None:
    """Fill `draft` with a study of `labels` for `source`, whose format is `standard`."""
    draft.set_key("data", "format", standard)
    path, _ = _locate_source(source, [name for name in FORMATS if name == standard])
    draft.set_key("data", "path", draft.format_path(path))
    files = list_files(source, depth=1) if source.is_dir() else []
    for file in files:
        if isinstance(file, Path) and is_table(file) and "label" in get_stem(file):
            draft.set_key("data", "labels", draft.format_path(file))
    encounters = draft.read_cohort().raw_encounters
    event_labels = [
        name for name in labels if name.lower() == "death" or not encounters.has_column(name)
    ]
    for name in event_labels:
        if not _EVENT_LABEL.fullmatch(name.lower()):
            label_names = [*_EXAMPLE_LABELS, *draft.read_cohort().columns.columns]
            raise InputError(
                f"{source} has no label {name!r} (--label). {suggest_name(name, label_names)}"
            )
    draft.set_key("task", "labels", labels)
    has_prediction_time = encounters.has_column("prediction_time")
    if has_prediction_time:
        draft.set_key("data", "time", "start", "The labels' prediction time.")
    elif not event_labels:
        draft.set_key("data", "time", "start", 'Or a day in: { column = "start", offset = "24h" }')
    if any(
        name.lower().startswith("readmi") or "in_hospital" in name.lower() for name in event_labels
    ):
        _select_inpatient_stays(draft, encounters)
    if event_labels:
        _draft_event_labels(draft, event_labels, has_prediction_time)
    draft.set_key("data", "lookback", "365d", "How far back the chart is read.")
    columns = list_columns(encounters.frame)
    draft_task(draft, labels, draft.read_cohort())
    draft_inputs(
        draft,
        [
            column
            for column in columns
            if column.name in _ADMISSION_COLUMNS and column.name not in labels
        ],
    )
    stay_features = _add_stay_features(draft, encounters, labels)
    used_names = (*_ADMISSION_COLUMNS, *labels, *stay_features)
    unused_names = [column.name for column in columns if column.name not in used_names]
    draft.add_comments(
        "data",
        f"Left out, as identifiers, dates or perhaps known later: {', '.join(unused_names)}.",
    )
    draft_validation_and_methods(draft, columns)


def _select_inpatient_stays(draft: StudyDraft, encounters: RawEncounterTable) -> None:
    if not encounters.has_column("inpatient") or "where" in draft.get_table("data"):
        return
    condition = "inpatient = 1"
    if not encounters.evaluate_condition(condition, "data.where").any():
        raise InputError(
            f"{encounters.source} has no inpatient stay, which this label needs (--label). "
            "Check that the export includes them, or select the index encounters with data.where."
        )
    draft.set_key("data", "where", condition, "Index stays. Other visits still feed their charts.")


def _add_stay_features(
    draft: StudyDraft, encounters: RawEncounterTable, labels: list[str]
) -> list[str]:
    """Add features of the stay and the history, and return their names.

    They bypass the screening of names, since their definitions say when each is known.
    """
    is_at_discharge = draft.get_table("data").get("time") in ("end", {"column": "end"})
    candidates = [*HISTORY_COLUMNS, LENGTH_OF_STAY] if is_at_discharge else HISTORY_COLUMNS
    columns = draft.read_cohort().columns
    names = [
        name
        for name in candidates
        if encounters.has_column(name) and name not in labels and columns[name].n_unique() > 1
    ]
    reason = "Keep only what is known at the prediction time."
    if LENGTH_OF_STAY in names:
        reason += f" {LENGTH_OF_STAY} is known only at the end."
    draft.set_key("data", "features", [*draft.inferred["data"].get("features", []), *names], reason)
    return names


def _draft_event_labels(draft: StudyDraft, labels: list[str], has_prediction_time: bool) -> None:
    """Define `labels` by dates. One without a horizon gets the first that has enough cases."""
    for horizon in ("end", "90d", "365d")[has_prediction_time:]:
        settings = {name: _parse_event_label(name, horizon) for name in labels}
        draft.set_key(
            "task", "label", settings, "Made from dates, counted from the prediction time."
        )
        if not has_prediction_time and any(keys["horizon"] == "end" for keys in settings.values()):
            time = {"column": "start", "offset": "24h"}
            draft.set_key("data", "time", time, "A day into the stay. Nothing later is read.")
        elif not has_prediction_time:
            draft.set_key("data", "time", "end", "Each encounter's end. Nothing later is read.")
        try:
            _, targets = draft.read_labelled_cohort()
        except InputError:
            continue  # One class. If every horizon fails, `draft_inputs` reports it.
        if min(map(_count_cases, targets.labels, targets.y.T, strict=True)) >= _MIN_CASE_COUNT:
            return


def _count_cases(label: Label, y: np.ndarray) -> int:
    """Count the targets in `y` that are events. `Outcome.count_events` counts the minority."""
    outcome = get_outcome(label)
    counts = enumerate(outcome.count_strata(y).tolist())
    return sum(count for stratum, count in counts if outcome.is_event_stratum(stratum))


def _parse_event_label(name: str, horizon: str) -> dict[str, Any]:
    """Return the settings of the label `name`, with `horizon` unless the name states one."""
    parts = _EVENT_LABEL.fullmatch(name.lower()).groupdict()  # type: ignore[union-attr]
    if parts["event"].startswith("readmi"):
        return {"event": "readmission", "horizon": f"{parts['days'] or 30}d"}
    stated_horizon = "end" if parts["stay"] else parts["days"] and f"{parts['days']}d"
    return {"event": "death", "horizon": stated_horizon or horizon}

"""`chartfuse monitor`: whether a model's inputs, risks and performance are as in training."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.column_names import wrap_in_tuple
from chartfuse.cohort.faults import Exclusion, InvalidChartsError
from chartfuse.cohort.input_reference import InputReference
from chartfuse.cohort.profile import select_modalities
from chartfuse.cohort.training_reference import match_training_charts, match_training_patients
from chartfuse.diagnostics.monitoring.comparison import Comparison, mark_alarms
from chartfuse.diagnostics.monitoring.inputs import SHIFT, compare_inputs, name_inputs
from chartfuse.diagnostics.monitoring.outputs import compare_outputs, compare_unscored
from chartfuse.diagnostics.monitoring.performance import compare_performance
from chartfuse.diagnostics.monitoring.periods import Period, assign_periods, read_dates
from chartfuse.evaluation.disclosure import disclose_count
from chartfuse.labels.dates import READMISSION
from chartfuse.labels.settings import LabelSettings
from chartfuse.methods.model import Model
from chartfuse.methods.output_reference import list_output_columns
from chartfuse.outcomes.targets import build_targets
from chartfuse.report.monitoring_page import describe_alarms, render_monitoring
from chartfuse.report.rendering import embed_in_iframe
from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.runtime.settings import Overrides
from chartfuse.runtime.storage import lock_directory
from chartfuse.study.output_files import write_csv, write_text
from chartfuse.study.overwrite_check import check_outputs
from chartfuse.study.scoring_inputs import (
    DataSource,
    ModelSource,
    ScoringInputs,
    read_scoring_inputs,
)

_FILES = ("monitor.html", "monitor.csv", "unscored.csv")
_TABLE_SCHEMA = (
    dict.fromkeys(("period", "check", "name", "statistic"), pl.String)
    | dict.fromkeys(("value", "expected", "low", "high", "shift"), pl.Float64)
    | {"alarm": pl.Boolean}
)


@dataclass(frozen=True, repr=False, eq=False)
class Monitoring:
    """The result of `monitor`. A notebook displays it as `page`, the content of monitor.html.

    `table` has the rows of monitor.csv. `alarms` has a sentence for each alarm, and `cautions` one
    for each thing that was left out or could not be checked.
    """

    table: pl.DataFrame
    alarms: list[str]
    cautions: list[str]
    page: str

    def __repr__(self) -> str:
        return f"<Monitoring with {len(self.alarms)} alarms>"

    def _repr_html_(self) -> str:
        return embed_in_iframe(self.page)


def monitor(
    model: ModelSource,
    data: DataSource,
    out: str | os.PathLike[str] | None = None,
    *,
    period: str = "month",
    by: str | None = None,
    since: date | str | None = None,
    ignore: str | Sequence[str] = (),
    overrides: Overrides | None = None,
) -> Monitoring:
    """Compare `data` with what `model` was trained on, in each period. It needs no labels.

    `model` is a saved model's directory or a fitted model. `data` is a study, a `Cohort`, or a
    single table as a path or a data frame. If `out` is given, monitor.html and monitor.csv are
    written to that directory. An alarm raises no exception: see `Monitoring.alarms`.

    `period` is "day", "week", "month", "quarter" or "year". The dates are the prediction times, or
    those of the column `by`. If that column has no dates, each of its values is a period. `since`
    is the first day to read. The inputs and outputs named in `ignore` raise no alarm. `overrides`
    sets study keys.
    """
    directory = None if out is None else Path(out)
    cache = directory and directory / "cache"
    inputs = read_scoring_inputs(model, data, overrides, cache, allow_empty=True)
    if directory:
        check_outputs([directory / name for name in _FILES], inputs.sources)
    cautions: list[str] = []
    cohort = _select_encounters(inputs.cohort, by, since, cautions)
    periods = assign_periods(cohort, period, by)
    if by is None and read_dates(cohort, by) is None:
        cautions.append(
            "The encounters have no dates, so they are one period. Name some with --by."
        )
    model, reference = inputs.model, _get_input_reference(inputs.model, cautions)
    comparisons = [
        *_compare_predictions(inputs, cohort, periods, cautions),
        *compare_inputs(model.fitted.pipeline.select_inputs(cohort), periods, reference),
    ]
    names = [*dict.fromkeys([*(item.name for item in comparisons), *name_inputs(reference)])]
    for name in (ignored := wrap_in_tuple(ignore)):
        if not column_names.find_column(name, names):
            raise InputError(f"--ignore: {name!r} is not monitored. {suggest_name(name, names)}")
        cautions.append(f"Alarms for {name} are turned off.")
    comparisons = _keep_largest_shifts(mark_alarms(comparisons, ignored), periods)
    rows = [item[: len(_TABLE_SCHEMA)] for item in comparisons]
    result = Monitoring(
        pl.DataFrame(rows, _TABLE_SCHEMA, orient="row").fill_nan(None),
        describe_alarms(comparisons),
        cautions,
        render_monitoring(model.name, comparisons, cautions, is_synthetic=inputs.study.synthetic),
    )
    if directory:
        _write_files(result, cohort, directory)
    return result


def _select_encounters(
    cohort: Cohort, column: str | None, since: date | str | None, cautions: list[str]
) -> Cohort:
    """Return `cohort` from the day `since` on, without the encounters that the model excludes."""
    if since is not None:
        if (dates := read_dates(cohort, column)) is None:
            raise InputError("--since needs dates. Name their column with --by.")
        try:
            first_day = date.fromisoformat(str(since)[:10])
        except ValueError:
            raise InputError(f"--since: {since!r} is not a date such as 2026-01-31.") from None
        cohort = cohort.take((dates.dt.date() >= first_day).arg_true().to_numpy())
    exclusions = {key: x for key, x in cohort.faults.items() if isinstance(x, Exclusion)}
    causes = cohort.encounters["id"].replace_strict(
        exclusions, default=None, return_dtype=pl.String
    )
    for cause, count in causes.drop_nulls().value_counts(sort=True).iter_rows():
        cautions.append(f"Encounters that are left out, {disclose_count(count)}: {cause}.")
    return cohort.take(causes.is_null().arg_true().to_numpy())


def _get_input_reference(model: Model, cautions: list[str]) -> InputReference:
    if "inputs" in model.extras:
        return InputReference.from_json(model.extras["inputs"])
    cautions.append(
        "An earlier release saved this model, with less detail about its training data. Its mean "
        "risk, alert rate and AUROC raise no alarm. Train it again or recalibrate it to get those."
    )
    profile = select_modalities(model.extras["training"]["profile"], model.modalities)
    return InputReference.from_profile(profile)


def _compare_predictions(
    inputs: ScoringInputs, cohort: Cohort, periods: list[Period], cautions: list[str]
) -> Iterator[Comparison]:
    """Score the valid charts of `cohort`, and compare their outputs and their performance."""
    model, is_scored, values = inputs.model, ~cohort.is_invalid, []
    if is_scored.any():
        values = [*model.predict_proba(cohort.take(np.flatnonzero(is_scored))).values()]
        has_risk = ~np.isnan(values[0][:, 0])
        values, is_scored[is_scored] = [array[has_risk] for array in values], has_risk
    patients = cohort.encounters["patient"].rank("dense").to_numpy()
    noun = cohort.row_noun
    yield from compare_unscored(is_scored, patients, periods, noun)
    if not is_scored.any():
        return
    periods = [Period(name, mask[is_scored]) for name, mask in periods]
    columns, reference = list_output_columns(model.fitted, values), model.extras.get("outputs", {})
    yield from compare_outputs(columns, patients[is_scored], periods, reference)
    scored = cohort.take(np.flatnonzero(is_scored))
    yield from _compare_labels(inputs, scored, values, periods, cautions)


def _compare_labels(
    inputs: ScoringInputs,
    cohort: Cohort,
    values: list[np.ndarray],
    periods: list[Period],
    cautions: list[str],
) -> Iterator[Comparison]:
    """Compare the performance of the predictions `values` for each label that `cohort` has."""
    model, is_assessed = inputs.model, np.zeros(len(cohort), dtype=bool)
    for label, array, decisions in zip(
        model.labels, values, model.fitted.decide(values).T, strict=True
    ):
        if not _has_label(cohort, label.name, inputs.task.label.get(label.name, LabelSettings())):
            continue
        try:
            targets = build_targets(inputs.task, cohort, [label])
        except InvalidChartsError as error:
            raise InputError(f"{error} Correct the label, or remove its column.") from None
        reference = model.extras.get("outputs", {}).get(label.name, {})
        comparisons = [*compare_performance(array, decisions, targets, periods, reference)]
        if not comparisons:
            cautions.append(f"Too few outcomes of {label.name} are known to show performance.")
        is_assessed |= targets.is_known[:, 0] & bool(comparisons)
        yield from comparisons
    if is_assessed.any():
        training = model.extras["training"]
        is_seen = match_training_patients(cohort, training) | match_training_charts(
            cohort, training
        )
        if count := int(is_seen[is_assessed].sum()):
            cautions.append(
                f"Of the labelled encounters, {disclose_count(count)} have the identifier or the "
                "chart of a training patient, which can make the performance too optimistic."
            )


def _has_label(cohort: Cohort, name: str, settings: LabelSettings) -> bool:
    """Return whether `cohort` has the columns that the label `name` is read from."""
    columns = settings.event or settings.source_columns or (name,)
    if READMISSION in columns and cohort.raw_encounters.has_column(settings.start):
        columns = tuple(column for column in columns if column != READMISSION)
    return all(map(cohort.raw_encounters.has_column, columns))


def _keep_largest_shifts(comparisons: list[Comparison], periods: list[Period]) -> list[Comparison]:
    """Return `comparisons` in the order of `periods`, with one shift for each period and input."""
    selected: dict[tuple[str, ...], Comparison] = {}
    for item in comparisons:
        key = item[:3] if item.check == SHIFT else item[:4]
        selected[key] = max(selected.get(key, item), item, key=lambda x: (x.alarm, abs(x.shift)))
    order = {period.name: index for index, period in enumerate(periods)}
    return sorted(selected.values(), key=lambda item: order[item.period])


def _write_files(result: Monitoring, cohort: Cohort, directory: Path) -> None:
    page_path, table_path, unscored_path = (directory / name for name in _FILES)
    ids = cohort.encounters["id"].filter(cohort.is_invalid)
    with lock_directory(directory):
        write_text(result.page, page_path)
        write_csv(result.table, table_path)
        if len(ids):
            causes = [cohort.faults[encounter_id] for encounter_id in ids]
            write_csv(pl.DataFrame({"id": ids, "cause": causes}), unscored_path)
        else:
            unscored_path.unlink(missing_ok=True)

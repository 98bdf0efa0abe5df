"""The files that commands write."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import Faults
from chartfuse.labels.targets import Label
from chartfuse.outcomes.registry import get_outcome
from chartfuse.parsing.offsets import convert_to_hours
from chartfuse.report.spreadsheet import format_csv
from chartfuse.runtime.storage import MODELS_DIRECTORY, STATE_DIRECTORY, write_atomically
from chartfuse.runtime.timings import StageTiming

OUTPUT_FILES = {
    "metrics.csv": "Each method's metrics with their 95% intervals, in the columns "
    "`method,label,metric,value,low,high`. A time to an event adds `class` and `horizon`.",
    "predictions.csv": "The held-out predictions, with one row for each encounter and class, in "
    "the columns `id,method,label,fold,truth,predicted,class,probability`. A time to an event adds "
    "`horizon`. A number has one row, with its estimate as `predicted`, and adds `low` and `high`. "
    "A label with a threshold rule adds `flagged`. "
    "Repeated predictions add `time`: the offset in hours, or the date and time.",
    "thresholds.csv": "The held-out performance of each operating point, in the columns "
    "`method,label,class,horizon,rule,target,chosen,threshold`, then "
    "`share_flagged,sensitivity,specificity,ppv,npv,net_benefit`, then the limits of each.",
    "importance.csv": "What drives each method on held-out rows, in the columns "
    "`method,label,class,horizon,kind,name,detail,importance,low,high,direction,basis`.",
    "effects.csv": "The effect curves of the main numbers: the mean `prediction` at each `value`.",
    "coefficients.csv": "The odds ratios, hazard ratios or differences of each regression, in the "
    "columns `method,label,class,name,detail,contrast,measure,value,low,high`.",
    "points.csv": "The items of a `points` model, in the columns `method,label,item,points`.",
    "points_to_risk.csv": "Its predictions, in the columns "
    "`method,label,total,output,value,flagged`.",
    "points.html": "Both tables of a `points` model, ready to print.",
    "alarms.csv": "For repeated predictions, the events caught, the hours of warning and the rate "
    "of alarms, in the columns `method,label,operating_point,metric,value,low,high,events,caught`.",
    "report.html": "The report to share, as a single page that needs no network. It withholds "
    "small counts.",
    "report-full.html": "The same report with nothing withheld. Keep it inside the hospital.",
    "subgroups.csv": "The selected and the primary method in each subgroup, in the columns "
    "`method,label,column,group,encounters,patients,cases,metric,value,low,high,p_holm`. `ppv` "
    "repeats `precision`. A time to an event adds `class` and `horizon`.",
    "curves.csv": "The points of every curve in the full report, in the columns "
    "`label,figure,panel,curve,x_axis,y_axis,x,y,low,high`.",
    "summaries.jsonl": "One line for each generated text, with the fields `id`, `agent`, "
    "`messages`, `text`, `prompt_tokens`, `new_tokens` and `dropped`, the unsupported sentences "
    "that were removed from `text`.",
    "timings.csv": "The time of each stage, in the columns `stage,items,cached,seconds`. The "
    "stage `load` covers downloading, converting and loading models.",
    "left_out.csv": "The invalid charts that were left out, in the columns `id,cause`. The file "
    "exists only if there are any.",
    f"{MODELS_DIRECTORY}/METHOD/": "The saved model, as `model.json` and `weights.safetensors`. "
    "Both have a checksum, so a changed value is reported as damage.",
    f"{STATE_DIRECTORY}/": "Each method's held-out results, which later runs add to, and the "
    "hashes by which `evaluate` and `explain` recognise training patients.",
    "cache/": "Summaries, embeddings and training checkpoints. It can be deleted between runs.",
}
"""The description of each entry of an output directory. A directory's name ends with a slash."""
RESULT_FILES = tuple(name for name in OUTPUT_FILES if not name.endswith("/"))
_LAST_COLUMNS = ("horizon", "low", "high", "flagged")


def replace_unprintable(text: str) -> str:
    """Return `text` with spaces for control characters, which could command a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def write_text(text: str, path: Path) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_csv(frame: pl.DataFrame, path: Path) -> None:
    """Write `frame` to `path`. A cell that a spreadsheet would run as a formula is escaped."""
    write_text(format_csv(frame), path)


def read_timings(path: Path) -> dict[str, StageTiming]:
    """Return the stages that `write_timings` wrote to `path`, or none if it was edited."""
    try:
        _, *rows = csv.reader(path.read_text("utf-8").splitlines())
        return {
            name: StageTiming(int(items), int(cached), float(seconds))
            for name, items, cached, seconds in rows
        }
    except OSError, ValueError:
        return {}


def write_timings(stages: Mapping[str, StageTiming], path: Path) -> None:
    """Write one row for each of `stages` to `path`."""
    rows = [
        # `cached` is negative for a stage that has so far run only on the estimate's sample.
        (name, stage.items, max(stage.cached, 0), round(stage.seconds, 3))
        for name, stage in stages.items()
    ]
    schema = {"stage": pl.String, "items": pl.Int64, "cached": pl.Int64, "seconds": pl.Float64}
    write_csv(pl.DataFrame(rows, schema, orient="row"), path)


def write_left_out(faults: Faults, directory: Path) -> None:
    """Write `faults` to left_out.csv in `directory`, or delete that file if there are none."""
    table = pl.DataFrame({"id": list(faults), "cause": list(faults.values())})
    write_optional_csv(table, directory / "left_out.csv")


def write_optional_csv(frame: pl.DataFrame, path: Path) -> None:
    """Write `frame` to `path`, or delete that file if `frame` has no rows."""
    write_optional_text(format_csv(frame) if len(frame) else None, path)


def write_optional_text(text: str | None, path: Path) -> None:
    """Write `text` to `path`, or delete that file if `text` is None."""
    if text is not None:
        write_text(text, path)
    elif path.is_file():
        path.resolve().unlink()


def add_prediction_times(table: pl.DataFrame, cohort: Cohort) -> pl.DataFrame:
    """Return `table`, whose `id` names rows of `cohort`, with their encounters' ids and `time`.

    `time` is the offset in hours, or the date and time. It is added only to repeated predictions.
    """
    if not cohort.is_repeated:
        return table
    time = convert_to_hours(pl.col("time")) if cohort.uses_offsets else pl.col("time")
    rows = cohort.encounters.select("id", "encounter", time=time)
    joined = table.join(rows, "id", "left", maintain_order="left")
    return joined.with_columns(id="encounter").drop("encounter")


def tabulate_predictions(
    ids: pl.Series,
    labels: Sequence[Label],
    predictions: Sequence[np.ndarray],
    decisions: np.ndarray,
    targets: np.ndarray | None = None,
    flags: Sequence[np.ndarray | None] = (),
    **columns: pl.Series,
) -> pl.DataFrame:
    """Return the `predictions` and `decisions` for `labels`, as the rows of a predictions file.

    The columns are `id`, `label`, any `columns`, `truth` if `targets` are given, and then those of
    each label's outcome. `ids`, `decisions`, `targets` and `columns` have one row per encounter.
    `flags`, a result of `FittedPipeline.flag`, become the column `flagged`.
    """
    frames = []
    for index, label in enumerate(labels):
        outcome = get_outcome(label)
        table = outcome.tabulate_predictions(predictions[index], decisions[:, index])
        if flags and (values := flags[index]) is not None:
            flagged = pl.Series(values.ravel(), nan_to_null=True)
            table = table.with_columns(flagged=flagged.cast(pl.Boolean))
        encounters = pl.DataFrame({"id": ids}).with_columns(label=pl.lit(label.name), **columns)
        encounters = encounters[table["row"]]
        if targets is not None:
            truth = outcome.format_truth(targets[:, index], table)
            encounters = encounters.with_columns(truth=truth)
        frames.append(encounters.hstack(table.drop("row")))
    # If numbers share a column with classes, they become text.
    frame = pl.concat(frames, how="diagonal_relaxed")
    return frame.select(pl.exclude(_LAST_COLUMNS), *(x for x in _LAST_COLUMNS if x in frame))

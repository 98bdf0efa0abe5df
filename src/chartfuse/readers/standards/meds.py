"""MEDS: one stream of events, divided here into measurements, notes and codes.

MEDS has no encounters table. The encounters are its label rows, or else its hospital admissions.
"""

from pathlib import Path

import polars as pl

from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.text import cast_to_text
from chartfuse.readers.files import File, get_suffix, list_files
from chartfuse.readers.settings import DataSettings, TableSettings
from chartfuse.readers.source import Source
from chartfuse.readers.standards.admissions import (
    add_admission_history,
    add_length_of_stay,
    get_replaced_columns,
    is_planned,
)
from chartfuse.readers.standards.extract import (
    EventMapping,
    StandardExtract,
    coalesce_result,
    select_event_columns,
)
from chartfuse.readers.standards.result_delays import ResultDelays
from chartfuse.readers.tables import open_file, open_table
from chartfuse.readers.tables.frames import open_frame
from chartfuse.readers.tables.raw_table import read_raw_table
from chartfuse.runtime.errors import InputError

_COLUMNS = "time code numeric_value? value? text_value? unit?"
_MAX_RESULT_LENGTH = 120
_IS_NOTE = pl.col("text_value").is_not_null() & (
    pl.col("code").str.contains(r"(?i)(?:^|[^a-z])(?:notes?|report|summary)(?:$|[^a-z])")
    | (pl.col("text_value").str.len_chars() > _MAX_RESULT_LENGTH)
)
_HAS_VALUE = pl.any_horizontal(pl.col("numeric_value", "value", "text_value").is_not_null())
_MILESTONE_CODE = (
    r"^(MEDS_BIRTH|MEDS_DEATH|HOSPITAL_ADMISSION|HOSPITAL_DISCHARGE|GENDER|SEX)(?:/|$)"
)
_SPLITS = {"train": "train", "tuning": "train", "held_out": "test"}


def matches_format(path: Path, files: list[File]) -> bool:
    """Return whether `files`, the contents of `path`, include a shard of MEDS events."""
    shard = next(iter(_select_shards(path, files)), None)
    return shard is not None and {"subject_id", "time", "code"} <= set(open_file(shard).columns)


def open_source(path: Path, data: DataSettings, study_directory: Path) -> Source:
    """Open the MEDS data set at `path`. `data.labels` is relative to `study_directory`."""
    extract = StandardExtract(path, data, "subject_id")
    extract.files.pop("data", None)
    extract.files.pop("data/", None)
    if shards := _select_shards(path, list_files(path)):
        extract.files["data/"] = shards
    encounters, has_labels = _read_encounters(extract, study_directory)
    names = _name_codes(extract.read_optional_table("codes", "code description?"))
    delays = ResultDelays(data.result_delays)

    def add_names(batch: pl.DataFrame) -> pl.DataFrame:
        return batch.join(names, on="code", how="left", maintain_order="left")

    mappings = [
        EventMapping(
            "measurements",
            "data",
            _COLUMNS,
            lambda batch: _convert_measurements(add_names(batch), delays),
        ),
        EventMapping("notes", "data", _COLUMNS, lambda batch: _convert_notes(add_names(batch))),
        EventMapping("codes", "data", _COLUMNS, lambda batch: _convert_codes(add_names(batch))),
    ]
    defaults = {"id": "id", "patient": "subject_id"}
    table = open_frame(encounters, f"{path} (encounters)")
    # One table feeds every modality, so other subjects' rows have no modality to be counted in.
    return Source(
        table,
        extract.bind_mappings(mappings),
        defaults,
        undated_is_known=True,
        has_labels=has_labels,
    )


def _select_shards(path: Path, files: list[File]) -> list[File]:
    """Return the Parquet `files` in a `data` directory below `path`, or `path` itself."""
    return [
        file
        for file in files
        if get_suffix(file) == ".parquet"
        and (file == path or "data" in Path(str(file)).relative_to(path).parts[:2])
    ]


def _name_codes(codes: pl.DataFrame) -> pl.DataFrame:
    """Return `codes` with a `name`.

    Codes that share a description may differ in unit, so their names include the code.
    """
    is_shared = pl.col("description").is_duplicated()
    name = (
        pl.when(is_shared)
        .then(pl.format("{} ({})", "description", "code"))
        .otherwise("description")
    )
    return codes.unique("code", keep="first").with_columns(name=name)


def _convert_measurements(batch: pl.DataFrame, delays: ResultDelays) -> pl.DataFrame:
    results = batch.filter(_HAS_VALUE & ~_IS_NOTE)
    description = pl.concat_str("code", "description", separator=" ", ignore_nulls=True)
    return select_event_columns(
        results,
        time=pl.col("time") + delays.get_delays(results, description, pl.col("text_value")),
        name=pl.coalesce("name", "code"),
        value=coalesce_result("numeric_value", pl.coalesce("text_value", "value")),
        unit="unit",
    )


def _convert_notes(batch: pl.DataFrame) -> pl.DataFrame:
    kind = pl.coalesce("description", "code")
    return select_event_columns(batch.filter(_IS_NOTE), time="time", kind=kind, text="text_value")


def _convert_codes(batch: pl.DataFrame) -> pl.DataFrame:
    return select_event_columns(
        batch.filter(~_HAS_VALUE & (pl.col("code") != "MEDS_BIRTH")),
        time="time",
        code="code",
        kind=pl.col("code").str.extract(r"^([^/]+)/").str.to_lowercase(),
        description="description",
    )


def _read_encounters(extract: StandardExtract, study_directory: Path) -> tuple[pl.DataFrame, bool]:
    """Return the encounters of `extract`, and whether they are the rows of a label table."""
    milestones = pl.concat(
        batch.with_columns(milestone=pl.col("code").str.extract(_MILESTONE_CODE)).drop_nulls(
            "milestone"
        )
        for batch in extract.read_batches("data", "subject_id time code")
    )
    label_rows = _read_label_rows(extract, study_directory)
    rows = label_rows
    if rows is None:
        rows = _build_admissions(milestones, extract.path).drop(get_replaced_columns(extract.data))
    time, milestone = pl.col("time"), pl.col("milestone")
    subjects = milestones.group_by("subject_id").agg(
        birth=time.filter(milestone == "MEDS_BIRTH").min(),
        death=time.filter(milestone == "MEDS_DEATH").min(),
        sex=pl.col("code").filter(milestone.is_in(["GENDER", "SEX"]) & time.is_null()).min(),
    )
    splits = extract.read_optional_table("subject_splits", "subject_id split").unique(
        "subject_id", keep="first"
    )
    encounters = rows.join(subjects, on="subject_id", how="left", maintain_order="left")
    encounters = encounters.join(splits, on="subject_id", how="left", maintain_order="left")
    return encounters.with_columns(
        id=pl.col("subject_id") + "@" + cast_to_text(encounters["start"]).str.replace(" ", "T"),
        patient="subject_id",
        age=((pl.col("start") - pl.col("birth")).dt.total_days() / 365.25).floor(),
        sex=pl.col("sex").str.extract(r"([^/]*)$"),
        split=pl.col("split").replace(_SPLITS),
    ).drop("birth"), label_rows is not None


def _read_label_rows(extract: StandardExtract, study_directory: Path) -> pl.DataFrame | None:
    data, settings = extract.data, extract.data.labels
    if settings is None and (extract.path / "labels").is_dir():
        settings = TableSettings(path=str((extract.path / "labels").absolute()))
    columns = ["subject_id", "prediction_time"]
    if settings is not None:
        table = open_table(settings, "data.labels", data, study_directory, columns)
    elif "labels/" in extract.files:  # in an archive
        table = extract.open_table("labels", columns)
    else:
        return None
    if not table.find("prediction_time"):
        return None
    labels = read_raw_table(table, data.conventions)
    time = labels.read_times("prediction_time", "format meds").values
    subjects = labels.read_identifiers("subject_id", "format meds")
    return labels.frame.drop(LINE_COLUMN).with_columns(subject_id=subjects, start=time, end=time)


def _build_admissions(milestones: pl.DataFrame, path: Path) -> pl.DataFrame:
    def select_times(milestone: str, name: str) -> pl.DataFrame:
        rows = milestones.filter(pl.col("milestone") == milestone).select(
            "subject_id", pl.col("time").alias(name)
        )
        return rows.drop_nulls().unique().sort(name)

    starts = select_times("HOSPITAL_ADMISSION", "start")
    ends = select_times("HOSPITAL_DISCHARGE", "end")
    if starts.is_empty():
        raise InputError(
            f"{path} has no HOSPITAL_ADMISSION events to predict at. Give MEDS labels, with "
            'subject_id and prediction_time: labels = "labels/" under [data].'
        )
    stays = starts.join_asof(
        ends,
        left_on="start",
        right_on="end",
        by="subject_id",
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    ).sort("subject_id", "start")
    # A stay whose discharge was not recorded must not get that of the next stay.
    is_next_discharge = pl.col("end") == pl.col("end").shift(-1).over("subject_id")
    planned = (
        milestones.filter(milestone="HOSPITAL_ADMISSION")
        .group_by("subject_id", start="time")
        .agg(planned=is_planned(pl.col("code")).min())
    )
    stays = stays.with_columns(
        patient="subject_id", end=pl.when(~is_next_discharge.fill_null(False)).then("end")
    ).join(planned, on=["subject_id", "start"], how="left", maintain_order="left")
    return add_length_of_stay(add_admission_history(stays))

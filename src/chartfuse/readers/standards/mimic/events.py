"""MIMIC-IV's results, codes, notes and X-rays, each dated when it became known."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import polars as pl

from chartfuse.parsing.times import DAY_END
from chartfuse.readers.settings import DataSettings
from chartfuse.readers.standards.extract import (
    CODING_DELAY,
    EventMapping,
    StandardExtract,
    coalesce_result,
    select_event_columns,
)
from chartfuse.readers.tables import Table
from chartfuse.runtime.errors import InputError, suggest_name

type _Converter = Callable[[pl.DataFrame], pl.DataFrame]
_STORE_TIME = pl.when(pl.col("storetime").is_not_null()).then(
    pl.max_horizontal("storetime", "charttime")
)
"""When a row became known. It is null without `storetime`: `charttime` is the sampling time."""
_RESULT_COLUMNS = (
    "itemid charttime storetime value valuenum? valueuom? ref_range_lower? ref_range_upper? "
    "comments?"
)
_MICROBIOLOGY_COLUMNS = (
    "charttime storetime spec_type_desc test_name org_name ab_name interpretation comments?"
)
_NO_RESULT = (
    r"(?i)^(?:[_\W]*$|hold\b|unable to|nd$|(?:not )?done\b|error\b|(?:test )?cancel+ed)"
    r"|^test not performed|available at"
)
"""Text that was removed by de-identification, or that only describes the sample's handling."""
_BILLING_COLUMNS = "hadm_id icd_code icd_version"
HISTORY_SECTIONS = (
    *("Allergies", "Chief Complaint", "History of Present Illness", "Past Medical History"),
    *("Social History", "Family History", "Medications on Admission"),
)
_OTHER_SECTIONS = (
    *("Attending", "Major Surgical or Invasive Procedure", "Physical Exam", "Pertinent Results"),
    *("(?:Brief )?Hospital Course", "Discharge [A-Za-z ]+", "Followup Instructions"),
)
# De-identification has replaced some headings, or their first words, with underscores.
_ANY_HEADING = "|".join((*HISTORY_SECTIONS, *_OTHER_SECTIONS, "___[A-Za-z _]*"))
_NOTE_COLUMNS = "note_id hadm_id charttime storetime text"
_XRAY_TABLE = "mimic-cxr-2.0.0-metadata"
_XRAY_COLUMNS = "dicom_id study_id ViewPosition? StudyDate StudyTime"


def build_event_mappings(extract: StandardExtract, stays: pl.DataFrame) -> list[EventMapping]:
    """Return the mappings of the result and code tables of `extract`.

    `stays` has `hadm_id` and `discharged`.
    """
    read_dictionary = cache(extract.read_optional_table)

    def bind_results(dictionary: str) -> _Converter:
        return lambda batch: _convert_results(
            batch, read_dictionary(dictionary, "itemid label fluid?")
        )

    def bind_billing_codes(kind: str, dictionary: str) -> _Converter:
        columns = "icd_code icd_version long_title"
        return lambda batch: _convert_billing_codes(
            batch, kind, read_dictionary(dictionary, columns), stays
        )

    return [
        EventMapping("measurements", "labevents", _RESULT_COLUMNS, bind_results("d_labitems")),
        EventMapping("measurements", "chartevents", _RESULT_COLUMNS, bind_results("d_items")),
        EventMapping("measurements", "outputevents", _RESULT_COLUMNS, bind_results("d_items")),
        EventMapping(
            "measurements", "microbiologyevents", _MICROBIOLOGY_COLUMNS, _convert_microbiology
        ),
        EventMapping(
            "measurements", "omr", "chartdate result_name result_value", _convert_outpatient_results
        ),
        EventMapping(
            "codes",
            "diagnoses_icd",
            _BILLING_COLUMNS,
            bind_billing_codes("diagnosis", "d_icd_diagnoses"),
        ),
        EventMapping(
            "codes",
            "procedures_icd",
            _BILLING_COLUMNS,
            bind_billing_codes("procedure", "d_icd_procedures"),
        ),
        EventMapping("codes", "prescriptions", "starttime drug", _convert_prescriptions),
    ]


def _convert_results(batch: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    names = items.select(
        "itemid", name=pl.coalesce(pl.format("{} ({})", "label", "fluid"), "label")
    )
    value = pl.when(~pl.col("value").str.contains(r"^_+$")).then("value")
    result_text = pl.coalesce(value, pl.when(pl.col("valuenum").is_null()).then(_get_lab_comment()))
    return select_event_columns(
        batch.join(names, on="itemid", how="left", maintain_order="left"),
        time=_STORE_TIME,
        name=pl.coalesce("name", "itemid"),
        value=coalesce_result("valuenum", result_text),
        unit="valueuom",
        low="ref_range_lower",
        high="ref_range_upper",
    )


def _get_lab_comment() -> pl.Expr:
    """Return the result in a comment such as "<0.01.  cTropnT > 0.10 ng/mL suggests Acute MI."."""
    comment = pl.col("comments")
    first_sentence = comment.str.replace(r"(?s)\.\s{2,}.*", "").str.strip_chars_end(" .*")
    # Of the two estimates in the comment, the first has no coefficient for race.
    gfr = comment.str.extract(r"(?i)estimated GFR (?:=|\(eGFR\) is likely(?: between)?) ([<>]?\d+)")
    return _drop_non_results(pl.coalesce(gfr, first_sentence))


def _drop_non_results(text: pl.Expr) -> pl.Expr:
    return pl.when(~text.str.contains(_NO_RESULT)).then(text)


def _convert_microbiology(batch: pl.DataFrame) -> pl.DataFrame:
    susceptibility = pl.format("{}, {}: {}", "org_name", "ab_name", "interpretation")
    comment = pl.col("comments").str.replace_all(r"\s+", " ").str.strip_chars(" .")
    # Without an organism or a legible comment, only a culture can be taken as negative.
    is_culture = pl.col("test_name").str.contains("(?i)culture")
    has_no_comment = comment.str.contains(r"^_*$").fill_null(True)
    negative = pl.when(is_culture & has_no_comment).then(pl.lit("no organism reported"))
    return select_event_columns(
        batch,
        time=_STORE_TIME,
        name=pl.coalesce(pl.format("{} ({})", "test_name", "spec_type_desc"), "test_name"),
        value=_drop_non_results(pl.coalesce(susceptibility, "org_name", negative, comment)),
    )


def _convert_outpatient_results(batch: pl.DataFrame) -> pl.DataFrame:
    rows = select_event_columns(batch, time="chartdate", name="result_name", value="result_value")
    is_pressure = pl.col("value").str.contains(r"^\d+/\d+$").fill_null(False)
    components = [
        rows.filter(is_pressure).with_columns(
            name=pl.col("name") + f", {component}",
            value=pl.col("value").str.split("/").list.get(index),
        )
        for index, component in enumerate(("systolic", "diastolic"))
    ]
    return pl.concat([rows.filter(~is_pressure), *components])


def _convert_billing_codes(
    batch: pl.DataFrame, kind: str, titles: pl.DataFrame, stays: pl.DataFrame
) -> pl.DataFrame:
    coded = batch.join(titles, on=["icd_code", "icd_version"], how="left", maintain_order="left")
    return select_event_columns(
        coded.join(stays, on="hadm_id", how="left", maintain_order="left"),
        time=pl.col("discharged") + CODING_DELAY,
        code=pl.format(
            f"ICD{{}}{'PCS' if kind == 'procedure' else 'CM'}:{{}}", "icd_version", "icd_code"
        ),
        kind=pl.lit(kind),
        description="long_title",
    )


def _convert_prescriptions(batch: pl.DataFrame) -> pl.DataFrame:
    return select_event_columns(batch, time="starttime", code="drug", kind=pl.lit("medication"))


def build_note_mappings(data: DataSettings, stays: pl.DataFrame) -> list[EventMapping]:
    """Return the mappings of the note tables, with the sections in `data.note_sections`.

    `stays` has `hadm_id`, `admitted` and `discharged`.
    """
    for name in data.note_sections:
        if name.lower() not in map(str.lower, HISTORY_SECTIONS):
            raise InputError(
                f"data.note_sections: {name!r} is not a history section. "
                + suggest_name(name, HISTORY_SECTIONS)
            )

    def convert_discharge_notes(batch: pl.DataFrame) -> pl.DataFrame:
        notes = batch.join(stays, on="hadm_id", how="left", maintain_order="left")
        sections = (
            [_extract_history_sections(notes, data.note_sections)] if data.note_sections else []
        )
        return pl.concat([*sections, _convert_summaries(notes)])

    return [
        EventMapping("notes", "discharge", _NOTE_COLUMNS, convert_discharge_notes),
        EventMapping("notes", "radiology", _NOTE_COLUMNS, _convert_radiology_reports),
    ]


def _convert_summaries(notes: pl.DataFrame) -> pl.DataFrame:
    # charttime is only a date, which would put the summary before the discharge.
    day_end = pl.col("charttime").dt.truncate("1d") + DAY_END
    time = pl.max_horizontal("discharged", pl.coalesce("storetime", day_end))
    return select_event_columns(
        notes, note_id="note_id", time=time, kind=pl.lit("discharge"), text="text"
    )


def _convert_radiology_reports(batch: pl.DataFrame) -> pl.DataFrame:
    return select_event_columns(
        batch, note_id="note_id", time=_STORE_TIME, kind=pl.lit("radiology"), text="text"
    )


def _extract_history_sections(notes: pl.DataFrame, names: tuple[str, ...]) -> pl.DataFrame:
    """Return the sections `names` of the discharge `notes`, as notes dated at admission.

    A section with no heading after it is omitted, because it may continue into the hospital course.
    """
    sections = [
        pl.col("text")
        .str.extract(rf"(?ims)^ *({re.escape(name)}:.*?)^ *(?:{_ANY_HEADING}):")
        .str.strip_chars()
        for name in names
    ]
    return select_event_columns(
        notes,
        note_id=pl.col("note_id") + "-history",
        time="admitted",
        kind=pl.lit("admission"),
        text=pl.concat_str(sections, separator="\n\n", ignore_nulls=True),
    )


def open_xrays(
    mimic: StandardExtract, study_directory: Path, patients: pl.Series
) -> Iterator[Table]:
    """Return the table of X-rays of `patients`, if `mimic` has one.

    X-rays have no admission, so they are linked by patient and time. `data.xrays`, the directory
    of MIMIC-CXR-JPG, is relative to `study_directory`.
    """
    path = study_directory / Path(mimic.data.xrays).expanduser() if mimic.data.xrays else mimic.path
    extract = replace(mimic, path=path, data=mimic.data.model_copy(update={"tables": ()}))
    if not extract.has_table(_XRAY_TABLE):
        if mimic.data.xrays:
            raise InputError(f"{path} has no {_XRAY_TABLE}.csv.gz (data.xrays).")
        return iter(())
    root = Path(str(extract.files[_XRAY_TABLE][0].parent)).absolute()
    mapping = EventMapping(
        "images", _XRAY_TABLE, _XRAY_COLUMNS, lambda batch: _convert_images(batch, root)
    )
    return extract.bind_mappings([mapping])("images", patients)


def _convert_images(batch: pl.DataFrame, root: Path) -> pl.DataFrame:
    clock = pl.col("StudyTime").cast(pl.Float64, strict=False)  # 80556.875 is 08:05:56.875
    seconds = clock // 10_000 * 3600 + clock // 100 % 100 * 60 + clock % 100
    since_midnight = pl.duration(
        milliseconds=(seconds * 1000).round().cast(pl.Int64), time_unit="us"
    )
    day = pl.col("StudyDate").str.to_datetime("%Y%m%d", time_unit="us", strict=False)
    group = pl.col("patient").str.head(2)
    file = pl.format("/files/p{}/p{}/s{}/{}.jpg", group, "patient", "study_id", "dicom_id")
    return select_event_columns(
        batch,
        time=day + since_midnight.fill_null(DAY_END),
        path=pl.lit(str(root)) + file,
        kind="ViewPosition",
    )

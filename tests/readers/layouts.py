"""A synthetic hospital, written in each source format that Chartfuse reads."""

import base64
import gzip
import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np
import polars as pl
from PIL import Image

HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@dataclass
class Stay:
    patient: int
    start: datetime
    end: datetime
    death: datetime | None = None

    @property
    def id(self):
        return self.patient + 10_000_000


@dataclass
class Event:
    """`time` is when it became known. Formats also record an earlier time, to be ignored."""

    patient: int
    time: datetime
    kind: str  # lab, note, code or image
    name: str
    value: float = 0.0


@dataclass
class Hospital:
    stays: list[Stay]
    events: list[Event] = field(default_factory=list)

    def list_events(self, kind):
        return [(index, event) for index, event in enumerate(self.events) if event.kind == kind]


def make_hospital(patient_count):
    """Return `patient_count` stays. Every third patient dies, in hospital or three weeks later."""
    generated, rng = Hospital([]), np.random.default_rng(0)
    for index in range(patient_count):
        patient, is_severe = 10_000_000 + index, index % 3 == 0
        start = datetime(2015, 1, 1, 9, 30) + 40 * index * DAY
        end = start + 4 * DAY
        generated.stays.append(
            Stay(patient, start, end, (end + 21 * (index % 2) * DAY) if is_severe else None)
        )
        lactate = round(rng.normal(2 + 3 * is_severe), 1)
        generated.events += [
            Event(patient, start + HOUR, "lab", "Lactate", lactate),
            Event(
                patient, start + 2 * HOUR, "note", "In shock." if lactate > 3.5 else "Walking well."
            ),
            Event(patient, start + 3 * HOUR, "code", "heparin"),
            Event(patient, start + 4 * HOUR, "image", "AP", index),
        ]
    return generated


def write_table(path, columns, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [[None if cell is None else str(cell) for cell in row] for row in rows]
    frame = pl.DataFrame(cells, dict.fromkeys(columns.split(), pl.String), orient="row")
    text = frame.write_csv().encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)


def write_image(path, gray_level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (24, 24), int(gray_level) % 256).save(path)
    return path


def write_plain(source, directory):
    stays = [(stay.id, stay.patient, stay.start, stay.end, stay.death, 65) for stay in source.stays]
    write_table(directory / "stays.csv", "visit patient start end death age", stays)
    for kind, column in (("lab", "name"), ("note", "text"), ("code", "code")):
        rows = [
            (event.patient, event.time, event.name, event.value)
            for _, event in source.list_events(kind)
        ]
        write_table(directory / f"{kind}s.csv", f"patient time {column} value", rows)
    rows = [
        (event.patient, event.time, write_image(directory / f"{index}.png", event.value))
        for index, event in source.list_events("image")
    ]
    write_table(directory / "images.csv", "patient time path", rows)
    tables = {"measurements": "labs", "notes": "notes", "codes": "codes", "images": "images"}
    return {
        **{key: directory / f"{name}.csv" for key, name in tables.items()},
        **{"encounters": directory / "stays.csv", "id": "visit", "patient": "patient"},
    }


def write_mimic(source, directory):
    root, stays = directory / "mimic-iv", source.stays

    def write_rows(name, columns, rows):
        write_table(root / f"{name}.csv.gz", columns, rows)

    years = ("2011 - 2013", "2014 - 2016", "2011 - 2013", "2017 - 2019", "2017 - 2019")
    write_rows(
        "hosp/patients",
        "subject_id gender anchor_age anchor_year anchor_year_group dod",
        [
            (
                stay.patient,
                "FM"[stay.id % 2],
                65,
                stay.start.year,
                years[stay.id % 5],
                stay.death and stay.death.date(),
            )
            for stay in stays
        ],
    )
    write_rows(
        "hosp/admissions",
        "subject_id hadm_id admittime dischtime deathtime edregtime race",
        [
            (
                stay.patient,
                stay.id,
                stay.start,
                stay.end,
                stay.death if stay.death == stay.end else None,
                stay.start - HOUR,
                "WHITE",
            )
            for stay in stays
        ],
    )
    write_rows(
        "icu/icustays",
        "subject_id hadm_id stay_id first_careunit intime outtime",
        [
            (
                stay.patient,
                stay.id,
                stay.id + 10**7,
                "Trauma SICU (TSICU)",
                stay.start,
                stay.end - DAY,
            )
            for stay in stays
        ],
    )
    write_rows("hosp/d_labitems", "itemid label fluid", [(1, "Lactate", None)])
    write_rows(
        "hosp/labevents",
        "subject_id hadm_id itemid charttime storetime value",
        [
            (
                event.patient,
                None,
                1 if event.name == "Lactate" else 2,
                event.time - DAY,
                event.time,
                event.value,
            )
            for _, event in source.list_events("lab")
        ],
    )
    write_rows(
        "hosp/prescriptions",
        "subject_id starttime drug",
        [(event.patient, event.time, event.name) for _, event in source.list_events("code")],
    )
    columns = "note_id subject_id hadm_id charttime storetime text"
    write_rows(
        "note/radiology",
        columns,
        [
            (index, event.patient, None, event.time - DAY, event.time, event.name)
            for index, event in source.list_events("note")
        ],
    )
    histories = {event.patient: event.name for _, event in reversed(source.list_events("note"))}
    summary = (
        "Chief Complaint:\nFall\n \nHistory of Present Illness:\n{}\n \nBrief Hospital Course:\n{}"
    )
    write_rows(
        "note/discharge",
        columns,
        [
            (
                *(f"{stay.id}-DS", stay.patient, stay.id, f"{stay.end.date()} 00:00:00", None),
                summary.format(histories.get(stay.patient), "Expired." if stay.death else "Home."),
            )
            for stay in stays
        ],
    )
    return {
        "format": "mimic-iv",
        "path": root,
        "xrays": _write_xrays(source, directory / "mimic-cxr-jpg"),
    }


def _write_xrays(source, root):
    rows = []
    for index, event in source.list_events("image"):
        write_image(root / f"files/p10/p{event.patient}/s5{index}/d{index}.jpg", event.value)
        day, clock = f"{event.time:%Y%m%d}", float(f"{event.time:%H%M%S.%f}")
        rows.append((f"d{index}", event.patient, f"5{index}", event.name, day, clock))
    columns = "dicom_id subject_id study_id ViewPosition StudyDate StudyTime"
    write_table(root / "mimic-cxr-2.0.0-metadata.csv.gz", columns, rows)
    return root


def write_omop(source, directory):
    """Write upper-case names, and person ids that are negative and too long for a float."""
    root, stays = directory / "cdm", source.stays

    def write_rows(name, columns, rows):
        write_table(root / f"{name.upper()}.csv", columns.upper(), rows)

    def get_person_id(row):
        return -(2**62) - row.patient

    write_rows(
        "person",
        "person_id gender_concept_id year_of_birth",
        [(get_person_id(stay), 8532, 1950) for stay in stays],
    )
    write_rows(
        "visit_occurrence",
        "visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime "
        "visit_end_date visit_end_datetime",
        [
            (
                stay.id,
                get_person_id(stay),
                9201,
                stay.start.date(),
                stay.start,
                stay.end.date(),
                stay.end,
            )
            for stay in stays
        ],
    )
    write_rows(
        "death",
        "person_id death_date",
        [(get_person_id(stay), stay.death.date()) for stay in stays if stay.death],
    )
    write_rows("concept", "concept_id concept_name", [(1, "Lactate")])
    write_rows(
        "measurement",
        "person_id measurement_concept_id measurement_date measurement_datetime value_as_number",
        [
            (
                get_person_id(event),
                1 if event.name == "Lactate" else 2,
                event.time.date(),
                event.time,
                event.value,
            )
            for _, event in source.list_events("lab")
        ],
    )
    write_rows(
        "note",
        "note_id person_id note_date note_datetime note_text",
        [
            (index, get_person_id(event), event.time.date(), event.time, event.name)
            for index, event in source.list_events("note")
        ],
    )
    write_rows(
        "drug_exposure",
        "person_id drug_concept_id drug_exposure_start_date drug_exposure_start_datetime "
        "drug_source_value",
        [
            (get_person_id(event), 0, event.time.date(), event.time, event.name)
            for _, event in source.list_events("code")
        ],
    )
    return {"format": "omop", "path": root}


def write_meds(source, directory):
    root, rows = directory / "meds", []
    for stay in source.stays:
        milestones = {"GENDER//F": None, "MEDS_BIRTH": datetime(1950, 1, 1)}
        milestones |= {"HOSPITAL_ADMISSION//URGENT": stay.start, "HOSPITAL_DISCHARGE": stay.end}
        milestones |= {"MEDS_DEATH//CARDIAC": stay.death} if stay.death else {}
        rows += [(stay.patient, time, code, None, None) for code, time in milestones.items()]
    rows += [
        (event.patient, event.time, f"LAB//{event.name}", event.value, None)
        for _, event in source.list_events("lab")
    ]
    rows += [
        (event.patient, event.time, "NOTE//NURSING", None, event.name)
        for _, event in source.list_events("note")
    ]
    rows += [
        (event.patient, event.time, f"DRUG//{event.name}", None, None)
        for _, event in source.list_events("code")
    ]
    schema = {"subject_id": pl.Int64, "time": pl.Datetime("us"), "code": pl.String}
    schema |= {"numeric_value": pl.Float32, "text_value": pl.String}
    events = pl.DataFrame(rows, schema, orient="row").sort("subject_id", "time")
    for shard in range(2):
        events.filter(pl.col("subject_id") % 2 == shard).write_parquet(
            root / f"data/train/{shard}.parquet", mkdir=True
        )
    codes = pl.DataFrame({"code": ["LAB//Lactate"], "description": ["Lactate"]})
    codes.write_parquet(root / "metadata/codes.parquet", mkdir=True)
    splits = [
        (stay.patient, ("train", "tuning", "held_out", "train")[stay.id % 4])
        for stay in source.stays
    ]
    pl.DataFrame(splits, ["subject_id", "split"], orient="row").write_parquet(
        root / "metadata/subject_splits.parquet"
    )
    return {"format": "meds", "path": root}


def write_meds_labels(source, directory):
    rows = [(stay.patient, stay.start + DAY, stay.death is not None) for stay in source.stays]
    labels = pl.DataFrame(rows, ["subject_id", "prediction_time", "boolean_value"], orient="row")
    labels.write_parquet(directory / "meds/labels/0.parquet", mkdir=True)
    labels.clear().write_parquet(directory / "meds/labels/1.parquet")


def make_fhir_resources(source, prefix="Patient/"):
    def make_resource(row, kind, name, **fields):
        return {
            "resourceType": kind,
            "id": str(name),
            "subject": {"reference": f"{prefix}{row.patient}"},
            **fields,
        }

    def format_with_offset(time):
        return f"{(time + 2 * HOUR).isoformat()}+02:00"

    for stay in source.stays:
        death = {"deceasedDateTime": format_with_offset(stay.death)} if stay.death else {}
        yield {
            "resourceType": "Patient",
            "id": str(stay.patient),
            "gender": "female",
            "birthDate": "1950",
            **death,
        }
        period = {"start": f"{stay.start.isoformat()}Z", "end": f"{stay.end.isoformat()}Z"}
        yield make_resource(stay, "Encounter", stay.id, status="finished", period=period) | {
            "class": {"code": "IMP"}
        }
    for index, event in source.list_events("lab"):
        times = {
            "effectiveDateTime": format_with_offset(event.time - DAY),
            "issued": format_with_offset(event.time),
        }
        yield make_resource(
            event,
            "Observation",
            index,
            code={"text": event.name},
            valueQuantity={"value": event.value},
            **times,
        )
    for index, event in source.list_events("note"):
        content = [{"attachment": {"data": base64.b64encode(event.name.encode()).decode()}}]
        yield make_resource(
            event, "DocumentReference", index, date=format_with_offset(event.time), content=content
        )
    for index, event in source.list_events("code"):
        times = {
            "onsetDateTime": format_with_offset(event.time - DAY),
            "recordedDate": format_with_offset(event.time),
        }
        yield make_resource(event, "Condition", index, code={"text": event.name}, **times)


def write_resources(resources, directory):
    (directory / "export").mkdir(parents=True, exist_ok=True)
    (directory / "export/all.ndjson").write_text("".join(json.dumps(r) + "\n" for r in resources))
    return {"format": "fhir", "path": directory / "export"}


def write_fhir(source, directory):
    return write_resources(make_fhir_resources(source), directory)


def write_bundle(source, directory):
    entries = [
        {"fullUrl": f"urn:uuid:u{resource['id']}", "resource": resource}
        for resource in make_fhir_resources(source, "urn:uuid:u")
    ]
    entries = [
        entry if entry["resource"]["resourceType"] == "Patient" else {"resource": entry["resource"]}
        for entry in entries
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "bundle.json").write_text(json.dumps({"resourceType": "Bundle", "entry": entries}))
    return {"format": "fhir", "path": directory}


WRITERS = {
    "plain": write_plain,
    "mimic-iv": write_mimic,
    "omop": write_omop,
    "meds": write_meds,
    "fhir": write_fhir,
    "fhir-bundle": write_bundle,
}

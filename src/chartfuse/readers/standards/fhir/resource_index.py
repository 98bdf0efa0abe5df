"""An index of the resources that others refer to: patients, encounters and medications."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import polars as pl

from chartfuse.cohort.flow import FlowStep
from chartfuse.parsing.times import TIME
from chartfuse.readers.standards.admissions import (
    MIN_UNCLASSIFIED_STAY,
    add_admission_history,
    add_length_of_stay,
    is_planned,
)
from chartfuse.readers.standards.fhir.elements import (
    Element,
    get_concept_name,
    get_latest,
    move_midnight_to_day_end,
    parse_instant,
    strip_midnight,
)
from chartfuse.readers.standards.fhir.resources import (
    FhirExport,
    Resource,
    ResourceEntry,
    report_invalid_resource,
)
from chartfuse.runtime.errors import InputError

_EXCLUDED_STATUSES = ("entered-in-error", "cancelled", "planned")
_INPATIENT_CLASSES = ("IMP", "ACUTE", "NONAC")


class ResourceIndex:
    """The patients, encounters and medications of `export`. Dropped rows are counted in `flow`."""

    def __init__(self, export: FhirExport, flow: list[FlowStep]) -> None:
        self._export, self._flow = export, flow
        self._aliases: dict[str, str] = {}
        self._patients: dict[str, dict[str, Any]] = {}
        self._encounters: dict[str, dict[str, Any]] = {}
        self._medications: dict[str, Element] = {}
        for entry in export.read_resources(("Patient", "Encounter", "Medication")):
            with report_invalid_resource(entry):
                self._add_entry(entry)

    def resolve_reference(self, reference: Element | None) -> str | None:
        """Return the id that `reference` points to.

        The forms are Patient/x, a full URL, urn:uuid:x and Patient?identifier=system|value.
        """
        if (text := (reference or {}).get("reference")) is None:
            return None
        resource_id = text.partition("/_history/")[0].rpartition("/")[2].removeprefix("urn:uuid:")
        return self._aliases.get(text, resource_id)

    def get_report_time(self, resource: Resource) -> str | None:
        """Return when the last report that lists the Observation `resource` was issued, if any."""
        if resource["resourceType"] != "Observation":
            return None
        return self._report_times.get(
            (self.resolve_reference(resource.get("subject")), resource.get("id"))
        )

    @cached_property
    def _report_times(self) -> dict[tuple[str | None, str | None], str | None]:
        """By patient and Observation id. Read only if some Observation has no `issued`."""
        times: dict[tuple[str | None, str | None], str | None] = {}
        for entry in self._export.read_resources(("DiagnosticReport",)):
            with report_invalid_resource(entry):
                patient = self.resolve_reference(entry.resource.get("subject"))
                for name in filter(
                    None, map(self.resolve_reference, entry.resource.get("result", ()))
                ):
                    issued = entry.resource.get("issued")
                    times[patient, name] = get_latest(times.get((patient, name)), issued)
        return times

    def get_encounter_end(self, encounter: Element | None) -> str | None:
        """Return the end time of the Encounter that the reference `encounter` points to."""
        return self._encounters.get(self.resolve_reference(encounter) or "", {}).get("end")

    def get_medication(self, resource: Resource) -> Element | None:
        """Return the drug of `resource` as a CodeableConcept, whether inline or referenced."""
        reference = resource.get("medicationReference", {})
        contained = {f"#{child.get('id')}": child for child in resource.get("contained", ())}
        return (
            resource.get("medicationCodeableConcept")
            or contained.get(reference.get("reference"), {}).get("code")
            or self._medications.get(self.resolve_reference(reference) or "")
            or {"text": reference.get("display")}
        )

    def build_encounter_rows(self, omitted_columns: list[str]) -> list[dict[str, Any]]:
        """Return a row for each Encounter, without the computed `omitted_columns`."""
        rows = []
        for encounter in self._encounters.values():
            with report_invalid_resource(
                ResourceEntry({"resourceType": "Encounter"}, encounter["location"])
            ):
                rows.append(self._build_row(encounter))
        valid_rows = [
            row for row in rows if row["patient"] and row["status"] not in _EXCLUDED_STATUSES
        ]
        if not valid_rows:
            raise InputError(f"{self._export.path} has no Encounter with a patient to predict at.")
        dropped_count = len(rows) - len(valid_rows)
        self._flow.append(FlowStep("encounters", "rows read", dropped_count, "read"))
        self._flow.append(
            FlowStep("encounters", "in error, never begun, or of no patient", dropped_count)
        )
        return _add_admission_columns(valid_rows, omitted_columns)

    def _add_entry(self, entry: ResourceEntry) -> None:
        resource, resource_type = entry.resource, entry.resource["resourceType"]
        name = resource.get("id") or (entry.url or "").removeprefix("urn:uuid:")
        if entry.url:
            self._aliases[entry.url] = name
        if resource_type == "Medication":
            self._medications[name] = resource.get("code", {})
        elif resource_type == "Encounter":
            self._encounters[name] = _parse_encounter(name, resource) | {"location": entry.location}
        else:
            self._patients[name] = _parse_patient(resource)
            for key in resource.get("identifier", ()):
                self._aliases[f"Patient?identifier={key.get('system')}|{key.get('value')}"] = name

    def _build_row(self, encounter: dict[str, Any]) -> dict[str, Any]:
        row: dict[str, Any] = encounter | {"patient": self.resolve_reference(encounter["patient"])}
        row |= self._patients.get(row["patient"] or "") or _parse_patient({})
        if row["death"] is None and row["disposition"] == "exp":
            row["death"] = row["end"]
        row["death_undated"] = int(row.pop("deceased") and row["death"] is None)
        row["age"] = _compute_age(row.pop("birth"), row["start"])
        row["part_of"] = self.resolve_reference(row["part_of"])
        # A ward or ICU stay inside an admission is not another admission.
        parent = self._encounters.get(row["part_of"] or "", {})
        row["inpatient"] = int(row["inpatient"] and not parent.get("inpatient"))
        del row["location"]
        return row


def _parse_encounter(name: str, resource: Resource) -> dict[str, Any]:
    period, setting = resource.get("period", {}), resource.get("class", {}).get("code")
    hospitalization = resource.get("hospitalization", {})
    disposition = hospitalization.get("dischargeDisposition", {})
    start, end = _parse_time(period.get("start")), _parse_time(period.get("end"))
    is_long = bool(start and end and end - start >= MIN_UNCLASSIFIED_STAY)
    is_admitted = is_long and "admitSource" in hospitalization and "partOf" not in resource
    priority = resource.get("priority", {})
    # A short stay (SS) is an admission for a predetermined time.
    is_elective = setting == "SS" or any(
        coding.get("code") == "EL" for coding in priority.get("coding", ())
    )
    return {
        "id": name,
        "patient": resource.get("subject"),
        "start": period.get("start"),
        "end": move_midnight_to_day_end(period.get("end")),
        "status": resource.get("status"),
        "class": setting,
        "type": get_concept_name((resource.get("type") or [None])[0]),
        "inpatient": int(setting in _INPATIENT_CLASSES or is_admitted),
        "admission_type": "elective" if is_elective else get_concept_name(priority),
        "part_of": resource.get("partOf"),
        "disposition": (disposition.get("coding") or [{}])[0].get("code"),
    }


def _parse_time(time: str | None) -> datetime | None:
    """Return `time` as naive UTC, or None.

    An invalid `time` is reported only when a study uses its column.
    """
    try:
        return parse_instant(time).astimezone(UTC).replace(tzinfo=None) if time else None
    except ValueError, OverflowError:
        return None


def _add_admission_columns(
    rows: list[dict[str, Any]], omitted_columns: list[str]
) -> list[dict[str, Any]]:
    inputs = pl.DataFrame(
        [
            (
                row["patient"],
                row["inpatient"],
                row.pop("admission_type"),
                _parse_time(row["start"]),
                _parse_time(row["end"]),
            )
            for row in rows
        ],
        {"patient": pl.String, "inpatient": pl.Int8, "type": pl.String, "start": TIME, "end": TIME},
        orient="row",
    )
    columns = add_length_of_stay(add_admission_history(inputs))
    columns = columns.with_columns(planned=is_planned(pl.col("type")))
    added_rows = columns.drop("type", "start", "end", *omitted_columns).iter_rows(named=True)
    return [row | added for row, added in zip(rows, added_rows, strict=True)]


def _parse_patient(resource: Resource) -> dict[str, Any]:
    races = (
        part.get("valueCoding", {}).get("display")
        for extension in resource.get("extension", ())
        if extension.get("url", "").endswith("us-core-race")
        for part in extension.get("extension", ())
    )
    return {
        "birth": resource.get("birthDate"),
        "sex": resource.get("gender"),
        "race": next(filter(None, races), None),
        "death": strip_midnight(resource.get("deceasedDateTime")),
        "deceased": bool(resource.get("deceasedBoolean")),
    }


def _compute_age(birth: str | None, start: str | None) -> int | None:
    if not birth or not start:
        return None
    birth_date, start_date = parse_instant(birth), parse_instant(start)
    return max(
        start_date.year
        - birth_date.year
        - ((start_date.month, start_date.day) < (birth_date.month, birth_date.day)),
        0,
    )

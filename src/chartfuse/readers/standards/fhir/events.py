"""Observations, documents and coded resources as rows, each dated when it became known."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from chartfuse.cohort.flow import FlowReason, FlowStep
from chartfuse.readers.standards.extract import CODING_DELAY
from chartfuse.readers.standards.fhir.elements import (
    Element,
    add_delay,
    decode_attachment,
    describe_concepts,
    get_choice_time,
    get_concept_code,
    get_concept_name,
    get_latest,
    move_midnight_to_day_end,
    read_value,
)
from chartfuse.readers.standards.fhir.resource_index import ResourceIndex
from chartfuse.readers.standards.fhir.resources import (
    Resource,
    ResourceEntry,
    report_invalid_resource,
)
from chartfuse.readers.standards.result_delays import ResultDelays

Row = tuple[Any, ...]
COLUMNS = {
    "measurements": ["patient", "time", "name", "value", "unit", "low", "high"],
    "notes": ["patient", "time", "note_id", "kind", "text"],
    "codes": ["patient", "time", "code", "kind", "description"],
}
_EXCLUDED_STATUSES = {
    *("entered-in-error", "refuted"),
    *("not-done", "not-taken", "cancelled"),
    *("draft", "preparation", "intended", "registered"),  # not yet ordered, begun or resulted
    *("proposal", "option"),  # intents of a request that is not an order
}
_SECTION_NAMES = {
    "MB": "microbiology",
    "MCB": "mycobacteria culture",
    "MYC": "fungal culture",
    "SP": "pathology",
    "PAT": "pathology",
    "CP": "cytology",
    "GE": "genetics",
    "OSL": "outside lab",
    "SR": "serology",
}
"""The slow laboratory sections of HL7 table 0074, for categories without a display."""


class ResourceConverter:
    """Converts resources to the rows of `modality` for `patients`, and counts the skipped ones.

    `index` resolves references, and `delays` dates the results that have no issue time.
    """

    def __init__(
        self, index: ResourceIndex, delays: ResultDelays, patients: set[str], modality: str
    ) -> None:
        self.delays = delays
        self.index, self._patients, self._modality = index, patients, modality
        self.skipped: Counter[str] = Counter()
        self._seen: set[object] = set()

    def convert_resource(self, entry: ResourceEntry) -> list[Row]:
        """Return the rows of `entry`, with the COLUMNS of the modality."""
        resource = entry.resource
        with report_invalid_resource(entry):
            patient = self.index.resolve_reference(
                resource.get("subject") or resource.get("patient")
            )
            if patient not in self._patients:
                self.skipped[FlowReason.UNMATCHED_OWNER] += 1
            elif _is_excluded(resource):
                self.skipped["entered in error, refuted, or not done or given"] += 1
            elif (
                entry.is_bundled
                and "id" in resource
                and self.record_key(resource["resourceType"], patient, resource["id"])
            ):
                self.skipped["in more than one Bundle"] += 1
            else:
                convert = CONVERTERS[self._modality, resource["resourceType"]]
                return [
                    (patient, move_midnight_to_day_end(time), *cells)
                    for time, *cells in convert(self, resource)
                ]
        return []

    def record_key(self, *key: object) -> bool:
        """Record `key`, and return whether it was recorded before."""
        digest = hashlib.blake2b(repr(key).encode(), digest_size=16).digest()
        is_repeated = digest in self._seen
        self._seen.add(digest)
        return is_repeated

    def list_flow_steps(self) -> Iterator[FlowStep]:
        """Yield the counts of the skipped resources."""
        yield FlowStep(self._modality, "rows read", self.skipped.total(), "read")
        yield from (FlowStep(self._modality, *item) for item in self.skipped.items())


def _is_excluded(resource: Resource) -> bool:
    statuses = [resource.get(name) for name in ("status", "docStatus", "intent")]
    statuses += [
        coding.get("code") for coding in resource.get("verificationStatus", {}).get("coding", ())
    ]
    return bool(resource.get("doNotPerform")) or not _EXCLUDED_STATUSES.isdisjoint(statuses)


def _get_result_time(converter: ResourceConverter, resource: Resource) -> str | None:
    """Return when the result `resource` was issued, or else its sampling time plus its delay."""
    sampled = get_choice_time(resource, "effective")
    if issued := resource.get("issued") or converter.index.get_report_time(resource):
        return get_latest(issued, sampled)
    categories = resource.get("category") or ()
    codes = (coding.get("code") for category in categories for coding in category.get("coding", ()))
    description = [
        describe_concepts(resource.get("code"), resource.get("method"), *categories),
        *(_SECTION_NAMES.get(code, "") for code in codes),
        # The code system can be the only sign that "Oxacillin" is a susceptibility test.
        *(coding.get("system", "") for coding in resource.get("code", {}).get("coding") or ()),
    ]
    result_text = resource.get("valueString") or get_concept_name(
        resource.get("valueCodeableConcept")
    )
    return add_delay(sampled, converter.delays.get_delay(" ".join(description), result_text))


def _convert_observation(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    time, components = _get_result_time(converter, resource), resource.get("component", ())
    observed = get_choice_time(resource, "effective") or time
    for part in (resource, *components):
        value, unit = read_value(part, observed)
        if value is not None or part is not resource or not components:
            reference_range = (part.get("referenceRange") or [{}])[0]
            low, high = (reference_range.get(side, {}).get("value") for side in ("low", "high"))
            yield time, get_concept_name(part.get("code")), value, unit, low, high


def _convert_document(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    attachments = [content["attachment"] for content in resource.get("content", ())]
    time = get_latest(
        resource.get("date"), *(attachment.get("creation") for attachment in attachments)
    )
    time = time or resource.get("context", {}).get("period", {}).get("end")
    return _convert_note(
        converter, resource, time, get_concept_name(resource.get("type")), attachments
    )


def _convert_report(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    time = _get_result_time(converter, resource)
    kind, forms = get_concept_name(resource.get("code")), resource.get("presentedForm", [])
    return _convert_note(converter, resource, time, kind, forms)


def _convert_note(
    converter: ResourceConverter,
    resource: Resource,
    time: str | None,
    kind: str | None,
    forms: list[Element],
) -> Iterator[Row]:
    """Yield the note of `resource`. Its `forms` are one document, so plain text is preferred."""
    ordered_forms = sorted(
        forms, key=lambda form: "plain" not in form.get("contentType", "text/plain")
    )
    text = next(filter(None, map(decode_attachment, ordered_forms)), resource.get("conclusion"))
    if text and converter.record_key(resource.get("subject", {}).get("reference"), time, text):
        converter.skipped["both a DocumentReference and a DiagnosticReport"] += 1
    elif text:
        yield time, resource.get("id"), kind, text
    elif any("data" in form for form in forms):
        converter.skipped["attached in a format other than text, such as PDF"] += 1
    elif forms:
        converter.skipped["attached only by URL, which is never fetched"] += 1


def _convert_condition(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    """Date a Condition when it was recorded, or else after the stay; never by its onset."""
    end = converter.index.get_encounter_end(resource.get("encounter"))
    time = resource.get("recordedDate") or add_delay(end, CODING_DELAY)
    return _convert_concept(time, resource.get("code"), "diagnosis")


def _convert_procedure(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    return _convert_concept(
        get_choice_time(resource, "performed"), resource.get("code"), "procedure"
    )


def _convert_medication(converter: ResourceConverter, resource: Resource) -> Iterator[Row]:
    asserted = resource.get("authoredOn") or resource.get("dateAsserted")
    time = asserted or get_choice_time(resource, "effective")
    return _convert_concept(time, converter.index.get_medication(resource), "medication")


def _convert_concept(time: str | None, concept: Element | None, kind: str) -> Iterator[Row]:
    yield time, get_concept_code(concept), kind, get_concept_name(concept)


CONVERTERS: dict[tuple[str, str], Callable[[ResourceConverter, Resource], Iterator[Row]]] = {
    ("measurements", "Observation"): _convert_observation,
    ("notes", "DocumentReference"): _convert_document,
    ("notes", "DiagnosticReport"): _convert_report,
    ("codes", "Condition"): _convert_condition,
    ("codes", "Procedure"): _convert_procedure,
    ("codes", "MedicationRequest"): _convert_medication,
    ("codes", "MedicationAdministration"): _convert_medication,
    ("codes", "MedicationStatement"): _convert_medication,
}

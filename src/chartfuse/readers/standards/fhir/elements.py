"""FHIR's data types: concepts, times, attachments and an Observation's value[x]."""

import base64
import re
from datetime import UTC, datetime, timedelta
from email.message import Message
from statistics import fmean
from typing import Any

from chartfuse.parsing.markup import convert_html

Element = dict[str, Any]
_SYSTEMS = {"snomed": "SNOMED", "loinc": "LOINC", "rxnorm": "RxNorm", "cpt": "CPT"}
_LOCAL_MIDNIGHT = re.compile(r"T00:00(?::00(?:\.0+)?)?(?=$|[Z+-])")
_TEXT_TYPES = {
    *("text/plain", "text/markdown", "text/html", "application/xhtml+xml"),
    *("text/rtf", "application/rtf"),
}
Value = tuple[str | float | None, str | None]
_OBJECT_VALUES = (
    *("valueQuantity", "valueCodeableConcept", "valueRatio", "valueRange"),
    *("valueSampledData", "valuePeriod"),
)


def get_concept_name(concept: Element | None) -> str | None:
    """Return the name of the CodeableConcept `concept`.

    A coding's display has priority over the text, because it is the same in every resource.
    """
    codings = (concept or {}).get("coding") or [{}]
    display = next((coding["display"] for coding in codings if coding.get("display")), None)
    return display or (concept or {}).get("text") or codings[0].get("code")


def get_concept_code(concept: Element | None) -> str | None:
    """Return the first coding of `concept` as "SYSTEM:code", or else the concept's name."""
    coding = ((concept or {}).get("coding") or [{}])[0]
    if "code" not in coding:
        return get_concept_name(concept)
    system_url = coding.get("system", "")
    abbreviations = (name for word, name in _SYSTEMS.items() if word in system_url)
    system = next(abbreviations, system_url.rpartition("/")[2])
    return f"{system}:{coding['code']}" if system else coding["code"]


def get_latest(*times: str | None) -> str | None:
    """Return the latest of the FHIR `times`, or None if all are empty."""
    distinct = {time for time in times if time}
    return max(distinct, key=parse_instant) if len(distinct) > 1 else next(iter(distinct), None)


def parse_instant(time: str) -> datetime:
    """Return the FHIR `time` as an aware datetime, for comparisons.

    A partial date is the end of its day or year, or of day 28 of its month.
    """
    suffix = {4: "-12-31T23:59:59", 7: "-28T23:59:59", 10: "T23:59:59"}.get(len(time), "")
    parsed = datetime.fromisoformat(time + suffix)
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def move_midnight_to_day_end(time: str | None) -> str | None:
    """Return `time`, or the end of its local day if it is midnight: servers pad dates that way."""
    return time and _LOCAL_MIDNIGHT.sub("T23:59:59.999999", time)


def strip_midnight(time: str | None) -> str | None:
    """Return `time`, or its date alone if it is local midnight."""
    return time[:10] if time and _LOCAL_MIDNIGHT.search(time) else time


def add_delay(time: str | None, delay: timedelta) -> str | None:
    """Return `time` plus `delay`. A date, or local midnight, counts from that day's end."""
    if not time or not delay:
        return time
    if "T" not in time:
        return (parse_instant(time) + delay).date().isoformat()
    return (datetime.fromisoformat(move_midnight_to_day_end(time) or time) + delay).isoformat()


def describe_concepts(*concepts: Element | None) -> str:
    """Return all the texts, displays and codes of the CodeableConcepts in `concepts`."""
    parts = []
    for concept in filter(None, concepts):
        parts.append(concept.get("text"))
        for coding in concept.get("coding") or ():
            parts += [coding.get("display"), get_concept_code({"coding": [coding]})]
    return " ".join(filter(None, parts))


def get_choice_time(resource: Element, name: str) -> str | None:
    """Return the time of the choice element `name` of `resource`, such as effective[x].

    A period is dated by its end, or by its start if it has not ended.
    """
    period = resource.get(f"{name}Period", {})
    point = resource.get(f"{name}DateTime") or resource.get(f"{name}Instant")
    return point or period.get("end") or period.get("start")


def decode_attachment(attachment: Element) -> str | None:
    """Return the inline text of `attachment`, or None unless it is plain text, HTML or RTF.

    RTF is converted later, with all other notes.
    """
    header = Message()
    header["content-type"] = attachment.get("contentType", "text/plain")
    content_type = header.get_content_type()
    if "data" not in attachment or content_type not in _TEXT_TYPES:
        return None
    text = base64.b64decode(attachment["data"]).decode(header.get_content_charset("utf-8-sig"))
    if "html" in content_type:
        text = convert_html(text)
    return text.encode().decode()  # raises on the lone surrogates that some charsets can give


def read_value(observation: Element, observed: str | None) -> Value:
    """Return the result and unit of `observation` or a component, for every R4 value[x] type.

    A date is read as the number of days before the time `observed`, which is comparable between
    patients. Without a value, the result is the interpretation, such as "Resistant".
    Raises TypeError if a value that must be a JSON object is not one.
    """
    elements = {name: element for name, element in observation.items() if element is not None}
    for name in _OBJECT_VALUES:
        if not isinstance(elements.get(name, {}), dict):
            raise TypeError(f"{name} is not a JSON object")
    match elements:
        case {"valueQuantity": {"value": _} as quantity}:
            return _format_quantity(quantity), _get_unit(quantity)
        case {"valueBoolean": answer}:
            return ("yes" if answer else "no"), None
        case {"valueInteger": value} | {"valueString": value} | {"valueTime": value}:
            return value, None
        case {"valueCodeableConcept": concept}:
            return get_concept_name(concept), None
        case {"valueRatio": {"numerator": {"value": _}, "denominator": {"value": _}} as ratio}:
            return _read_ratio(ratio["numerator"], ratio["denominator"])
        case {"valueRange": limits}:
            return _read_range(limits.get("low", {}), limits.get("high", {}))
        case {"valueSampledData": {"data": _} as samples}:
            return _read_sample_mean(samples)
        case {"valuePeriod": {"start": start, "end": end}}:
            return _count_days(start, end)
        case {"valueDateTime": time} | {"valuePeriod": {"start": time}} if observed:
            return _count_days(time, observed)
        case {"interpretation": [concept, *_]}:
            return get_concept_name(concept), None
    return None, None


def _format_quantity(quantity: Element) -> str:
    return f"{quantity.get('comparator', '')}{quantity['value']}"


def _get_unit(quantity: Element) -> str | None:
    return quantity.get("unit") or quantity.get("code")


def _read_ratio(numerator: Element, denominator: Element) -> Value:
    """Return a concentration as its quotient, and a titer (1:160) or 120/80 as two numbers."""
    units = [
        unit if (unit := _get_unit(quantity)) and unit.strip("{}") not in ("1", "titer") else None
        for quantity in (numerator, denominator)
    ]
    if units[0] == units[1] or not denominator["value"]:
        separator = ":" if numerator["value"] == 1 else "/"
        return f"{_format_quantity(numerator)}{separator}{denominator['value']}", units[0]
    quotient = numerator["value"] / denominator["value"]
    unit = f"{units[0] or ''}/{units[1]}" if units[1] else units[0]
    return _format_quantity(numerator | {"value": quotient}), unit


def _read_range(low: Element, high: Element) -> Value:
    unit = _get_unit(low) or _get_unit(high)
    if "value" in low and "value" in high:
        return f"{low['value']}-{high['value']}", unit
    if "value" in low:
        return f">={low['value']}", unit
    return (f"<={high['value']}" if "value" in high else None), unit


def _read_sample_mean(samples: Element) -> Value:
    """Return the mean of the first dimension. E, L and U mark errors and detection limits."""
    points = samples["data"].split()[:: samples.get("dimensions", 1)]
    numbers = [float(point) for point in points if point not in ("E", "L", "U")]
    origin = samples["origin"]
    mean = origin["value"] + samples.get("factor", 1) * fmean(numbers) if numbers else None
    return mean, _get_unit(origin)


def _count_days(start: str, end: str) -> Value:
    return round((parse_instant(end) - parse_instant(start)) / timedelta(days=1), 2), "d"

"""The JSON that a client sends: one chart, or a FHIR Bundle."""

import base64
import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)

from chartfuse.parsing.durations import parse_duration
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Settings

MAX_CHARACTERS = 2_000_000
"""The limit for all the notes of a chart, so that no request occupies the model for hours."""
MAX_ROWS, MAX_IMAGES = 200_000, 32
_ISO_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[+-]\d\d:\d\d)?)?"
_OFFSET = r"[+-]?\d{1,6}(\.\d+)? ?(s|min|h|d|w|mo|y)"


def _normalize_time(text: str) -> str:
    """Return `text` with seconds, the form that is parsed fastest. A date alone is unchanged."""
    time = datetime.fromisoformat(text)
    return time.isoformat() if ":" in text else text


def _normalize_chart_time(text: str) -> str:
    """Return `text` unchanged if it is an offset, and otherwise as `_normalize_time` does."""
    if parse_duration(text) is not None:
        return text
    if not re.fullmatch(_ISO_TIME, text):
        raise ValueError(
            'give an ISO 8601 time such as "2026-01-31T14:30:00", or an offset from the '
            'encounter\'s start of at most 200 years, such as "90min" or "36.5h"'
        )
    return _normalize_time(text)


def _decode_base64(value: Any) -> bytes:
    try:
        return base64.b64decode("".join(value.split()), validate=True)
    except AttributeError, ValueError:
        raise ValueError("give the file's bytes in base64. No path or URL is read") from None


IsoTime = Annotated[
    str,
    Field(
        pattern=f"^{_ISO_TIME}$",
        description="ISO 8601. A date alone means that day's end.",
        examples=["2026-01-31T14:30:00"],
    ),
    AfterValidator(_normalize_time),
]
ChartTime = Annotated[
    str,
    Field(
        max_length=100,
        json_schema_extra={"pattern": f"^({_ISO_TIME}|{_OFFSET})$"},
        description="ISO 8601, or an offset from the encounter's start. A date alone means that "
        "day's end. One chart cannot have both dates and offsets.",
        examples=["2026-01-31T14:30:00", "90min"],
    ),
    AfterValidator(_normalize_chart_time),
]
ShortText = Annotated[str, Field(max_length=1000)]
JsonCell = bool | int | float | ShortText | None
FileBytes = Annotated[
    bytes,
    BeforeValidator(_decode_base64),
    WithJsonSchema({"type": "string", "contentEncoding": "base64"}),
]


class RequestEntity(Settings):
    """A mention of an entity in a note."""

    start: int = Field(ge=0)
    end: int = Field(gt=0)
    """The offset of the first character after the mention."""
    type: ShortText
    code: ShortText | None = None
    assertion: Literal["present", "negated", "uncertain"] = "present"


class RequestNote(Settings):
    """A clinical note."""

    text: str
    kind: ShortText | None = None
    """The default is the study's first text column, or else one of its `kinds`."""
    time: ChartTime | None = None
    entities: list[RequestEntity] | None = None
    """The note's mentions, for a model that was trained on annotations."""


class RequestMeasurement(Settings):
    """A lab result or a vital sign."""

    name: ShortText
    value: JsonCell
    unit: ShortText | None = None
    low: float | ShortText | None = None
    high: float | ShortText | None = None
    time: ChartTime | None = None


class RequestCode(Settings):
    """A coded diagnosis, procedure or medication."""

    code: ShortText
    kind: ShortText | None = None
    description: ShortText | None = None
    time: ChartTime | None = None


class RequestImage(Settings):
    """An image, with its report if it has one."""

    data: FileBytes
    """A DICOM, JPEG, PNG or TIFF file, in base64."""
    kind: ShortText | None = None
    report: str | None = None
    time: ChartTime | None = None


class ChartRequest(Settings):
    """One encounter. It cannot be empty. If `time` is given, each row needs its own time."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"notes": [{"text": "Short of breath. No chest pain."}]}]}
    )

    id: ShortText | int | None = None
    """An identifier, which is only repeated in the response."""
    time: ChartTime | None = None
    """The prediction time. Later rows are left out. A model's fixed offset is the default."""
    start: IsoTime | None = None
    """The encounter's start. A model of repeated predictions needs it if `time` is a date."""
    since: ChartTime | None = None
    """Earlier rows are left out. The default is the prediction time minus the study's lookback."""
    variables: dict[ShortText, JsonCell] = Field(default={})
    notes: list[RequestNote] = Field(default=[], max_length=MAX_ROWS)
    measurements: list[RequestMeasurement] = Field(default=[], max_length=MAX_ROWS)
    codes: list[RequestCode] = Field(default=[], max_length=MAX_ROWS)
    images: list[RequestImage] = Field(default=[], max_length=MAX_IMAGES)
    extras: dict[ShortText, list[dict[ShortText, JsonCell]]] = Field(default={})
    """The rows of each modality that a plug-in adds."""

    @property
    def is_empty(self) -> bool:
        """Whether the chart has no image, no row of `extras`, and no cell that is not blank."""
        cells = [
            *self.variables.values(),
            *(note.text for note in self.notes),
            *(row.value for row in self.measurements),
            *(row.code for row in self.codes),
        ]
        has_cells = any((format_cell(cell) or "").strip() for cell in cells)
        return not (has_cells or self.images or any(self.extras.values()))

    @model_validator(mode="after")
    def _check_text_length(self) -> Self:
        texts = [note.text for note in self.notes] + [image.report or "" for image in self.images]
        check_text_length(sum(map(len, texts)))
        return self


class BundleRequest(BaseModel):
    """A FHIR R4 Bundle of one patient, with at least one Encounter."""

    resourceType: Literal["Bundle"]
    entry: list[dict[str, Any]] = Field(max_length=MAX_ROWS)


def format_cell(value: Any) -> str | None:
    """Return a JSON `value` as text. Three decimals are padded, or they could read as thousands."""
    if value is None:
        return None
    text = str(value)
    has_three_decimals = isinstance(value, float) and len(text.partition(".")[2]) == 3
    return text + "0" if has_three_decimals else text


def check_text_length(character_count: int) -> None:
    """Raise InputError if a chart's `character_count` exceeds `MAX_CHARACTERS`."""
    if character_count > MAX_CHARACTERS:
        raise InputError(
            f"The notes have {character_count:,} characters, and the limit is {MAX_CHARACTERS:,}."
        )

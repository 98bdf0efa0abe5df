"""BRAT standoff annotations: NAME.txt with NAME.ann."""

import re
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain
from pathlib import Path

from chartfuse.readers import limits
from chartfuse.readers.files import list_files
from chartfuse.runtime.errors import InputError

_TYPE_AND_OFFSETS = re.compile(r"(\S+) ([0-9]{1,9} [0-9]{1,9}(?:;[0-9]{1,9} [0-9]{1,9})*)")
_UNCERTAIN = re.compile(r"uncertain|maybe|possible|probable|hypoth|specul|incertain")
_NEGATED = re.compile(r"^neg|absent")
_MAX_LEADING_WHITESPACE = 64

type OffsetMapping = Callable[[int], int]


@dataclass(frozen=True)
class Span:
    """An annotated range of a text, with its entity `type` and optional concept `code`."""

    start: int
    end: int
    """Exclusive. A discontinuous span runs from its first fragment to its last."""
    type: str
    code: str | None = None
    assertion: str = "present"
    """One of "present", "negated" and "uncertain"."""


@dataclass(frozen=True)
class Document:
    """The `text` of the file `name`, and its `spans` in order."""

    name: str
    text: str
    spans: tuple[Span, ...]
    mismatched: int = 0
    """The number of spans dropped because the text at their offsets is not what they quote."""


@dataclass(frozen=True)
class _RawSpan:
    type: str
    offsets: list[int]
    words: list[str]

    def locate_in_text(self, text: str, mappings: list[OffsetMapping]) -> Span | None:
        """Return the span under the first of `mappings` at which `text` has its words."""
        for mapping in mappings:
            offsets = [*map(mapping, self.offsets)]
            covered_text = " ".join(
                text[start:end] for start, end in batched(offsets, 2, strict=True)
            )
            is_inside = min(offsets) >= 0 and max(offsets) <= len(text)
            if self.words and is_inside and covered_text.split() == self.words:
                return Span(min(offsets), max(offsets), self.type)
        return None


def read_brat(directory: Path) -> list[Document]:
    """Return every annotated text in `directory` and its subdirectories."""
    return [
        read_document(path, read_text(path.with_suffix(".txt")))
        for path in list_annotation_files(directory)
    ]


def list_annotation_files(directory: Path) -> list[Path]:
    """Return the .ann files below `directory`. Raise InputError if there are none."""
    files = [
        file
        for file in list_files(Path(directory))
        if isinstance(file, Path) and file.suffix == ".ann"
    ]
    if not files:
        raise InputError(f"{directory} has no BRAT annotations (.ann files).")
    return files


def read_text(path: Path) -> str:
    """Return the UTF-8 text of `path`. Line endings are preserved, since offsets may count them."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Each .ann file needs its .txt beside it.")
    if path.stat().st_size > limits.MAX_NOTE_BYTES:
        raise InputError(f"{path} is over {limits.MAX_NOTE_BYTES // 10**6} MB, which is the limit.")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, which BRAT requires. Save it as UTF-8.") from None


def read_document(annotations: Path, text: str) -> Document:
    """Read the file `annotations`, whose offsets refer to `text`."""
    # The offset of each CRLF for a writer that counts it as one character.
    breaks = [match.start() - index for index, match in enumerate(re.finditer("\r\n", text))]
    return _read_mapped(
        annotations, text, [int, lambda offset: offset + bisect_left(breaks, offset)]
    )


def read_without_source(annotations: Path, note: str) -> Document:
    """Read the file `annotations`, whose source text is known only as the normalized `note`.

    Offsets may count each line end as CRLF, and leading whitespace or markup that `note` has lost.
    """
    lines = _read_lines(annotations)
    breaks = [match.start() + index for index, match in enumerate(re.finditer("\n", note))]
    mappings: list[OffsetMapping] = [
        partial(_subtract_removed, leading, line_ends)
        for leading in range(_MAX_LEADING_WHITESPACE + 1)
        for line_ends in ([], breaks)
    ]
    spans = list(_parse_spans(lines, annotations).values())

    def count_matches(mapping: OffsetMapping) -> int:
        return sum(span.locate_in_text(note, [mapping]) is not None for span in spans)

    complete = (mapping for mapping in mappings if count_matches(mapping) == len(spans))
    best = next(complete, None) or max(mappings[:2], key=count_matches)
    if not count_matches(best):
        best = _map_by_occurrence(spans, note)
    return _read_mapped(annotations, note, [best])


def _map_by_occurrence(spans: list[_RawSpan], note: str) -> OffsetMapping:
    """Map the offsets of each phrase that is annotated as many times as it occurs in `note`."""
    by_phrase: dict[str, set[tuple[int, ...]]] = {}
    for span in spans:
        if len(span.offsets) == 2:
            phrase = r"\s+".join(map(re.escape, span.words))
            by_phrase.setdefault(phrase, set()).add(tuple(span.offsets))
    offsets: dict[int, int] = {}
    for phrase, raw_spans in by_phrase.items():
        occurrences = [match.span() for match in re.finditer(rf"(?<!\w){phrase}(?!\w)", note)]
        if len(occurrences) == len(raw_spans):
            offsets.update(zip(chain(*sorted(raw_spans)), chain(*occurrences), strict=True))
    return lambda offset: offsets.get(offset, -1)


def _subtract_removed(leading: int, line_ends: list[int], offset: int) -> int:
    return offset - leading - bisect_left(line_ends, offset - leading)


def _read_lines(annotations: Path) -> list[list[str]]:
    return [line.split("\t") for line in re.split(r"\r?\n", read_text(annotations))]


def _read_mapped(annotations: Path, text: str, mappings: list[OffsetMapping]) -> Document:
    lines = _read_lines(annotations)
    raw_spans = _parse_spans(lines, annotations)
    spans = {
        name: span for name in raw_spans if (span := raw_spans[name].locate_in_text(text, mappings))
    }
    _apply_attributes(
        spans, [(fields[0], fields[1].split()) for fields in lines if len(fields) > 1]
    )
    ordered = sorted(spans.values(), key=lambda span: (span.start, span.end, span.type))
    return Document(annotations.stem, text, tuple(ordered), len(raw_spans) - len(spans))


def _parse_spans(lines: list[list[str]], annotations: Path) -> dict[str, _RawSpan]:
    spans = {}
    for line_number, fields in enumerate(lines, start=1):
        if not re.fullmatch(r"T\d+(?: .*)?", fields[0]):
            continue
        if len(fields) < 3 or not (match := _TYPE_AND_OFFSETS.fullmatch(fields[1].strip())):
            raise InputError(
                f"{annotations}, line {line_number}: a span must have the form "
                "T1<tab>TYPE START END<tab>TEXT."
            )
        offsets = [int(offset) for offset in re.split("[ ;]", match[2])]
        spans[fields[0]] = _RawSpan(match[1], offsets, " ".join(fields[2:]).split())
    return spans


def _apply_attributes(spans: dict[str, Span], lines: list[tuple[str, list[str]]]) -> None:
    """Add the attributes and codes in `lines` to `spans`. An event's apply to its trigger."""
    triggers = {
        name: words[0].rpartition(":")[2] for name, words in lines if words and name[:1] == "E"
    }
    for name, words in lines:
        if len(words) < 2 or (target := triggers.get(words[1], words[1])) not in spans:
            continue
        if name.startswith("N") and len(words) > 2:
            spans[target] = replace(spans[target], code=words[2].rpartition(":")[2])
        elif name.startswith(("A", "M")):
            value = words[2].lower() if len(words) > 2 else "true"
            meaning = words[0].lower() if value in ("true", "yes") else value
            if _UNCERTAIN.search(meaning):
                spans[target] = replace(spans[target], assertion="uncertain")
            elif _NEGATED.search(meaning):
                spans[target] = replace(spans[target], assertion="negated")

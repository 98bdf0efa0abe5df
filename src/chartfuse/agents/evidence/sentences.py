"""Splits clinical text, with its lists, forms and wrapped lines, into sentences."""

import re
from collections.abc import Iterator

_ABBREVIATION = r"(?<!\b[A-Z])(?<!\b(?:Dr|Mr|Ms|vs|St|Rt|Lt))(?<!\b(?:Fig|Mrs|e\.g|i\.e))"
_SENTENCE_END = re.compile(rf"(?<=[^\s.!?]){_ABBREVIATION}[.!?]{{1,3}}[\"”’)]?(?=\s+[^\sa-z])")
_NEW_ITEM = re.compile(r"[-*•#]|\(?\w{1,2}[.)]\s|[^:.]{1,60}:(\s|$)")
_FORM_ANSWER = re.compile(r"(absent|present|yes|no|none|negative|positive|free of|not \w+)\b", re.I)
_LIST_MARKER = re.compile(r"[\s*•#]*(-\s+|\d{1,2}[.)]\s+)?")
_MIN_WRAPPED_LINE_LENGTH = 45


def split_sentences(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each sentence of `text`, without its list marker."""
    for start, end in _split_paragraphs(text):
        offset = _skip_list_marker(text, start, end)
        for stop in [*(match.end() for match in _SENTENCE_END.finditer(text, offset, end)), end]:
            offset = _skip_list_marker(text, offset, stop)
            if sentence := text[offset:stop].rstrip():
                yield offset, offset + len(sentence)
            offset = stop


def _skip_list_marker(text: str, start: int, end: int) -> int:
    marker = _LIST_MARKER.match(text, start, end)
    return marker.end() if marker else start


def _split_paragraphs(text: str) -> Iterator[tuple[int, int]]:
    start = offset = 0
    previous = ""
    for line in text.splitlines(keepends=True):
        if offset and not _is_continuation(previous, line.strip()):
            yield start, offset
            start = offset
        previous, offset = line.strip(), offset + len(line)
    yield start, offset


def _is_continuation(previous: str, line: str) -> bool:
    if not previous or not line or previous[-1] in ".!?" or _NEW_ITEM.match(line):
        return False
    is_form_answer = _FORM_ANSWER.match(line) is not None and len(line) < 30
    return is_form_answer or line[0].islower() or len(previous) >= _MIN_WRAPPED_LINE_LENGTH

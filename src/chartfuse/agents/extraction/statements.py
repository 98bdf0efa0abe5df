"""Splits notes into sections of passages, and marks the clauses that are about a relative.

The cues and their scopes follow Harkema et al.'s ConText.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from chartfuse.agents.evidence.lexicon import Token
from chartfuse.agents.evidence.passages import Passage, split_passages
from chartfuse.agents.extraction.cues import CUES

_MAX_HEADING_TOKENS = 4


@dataclass
class NoteSection:
    """A note or an addendum. The offsets of `passages` are in `text`, the whole note."""

    text: str
    is_correction: bool
    passages: list[Passage] = field(default_factory=list)


def split_sections(notes: Iterable[str], with_family: bool) -> list[NoteSection]:
    """Return the sections of `notes`, in order. Unless `with_family`, relatives are omitted."""
    sections = []
    for text in notes:
        passages = list(split_passages(text))
        section = None
        for passage in passages if with_family else _omit_family(passages, text):
            heading = passage.tokens[:_MAX_HEADING_TOKENS]
            is_correction = any(token.word in CUES["corrections"] for token in heading)
            if section is None or is_correction:
                sections.append(section := NoteSection(text, is_correction))
            section.passages.append(passage)
    return sections


def mentions_family(tokens: Iterable[Token]) -> bool:
    """Return whether one of `tokens` refers to a relative or to the family."""
    return any(token.word in CUES["relatives"] | CUES["family"] for token in tokens)


def _omit_family(passages: Sequence[Passage], text: str) -> Iterator[Passage]:
    """Yield the parts of `passages` of `text` that are not about a relative."""
    is_under_heading, previous_end = False, 0
    for passage in passages:
        words = [token.word for token in passage.tokens]
        gap, previous_end = text[previous_end : passage.start], passage.end
        has_label = ":" in words[: _MAX_HEADING_TOKENS + 1] and not mentions_family(passage.tokens)
        if has_label or gap.count("\n") > 1 or _is_about_patient(words):
            is_under_heading = False
        if is_under_heading:
            continue
        spans = list(_find_family_spans(words))
        is_under_heading = any(_starts_family_heading(words, index) for index in range(2)) and (
            ":" in words[:_MAX_HEADING_TOKENS] or len(words) < _MAX_HEADING_TOKENS
        )
        if not spans:
            yield passage
            continue
        start = 0
        for first, stop in [*spans, (len(words), len(words))]:
            tokens = passage.tokens[start:first]
            if any(token.term for token in tokens):
                yield Passage(passage.source, tokens[0].start, tokens[-1].end, tokens)
            start = max(start, stop)


def _is_about_patient(words: Sequence[str]) -> bool:
    return not {"patient", "patiente", "pt", "he", "she", "il", "elle"}.isdisjoint(words[:2])


def _starts_family_heading(words: Sequence[str], index: int) -> bool:
    pair = set(words[index : index + 2])
    is_abbreviation = list(words[index : index + 2]) == ["fh", ":"] or "fhx" in pair
    return is_abbreviation or bool(pair & CUES["family"] and pair & CUES["history"])


def _find_family_spans(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the first and the stop index of each clause of `words` that is about a relative."""
    for index, word in enumerate(words):
        first = index
        if word in CUES["relatives"]:
            while first and words[first - 1] in CUES["determiners"]:
                first -= 1
            if first and words[first - 1] in CUES["locatives"] and "s" not in words[index:][:2]:
                starts = (x + 1 for x in range(first) if words[x] in CUES["clause_starts"])
                yield max(starts, default=0), index + 1
                continue
            is_subject = not first or words[first - 1] in CUES["clause_starts"]
            if not is_subject or not CUES["reporting"].isdisjoint(words[index + 1 : index + 3]):
                continue
        elif not _starts_family_heading(words, index):
            continue
        ends = (x for x in range(index + 1, len(words)) if words[x] in CUES["clause_ends"])
        yield first, next(ends, len(words))

"""Shortens a chart's notes to the passages that bear on a task. It sees no label or other chart."""

import heapq
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from chartfuse.agents.evidence.lexicon import Token, is_finding, states_fact, tokenize_span
from chartfuse.agents.evidence.sentences import split_sentences

OMISSION_MARK = "[…]"
_EXTRA_FRACTION = 0.1
_QUERY_WEIGHT, _FINDING_WEIGHT, _FACT_WEIGHT = 6.0, 3.0, 0.5
_CONCLUSION_FACTOR = 2.0
_HALF_PRIORITY_OFFSET = 500
"""A sentence this many characters into a note has half the priority of the first one."""
_CHARACTERS_PER_PASSAGE = 40
"""Added to each length, so that fragments of a few words do not outrank whole statements."""
_NOTE_HEADING = re.compile(r"(?:\A|\n\n)(\[[^\n]*\])(?=\n)")
_LABEL = re.compile(r"[^\W\d][^\n.:]{0,60}:(?=\s|\Z)")
_LINE, _WORD = re.compile(r".{1,80}"), re.compile(r"\w")
_CONCLUSION = re.compile(r"diagno|impression|assessment|conclusion|summary|synth[eè]se", re.I)
_SENTENCE_PART = re.compile(r"\S.{0,239}(?=\s|\Z)|\S{1,240}", re.DOTALL)


@dataclass(frozen=True, eq=False)
class _Passage:
    """A span of the notes. It is never quoted without `parent`, whose meaning it depends on."""

    start: int
    end: int
    parent: _Passage | None
    """The heading above it, or the preceding part of a long sentence."""
    priority: float = 0.0
    """The factor of its terms' weights. It is 0 for a heading."""


def compute_excerpt_length(length: float, min_length: int) -> float:
    """Return `min_length` plus a tenth of the rest of `length`, or `length` if that is less."""
    return min(length, min_length + _EXTRA_FRACTION * (length - min_length))


def select_passages(notes: str, query: str, min_length: int) -> str:
    """Return the sentences of `notes`, a result of `format_notes`, that bear most on `query`.

    They keep their order and their headings, and `OMISSION_MARK` replaces the others. Their
    length is at most `compute_excerpt_length`, so `notes` within `min_length` are unchanged.

    Each step adds the sentence with the most weight of new terms per character. This is the greedy
    solution of the budgeted maximum coverage problem (Khuller, Moss and Naor, 1999).
    """
    if len(notes) <= min_length:
        return notes
    passages = list(_split_notes(notes))
    tokens = [tokenize_span(notes, passage.start, passage.end) for passage in passages]
    terms = [{token.term for token in passage_tokens} for passage_tokens in tokens]
    weights = _weigh_terms([token for item in tokens for token in item], query)

    def score_passage(index: int) -> float:
        passage = passages[index]
        gain = math.fsum(weights.get(term, 0) for term in terms[index])
        return passage.priority * gain / (passage.end - passage.start + _CHARACTERS_PER_PASSAGE)

    remaining = compute_excerpt_length(len(notes), min_length)
    heap = sorted((-score_passage(index), index) for index, x in enumerate(passages) if x.priority)
    selected: set[_Passage] = set()
    while heap:
        negated_score, index = heapq.heappop(heap)
        if (score := score_passage(index)) < -negated_score:
            heapq.heappush(heap, (-score, index))
        elif (added := _list_unselected(passages[index], selected, remaining)) is not None:
            selected.update(added)
            remaining -= sum(passage.end - passage.start for passage in added)
            # A term keeps part of its weight, since a later sentence can contradict this one.
            weights |= {term: weights[term] / 4 for term in terms[index] & weights.keys()}
    return _join_passages(notes, sorted(selected, key=lambda passage: passage.start))


def _split_notes(notes: str) -> Iterator[_Passage]:
    """Yield the passages of `notes`. Those of later notes have a higher priority."""
    headings = [_Passage(*match.span(1), None) for match in _NOTE_HEADING.finditer(notes)]
    ends = [*(heading.start for heading in headings), len(notes)]
    for number, (heading, end) in enumerate(zip([None, *headings], ends, strict=True), 1):
        yield from _split_note(notes, heading, end, priority=1 + number / len(ends))


def _split_note(
    notes: str, note_heading: _Passage | None, note_end: int, priority: float
) -> Iterator[_Passage]:
    """Yield the passages of one note. Its start and its conclusions have a higher priority."""
    note_start = note_heading.end if note_heading else 0
    heading, factor = note_heading, 1.0
    for start, end in split_sentences(notes[note_start:note_end]):
        start, end = start + note_start, end + note_start
        is_markdown = notes.endswith("# ", 0, start)
        if match := (_LINE if is_markdown else _LABEL).match(notes, start, end):
            # A heading that directly follows another one is below it.
            is_nested = heading and not _WORD.search(notes, heading.end, start)
            heading = _Passage(*match.span(), heading if is_nested else note_heading)
            start = match.end()
            factor = _CONCLUSION_FACTOR if _CONCLUSION.search(match[0]) else 1.0
        parent, decay = heading, 1 + (start - note_start) / _HALF_PRIORITY_OFFSET
        for part in _SENTENCE_PART.finditer(notes, start, end):
            yield (parent := _Passage(*part.span(), parent, priority * factor / decay))


def _weigh_terms(tokens: list[Token], query: str) -> dict[str, float]:
    """Weigh the terms of `tokens`. One that recurs is more likely to be the chart's subject."""
    counts = Counter(token.term for token in tokens)
    weights = {token.term: _FACT_WEIGHT for token in tokens if token.term and states_fact(token)}
    weights |= {token.term: _FINDING_WEIGHT for token in tokens if is_finding(token.word)}
    weights |= {token.term: _QUERY_WEIGHT for token in tokenize_span(query, 0, len(query))}
    return {term: weight * math.log1p(counts[term]) for term, weight in weights.items() if term}


def _list_unselected(
    passage: _Passage | None, selected: set[_Passage], max_length: float
) -> list[_Passage] | None:
    """Return `passage` and its ancestors outside `selected`, or None if over `max_length`."""
    added = []
    while passage and passage not in selected:
        if (max_length := max_length - (passage.end - passage.start)) < 0:
            return None
        added.append(passage)
        passage = passage.parent
    return added


def _join_passages(notes: str, passages: list[_Passage]) -> str:
    parts, offset = [], 0
    for passage in [*passages, _Passage(len(notes), len(notes), None)]:
        gap, offset = notes[offset : passage.start], passage.end
        if _WORD.search(gap):
            gap = f" {OMISSION_MARK}" + ("\n" if "\n" in gap else " ")
        elif len(gap) > 2:
            gap = "\n" if "\n" in gap else " "
        parts += [gap, notes[passage.start : passage.end]]
    return "".join(parts).strip()

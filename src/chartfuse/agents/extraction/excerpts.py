"""Selects the passages of a chart that bear on a question."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from chartfuse.agents.evidence.passages import Passage
from chartfuse.agents.extraction.query import Query
from chartfuse.agents.extraction.statements import NoteSection

_MAX_SENTENCE_LENGTH = 160
_WINDOW_RADIUS = 70
"""Of a longer sentence, this many characters on each side of a query term are a passage."""
_MAX_LABEL_TOKENS = 6
_ANSWER_BONUS = 2.0
_MIN_RELATIVE_SCORE = 0.55
_MAX_EXCERPT_COUNT = 3
_UPPERCASE_WORD = re.compile(r"(?<![^\W\d])(?![IVX]+\b)[A-ZÀ-ÖØ-Þ]{2,}(?![^\W\d])")
_PADDING = re.compile(r"(?:[-_=*#~.]{4,}|\s)+")


class RankedPassage(NamedTuple):
    """A `passage`, its verbatim `text`, and its relevance to a question."""

    passage: Passage
    text: str
    score: float


@dataclass(frozen=True)
class Excerpt:
    """The `passages` of one note that the language model reads, in the order of the note."""

    passages: list[RankedPassage]
    whole_text: str | None = None
    """The verbatim text of the section, if it is short enough to be read whole."""

    @property
    def terms(self) -> set[str]:
        """The terms of the passages."""
        return {term for ranked in self.passages for term in ranked.passage.terms}

    def format_text(self) -> str:
        """Return the passages for a prompt. Uppercase text is lowercased, which saves tokens."""
        lines = [_PADDING.sub(" ", ranked.text).strip() for ranked in self.passages]
        separator = " " if self.whole_text and "\n" not in self.whole_text else "\n"
        return separator.join(map(_lower_uppercase_text, lines))


def _lower_uppercase_text(line: str) -> str:
    if 2 * sum(map(str.isupper, line)) < sum(map(str.isalpha, line)):
        return line
    return _UPPERCASE_WORD.sub(lambda word: word[0].lower(), line)


def select_excerpts(sections: Sequence[NoteSection], query: Query) -> list[Excerpt]:
    """Return the excerpts of a chart's `sections` to read for `query`, latest first.

    A section that is far less relevant than the best one is omitted, so that a passing mention does
    not supersede an earlier answer. Without a term of the user's, any short section is read.
    """
    passages = [passage for section in sections for passage in section.passages]
    counts = Counter(term for passage in passages for term in passage.terms & query.weights.keys())
    # A term that is all over the chart does not show where the answer is.
    weights = {
        term: query.weights[term] / (1 if term in query.main_terms else count**0.5)
        for term, count in counts.items()
    }
    excerpts = [_build_excerpt(section, query, weights) for section in sections]
    scores = [_score_excerpt(excerpt, query) for excerpt in excerpts]
    top_score = max(scores, default=0)
    if not top_score:
        best = max(excerpts, key=lambda x: max([0, *(y.score for y in x.passages)]), default=None)
        selected = [x for x in excerpts if x.passages and (x is best or x.whole_text)]
        return selected[::-1][:_MAX_EXCERPT_COUNT]
    selected = [
        excerpt
        for section, excerpt, score in zip(sections, excerpts, scores, strict=True)
        if score >= _MIN_RELATIVE_SCORE * top_score
        or (section.is_correction and not query.main_terms.isdisjoint(excerpt.terms))
    ]
    return selected[::-1][:_MAX_EXCERPT_COUNT]


def _score_excerpt(excerpt: Excerpt, query: Query) -> float:
    """Return the top score of a passage of `excerpt`, without the query's generated terms."""
    weights = {term: query.weights[term] for term in query.own_terms}
    return max((_score_passage(x.passage, query, weights) for x in excerpt.passages), default=0)


def _score_passage(passage: Passage, query: Query, weights: dict[str, float]) -> float:
    score = math.fsum(weights.get(term, 0) for term in passage.terms)
    has_number = score and query.settings.kind == "number" and passage.number_indices
    return score + _ANSWER_BONUS * bool(has_number or query.find_named_classes(passage.tokens))


def _build_excerpt(section: NoteSection, query: Query, weights: dict[str, float]) -> Excerpt:
    def rank_passage(passage: Passage) -> RankedPassage:
        text = section.text[passage.start : passage.end]
        return RankedPassage(passage, text, _score_passage(passage, query, weights))

    passages, budget = section.passages, query.settings.excerpt_length
    if passages[-1].end - passages[0].start <= 2 * budget:
        whole_text = section.text[passages[0].start : passages[-1].end]
        return Excerpt([*map(rank_passage, passages)], whole_text)
    ranking = sorted(map(rank_passage, _list_windows(passages, weights)), key=lambda x: -x.score)
    selected: list[RankedPassage] = []
    for ranked in ranking:
        is_redundant = any(_is_redundant(ranked.passage, other.passage) for other in selected)
        if ranked.score < _MIN_RELATIVE_SCORE * ranking[0].score:
            break
        if not is_redundant and (len(ranked.text) <= budget or not selected):
            selected.append(ranked)
            budget -= len(ranked.text)
    return Excerpt(sorted(selected, key=lambda ranked: ranked.passage.start))


def _is_redundant(passage: Passage, other: Passage) -> bool:
    overlaps = passage.start < other.end and other.start < passage.end
    return overlaps or [x.word for x in passage.tokens] == [x.word for x in other.tokens]


def _list_windows(passages: Sequence[Passage], weights: dict[str, float]) -> Iterator[Passage]:
    """Yield a passage of limited length around each term of `passages` that is in `weights`."""
    for passage, following in zip(passages, [*passages[1:], None], strict=True):
        if passage.terms.isdisjoint(weights):
            continue
        window = passage
        if following and _is_label(passage, weights) and following.start - passage.end < 8:
            tokens = passage.tokens + following.tokens
            window = Passage(passage.source, passage.start, following.end, tokens)
        if window.end - window.start <= _MAX_SENTENCE_LENGTH:
            yield window
            continue
        for center in (token for token in passage.tokens if token.term in weights):
            tokens = [x for x in window.tokens if abs(x.start - center.start) <= _WINDOW_RADIUS]
            yield Passage(passage.source, tokens[0].start, tokens[-1].end, tokens)


def _is_label(passage: Passage, weights: dict[str, float]) -> bool:
    """Return whether `passage` is the label of a form, whose value is on the next line."""
    last = passage.tokens[-1]
    is_unfinished = last.end == passage.end and last.term in weights
    return last.word == ":" or (is_unfinished and len(passage.tokens) <= _MAX_LABEL_TOKENS)

"""The evidence check. It compares words and numbers, and runs no model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from chartfuse.agents.evidence.lexicon import (
    OPPOSITES,
    UNITS,
    Token,
    is_finding,
    is_specific,
)
from chartfuse.agents.evidence.passages import Passage, PassageIndex, split_passages

# Each further passage has less weight, because any long chart contains most common words.
_WEIGHT_BY_RANK = (1.0, 0.5, 0.25)
_UNIT_WEIGHT = 0.3
_MIN_CONTEXT_SIMILARITY = 0.5
_ABSENCE_STATEMENT = re.compile(
    r"\bno (\w+ )?(evidence|mention|indicat|information|documentation)"
    r"|\bnot (mention|document|provided|available|recorded)|\baucune? (mention|preuve|information)",
    re.IGNORECASE,
)
FlagKind = Literal["number", "contradiction", "finding", "no source"]

_MIN_SUPPORT = 0.5
_ARTICLES = ("the", "his", "her", "le", "la", "les", "l")
_MAX_SIMILARITY_RATIO = 1.5


class SentenceMatch:
    """The `passages` of `passage_index` that best cover `sentence`, a passage of `summary`.

    `support` is the weighted fraction of the sentence that they cover.
    """

    def __init__(self, summary: str, sentence: Passage, passage_index: PassageIndex) -> None:
        self.sentence, self.passage_index = sentence, passage_index
        self.passages_by_term = {
            token.term: passage_index.find_passages(token, summary[token.start : token.end])
            for token in sentence.tokens
            if token.term in sentence.terms
        }
        self.occurrences = {
            index: self._find_occurrences(index, passage_index) for index in sentence.number_indices
        }
        """By the token index of a number in the sentence, its `(passage, token index)` matches."""
        states_absence = _ABSENCE_STATEMENT.search(summary, sentence.start, sentence.end)
        optional_terms = sentence.negated if states_absence else frozenset()
        self.passages, self.support = self._select_passages(optional_terms)

    def compare_contexts(self, index: int, passage: Passage, other_index: int) -> float:
        """Return the context similarity of token `index` and token `other_index` of `passage`."""
        context, other = self.sentence.get_context(index), passage.get_context(other_index)
        return sum(context[term] * other[term] for term in context if term in other)

    def _find_occurrences(
        self, index: int, passage_index: PassageIndex
    ) -> list[tuple[Passage, int]]:
        """Return where passages on the same subject have the number at token `index`."""
        return [
            (passage, other_index)
            for value, passage, other_index in passage_index.numbers
            if _rounds_to(value, self.sentence.tokens[index])
            and (
                len(passage.terms & self.sentence.terms - UNITS) > 1
                or self.compare_contexts(index, passage, other_index) >= _MIN_CONTEXT_SIMILARITY
            )
        ]

    def _select_passages(self, optional_terms: frozenset[str]) -> tuple[list[Passage], float]:
        """Return a greedy cover and its support. The sources need not have `optional_terms`."""
        uncovered = [
            (_get_weight(term), passages)
            for term, passages in self.passages_by_term.items()
            if passages or term not in optional_terms
        ]
        uncovered += [(1.0, list(dict(pairs))) for pairs in self.occurrences.values() if pairs]
        total_weight, covered_weight = sum(weight for weight, _ in uncovered), 0.0
        selected: list[Passage] = []
        for rank_weight in _WEIGHT_BY_RANK:
            gains: dict[Passage, float] = defaultdict(float)
            for weight, passages in uncovered:
                for passage in passages:
                    gains[passage] += weight
            if (gain := max(gains.values(), default=0)) < _UNIT_WEIGHT:
                break
            best = max(
                (passage for passage in gains if gains[passage] == gain), key=self._break_tie
            )
            selected.append(best)
            covered_weight += rank_weight * gain
            uncovered = [
                (weight, passages) for weight, passages in uncovered if best not in passages
            ]
        return selected, covered_weight / total_weight if total_weight else 1.0

    def _break_tie(self, passage: Passage) -> tuple[bool, int]:
        """Prefer a passage that agrees with the sentence on negation, and then a short one."""
        is_negated = bool(passage.negated & self.sentence.terms)
        return is_negated == bool(self.sentence.negated & passage.terms), -len(passage.terms)


def _get_weight(term: str) -> float:
    """A word such as "left" only breaks ties, since the true source may have its antonym."""
    return 0.01 if term in OPPOSITES else _UNIT_WEIGHT if term in UNITS else 1.0


def _rounds_to(value: float, token: Token) -> bool:
    decimals = len(token.word.partition(".")[2])
    tolerance = 0.5 * 10.0**-decimals if decimals or value >= 10 else 0
    return token.number is not None and abs(value - token.number) <= tolerance


@dataclass(frozen=True)
class Link:
    """The passage from `start` to `end` in the source text at index `source`."""

    source: int
    start: int
    end: int


@dataclass(frozen=True)
class Flag:
    """A discrepancy of one `kind`, from `start` to `end` in the summary."""

    kind: FlagKind
    start: int
    end: int


@dataclass(frozen=True)
class Claim:
    """The sentence from `start` to `end` in the summary."""

    start: int
    end: int
    links: tuple[Link, ...]
    """Its supporting passages, the best match first."""
    flags: tuple[Flag, ...]


def check_summary(summary: str, sources: Sequence[str]) -> list[Claim]:
    """Check each sentence of `summary` against `sources`, except headings and empty sentences."""
    index = PassageIndex(sources)
    return [
        _build_claim(SentenceMatch(summary, sentence, index))
        for sentence in split_passages(summary)
        if not summary[sentence.start : sentence.end].rstrip("* ").endswith(":")
        and (sentence.terms or sentence.number_indices)
    ]


def _build_claim(match: SentenceMatch) -> Claim:
    span = match.sentence.start, match.sentence.end
    if match.support < _MIN_SUPPORT:
        return Claim(*span, (), (Flag("no source", *span),))
    kinds = {
        (token.start, token.end): kind for check, kind in _CHECKS.items() for token in check(match)
    }
    links = tuple(Link(passage.source, passage.start, passage.end) for passage in match.passages)
    return Claim(*span, links, tuple(Flag(kinds[offsets], *offsets) for offsets in sorted(kinds)))


def _find_unsupported_numbers(match: SentenceMatch) -> Iterator[Token]:
    """Yield the numbers that the source lacks, or whose context matches another one far better."""
    matched = {pair for occurrences in match.occurrences.values() for pair in occurrences}
    alternatives = [
        (passage, index)
        for passage in match.passages
        for index in passage.number_indices
        if (passage, index) not in matched
    ]
    for index, occurrences in match.occurrences.items():
        similarity = max((match.compare_contexts(index, *pair) for pair in occurrences), default=-1)
        best_other = max((match.compare_contexts(index, *pair) for pair in alternatives), default=0)
        token = match.sentence.tokens[index]
        # "One" is as often an article or a pronoun as a count.
        if similarity < best_other / _MAX_SIMILARITY_RATIO and token.word != "one":
            yield token


def _find_altered_codes(match: SentenceMatch) -> Iterator[Token]:
    """Yield codes that differ from the source only in their digits, such as pT3 for pT2."""
    for token in match.sentence.tokens:
        if token.term and not token.word.isalpha() and not match.passages_by_term.get(token.term):
            pattern = re.compile(re.sub(r"\d+", r"\\d+", re.escape(token.term)))
            if any(pattern.fullmatch(term) for passage in match.passages for term in passage.terms):
                yield token


def _find_negation_conflicts(match: SentenceMatch) -> Iterator[Token]:
    """Yield the words that are negated in only one of the sentence and their best passage."""
    sentence = match.sentence
    best_passages = {
        term: passage
        for passage in reversed(match.passages)
        for term in passage.terms & sentence.terms
    }
    pairs = best_passages.items()
    affirmed = {term for term, passage in pairs if term in passage.affirmed - passage.normal_terms}
    negated = {term for term, passage in pairs if term in passage.negated}
    for scope in sentence.negation_scopes:
        if not any(token.term in negated for token in scope):
            yield from (token for token in scope if token.term in affirmed)
    for passage in match.passages:
        for scope in passage.negation_scopes:
            terms = {token.term for token in scope if best_passages.get(token.term) is passage}
            if not terms & (sentence.negated | sentence.normal_terms):
                conflicts = terms - passage.affirmed - UNITS
                yield from (token for token in sentence.tokens if token.term in conflicts)


def _find_antonyms(match: SentenceMatch) -> Iterator[Token]:
    """Yield words such as "left", where the source has only "right"."""
    source_terms = {term for passage in match.passages for term in passage.terms}
    added, omitted = match.sentence.affirmed - source_terms, source_terms - match.sentence.terms
    for token in match.sentence.tokens:
        if token.term in added and omitted.intersection(OPPOSITES.get(token.term, ())):
            yield token


def _find_unsupported_findings(match: SentenceMatch) -> Iterator[Token]:
    for token in match.sentence.tokens:
        is_added = token.term in match.sentence.affirmed and not match.passages_by_term[token.term]
        if is_added and is_finding(token.word):
            yield token


def _find_unsupported_phrases(match: SentenceMatch) -> Iterator[Token]:
    """Yield the last word of each run of affirmed terms of which the sources have none.

    The sentence's subject is exempt, since it usually names what the sources describe.
    """
    tokens = match.sentence.tokens
    subject_end = 1 + (tokens[0].word in _ARTICLES)
    subject = tokens[:subject_end] if len(match.sentence.terms) > 1 else []
    for is_term, run in groupby(tokens, lambda token: bool(token.term)):
        phrase = [token for token in run if is_term and is_specific(token) and token not in subject]
        if phrase and all(
            token.term in match.sentence.affirmed
            and not match.passages_by_term[token.term]
            and not match.passage_index.contains_part(token.term)
            for token in phrase
        ):
            yield phrase[-1]


_CHECKS: dict[Callable[[SentenceMatch], Iterator[Token]], FlagKind] = {
    _find_unsupported_numbers: "number",
    _find_altered_codes: "number",
    _find_unsupported_phrases: "finding",
    _find_negation_conflicts: "contradiction",
    _find_antonyms: "contradiction",
    _find_unsupported_findings: "finding",
}

"""The possible answers for one excerpt, each with its quote and the features that score it."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np

from chartfuse.agents.evidence.lexicon import Token
from chartfuse.agents.extraction.excerpts import Excerpt, RankedPassage
from chartfuse.agents.extraction.numbers import NumberMention, find_numbers
from chartfuse.agents.extraction.query import Query, read_numeral

LOG_PROBABILITY, NAMED, NEGATED, UNMENTIONED = "log probability", "named", "negated", "unmentioned"
_UNKNOWN = "Unknown"
_MAX_NUMBER_COUNT = 12
_UNRELATED = 4
"""How far a class is `UNMENTIONED` in passages of a long note that match only minor terms."""
_MIN_PROBABILITY = 1e-6
_LEADING_MARKS = re.compile(r"^(?:[\s=@]|[+-](?!\d))+")
"""A spreadsheet would evaluate a quote that starts with one of these."""


class Candidate(NamedTuple):
    """An answer and the verbatim text that supports it. Both are None if the chart does not say."""

    value: str | None
    quote: str | None
    features: dict[str, float]


NO_ANSWER = Candidate(None, None, {})


def format_question(excerpt: Excerpt, query: Query) -> str:
    """Return the message that asks `query` about `excerpt`."""
    classes = f" ({', '.join(query.settings.classes)})" if query.classes else ""
    return f"{excerpt.format_text()}\n\n{query.settings.question}{classes}"


def list_replies(excerpt: Excerpt, query: Query) -> list[str]:
    """Return the replies to `query` that `excerpt` allows. The last one is for no answer."""
    settings = query.settings
    if settings.kind == "number":
        numbers = _group_numbers(excerpt, query)
        return [*(f"{value} {settings.unit or ''}".strip() for value in numbers), _UNKNOWN]
    return [*(("Yes", "No") if settings.yes_no_classes else settings.classes), _UNKNOWN]


def build_candidates(excerpt: Excerpt, query: Query, probabilities: np.ndarray) -> list[Candidate]:
    """Return the answers to `query`, given the `probabilities` of `list_replies` for `excerpt`.

    The last candidate is the fallback: no answer, or "no".
    """
    if query.settings.yes_no_classes:
        return _build_yes_no_candidates(excerpt, query, *probabilities)
    *log_probabilities, unknown = map(_compute_log, probabilities)
    build = _build_class_candidates if query.classes else _build_number_candidates
    return [
        *build(excerpt, query, log_probabilities),
        Candidate(None, None, {LOG_PROBABILITY: unknown, "no answer": 1}),
    ]


def _build_yes_no_candidates(
    excerpt: Excerpt, query: Query, yes: float, no: float, unknown: float
) -> list[Candidate]:
    negative, positive = query.settings.yes_no_classes or ("", "")

    def count_topic_terms(terms: frozenset[str]) -> int:
        return len(query.find_topic_terms(terms)) + len(terms & query.keyword_terms)

    counts = [count_topic_terms(ranked.passage.terms) for ranked in excerpt.passages]
    mentions = list(compress(excerpt.passages, (count == max(counts) > 0 for count in counts)))
    denials = [ranked for ranked in mentions if count_topic_terms(ranked.passage.negated)]
    affirmations = [ranked for ranked in mentions if ranked not in denials]
    coverage = len(query.find_topic_terms(excerpt.terms)) / max(len(query.topic_terms), 1)
    features = {
        LOG_PROBABILITY: _compute_log(yes) - _compute_log(no + unknown),
        UNMENTIONED: 0 if excerpt.terms & query.keyword_terms else 1 - coverage,
        NEGATED: bool(denials) and not affirmations and not query.is_negated,
        **_describe_excerpt(excerpt, positive),
    }
    fallback = NO_ANSWER
    if denials or (mentions and no >= unknown):
        fallback = Candidate(negative, _select_quote(excerpt, denials or mentions), {})
    return [Candidate(positive, _select_quote(excerpt, affirmations), features), fallback]


def _build_class_candidates(
    excerpt: Excerpt, query: Query, log_probabilities: Sequence[float]
) -> Iterator[Candidate]:
    passages_by_class: dict[int, list[RankedPassage]] = {}
    for ranked in excerpt.passages:
        tokens = ranked.passage.tokens
        negated = {token for scope in ranked.passage.negation_scopes for token in scope}
        for index, class_index in query.find_named_classes(tokens).items():
            if tokens[index] not in negated:
                passages_by_class.setdefault(class_index, []).append(ranked)
    is_mentioned = bool(passages_by_class) or query.is_mentioned_by(excerpt.terms)
    for index, name in enumerate(query.settings.classes):
        features = {
            LOG_PROBABILITY: log_probabilities[index],
            NAMED: index in passages_by_class,
            UNMENTIONED: 0 if is_mentioned else 1 if excerpt.whole_text else _UNRELATED,
            **_describe_excerpt(excerpt, name),
        }
        yield Candidate(name, _select_quote(excerpt, passages_by_class.get(index, [])), features)


def _build_number_candidates(
    excerpt: Excerpt, query: Query, log_probabilities: Sequence[float]
) -> Iterator[Candidate]:
    numbers = _group_numbers(excerpt, query)
    for (value, mentions), log_probability in zip(numbers.items(), log_probabilities, strict=True):
        ranked = mentions[0].ranked
        features = {LOG_PROBABILITY: log_probability, UNMENTIONED: not ranked.score}
        for mention in mentions:
            features |= {f"{offset} {word}": 1 for offset, word in mention.neighbors.items()}
        yield Candidate(value, _select_quote(excerpt, [ranked]), features)


def _group_numbers(excerpt: Excerpt, query: Query) -> dict[str, list[NumberMention]]:
    """Return the mentions of each number that can answer `query`, by its value."""
    numbers: dict[float, list[NumberMention]] = {}
    for mention in find_numbers(excerpt, query.settings.unit):
        numbers.setdefault(float(mention.value), []).append(mention)
    return {group[0].value: group for group in list(numbers.values())[:_MAX_NUMBER_COUNT]}


def _describe_excerpt(excerpt: Excerpt, class_name: str) -> dict[str, float]:
    """Return an intercept, and the terms and pairs of `excerpt`, as features of `class_name`."""
    names = [""]
    for ranked in excerpt.passages:
        passage = ranked.passage
        names += [*passage.affirmed, *(f"not {term}" for term in passage.negated)]
        names += map(" ".join, pairwise(filter(None, map(_get_stem, passage.tokens))))
    return {f"{class_name}: {name}": 1 for name in names}


def _get_stem(token: Token) -> str:
    numeral = read_numeral(token)
    return token.term if numeral is None else f"{numeral:g}"


def _select_quote(excerpt: Excerpt, passages: Sequence[RankedPassage]) -> str:
    """Return the most relevant of `passages`, or else of `excerpt`. A tie goes to the later one."""
    best = max(reversed(passages or excerpt.passages), key=lambda ranked: ranked.score)
    quote = best.text if passages or best.score else excerpt.whole_text or best.text
    return _LEADING_MARKS.sub("", quote) or quote


def _compute_log(probability: float) -> float:
    return math.log(max(probability, _MIN_PROBABILITY))

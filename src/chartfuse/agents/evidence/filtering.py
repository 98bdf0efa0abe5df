"""Removes from the agents' texts each sentence that the chart does not support."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from chartfuse.agents.evidence.checking import check_summary
from chartfuse.agents.evidence.lexicon import UNITS, states_fact, tokenize_span
from chartfuse.agents.evidence.sentences import split_sentences
from chartfuse.agents.evidence.sources import EvidenceSource, list_readable_texts
from chartfuse.agents.generation import Generation

_NUMBER = re.compile(r"\d+(?:[.,]\d+)?")
_FINISHED_CLAUSES = re.compile(r".*(?:[.!?,;](?=\s)|\n|(?<!\d)[.!?]$)", re.DOTALL)
"""A period that ends the text after a digit does not count: "37." may be the start of "37.5"."""
_VERDICT = re.compile(r"\W*Verdict\W*:")
_MIN_PART_LENGTH = 40
"""An excerpt ends with part of a sentence only if it has room for this many characters."""
_CHARACTERS_PER_TOKEN = 3
"""Below the usual ratio, so that an excerpt is no longer than the reply that it replaces."""


class SentenceFilter:
    """Checks texts against `charts`, the sources of each encounter.

    It is stricter than the evidence check, because a predictor that also reads the chart loses
    nothing with a dropped paraphrase: each number and each factual word must be in the chart. So
    must each word of `question`, since a sentence would otherwise answer it.
    If `keeps_verdict`, the aggregator's line that starts with "Verdict:" is exempt.
    """

    def __init__(
        self, charts: Sequence[Sequence[EvidenceSource]], question: str, *, keeps_verdict: bool
    ) -> None:
        self._charts, self._keeps_verdict = charts, keeps_verdict
        self._question_terms = _collect_terms(question)

    def filter_reply(self, generation: Generation, token_limit: int) -> Generation:
        """Return `generation` with only its supported and finished sentences.

        If it has none, its text is an excerpt of its source, within about `token_limit` tokens.
        """
        text = _remove_cut_off_clause(generation, token_limit)
        sources = list_readable_texts(generation.agent, self._charts[generation.row])
        chart_text = "\n".join(sources)
        numbers, terms = _collect_numbers(chart_text), _collect_terms(chart_text)
        kept, dropped = list[str](), list[str]()
        for claim in check_summary(text, sources):
            sentence = text[claim.start : claim.end]
            is_supported = (
                not claim.flags
                and _collect_numbers(sentence) <= numbers
                and self._collect_factual_terms(sentence) <= terms
            )
            is_verdict = generation.agent == "aggregator" and _VERDICT.match(sentence)
            is_kept = is_supported or (is_verdict and self._keeps_verdict)
            (kept if is_kept else dropped).append(sentence)
        kept = kept or _take_excerpt(generation.source, numbers, token_limit)
        return _replace_text(generation, kept, dropped)

    def _collect_factual_terms(self, sentence: str) -> set[str]:
        """Return the terms of `sentence` that state a fact, or that speak of the question."""
        return {
            token.term
            for token in tokenize_span(sentence, 0, len(sentence))
            if token.term in self._question_terms or (token.term and states_fact(token))
        }


def filter_description(generation: Generation, question: str, token_limit: int) -> Generation:
    """Return `generation`, an image's description of at most `token_limit` tokens, filtered.

    It has no text to be checked against. Sentences that have a number, or most of the words of
    `question`, are dropped.
    """
    question_terms, kept, dropped = _collect_terms(question), list[str](), list[str]()
    text = _remove_cut_off_clause(generation, token_limit) or generation.text
    for start, end in split_sentences(text):
        sentence = text[start:end]
        shared_count = len(_collect_terms(sentence) & question_terms)
        is_dropped = _NUMBER.search(sentence) or 2 * shared_count > len(question_terms)
        (dropped if is_dropped else kept).append(sentence)
    return _replace_text(generation, kept, dropped)


def _replace_text(generation: Generation, kept: list[str], dropped: list[str]) -> Generation:
    lines = (line + (" " if line[-1] in ".!?" else "\n") for line in dict.fromkeys(kept))
    text = "".join(lines).strip()
    return replace(generation, text=text, reply=generation.text, dropped=tuple(dropped))


def _remove_cut_off_clause(generation: Generation, token_limit: int) -> str:
    """Return the text of `generation`, without a last clause that `token_limit` cut short."""
    if generation.new_tokens < token_limit:
        return generation.text
    finished = _FINISHED_CLAUSES.match(generation.text)
    return re.sub(r"[,;]$", " …", finished[0].strip()) if finished else ""


def _take_excerpt(source: str, numbers: set[str], token_limit: int) -> list[str]:
    """Return the first sentences of `source`, except headings and those with other `numbers`."""
    excerpt: list[str] = []
    remaining = _CHARACTERS_PER_TOKEN * token_limit
    for start, end in split_sentences(source):
        # A heading can be joined to the line below it.
        sentence = re.sub(r"\A(.*:|\[.*\])(\n|\Z)", "", source[start:end])
        if not sentence or not _collect_numbers(sentence) <= numbers:
            continue
        if len(sentence) > remaining:
            first_word_width = len(sentence.split()[0]) + 2
            if remaining >= _MIN_PART_LENGTH or not excerpt:
                width = max(remaining, first_word_width)
                excerpt.append(textwrap.shorten(sentence, width, placeholder=" …"))
            break
        excerpt.append(sentence)
        remaining -= len(sentence) + 1
    return excerpt or [source]


def _collect_numbers(text: str) -> set[str]:
    return {number.replace(",", ".") for number in _NUMBER.findall(text)}


def _collect_terms(text: str) -> frozenset[str]:
    return frozenset(token.term for token in tokenize_span(text, 0, len(text))) - UNITS - {""}

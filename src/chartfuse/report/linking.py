"""Links from the sentences of generated texts to the chart passages that support them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chartfuse.agents.evidence import Link, check_summary
from chartfuse.agents.evidence.sources import is_checkable, list_readable_texts
from chartfuse.agents.generation import Generation
from chartfuse.explanations.explanation import Explanation

FLAG_TITLES = {
    "no source": "No source",
    "number": "Number not in the source",
    "contradiction": "Contradicts the source",
    "finding": "Finding not in the source",
}
type Segments = list[tuple[str, str]]
"""Consecutive parts of a text, each with its flag or anchor, or with an empty string."""


class Quote(NamedTuple):
    """A passage `text` of the chart, its HTML `anchor`, and the title of its `source`.

    If it `is_generated`, a model wrote it, and it is no part of the patient's record.
    """

    anchor: str
    source: str
    text: str
    is_generated: bool


class LinkedSentence(NamedTuple):
    """A generated sentence, the titles of its `flags`, and the `quotes` that support it."""

    segments: Segments
    flags: list[str]
    quotes: list[Quote]


class PassageLinker:
    """Links generated texts to the sources of `explanation`, and records the quoted passages."""

    def __init__(self, explanation: Explanation) -> None:
        self._sources = explanation.sources
        self._quoted: set[Link] = set()

    def link_sentences(self, generation: Generation) -> list[LinkedSentence]:
        """Return all text of `generation`. Headings and uncheckable text have no links."""
        text, position, sentences = generation.text, 0, []
        texts = list_readable_texts(generation.agent, self._sources)
        for claim in check_summary(text, texts) if is_checkable(generation) else ():
            sentences += _wrap_unchecked(text[position : claim.start])
            found = () if generation.is_copied else claim.flags
            spans = [(flag.start, flag.end, flag.kind) for flag in found]
            segments = list(_split_text(text, claim.start, claim.end, spans))
            flags = [FLAG_TITLES[kind] for kind in dict.fromkeys(flag.kind for flag in found)]
            sentences.append(LinkedSentence(segments, flags, [*map(self._quote_link, claim.links)]))
            position = claim.end
        return sentences + _wrap_unchecked(text[position:])

    def mark_source(self, index: int) -> Segments:
        """Return the source at `index`, with anchors on the passages that were quoted so far."""
        text = self._sources[index].text
        links = (link for link in self._quoted if link.source == index)
        spans = sorted((link.start, link.end, _format_anchor(link)) for link in links)
        return list(_split_text(text, 0, len(text), spans))

    def _quote_link(self, link: Link) -> Quote:
        self._quoted.add(link)
        source = self._sources[link.source]
        passage = source.text[link.start : link.end]
        return Quote(_format_anchor(link), source.title, passage, source.generated)


def _wrap_unchecked(text: str) -> list[LinkedSentence]:
    return [LinkedSentence([(text.strip(), "")], [], [])] if any(map(str.isalpha, text)) else []


def _format_anchor(link: Link) -> str:
    return f"passage-{link.source}-{link.start}"


def _split_text(
    text: str, start: int, end: int, spans: Iterable[tuple[int, int, str]]
) -> Iterator[tuple[str, str]]:
    for span_start, span_end, mark in spans:
        yield from ((text[start:span_start], ""), (text[span_start:span_end], mark))
        start = span_end
    yield text[start:end], ""

"""Removes the text that was copied forward from one note of a chart to the next."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# A line break alone ends no sentence: many systems wrap lines, and half a sentence can mislead.
_SENTENCE = re.compile(
    r"""
      \#+[ ][^\n]*\s*                                # a heading in Markdown
    | [-*•][ ][^\n]*\n(?=[A-Z][^\n.:]*:\n)           # a list's last item, before the next list
    | .+? (?: [.!?](?=\s+[^\sa-zà-ÿ]) | :(?=\s) | \Z
            | (?=\n(?: \n | [-*•#] | \d+[.)][ ] | [^\W\d][^\n.:]{0,40}:\s ))  # an item or a label
          ) \s*
    """,
    re.VERBOSE | re.DOTALL,
)
_MIN_DUPLICATE_LENGTH = 30
"""A shorter repeated sentence, such as "No fever.", is often a new statement."""
_LABEL_DEPTH = 7
"""The depth of a heading such as "Plan:", below every Markdown heading."""


@dataclass
class _NoteSection:
    heading: str
    sentences: list[str] = field(default_factory=list)
    is_new: list[bool] = field(default_factory=list)
    """Whether each of `sentences` is kept."""
    has_new_content: bool = False

    @property
    def depth(self) -> int:
        return len(self.heading) - len(self.heading.lstrip("#")) or _LABEL_DEPTH


def deduplicate_sentences(notes: Sequence[str]) -> Iterator[str]:
    """Yield each of `notes` without the sentences that an earlier one has under the same heading.

    The last note loses only sentences that every such section has had since they were last kept.
    A finding that resolved and then recurred is therefore the final statement.
    """
    earlier_sentences: set[tuple[str, str]] = set()
    # The key of a section is its heading, and the number of that heading within the note.
    previous_by_key: dict[tuple[str, int], list[str]] = {}
    persistent_by_key: dict[tuple[str, int], set[str]] = {}
    for note_number, note in enumerate(notes, 1):
        sections, heading_counts = _split_sections(note), Counter[str]()
        is_last_note, note_sentences = note_number == len(notes), set[tuple[str, str]]()
        for section in sections:
            heading = _normalize_spaces(section.heading)
            texts = [*map(_normalize_spaces, section.sentences)]
            heading_counts[heading] += 1
            key = heading, heading_counts[heading]
            is_unchanged, persistent = (
                previous_by_key.get(key) == texts,
                persistent_by_key.get(key, ()),
            )
            copied_length = len(" ".join([heading, *texts])) if heading and is_unchanged else 0
            section.is_new = [
                max(len(text), copied_length) < _MIN_DUPLICATE_LENGTH
                or not (
                    text in persistent if is_last_note else (heading, text) in earlier_sentences
                )
                for text in texts
            ]
            section.has_new_content = any(section.is_new) or not (texts or is_unchanged)
            pairs = zip(texts, section.is_new, strict=True)
            persistent_by_key[key] = {
                text for text, is_new in pairs if is_new or text in persistent
            }
            previous_by_key[key] = texts
            note_sentences.update((heading, text) for text in texts)
        earlier_sentences |= note_sentences
        yield "".join(reversed([*_format_in_reverse(sections)]))


def _format_in_reverse(sections: list[_NoteSection]) -> Iterator[str]:
    """Yield the kept text of `sections`, last first, with each heading that may be a parent.

    Labels do not show how they nest, so a short or empty one is assumed to be a parent.
    """
    next_depth = 0
    for section in reversed(sections):
        is_short = len(_normalize_spaces(section.heading)) < _MIN_DUPLICATE_LENGTH
        may_nest = next_depth == _LABEL_DEPTH and (is_short or not section.sentences)
        if keeps_heading := section.has_new_content or section.depth < next_depth or may_nest:
            next_depth = section.depth
        texts, mask = [section.heading, *section.sentences], [keeps_heading, *section.is_new]
        parts = zip(texts, mask, strict=True)
        yield "".join(text if is_kept else "\n" * text.endswith("\n") for text, is_kept in parts)


def _split_sections(note: str) -> list[_NoteSection]:
    sections = [_NoteSection("")]
    for sentence in _SENTENCE.findall(note):
        if sentence.startswith("#") or sentence.rstrip().endswith(":"):
            sections.append(_NoteSection(sentence))
        else:
            sections[-1].sentences.append(sentence)
    return sections


def _normalize_spaces(sentence: str) -> str:
    return " ".join(sentence.split())

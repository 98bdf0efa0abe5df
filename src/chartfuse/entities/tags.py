"""Converts between mentions and a tagger's labels, with one label for each word."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

OUTSIDE, PRESENT = "O", "present"
_WORD = re.compile(r"[^\W_]+|\S")
_LABEL = re.compile(r"(?:([BIESLU])[-_])?(.+?)(?:/(negated|uncertain))?", re.DOTALL)


class Mention(NamedTuple):
    """An entity of one `type`, from character `start` to `end` of a text."""

    start: int
    end: int
    type: str
    assertion: str = PRESENT
    """One of "present", "negated" and "uncertain"."""


def find_words(text: str, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the span of each word of `text`, and the index of its first token in `offsets`.

    Words are matched here, because tokenizers define them differently.
    """
    words = np.array([match.span() for match in _WORD.finditer(text)], np.int64).reshape(-1, 2)
    first_tokens = np.searchsorted(offsets[:, 1], words[:, 0], side="right")
    # A tokenizer drops some characters, such as control characters, so a word can have no token.
    has_token = np.append(offsets[:, 0], len(text))[first_tokens] < words[:, 1]
    return words[has_token], first_tokens[has_token]


def encode_labels(words: np.ndarray, mentions: Iterable[Mention]) -> list[str]:
    """Return the BIO label of each span in `words`. Of overlapping `mentions`, the first wins."""
    labels = [OUTSIDE] * len(words)
    for mention in mentions:
        first = int(np.searchsorted(words[:, 1], mention.start, side="right"))
        end = int(np.searchsorted(words[:, 0], mention.end))
        if set(labels[first:end]) == {OUTSIDE}:
            name = mention.type + ("" if mention.assertion == PRESENT else f"/{mention.assertion}")
            labels[first:end] = [f"B-{name}"] + [f"I-{name}"] * (end - first - 1)
    return labels


def decode_labels(words: np.ndarray, labels: Sequence[str]) -> list[Mention]:
    """Return the mentions in `words`, from BIO, BIOES or BILOU `labels` or bare type names."""
    parts = {label: match.groups() for label in set(labels) if (match := _LABEL.fullmatch(label))}
    mentions: list[Mention] = []
    open_type = None
    for (start, end), label in zip(words.tolist(), labels, strict=True):
        prefix, type_name, assertion = parts[label]
        if label == OUTSIDE:
            open_type = None
            continue
        if type_name == open_type and prefix not in ("B", "S", "U"):
            mentions[-1] = mentions[-1]._replace(end=end)
        else:
            mentions.append(Mention(start, end, type_name, assertion or PRESENT))
        open_type = None if prefix in ("E", "L", "S", "U") else type_name
    return mentions

"""The numbers of an excerpt that can answer a question."""

from collections.abc import Iterator
from itertools import dropwhile
from typing import NamedTuple

from chartfuse.agents.extraction.cues import UNIT_NAMES
from chartfuse.agents.extraction.excerpts import Excerpt, RankedPassage
from chartfuse.agents.extraction.query import tokenize_text

_MINUS_SIGNS = (" -", "(-", ":-", "=-", " −", "(−", ":−", "=−")
_RANGE_WORDS = ("x", "×", "by", "to", "a")


class NumberMention(NamedTuple):
    """The number `value`, with a decimal point, at `token_index` in the passage `ranked`."""

    value: str
    ranked: RankedPassage
    token_index: int

    @property
    def neighbors(self) -> dict[int, str]:
        """The two words on each side of the number, by their distance from it."""
        tokens = self.ranked.passage.tokens
        offsets = (x for x in (-2, -1, 1, 2) if 0 <= self.token_index + x < len(tokens))
        return {offset: tokens[self.token_index + offset].word for offset in offsets}


def find_numbers(excerpt: Excerpt, unit: str | None) -> Iterator[NumberMention]:
    """Yield the numbers in digits of `excerpt` that have no unit other than `unit`.

    Those of the most relevant passage come first.
    """
    expected_unit = next((UNIT_NAMES.get(x.word, x.word) for x in tokenize_text(unit or "")), None)
    for ranked in sorted(excerpt.passages, key=lambda ranked: -ranked.score):
        passage = ranked.passage
        for index in passage.number_indices:
            token = passage.tokens[index]
            # In "4 x 3 mm" the unit follows the last number.
            following = dropwhile(
                lambda other: other.number is not None or other.word in _RANGE_WORDS,
                passage.tokens[index:],
            )
            stated_unit = next((UNIT_NAMES.get(other.word) for other in following), None)
            if token.word[-1].isdigit() and not (unit and stated_unit not in (None, expected_unit)):
                before = ranked.text[: token.start - passage.start]
                follows_number = index and passage.tokens[index - 1].number is not None
                sign = "-" * (before.endswith(_MINUS_SIGNS) and not follows_number)
                yield NumberMention(sign + token.word, ranked, index)

"""Prompts as token IDs, the criteria that end a reply, and the interface of local engines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

_MIN_LOOP_LENGTH = 32


@dataclass(frozen=True)
class ImageEmbedding:
    """The embeddings `tokens` of one image, which replace a prompt's tokens from index `start`."""

    start: int
    tokens: np.ndarray
    is_bidirectional: bool = False
    """Whether its tokens also attend to later tokens of the same image, as in Gemma 3."""


@dataclass(frozen=True)
class Prompt:
    """The token `ids` of a prompt, with its images and the limit `max_tokens` on its reply."""

    ids: Sequence[int]
    max_tokens: int = 0
    images: Sequence[ImageEmbedding] = ()


@dataclass(frozen=True)
class StoppingCriteria:
    """A reply ends at one of `stop_ids`, at its token limit, or optionally when it loops."""

    stop_ids: frozenset[int] = frozenset()
    stop_on_loop: bool = True
    """Whether a repeated sequence ends the reply. Greedy decoding rarely leaves such a loop."""

    def finish_reply(self, tokens: list[int], max_tokens: int) -> list[int] | None:
        """Return the final reply if `tokens` meet a criterion or `max_tokens`, and else None."""
        if tokens[-1] in self.stop_ids:
            return tokens[:-1]
        if self.stop_on_loop and (cycle_end := _find_first_cycle_end(tokens)):
            return tokens[:cycle_end]
        return tokens if len(tokens) >= max_tokens else None


def _find_first_cycle_end(tokens: list[int]) -> int:
    """Return the end of the first cycle of the loop that ends `tokens`, or 0 if there is none."""
    last = tokens[-1]
    for period in range(1, len(tokens) // 2 + 1):
        if tokens[-1 - period] == last:
            span = max(2 * period, _MIN_LOOP_LENGTH)
            if span <= len(tokens) and tokens[-span:-period] == tokens[period - span :]:
                return len(tokens) - span + period
    return 0


class Engine(Protocol):
    """A loaded model that generates token IDs."""

    def generate(
        self, prompts: Sequence[Prompt], criteria: StoppingCriteria
    ) -> Iterator[dict[int, list[int]]]:
        """Yield `{index: greedy reply}` batches for `prompts`, as replies meet `criteria`."""


def get_shared_prefix_length(prompts: Sequence[Prompt]) -> int:
    """Return the length of the common prefix of `prompts`, before any image or last token."""
    max_length = min(
        prompt.images[0].start if prompt.images else len(prompt.ids) - 1 for prompt in prompts
    )
    prefixes = [list(prompt.ids[:max_length]) for prompt in prompts]
    first, last = min(prefixes), max(prefixes)
    return next((index for index in range(max_length) if first[index] != last[index]), max_length)

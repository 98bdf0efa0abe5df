"""Splitting of texts into overlapping token windows, so that a long text is not truncated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chartfuse.runtime.errors import InputError


@dataclass(frozen=True)
class TokenWindow:
    """One window of the tokens of a text."""

    text_index: int
    ids: list[int]
    """The token IDs, including the special tokens at both ends."""
    text_slice: slice
    """The text's tokens whose outputs come from this window. An overlap is split in the middle, so
    that each token is assigned to the window where it has the most context."""
    window_slice: slice
    """The same tokens, as positions in `ids`."""


class WindowTokenizer:
    """Splits the output of `tokenizer` into windows of `size` tokens that share `overlap`."""

    def __init__(self, tokenizer: Any, size: int, overlap: int) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"The model {tokenizer.name_or_path} has no tokenizer.json, which is needed to "
                "find each token's offsets in a note. Choose another model."
            )
        self.tokenizer = tokenizer
        probe = tokenizer("a", return_special_tokens_mask=True)
        content_indices = np.flatnonzero(np.equal(probe["special_tokens_mask"], 0))
        self._prefix_ids = probe["input_ids"][: content_indices[0]]
        self._suffix_ids = probe["input_ids"][content_indices[-1] + 1 :]
        self.content_size = size - len(self._prefix_ids) - len(self._suffix_ids)
        self._overlap = min(overlap, self.content_size // 2)

    def tokenize_texts(self, texts: Sequence[str]) -> tuple[list[list[int]], list[np.ndarray]]:
        """Return the token IDs of each of `texts`, and each token's character offsets."""
        encoded = self.tokenizer(
            list(texts),
            add_special_tokens=False,
            return_offsets_mapping=True,
            return_attention_mask=False,
            return_token_type_ids=False,
            split_special_tokens=True,
            verbose=False,
        )
        offsets = [np.array(spans, np.int64).reshape(-1, 2) for spans in encoded["offset_mapping"]]
        return encoded["input_ids"], offsets

    def add_special_tokens(self, ids: list[int]) -> list[int]:
        """Return `ids` with the model's special tokens at both ends."""
        return [*self._prefix_ids, *ids, *self._suffix_ids]

    def split_windows(self, token_ids: Sequence[list[int]]) -> list[TokenWindow]:
        """Return the windows of all the texts in `token_ids`, in order."""
        return [
            window
            for text_index, ids in enumerate(token_ids)
            for window in self._split_text(text_index, ids)
        ]

    def _split_text(self, text_index: int, ids: list[int]) -> Iterator[TokenWindow]:
        stride, half_overlap = self.content_size - self._overlap, self._overlap // 2
        starts = range(0, max(len(ids) - self._overlap, 1), stride) if ids else range(0)
        for start in starts:
            first = start + half_overlap if start else 0
            end = start + stride + half_overlap if start != starts[-1] else len(ids)
            shift = len(self._prefix_ids) - start
            yield TokenWindow(
                text_index,
                self.add_special_tokens(ids[start : start + self.content_size]),
                slice(first, end),
                slice(first + shift, end + shift),
            )

"""Attention over concatenated sequences, which needs no padding.

A model loaded with `IMPLEMENTATION` passes each layer's queries, keys and values to the `layout`
argument of its forward call. Tensors have the shape (heads, tokens, width).
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from chartfuse.engines.prompt import Prompt

IMPLEMENTATION = "chartfuse_joined"


class AttentionLayout(Protocol):
    """The arrangement of the sequences in one forward pass, which computes their attention."""

    @property
    def positions(self) -> Tensor:
        """The position of each token in its own sequence."""

    def compute_attention(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Return the attention output of `layer` for `query`, `key` and `value`.

        `scale` multiplies the scores. `window` is the length of a sliding window, if any.
        """


def register_attention() -> str:
    """Register this attention with transformers, and return its name."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _forward_attention)
    return IMPLEMENTATION


def _forward_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> tuple[Tensor, None]:
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    output = options["layout"].compute_attention(
        module.layer_idx, query[0], key[0], value[0], scale, options.get("sliding_window")
    )
    return output.transpose(0, 1)[None], None


@dataclass
class PrefixCache:
    """The keys and values, by layer, of the `length` tokens that start every sequence."""

    length: int = 0
    layers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def store_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Store the prefix's `key` and `value` for `layer`."""
        self.layers[layer] = key.contiguous(), value.contiguous()


class KeyValueStore(Protocol):
    """A destination for the keys and values of a forward pass."""

    def store_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Store the new tokens' `key` and `value` for `layer`."""


class PackedSequences:
    """An `AttentionLayout` of whole `prompts`, without the tokens in `prefix`.

    Each token attends to the prefix and to the earlier tokens of its own prompt. Keys and values
    are also written to `kv_store`, if there is one. `shared_lengths` gives, for each prompt, how
    many leading tokens it reuses from the previous prompt; the default is the length of `prefix`.
    """

    def __init__(
        self,
        prompts: Sequence[Prompt],
        prefix: PrefixCache | None = None,
        kv_store: KeyValueStore | None = None,
        shared_lengths: Sequence[int] | None = None,
    ) -> None:
        self.prompts, self._prefix, self._kv_store = prompts, prefix or PrefixCache(), kv_store
        self._shared_lengths = shared_lengths or [self._prefix.length] * len(prompts)
        positions = [
            torch.arange(start, len(prompt.ids))
            for prompt, start in zip(prompts, self._shared_lengths, strict=True)
        ]
        self.lengths, self.positions = [*map(len, positions)], torch.cat(positions)
        self.last_indices = torch.tensor(self.lengths).cumsum(0) - 1

    def compute_attention(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Return the attention output of `layer`. See `AttentionLayout.compute_attention`."""
        if self._kv_store:
            self._kv_store.store_layer(layer, key, value)
        outputs = []
        keys, values = key[:, :0], value[:, :0]
        if self._prefix.length:
            keys, values = self._prefix.layers[layer]
        sequences = zip(
            *(tensor.split(self.lengths, 1) for tensor in (query, key, value)), strict=True
        )
        for index, (queries, new_keys, new_values) in enumerate(sequences):
            if shared_length := self._shared_lengths[index]:
                keys = torch.cat([keys[:, :shared_length], new_keys], 1)
                values = torch.cat([values[:, :shared_length], new_values], 1)
            else:
                keys, values = new_keys, new_values
            outputs.append(
                _compute_causal_attention(queries, keys, values, scale, window, self.prompts[index])
            )
        return torch.cat(outputs, 1)


def _compute_causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, prompt: Prompt
) -> Tensor:
    query_count, key_count = query.shape[1], key.shape[1]
    bidirectional_images = [image for image in prompt.images if image.is_bidirectional]
    mask = None
    if bidirectional_images or (window and key_count > window) or 2 * query_count < key_count:
        positions = torch.arange(key_count, device=query.device)
        distances = positions[:, None][-query_count:] - positions
        mask = distances >= 0
        for image in bidirectional_images:
            is_in_image = (positions >= image.start) & (positions < image.start + len(image.tokens))
            mask |= is_in_image[-query_count:, None] & is_in_image
        if window:
            mask &= distances < window
    elif query_count < key_count:
        # The causal kernel skips half the work, but needs as many queries as keys.
        query = nn.functional.pad(query, (0, 0, key_count - query_count, 0))
    return nn.functional.scaled_dot_product_attention(
        query[None],
        key[None],
        value[None],
        mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=True,
    )[0, :, -query_count:]

"""The keys and values of the replies in progress, and attention for their next tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from chartfuse.engines.pytorch.attention import PrefixCache
from chartfuse.engines.pytorch.decoder import PackedDecoder


class KVCache:
    """A cache for `decoder` with `slot_count` slots of `capacity` tokens, one for each reply.

    The active slots come first. All of them share one copy of `prefix`.
    """

    def __init__(
        self, decoder: PackedDecoder, slot_count: int, capacity: int, prefix: PrefixCache
    ) -> None:
        self._slot_count = slot_count
        self._decoder, self._capacity, self._prefix = decoder, capacity, prefix
        self._layers: dict[int, Tensor] = {}
        self._lengths: list[int] = []
        self._first_new_slot = 0

    def allocate_slots(self, lengths: Sequence[int]) -> None:
        """Allocate a slot for each prompt of `lengths`, to be filled by `store_layer`."""
        self._first_new_slot = len(self._lengths)
        self._lengths += lengths

    def store_layer(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Store the new prompts' `key` and `value` for `layer`."""
        head_count, _, width = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_zeros(
                2, self._slot_count, head_count, self._capacity, width
            )
        for storage, packed in zip(self._layers[layer], (key, value), strict=True):
            for slot, sequence in enumerate(packed.split(self._lengths[self._first_new_slot :], 1)):
                storage[self._first_new_slot + slot, :, : sequence.shape[1]] = sequence

    def release_slot(self, slot: int) -> None:
        """Free `slot` by moving the last active slot into it."""
        length, last_slot = self._lengths.pop(), len(self._lengths)
        if slot != last_slot:
            self._lengths[slot] = length
            for storage in self._layers.values():
                storage[:, slot, :, :length] = storage[:, last_slot, :, :length]

    def decode_step(self, tokens: Sequence[int]) -> Tensor:
        """Append one of `tokens` to each active slot, and return their final hidden states."""
        device = self._decoder.device
        self._ends = self._decoder.create_tensor(self._lengths)
        self._active_slots = torch.arange(len(self._lengths), device=device)
        self._lengths = [length + 1 for length in self._lengths]
        self.positions = self._ends + self._prefix.length
        key_positions = torch.arange(self._prefix.length + max(self._lengths), device=device)
        self._distances = (self.positions[:, None] - key_positions)[:, None, None]
        self._masks: dict[int | None, Tensor] = {}
        return self._decoder(self._decoder.embed_ids(tokens), self)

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
        (head_count, active_count, width), prefix_length = key.shape, self._prefix.length
        keys, values = self._layers[layer][
            :, :active_count, :, : self._distances.shape[-1] - prefix_length
        ]
        keys[self._active_slots, :, self._ends] = key.transpose(0, 1)
        values[self._active_slots, :, self._ends] = value.transpose(0, 1)
        # Query heads that share a key head become rows of one product: slots, key heads, group.
        query = (query * scale).transpose(0, 1).reshape(active_count, head_count, -1, width)
        scores = query @ keys.mT
        if prefix_length:
            shared_keys, shared_values = self._prefix.layers[layer]
            scores = torch.cat([torch.einsum("shgw,htw->shgt", query, shared_keys), scores], -1)
        weights = (scores + self._get_mask(window)).softmax(-1).to(query.dtype)
        output = weights[..., prefix_length:] @ values
        if prefix_length:
            output += torch.einsum("shgt,htw->shgw", weights[..., :prefix_length], shared_values)
        return output.reshape(active_count, -1, width).transpose(0, 1)

    def _get_mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            is_masked = (self._distances < 0) | (
                self._distances >= (window or self._distances.shape[-1])
            )
            self._masks[window] = torch.where(is_masked, -torch.inf, 0.0)
        return self._masks[window]

"""Generation in PyTorch on any device, with continuous batching and a shared prefix cache."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from chartfuse.engines.prompt import Engine, Prompt, StoppingCriteria
from chartfuse.engines.pytorch.attention import PackedSequences, PrefixCache
from chartfuse.engines.pytorch.decoder import Decoder, PackedDecoder, get_head_width
from chartfuse.engines.pytorch.inference_layers import optimize_for_inference
from chartfuse.engines.pytorch.kv_cache import KVCache
from chartfuse.engines.pytorch.sequential_engine import SequentialEngine

_MAX_SLOTS = {"cuda": 256}
_DEFAULT_MAX_SLOTS = 64
_MIN_CACHE_BYTES = 2**30


@dataclass
class _ActiveReply:
    prompt_index: int
    tokens: list[int] = field(default_factory=list)


class TransformersEngine:
    """An `Engine` that optimizes `decoder` in place, so that it can no longer be trained."""

    def __init__(self, decoder: PackedDecoder) -> None:
        self.decoder = decoder
        self._weight_bytes = sum(weight.nbytes for weight in decoder.parameters())
        self._max_slots = _MAX_SLOTS.get(decoder.device.type, _DEFAULT_MAX_SLOTS)
        optimize_for_inference(decoder)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Prompt], criteria: StoppingCriteria
    ) -> Iterator[dict[int, list[int]]]:
        """Yield `{index: greedy reply}` batches for `prompts`, as replies meet `criteria`."""
        prefix = self.decoder.compute_prefix(prompts)
        sizes = [len(prompt.ids) + prompt.max_tokens - prefix.length for prompt in prompts]
        pending = sorted(range(len(prompts)), key=lambda index: -sizes[index])
        while pending:
            # Every slot is as long as the longest chat, so chats are grouped by length.
            capacity = sizes[pending[0]]
            queue = deque(
                index for index in pending if 2 * sizes[index] > capacity or capacity < 512
            )
            slot_count = min(self._compute_slot_count(prefix.length + capacity), len(queue))
            finished_indices: set[int] = set()
            try:
                for finished in self._generate_group(
                    prompts, queue, slot_count, capacity, prefix, criteria
                ):
                    finished_indices.update(finished)
                    yield finished
            except torch.OutOfMemoryError:
                if slot_count == 1:
                    raise
                self._max_slots = slot_count // 2
            pending = [index for index in pending if index not in finished_indices]

    def _generate_group(
        self,
        prompts: Sequence[Prompt],
        queue: deque[int],
        slot_count: int,
        capacity: int,
        prefix: PrefixCache,
        criteria: StoppingCriteria,
    ) -> Iterator[dict[int, list[int]]]:
        kv_cache = KVCache(self.decoder, slot_count, capacity, prefix)
        replies: list[_ActiveReply] = []
        while queue or replies:
            free_count = slot_count - len(replies)
            # Waiting for several free slots lets their prompts share a pass.
            if queue and 8 * free_count >= slot_count:
                updated = [
                    _ActiveReply(queue.popleft()) for _ in range(min(free_count, len(queue)))
                ]
                replies += updated
                states = self._prefill_slots(
                    [prompts[reply.prompt_index] for reply in updated], kv_cache, prefix
                )
            else:
                updated = replies
                states = kv_cache.decode_step([reply.tokens[-1] for reply in replies])
            for reply, token in zip(
                updated, self.decoder.head(states).argmax(-1).tolist(), strict=True
            ):
                reply.tokens.append(token)
            finished = {}
            for slot in reversed(range(len(replies) - len(updated), len(replies))):
                reply = replies[slot]
                final_tokens = criteria.finish_reply(
                    reply.tokens, prompts[reply.prompt_index].max_tokens
                )
                if final_tokens is not None:
                    finished[reply.prompt_index] = final_tokens
                    replies[slot] = replies[-1]
                    replies.pop()
                    kv_cache.release_slot(slot)
            if finished:
                yield finished

    def _prefill_slots(
        self, prompts: list[Prompt], kv_cache: KVCache, prefix: PrefixCache
    ) -> Tensor:
        """Run `prompts` into free slots, and return the hidden state of each one's last token."""
        states = []
        for batch in self.decoder.split_batches(
            [len(prompt.ids) - prefix.length for prompt in prompts]
        ):
            layout = PackedSequences(prompts[batch], prefix, kv_store=kv_cache)
            kv_cache.allocate_slots(layout.lengths)
            embedded = self.decoder.embed_prompts(prompts[batch], prefix.length)
            states.append(self.decoder(embedded, layout)[layout.last_indices])
        return torch.cat(states)

    def _compute_slot_count(self, capacity: int) -> int:
        config, device = self.decoder.body.config, self.decoder.device
        head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = get_head_width(config)
        bytes_per_token = (
            2 * config.num_hidden_layers * head_count * width * self.decoder.dtype.itemsize
        )
        available_bytes = max(_MIN_CACHE_BYTES, self._weight_bytes // 2)
        if device.type == "cuda":
            torch.cuda.empty_cache()
            available_bytes = torch.cuda.mem_get_info(device)[0] * 3 // 4
        return max(1, min(self._max_slots, available_bytes // (bytes_per_token * capacity)))


def create_engine(decoder: Decoder) -> Engine:
    """Return the fastest engine that can run `decoder`."""
    if isinstance(decoder, PackedDecoder):
        return TransformersEngine(decoder)
    return SequentialEngine(decoder)

"""Generation by the continuous batching of transformers, with its paged cache and CUDA graphs."""

import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from chartfuse.engines.prompt import Prompt, StoppingCriteria

_POLL_SECONDS = 1


class PagedEngine:
    """An `Engine` for text prompts. `options` are fields of `ContinuousBatchingConfig`.

    The cache exists only during `generate`, so other models can use the memory between calls.
    """

    def __init__(self, model: Any, **options: Any) -> None:
        self._model, self._options = model.eval(), options
        if model.dtype == torch.bfloat16 and importlib.util.find_spec("flash_attn"):
            model.set_attn_implementation("flash_attention_2")

    def generate(
        self, prompts: Sequence[Prompt], criteria: StoppingCriteria
    ) -> Iterator[dict[int, list[int]]]:
        """Yield `{index: greedy reply}` for each of `prompts`, ended by `criteria`."""
        greedy = transformers.GenerationConfig(
            do_sample=False, eos_token_id=sorted(criteria.stop_ids) or -1
        )
        # The automatic switch would download a kernel from the model hub.
        config = transformers.ContinuousBatchingConfig(auto_switch_to_flash=False, **self._options)
        manager = self._model.init_continuous_batching(greedy, config)
        manager.start()
        try:
            for index, prompt in enumerate(prompts):
                manager.add_request(list(prompt.ids), str(index), prompt.max_tokens)
            for _ in prompts:
                result = _wait_for_result(manager)
                index, tokens = int(result.request_id), result.generated_tokens
                yield {index: _end_reply(tokens, prompts[index].max_tokens, criteria)}
        finally:
            manager.stop(hard_stop=True)
            manager.destroy()


def _wait_for_result(manager: Any) -> Any:
    """Return the next finished request. `generate_batch` would only log a failure."""
    while (result := manager.get_result(timeout=_POLL_SECONDS)) is None:
        if not manager.is_running():
            raise RuntimeError("The generation thread of transformers stopped before a reply.")
    if result.error:
        raise RuntimeError(f"Generation failed: {result.error}")
    return result


def _end_reply(tokens: list[int], max_tokens: int, criteria: StoppingCriteria) -> list[int]:
    """Return the reply that `criteria` give when `tokens` arrive one at a time."""
    replies = (criteria.finish_reply(tokens[: end + 1], max_tokens) for end in range(len(tokens)))
    return next((reply for reply in replies if reply is not None), tokens)

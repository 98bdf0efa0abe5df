"""Generation by transformers' own `generate`, for the architectures that cannot be packed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, StoppingCriteriaList

from chartfuse.engines.prompt import Prompt, StoppingCriteria
from chartfuse.engines.pytorch.decoder import Decoder


class SequentialEngine:
    """An `Engine` that runs `decoder` on one prompt at a time, each with a new cache."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        # The model's own configuration can enable sampling and penalties.
        decoder.model.generation_config = GenerationConfig(do_sample=False)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Prompt], criteria: StoppingCriteria
    ) -> Iterator[dict[int, list[int]]]:
        """Yield `{index: greedy reply}` for each of `prompts`, ended by `criteria`."""
        for index, prompt in enumerate(prompts):
            yield {index: self._generate_reply(prompt, criteria)}

    def _generate_reply(self, prompt: Prompt, criteria: StoppingCriteria) -> list[int]:
        inputs = self.decoder.build_inputs(prompt)
        # The output starts with the prompt only if that was given as IDs.
        start = len(prompt.ids) if "input_ids" in inputs else 0

        def finish_reply(ids: Tensor) -> list[int] | None:
            return criteria.finish_reply(ids[0, start:].tolist(), prompt.max_tokens)

        def is_finished(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return self.decoder.create_tensor([finish_reply(ids) is not None])

        ids = self.decoder.model.generate(
            **inputs,
            max_new_tokens=prompt.max_tokens,
            stopping_criteria=StoppingCriteriaList([is_finished]),
        )
        return finish_reply(ids) or []

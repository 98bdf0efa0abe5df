"""Generation on a CPU with OpenVINO GenAI: 8-bit weights, continuous batching, a prefix cache."""

import itertools
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.engines.prompt import Prompt, StoppingCriteria, get_shared_prefix_length

CACHE_BLOCK = 32
"""The number of tokens in a block of OpenVINO's cache, on a CPU."""
_MAX_RUNNING_REQUESTS = 64
_MAX_CACHED_TOKENS, _MAX_CACHED_BYTES = 32768, 3 * 2**30
_TOKENS_PER_STEP = 1024
_FLOAT32_ARITHMETIC = {
    "KV_CACHE_PRECISION": "f32",
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
}
"""By default OpenVINO rounds activations and its cache to 8 bits. A reply then depends on the other
chats of its batch, and on what was cached before."""


def import_openvino() -> tuple[Any, Any]:
    """Return the modules `openvino` and `openvino_genai`, imported with telemetry disabled."""
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino
    import openvino_genai

    return openvino, openvino_genai


def start_pipeline(weights_path: Path, properties: Mapping[str, Any] = _FLOAT32_ARITHMETIC) -> Any:
    """Return a continuous batching pipeline with `properties` for the GGUF file `weights_path`."""
    _, genai = import_openvino()
    config = genai.SchedulerConfig()
    config.enable_prefix_caching = True
    config.max_num_batched_tokens = _TOKENS_PER_STEP
    # The inputs and outputs are token IDs, so the pipeline's tokenizer stays empty.
    with tempfile.TemporaryDirectory() as empty_directory:
        return genai.ContinuousBatchingPipeline(
            weights_path, genai.Tokenizer(empty_directory), config, "CPU", **properties
        )


class OpenVinoEngine:
    """An `Engine` for the GGUF file at `weights_path`.

    The keys and values of one token take `token_bytes`, which limits how many chats run at once.
    """

    def __init__(self, weights_path: Path, token_bytes: int = 1) -> None:
        self._token_budget = min(_MAX_CACHED_TOKENS, _MAX_CACHED_BYTES // token_bytes)
        self._openvino, self._genai = import_openvino()
        self._weights_path = weights_path
        self._pipeline = start_pipeline(weights_path)
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Sequence[Prompt], criteria: StoppingCriteria
    ) -> Iterator[dict[int, list[int]]]:
        """Yield `{index: greedy reply}` batches for `prompts`, as replies meet `criteria`."""
        prefix_length = get_shared_prefix_length(prompts)
        sizes = [len(prompt.ids) + prompt.max_tokens - prefix_length for prompt in prompts]
        pending = deque(sorted(range(len(prompts)), key=lambda index: -prompts[index].max_tokens))
        running: dict[int, tuple[Any, list[int]]] = {}
        try:
            self._cache_prefix(prompts[0].ids[:prefix_length])
            while pending or running:
                while pending and _can_admit(
                    [sizes[index] for index in running], sizes[pending[0]], self._token_budget
                ):
                    index = pending.popleft()
                    running[index] = self._add_request(prompts[index]), []
                self._pipeline.step()
                finished = {}
                for index, (handle, tokens) in list(running.items()):
                    if (
                        final_tokens := self._read_tokens(handle, tokens, prompts[index], criteria)
                    ) is not None:
                        finished[index] = final_tokens
                        running.pop(index)[0].stop()
                if finished:
                    yield finished
        finally:
            for handle, _ in running.values():
                handle.stop()
            # A stopped request releases its memory at the next step.
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
            if running:
                # An interrupted prompt can leave an incomplete block cached as complete.
                self._pipeline = start_pipeline(self._weights_path)

    def _cache_prefix(self, ids: Sequence[int]) -> None:
        """Cache the prefix `ids` first, since a request reuses only what was cached before it.

        Only full blocks are cached. OpenVINO gives a partial block to every prompt that matches it,
        and all of them write their next tokens there, which would leak one chart into the others.
        """
        block_ids = ids[: len(ids) - len(ids) % CACHE_BLOCK]
        if not block_ids:
            return
        handle = self._add_request(Prompt(block_ids, max_tokens=1))
        while handle.get_status() == self._genai.GenerationStatus.RUNNING:
            self._pipeline.step()

    def _add_request(self, prompt: Prompt) -> Any:
        # `StoppingCriteria` ends the reply, but OpenVINO still requires an `eos_token_id`.
        greedy = self._genai.GenerationConfig(
            max_new_tokens=prompt.max_tokens, ignore_eos=True, eos_token_id=0
        )
        ids = self._openvino.Tensor(np.array([prompt.ids], dtype=np.int64))
        return self._pipeline.add_request(next(self._request_ids), ids, greedy)

    def _read_tokens(
        self, handle: Any, tokens: list[int], prompt: Prompt, criteria: StoppingCriteria
    ) -> list[int] | None:
        while handle.can_read():
            for output in handle.read().values():
                for token in output.generated_ids:
                    tokens.append(token)
                    if (
                        final_tokens := criteria.finish_reply(tokens, prompt.max_tokens)
                    ) is not None:
                        return final_tokens
        if handle.get_status() != self._genai.GenerationStatus.RUNNING:
            raise MemoryError("OpenVINO dropped a chat for lack of memory. Lower agents.context.")
        return None


def _can_admit(running_sizes: list[int], size: int, token_budget: int) -> bool:
    return not running_sizes or (
        len(running_sizes) < _MAX_RUNNING_REQUESTS and sum(running_sizes) + size <= token_budget
    )

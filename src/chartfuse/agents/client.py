"""The client of a language model. It sends only the requests that are not in the cache."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from chartfuse.engines import registry
from chartfuse.engines.backend import Backend, ChoiceRequest, GenerationRequest, GenerationResult
from chartfuse.engines.chat_format import Chat, ChatFormat
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.openai.fingerprint import is_same_model
from chartfuse.engines.pytorch.backend import TransformersBackend
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key


class LanguageModelClient:
    """Runs the model `files`, by default `models.llm`, through the cache of `run_context`.

    In each method, `stage` names the work in progress bars and timings.
    """

    def __init__(self, run_context: RunContext, files: ModelFiles | None = None) -> None:
        self.run_context = run_context
        self.files = files or registry.find_chat_model(run_context.model_pool, "llm")

    @cached_property
    def _backend(self) -> Backend:
        return registry.create_backend(self.files, self.run_context.model_pool)

    @cached_property
    def _revision(self) -> str:
        """Identifies the weights in cache keys.

        A served model's fingerprint is inexact, so the key has the first equivalent one that the
        cache recorded under the model's name.
        """
        revision, fingerprint = self.files.revision, self.files.fingerprint
        if not fingerprint:
            return revision
        recorded = (
            self.run_context.cache.get_or_compute(
                "load",
                [compute_cache_key("fingerprint", revision, index)],
                lambda _: [{0: fingerprint}],
            )[0]
            for index in count()
        )
        return revision + next(known for known in recorded if is_same_model(known, fingerprint))

    @cached_property
    def chat_format(self) -> ChatFormat:
        """The tokenizer and chat template. The model's files must be local."""
        return TransformersBackend(self.files, self.run_context.model_pool).chat_format

    def describe_engine(self, *, scoring: bool = False) -> dict[str, str]:
        """Return the engine and precision of `generate`, or if `scoring`, of `score_options`."""
        if scoring:
            return {"engine": self._backend.get_scoring_engine()}
        return self._backend.describe_generation()

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each of `texts`, or an upper estimate if a server has none."""
        return self._backend.count_tokens(texts)

    def count_free_tokens(self, chat: Chat, max_tokens: int) -> int:
        """Return how many tokens of the context remain after `chat` and a `max_tokens` reply."""
        context = min(self.run_context.agents.context, self._backend.context_length or 2**31)
        return context - self._backend.count_chat_tokens(chat) - max_tokens

    def generate(
        self, stage: str, chats: Sequence[Chat], max_tokens: int | Sequence[int]
    ) -> list[GenerationResult]:
        """Return greedy replies to `chats`. `max_tokens` is one limit for all, or one for each."""
        limits = [max_tokens] * len(chats) if isinstance(max_tokens, int) else max_tokens
        pairs, backend = list(zip(chats, limits, strict=True)), self._backend
        requests, key_parts = (
            [GenerationRequest(*pair) for pair in pairs],
            self._build_key_parts(pairs),
        )
        replies = self.run_context.map_cached(
            stage, key_parts, backend.generate, requests, local=not backend.is_local
        )
        return [GenerationResult(*reply) for reply in replies]

    def score_options(
        self, stage: str, chats: Sequence[Chat], options: Sequence[str]
    ) -> np.ndarray:
        """Return, `chats` by `options`, the normalized probability of a reply's first token."""
        backend = self._backend
        key = compute_cache_key("choose", self._revision, *backend.describe_scoring(options))
        score = partial(backend.score_options, options=options)
        probabilities = self.run_context.map_cached(
            stage, [(key, chat) for chat in chats], score, chats, local=not backend.is_local
        )
        return np.reshape(probabilities, (len(chats), len(options)))

    def score_choices(self, stage: str, requests: Sequence[ChoiceRequest]) -> list[np.ndarray]:
        """Return, for each of `requests`, the normalized probability of each of its options."""
        if not requests:
            return []
        backend = self._backend
        key = compute_cache_key("choices", self._revision, *backend.describe_scoring([]))
        key_parts = [(key, request) for request in requests]
        return self.run_context.map_cached(
            stage, key_parts, backend.score_choices, requests, local=not backend.is_local
        )

    def _build_key_parts(self, requests: Sequence[Any]) -> list[tuple[str, Any]]:
        """Prefix the model's key to `requests`, which have all else that determines a reply."""
        if not requests:  # Describing the engine can import it or contact its server.
            return []
        model_key = compute_cache_key("generate", self._revision, self.describe_engine())
        return [(model_key, request) for request in requests]

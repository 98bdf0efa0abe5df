"""Parsing and validation of a server's chat completion."""

import math
import re
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, Field

from chartfuse.engines.backend import GenerationResult
from chartfuse.engines.openai.endpoint import CONTEXT_HINT, RESUME_HINT
from chartfuse.engines.reasoning import ReasoningError, strip_reasoning
from chartfuse.runtime.errors import ChartError, InputError

_DEGENERATE = re.compile(r"(?:<[^\s<>]+>|\[[A-Z]+\]|\W)*+")
"""Only punctuation and special tokens, which is what a server emits when its logits are NaN."""


class _ResponseMessage(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _TokenLogprob(BaseModel):
    token: str
    logprob: float | None


class _PositionLogprobs(BaseModel):
    top_logprobs: list[_TokenLogprob] = []


class _Logprobs(BaseModel):
    content: list[_PositionLogprobs] | None = None


class _CompletionChoice(BaseModel):
    message: _ResponseMessage
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Usage(BaseModel):
    prompt_tokens: int = Field(gt=0)
    completion_tokens: int


class Completion(BaseModel):
    """The fields of a chat completion response that Chartfuse reads."""

    choices: list[_CompletionChoice] = Field(min_length=1)
    usage: _Usage

    def parse_reply(self, max_tokens: int) -> GenerationResult:
        """Return the reply. Raise if it is empty, degenerate, or truncated before `max_tokens`."""
        choice, token_count = self.choices[0], self.usage.completion_tokens
        if choice.finish_reason == "content_filter":
            raise ChartError("The server's content filter stopped the reply.")
        if choice.finish_reason not in ("stop", "length"):
            raise InputError(f"The server aborted a reply. See its log. {RESUME_HINT}")
        if choice.finish_reason == "length" and token_count < max_tokens:
            raise InputError(
                f"The server truncated a reply after {token_count} of {max_tokens} tokens. "
                f"{CONTEXT_HINT}"
            )
        text = self._get_answer()
        if not text and self._has_reasoning():
            raise ReasoningError
        if not text:
            raise ChartError("The server's reply is empty.")
        if _DEGENERATE.fullmatch(text):
            raise ChartError("The server's reply has only punctuation or special tokens.")
        return GenerationResult(text, self.usage.prompt_tokens, token_count)

    def parse_probabilities(self, options: Sequence[str]) -> np.ndarray:
        """Return the probability of each of `options` as the first token, normalized to sum to 1.

        An option that is not among the top tokens gets half the lowest probability among them.
        """
        if self._has_reasoning():
            raise ReasoningError("The model reasons before it chooses a class.")
        if not (candidates := self._get_candidates()):
            raise InputError(
                "The server gives no token probabilities (logprobs). Upgrade it, or set the "
                'method\'s answer = "free".'
            )
        token_probabilities = np.exp([logprob for _, logprob in candidates])
        probabilities = (
            np.equal.outer(options, [token.strip() for token, _ in candidates])
            @ token_probabilities
        )
        if not probabilities.any():
            raise ChartError("No class is among the model's most probable tokens.")
        probabilities = np.where(probabilities > 0, probabilities, token_probabilities.min() / 2)
        return np.asarray(probabilities / probabilities.sum())

    def parse_first_token(self) -> dict[str, float]:
        """Return the log probability of each likely first token, or else the reply's as 0."""
        return dict(self._get_candidates()) or {self.choices[0].message.content or "": 0.0}

    def _get_candidates(self) -> list[tuple[str, float]]:
        logprobs = self.choices[0].logprobs
        top_logprobs = logprobs.content[0].top_logprobs if logprobs and logprobs.content else []
        return [
            (top.token, top.logprob)
            for top in top_logprobs
            if top.logprob is not None and math.isfinite(top.logprob)
        ]

    def _get_answer(self) -> str:
        return strip_reasoning(self.choices[0].message.content or "")

    def _has_reasoning(self) -> bool:
        message = self.choices[0].message
        is_inline = self._get_answer() != (message.content or "").strip()
        return bool(message.reasoning or message.reasoning_content or is_inline)

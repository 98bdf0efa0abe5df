"""One model on one server: its name there, and checks that the server reads its whole input."""

import base64
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from PIL import Image
from pydantic import ValidationError

from chartfuse.engines.backend import GenerationRequest
from chartfuse.engines.chat_format import TEMPLATE_OPTIONS, Chat
from chartfuse.engines.openai import fingerprint, tokens
from chartfuse.engines.openai.completion import Completion
from chartfuse.engines.openai.concurrency import ConcurrencyLimiter
from chartfuse.engines.openai.endpoint import (
    CONTEXT_HINT,
    ContextLengthError,
    Endpoint,
    ServerError,
)
from chartfuse.engines.openai.token_counter import TokenCounter
from chartfuse.engines.settings import ModelSettings
from chartfuse.runtime.errors import InputError, suggest_name

MAX_IMAGE_SIDE = 1024
_MIN_CONTEXT_LENGTH = 512
_TEMPLATE_ALLOWANCE = 48
_NO_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
"""vLLM takes any penalty that a request omits from the model's generation_config.json."""


class ServedModel:
    """The model `name` on the server at `url`, connected to as `settings` specify."""

    def __init__(self, url: str, name: str, settings: ModelSettings) -> None:
        self._endpoint, self._extra_fields = Endpoint(url, settings), settings.request
        self._limiter = ConcurrencyLimiter(settings.concurrency)
        card = self._find_model_card(name)
        self.model = str(card["id"])
        self.token_counter = TokenCounter(self._endpoint, self.model, settings)
        length = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
        self.context_length: int | None = length if settings.server_tokenizer else None
        """The limit on a chat and its reply, which vLLM, SGLang and llama.cpp report."""
        self._probe_completions = [*map(self._send_probe, fingerprint.PROBES)]
        self.fingerprint = fingerprint.encode_fingerprint(
            completion.parse_first_token() for completion in self._probe_completions
        )
        self._verified_length: float = _MIN_CONTEXT_LENGTH
        """The token count, including the reply, up to which chats are known not to be truncated."""
        self._is_vision_verified = False

    def count_chat_tokens(self, chat: Chat) -> int:
        """Return an upper estimate for `chat`, which is close if the server has a tokenizer."""
        counts = self.token_counter.count_tokens([message["content"] for message in chat])
        return self._template_length + sum(counts) + tokens.TOKENS_PER_MESSAGE * len(chat)

    @cached_property
    def _template_length(self) -> int:
        """The tokens that the template adds to a chat, including any default system message."""
        if not self.token_counter.is_exact:
            return tokens.TOKENS_PER_CHAT
        (text_length,) = self.token_counter.count_tokens(fingerprint.PROBES[:1])
        return self._probe_completions[0].usage.prompt_tokens - text_length

    def request_completion(self, request: GenerationRequest, **options: Any) -> Completion:
        """Return the server's greedy completion of `request`, with the extra fields `options`."""
        messages = [
            {**message, "content": tokens.escape_control_tokens(message["content"])}
            for message in request.chat
        ]
        min_tokens = sum(tokens.estimate_min_tokens(message["content"]) for message in messages)
        if request.image:
            image_part = {
                "type": "image_url",
                "image_url": {"url": _encode_data_url(request.image())},
            }
            messages[-1]["content"] = [
                image_part,
                {"type": "text", "text": messages[-1]["content"]},
            ]
        body = {
            "chat_template_kwargs": TEMPLATE_OPTIONS,
            **_NO_PENALTIES,
            **self._extra_fields,
            **options,
        }
        body |= {"model": self.model, "messages": messages, "max_tokens": request.max_tokens}
        body |= {"temperature": 0, "stream": False}
        response = self._limiter.run(lambda: self._endpoint.post("chat/completions", body))
        try:
            completion = Completion.model_validate(response)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"])) or "content"
            raise ServerError(
                self._endpoint.url, f"sent a chat completion without a valid {field}."
            ) from None
        if (prompt_tokens := completion.usage.prompt_tokens) < min_tokens:
            raise ServerError(
                self._endpoint.url,
                f"truncated a chat of {min_tokens} tokens or more to {prompt_tokens}. "
                f"{CONTEXT_HINT}",
            )
        return completion

    def check_requests(self, requests: Sequence[GenerationRequest]) -> None:
        """Check that the server ignores no image and truncates no chat of `requests`."""
        if any(request.image for request in requests) and not self._is_vision_verified:
            self._check_vision()
        lengths = [
            self.count_chat_tokens(request.chat) + request.max_tokens
            for request in requests
            if tokens.estimate_max_chat_tokens(request.chat) + request.max_tokens
            > self._verified_length
        ]
        self.check_context_length(max(lengths, default=0) - _TEMPLATE_ALLOWANCE)

    def check_context_length(self, size: int) -> None:
        """Raise `ServerError` if the server silently truncates a chat of `size` tokens.

        Ollama does that, and SGLang can be configured to. The server's token count reveals it only
        if the true count is known, so the probe is a text with one token per word.
        """
        if size <= self._verified_length:
            return
        try:
            self.request_completion(
                GenerationRequest([{"role": "user", "content": " the" * size}], 1)
            )
        except ContextLengthError:
            self._verified_length = float("inf")  # A server that rejects does not truncate.
        self._verified_length = max(self._verified_length, size + _TEMPLATE_ALLOWANCE)

    def _check_vision(self) -> None:
        probe = GenerationRequest([{"role": "user", "content": "Describe it."}], 1)
        hint = "Serve a vision model, if necessary at a separate address: models.vision_endpoint."
        text_tokens = self.request_completion(probe).usage.prompt_tokens
        try:
            completion = self.request_completion(
                replace(probe, image=lambda: Image.new("RGB", (64, 64)))
            )
        except ServerError as error:
            if error.status not in (400, 422, 500) or isinstance(error, ContextLengthError):
                raise
            raise ServerError(self._endpoint.url, f"refuses images. {hint}") from None
        if completion.usage.prompt_tokens <= text_tokens:
            raise ServerError(self._endpoint.url, f"ignores images. {hint}")
        self._is_vision_verified = True

    def _find_model_card(self, name: str) -> dict[str, Any]:
        """Return the entry for `name` in the server's list, since llama.cpp accepts any name."""
        try:
            cards = {str(card["id"]): card for card in self._endpoint.get("models")["data"]}
        except (KeyError, TypeError):
            return {"id": name}
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise
            return {"id": name}
        for served_name, card in cards.items():
            if served_name == f"{name}:latest" or name in (served_name, *card.get("aliases", ())):
                return dict(card)
        raise InputError(
            f"The server {self._endpoint.url} has no model {name!r}. Name one of its own "
            f"under [models]. {suggest_name(name, list(cards))}"
        )

    def _send_probe(self, text: str) -> Completion:
        request = GenerationRequest([{"role": "user", "content": text}], 1)
        try:
            return self.request_completion(
                request, logprobs=True, top_logprobs=fingerprint.TOKEN_COUNT
            )
        except ServerError as error:
            if error.status not in (400, 422, 501):
                raise
            return self.request_completion(request)


def _encode_data_url(image: Image.Image) -> str:
    """Encode only the pixels of `image`, so that no DICOM header or file name is sent."""
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"

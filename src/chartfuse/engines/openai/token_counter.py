"""Token counts from a server's `/tokenize`, or upper estimates if it has no such route."""

from collections.abc import Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool

from chartfuse.engines.openai import tokens
from chartfuse.engines.openai.endpoint import Endpoint, ServerError
from chartfuse.engines.settings import ModelSettings

_TEXT_FIELDS = ("prompt", "content")
"""The request's field for the text: in vLLM and SGLang, and in llama.cpp."""


class TokenCounter:
    """Counts tokens for `model` at `endpoint`, as `settings` specify."""

    def __init__(self, endpoint: Endpoint, model: str, settings: ModelSettings) -> None:
        self._endpoint, self._model, self._settings = endpoint, model, settings

    @property
    def is_exact(self) -> bool:
        """Whether the counts come from the server's tokenizer."""
        return self._text_field is not None

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each of `texts`, as it would be sent in a chat."""
        escaped, field = [*map(tokens.escape_control_tokens, texts)], self._text_field
        if field is None:
            return [*map(tokens.estimate_max_tokens, escaped)]
        with ThreadPool(max(1, min(self._settings.concurrency, len(texts)))) as pool:
            return pool.map(lambda text: self._request_count(field, text), escaped)

    @cached_property
    def _text_field(self) -> str | None:
        """The field that the server tokenizes, found with a text that is not from a chart."""
        for field in _TEXT_FIELDS if self._settings.server_tokenizer else ():
            try:
                if self._request_count(field, "Fever."):
                    return field
            except ServerError as error:
                # Estimating because of an outage would change how charts are condensed.
                if error.is_transient:
                    raise
        return None

    def _request_count(self, field: str, text: str) -> int:
        body = {"model": self._model, field: text, "add_special_tokens": False}
        match self._endpoint.post("../tokenize", body):
            case {"tokens": list(ids)}:
                return len(ids)
        raise ServerError(
            self._endpoint.url, "sent no tokens. Set models.server_tokenizer = false.", 200
        )

"""The back end for an OpenAI-compatible server, with a bounded number of concurrent requests."""

import json
import multiprocessing
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import IMapIterator, ThreadPool
from pathlib import Path
from typing import Any

import numpy as np

from chartfuse.engines.backend import Backend, GenerationRequest, GenerationResult
from chartfuse.engines.chat_format import Chat
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.model_pool import ModelPool
from chartfuse.engines.openai.completion import Completion
from chartfuse.engines.openai.endpoint import ContextLengthError, ServerError
from chartfuse.engines.openai.served_model import MAX_IMAGE_SIDE, ServedModel
from chartfuse.engines.settings import Role
from chartfuse.runtime.errors import ChartError, InputError
from chartfuse.runtime.progress import log

_CONTENT_ERROR_STATUSES = (400, 413, 422)
"""The statuses that one chart's content can cause. That chart is then reported and excluded."""
_POLL_SECONDS = 0.2
_MAX_LOGPROBS = 20
"""The default maximum of vLLM, and the fixed maximum of Ollama."""


@dataclass(frozen=True)
class ServedModelFiles(ModelFiles):
    """A model on a server, without local files. Its revision is the server's name for it."""

    requested_name: str = ""
    role: Role = "llm"


class OpenAiBackend(Backend):
    """Sends chats to the server at `models.endpoint`."""

    files: ServedModelFiles
    is_local = False

    @classmethod
    def find_model(cls, name: str, role: Role, model_pool: ModelPool) -> ModelFiles:
        """Return the served model for `name` and `role`, asking the server through `model_pool`."""
        # A saved model pins the name to a revision where its predictor has the same name.
        requested_name = name.partition("@")[0]
        server = _get_served_model(requested_name, role, model_pool)
        return ServedModelFiles(
            f"{server.model} (served)",
            Path(),
            f"served:{server.model}",
            fingerprint=server.fingerprint,
            requested_name=requested_name,
            role=role,
        )

    @classmethod
    def accepts_images(cls, files: ModelFiles) -> bool:
        """Return whether `files` is a served model."""
        return isinstance(files, ServedModelFiles)

    def describe_generation(self) -> dict[str, str]:
        """Return the engine's name, the image encoding, and the study's extra request fields."""
        details = {"engine": "openai", "precision": "the server's precision"}
        if self.accepts_images(self.files) and self.files.role == "vision":
            details["images"] = f"PNG of up to {MAX_IMAGE_SIDE} pixels a side"
        if extra_fields := self.model_pool.settings.request:
            details["request"] = json.dumps(extra_fields, sort_keys=True)
        return details

    def describe_scoring(self, options: Sequence[str]) -> Sequence[Any]:
        """Return the details of generation, and `options`."""
        return self.describe_generation(), list(options)

    @property
    def context_length(self) -> int | None:
        """The context length that the server reports, if any."""
        return self._server.context_length

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the server's token count of each of `texts`, or else an upper estimate."""
        return self._server.token_counter.count_tokens(texts)

    def count_chat_tokens(self, chat: Chat) -> int:
        """Return an upper estimate of the token count of `chat`."""
        return self._server.count_chat_tokens(chat)

    def generate(
        self, requests: Sequence[GenerationRequest]
    ) -> Iterator[dict[int, GenerationResult]]:
        """Yield `{index: greedy reply}` for each of `requests`, in order of completion."""
        truncated_count = 0
        for index, result in self._send_requests(
            requests, lambda completion, request: completion.parse_reply(request.max_tokens)
        ):
            truncated_count += result.new_tokens >= requests[index].max_tokens
            yield {index: result}
        if truncated_count:
            log.info("%d of %d replies reached their token limit.", truncated_count, len(requests))

    def score_options(
        self, chats: Sequence[Chat], options: Sequence[str]
    ) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: probabilities of options}` for each of `chats`, from token logprobs."""
        results = self._send_requests(
            [GenerationRequest(chat, 1) for chat in chats],
            lambda completion, _: completion.parse_probabilities(options),
            logprobs=True,
            top_logprobs=_MAX_LOGPROBS,
        )
        return ({index: probabilities} for index, probabilities in results)

    @property
    def _server(self) -> ServedModel:
        return _get_served_model(self.files.requested_name, self.files.role, self.model_pool)

    def _send_requests[T](
        self,
        requests: Sequence[GenerationRequest],
        parse: Callable[[Completion, GenerationRequest], T],
        **options: Any,
    ) -> Iterator[tuple[int, T]]:
        """Yield each request's index and parsed completion, and raise any error afterwards.

        Requests that are in progress at an error still yield their results, so that those are
        cached.
        """
        server = self._server
        server.check_requests(requests)
        stop, failures = threading.Event(), list[Exception]()

        def send_request(index: int) -> tuple[int, T] | None:
            if stop.is_set():
                return None
            try:
                completion = server.request_completion(requests[index], **options)
                # If the estimate was too low, the server's count may be a truncated length.
                server.check_context_length(
                    completion.usage.prompt_tokens + requests[index].max_tokens
                )
                return index, parse(completion, requests[index])
            except Exception as error:
                is_rejected = isinstance(error, ContextLengthError) or (
                    isinstance(error, ServerError) and error.status in _CONTENT_ERROR_STATUSES
                )
                failures.append(ChartError(str(error)) if is_rejected else error)
                if not (is_rejected or isinstance(error, ChartError)):
                    stop.set()
                return None

        # Unlike an executor's, this pool's threads do not block Ctrl-C while a server stalls.
        with ThreadPool(min(self.model_pool.settings.concurrency, len(requests))) as pool:
            try:
                results = pool.imap_unordered(send_request, range(len(requests)))
                yield from filter(None, (_wait_for_next(results) for _ in requests))
            finally:
                stop.set()
        if failures:
            raise min(failures, key=lambda error: isinstance(error, ChartError))


def _wait_for_next[T](results: IMapIterator[T]) -> T:
    """Poll `results`: a wait without a timeout misses a Ctrl-C that arrives just as it begins."""
    while True:
        with suppress(multiprocessing.TimeoutError):
            return results.next(_POLL_SECONDS)


def _get_served_model(name: str, role: Role, model_pool: ModelPool) -> ServedModel:
    settings = model_pool.settings
    url = (role == "vision" and settings.vision_endpoint) or settings.endpoint
    if not url:
        raise InputError(
            "The openai engine needs its server's address, which no saved model supplies. Name it "
            "under [models] in the study, or with --set models.endpoint=http://HOST:PORT/v1."
        )
    return model_pool.get_or_create(("server", url, name), lambda: ServedModel(url, name, settings))

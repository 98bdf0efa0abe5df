"""The interface of an engine: chats in, text or the probabilities of options out.

A new engine is a package with a subclass of `Backend`, and one entry in `settings.ENGINES`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, ClassVar, NamedTuple

import numpy as np

from chartfuse.engines.chat_format import Chat
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.model_pool import ModelPool
from chartfuse.engines.settings import ModelSettings, Role

_SINGLE_TOKEN_REPLIES = {"Yes", "No", "Unknown"}


@dataclass(frozen=True)
class GenerationRequest:
    """A chat to reply to, with at most `max_tokens` tokens."""

    chat: Chat
    max_tokens: int
    image: Any = None
    """The image before the last message: its loader, or for `VisionBackend` its embeddings."""


class GenerationResult(NamedTuple):
    """The text of a reply, with the token counts of the prompt and of the reply."""

    text: str
    prompt_tokens: int
    new_tokens: int


class ChoiceRequest(NamedTuple):
    """A chat that ends with a user's message, and its possible replies of any length."""

    chat: Chat
    options: Sequence[str]


@dataclass(frozen=True)
class Backend(ABC):
    """Runs the model in `files`. Its state is in `model_pool`, so it can be sent to a worker."""

    files: ModelFiles
    model_pool: ModelPool
    is_local: ClassVar[bool] = True
    """Whether the model runs in the calling process, so that more workers make it faster."""

    @classmethod
    def find_model(cls, name: str, role: Role, model_pool: ModelPool) -> ModelFiles:
        """Return the model that a study calls `name` in `role`, looked up through `model_pool`."""
        return model_pool.locate(name)

    @classmethod
    def is_default_for(cls, files: ModelFiles, settings: ModelSettings) -> bool:
        """Return whether `engine = "auto"` may select this back end for `files` and `settings`."""
        return False

    @classmethod
    def accepts_images(cls, files: ModelFiles) -> bool:
        """Return whether this back end takes images for the model `files`. If not, PyTorch does."""
        return False

    @abstractmethod
    def describe_generation(self) -> dict[str, str]:
        """Return `engine`, `precision` and all else that affects a reply, for the cache key."""

    @abstractmethod
    def describe_scoring(self, options: Sequence[str]) -> Sequence[Any]:
        """Return all that affects the probabilities of `options`, for the cache key."""

    def get_scoring_engine(self) -> str:
        """Return the name of the engine that runs `score_options`."""
        return self.describe_generation()["engine"]

    @property
    def context_length(self) -> int | None:
        """The maximum number of tokens that the model can attend to, if it is known."""
        return None

    @abstractmethod
    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the token count of each of `texts`, or an upper estimate."""

    @abstractmethod
    def count_chat_tokens(self, chat: Chat) -> int:
        """Return the token count of `chat` with its template, or an upper estimate."""

    @abstractmethod
    def generate(
        self, requests: Sequence[GenerationRequest]
    ) -> Iterator[dict[int, GenerationResult]]:
        """Yield `{index: greedy reply}` batches for `requests`, in order of completion."""

    @abstractmethod
    def score_options(
        self, chats: Sequence[Chat], options: Sequence[str]
    ) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: probabilities}` batches for `chats`.

        The probabilities are those of the reply starting with each of `options`, and sum to 1.
        """

    def score_choices(self, requests: Sequence[ChoiceRequest]) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: probabilities of its options}` batches for `requests`.

        This default reads one token, so options that may have several are listed under letters.
        """
        chats_by_options: dict[tuple[str, ...], dict[int, Chat]] = defaultdict(dict)
        for index, request in enumerate(requests):
            chat, options = _assign_letters(request)
            chats_by_options[tuple(options)][index] = chat
        for options, chats in chats_by_options.items():
            indices = list(chats)
            for batch in self.score_options(list(chats.values()), options):
                yield {indices[offset]: batch[offset] for offset in batch}


def _assign_letters(request: ChoiceRequest) -> ChoiceRequest:
    """Return `request` with options of one token each."""
    if _SINGLE_TOKEN_REPLIES.issuperset(request.options):
        return request
    *history, last = request.chat
    letters = ascii_uppercase[: len(request.options)]
    lines = map("{}. {}".format, letters, request.options)
    content = "\n".join([last["content"], *lines, "Reply with the letter alone."])
    return ChoiceRequest([*history, last | {"content": content}], list(letters))

"""The base of back ends that run in this process: chats to token IDs for an `Engine`, and back."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from chartfuse.engines.backend import Backend, ChoiceRequest, GenerationRequest, GenerationResult
from chartfuse.engines.chat_format import Chat, ChatFormat
from chartfuse.engines.option_tree import OptionTree, TokenIds
from chartfuse.engines.prompt import Engine, Prompt, StoppingCriteria
from chartfuse.runtime.errors import InputError

if TYPE_CHECKING:
    from chartfuse.engines.pytorch.decoder import Decoder

_LOGIT_SCALING_KEYS = ("logit_scale", "logits_scaling", "final_logit_softcapping")
_CHUNK_SIZE = 2048
"""The maximum number of chats that are in memory as token IDs."""


class LocalBackend(Backend):
    """Generates with the subclass's `Engine`. Options are always scored with PyTorch."""

    @abstractmethod
    def load_engine(self) -> Engine:
        """Load the model's weights into a new engine."""

    @property
    def chat_format(self) -> ChatFormat:
        """The model's tokenizer and chat template."""
        return self.model_pool.get_or_create(("format", self.files), lambda: ChatFormat(self.files))

    @property
    def context_length(self) -> int | None:
        """The maximum sequence length in the model's configuration."""
        return self.files.text_config.get("max_position_embeddings")

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        """Return the exact token count of each of `texts`."""
        encode = self.chat_format.encode
        return [len(ids) for _, chunk in _split_chunks(texts) for ids in encode(chunk)]

    def count_chat_tokens(self, chat: Chat) -> int:
        """Return the exact token count of `chat` with its template."""
        return len(self.chat_format.encode_chats([chat])[0])

    def build_prompts(self, requests: Sequence[GenerationRequest]) -> list[Prompt]:
        """Return each of `requests` as token IDs."""
        encoded = self.chat_format.encode_chats([request.chat for request in requests])
        return [
            Prompt(ids, request.max_tokens) for ids, request in zip(encoded, requests, strict=True)
        ]

    def generate(
        self, requests: Sequence[GenerationRequest]
    ) -> Iterator[dict[int, GenerationResult]]:
        """Yield `{index: greedy reply}` batches for `requests`, in order of completion."""
        engine = self.model_pool.get_or_load((type(self), self.files), self.load_engine)
        decode, criteria = (
            self.chat_format.decode_reply,
            StoppingCriteria(self.chat_format.stop_ids),
        )
        for indices, chunk in _split_chunks(requests):
            prompts = self.build_prompts(chunk)
            for batch in engine.generate(prompts, criteria):
                yield {
                    indices[offset]: GenerationResult(
                        decode(ids), len(prompts[offset].ids), len(ids)
                    )
                    for offset, ids in batch.items()
                }

    def get_scoring_engine(self) -> str:
        """Return "transformers", since OpenVINO gives no probabilities."""
        return "transformers"

    def describe_scoring(self, options: Sequence[str]) -> Sequence[Any]:
        """Return the precision, the first token of each of `options`, and any logit scaling."""
        from chartfuse.engines.pytorch.devices import resolve_precision

        precision = resolve_precision(self.model_pool.settings.precision)
        scaling = filter(None, map(self.files.text_config.get, _LOGIT_SCALING_KEYS))
        return precision, self._get_first_tokens(options), *scaling

    def score_options(
        self, chats: Sequence[Chat], options: Sequence[str]
    ) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: softmax over the first tokens of options}` batches for `chats`."""
        decoder = self._load_decoder()
        for indices, chunk in _split_chunks(chats):
            prompts = [*map(Prompt, self.chat_format.encode_chats(chunk))]
            for batch, logits in decoder.compute_next_token_logits(
                prompts, self._get_first_tokens(options)
            ):
                yield dict(zip(indices[batch], logits.double().softmax(-1).numpy(), strict=True))

    def score_choices(self, requests: Sequence[ChoiceRequest]) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: probabilities of its options}` batches for `requests`.

        The logits are read wherever two options diverge. Prompts are sorted, so that the tokens
        with which several of them start are computed once.
        """
        for indices, chunk in _split_chunks(requests):
            for batch in self._score_option_trees(chunk):
                yield {indices[offset]: batch[offset] for offset in batch}

    def _score_option_trees(
        self, requests: Sequence[ChoiceRequest]
    ) -> Iterator[dict[int, np.ndarray]]:
        chat_format = self.chat_format
        stop_id = chat_format.tokenizer.eos_token_id
        trees = [OptionTree(chat_format.encode(options), stop_id) for _, options in requests]
        chats = chat_format.encode_chats([chat for chat, _ in requests])
        branches = sorted(
            ([*chats[index], *prefix], index, prefix)
            for index, tree in enumerate(trees)
            for prefix in tree.branches
        )
        token_ids = sorted({x for tree in trees for ids in tree.branches.values() for x in ids})
        logits: list[dict[TokenIds, np.ndarray]] = [{} for _ in trees]
        for batch, rows in self._load_decoder().compute_next_token_logits(
            [Prompt(ids) for ids, _, _ in branches], token_ids
        ):
            finished = {}
            for (_, index, prefix), row in zip(branches[batch], rows.double().numpy(), strict=True):
                tree = trees[index]
                logits[index][prefix] = row[np.searchsorted(token_ids, tree.branches[prefix])]
                if len(logits[index]) == len(tree.branches):
                    finished[index] = tree.compute_probabilities(logits[index])
            yield finished

    def _load_decoder(self) -> "Decoder":
        from chartfuse.engines.pytorch.decoder import Decoder

        precision = self.model_pool.settings.precision
        return self.model_pool.get_or_load(
            ("decoder", self.files), lambda: Decoder.load(self.files, precision)
        )

    def _get_first_tokens(self, options: Sequence[str]) -> list[int]:
        first_tokens = [ids[0] for ids in self.chat_format.encode(options)]
        if len(set(first_tokens)) < len(first_tokens):
            raise InputError(
                f"The model {self.files.name!r} starts two of {options} with the same token."
            )
        return first_tokens


def _split_chunks(items: Sequence[Any]) -> Iterator[tuple[range, Sequence[Any]]]:
    """Yield the indices and the items of each chunk of `items`."""
    for start in range(0, len(items), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        yield range(len(items))[chunk], items[chunk]

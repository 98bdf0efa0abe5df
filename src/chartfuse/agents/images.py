"""The client of a vision-language model, and the loading of the images that it receives."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL.Image import Image

from chartfuse.agents.client import LanguageModelClient
from chartfuse.cohort import Cohort
from chartfuse.engines import registry
from chartfuse.engines.backend import Backend, GenerationRequest, GenerationResult
from chartfuse.engines.chat_format import Chat
from chartfuse.engines.hub import ModelFiles, hash_file
from chartfuse.engines.pytorch.backend import VisionBackend
from chartfuse.readers.images import check_images, get_rendering_version, load_image
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError

if TYPE_CHECKING:
    from chartfuse.engines.pytorch.vision import VisionFormat

_IMAGES_PER_BATCH = 256


class VisionModelClient(LanguageModelClient):
    """Runs the vision model `files` through the cache of `run_context`.

    The default is the local `models.vision`, whose image tokens the methods train on.
    """

    def __init__(self, run_context: RunContext, files: ModelFiles | None = None) -> None:
        super().__init__(run_context, files or run_context.model_pool.get_files("vision"))

    @cached_property
    def _backend(self) -> Backend:
        return registry.create_vision_backend(self.files, self.run_context.model_pool)

    @cached_property
    def chat_format(self) -> VisionFormat:
        """The processor and chat template. The model's files must be local."""
        return VisionBackend(self.files, self.run_context.model_pool).chat_format

    def check_chat_template(self) -> None:
        """Raise `InputError` if the model has no chat template. This loads no weights."""
        self._backend.count_chat_tokens([{"role": "user", "content": ""}])

    def describe_images(
        self, stage: str, chats: Sequence[Chat], paths: Sequence[str], max_tokens: int
    ) -> list[GenerationResult]:
        """Return greedy replies of up to `max_tokens` to `chats`, each about a file in `paths`."""
        backend, pairs = self._backend, list(zip(chats, paths, strict=True))

        def generate(misses: Sequence[tuple[Chat, str]]) -> Iterable[dict[int, Any]]:
            images: Sequence[Any] = (
                self.encode_images([path for _, path in misses])
                if isinstance(backend, VisionBackend)
                else [partial(_load_verified_image, path, hash_file(path)) for _, path in misses]
            )
            requests = [
                GenerationRequest(chat, max_tokens, image)
                for (chat, _), image in zip(misses, images, strict=True)
            ]
            return self.run_context.map_batches(
                backend.generate, requests, _IMAGES_PER_BATCH, local=not backend.is_local
            )

        keys = self._build_key_parts(
            [(chat, _hash_pixels(path), max_tokens) for chat, path in pairs]
        )
        replies = self.run_context.map_cached(stage, keys, generate, pairs, local=True)
        return [GenerationResult(*reply) for reply in replies]

    def encode_images(self, paths: Sequence[str]) -> list[np.ndarray]:
        """Return the decoder's input, tokens by width, for each image file in `paths`."""
        model_key = compute_cache_key("image tokens", self.files.revision, self.describe_engine())
        return self.run_context.map_cached(
            "image-encoder",
            [(model_key, _hash_pixels(path)) for path in paths],
            self._run_image_encoder,
            [(path, hash_file(path)) for path in paths],
            batch_size=_IMAGES_PER_BATCH,
            local=not self._backend.is_local,
        )

    def _run_image_encoder(
        self, paths_and_hashes: Sequence[tuple[str, str]]
    ) -> Iterator[dict[int, np.ndarray]]:
        images = (_load_verified_image(*pair) for pair in paths_and_hashes)
        return VisionBackend(self.files, self.run_context.model_pool).encode_images(images)


def check_images_once(cohort: Cohort, run_context: RunContext) -> None:
    """Check the image files of `cohort`, unless `run_context` has already checked them."""
    run_context.memoize(cohort.images, "checked", lambda: check_images(cohort))


def compute_image_tokens(run_context: RunContext, paths: Sequence[str]) -> list[np.ndarray]:
    """Encode the image files `paths`. Without any, the model of `run_context` is not located."""
    return VisionModelClient(run_context).encode_images(paths) if len(paths) else []


def _hash_pixels(path: str) -> str:
    """Return a cache key that changes with the file `path` and with how it is rendered."""
    return f"{hash_file(path)}:{get_rendering_version(path)}"


def _load_verified_image(path: str, expected_hash: str) -> Image:
    if hash_file(path) != expected_hash:
        raise InputError(
            f"The image {path} has changed during the run, or is another file on a worker's "
            "machine. Give every machine the same files at the same paths, and run again."
        )
    return load_image(path)

"""The PyTorch back ends for text and vision models. Importing this module does not load PyTorch."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from chartfuse.engines.backend import GenerationRequest
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.local import LocalBackend
from chartfuse.engines.prompt import Engine, Prompt
from chartfuse.engines.settings import ModelSettings

if TYPE_CHECKING:
    from PIL.Image import Image

    from chartfuse.engines.pytorch.vision import VisionFormat, VisionModel


class TransformersBackend(LocalBackend):
    """Runs any causal language model of the transformers library, on a CPU or a GPU."""

    @classmethod
    def is_default_for(cls, files: ModelFiles, settings: ModelSettings) -> bool:
        """Return True for all `files` and `settings`."""
        return True

    def describe_generation(self) -> dict[str, str]:
        """Return the engine's name, and the precision on this machine."""
        from chartfuse.engines.pytorch.devices import resolve_precision

        precision = resolve_precision(self.model_pool.settings.precision)
        return {"engine": "transformers", "precision": precision}

    def load_engine(self) -> Engine:
        """Load the model's weights into a new engine."""
        from chartfuse.engines.pytorch.decoder import can_pack, create_decoder, load_model
        from chartfuse.engines.pytorch.paged_engine import PagedEngine
        from chartfuse.engines.pytorch.transformers_engine import create_engine

        model = load_model(self.files, self.model_pool.settings.precision)
        if model.device.type == "cuda" and can_pack(model):
            return PagedEngine(model)
        return create_engine(create_decoder(model))


class VisionBackend(TransformersBackend):
    """Takes each image as the embeddings from `encode_images`, so that those can be cached."""

    def describe_generation(self) -> dict[str, str]:
        """Return the engine's name, the precision, and how images are preprocessed."""
        from chartfuse.engines.pytorch.vision import IMAGE_PREPROCESSING

        return super().describe_generation() | {"images": IMAGE_PREPROCESSING}

    @property
    def chat_format(self) -> "VisionFormat":
        """The model's processor and chat template."""
        from chartfuse.engines.pytorch.vision import VisionFormat

        key = ("vision format", self.files)
        return self.model_pool.get_or_create(key, lambda: VisionFormat(self.files))

    def load_model(self) -> "VisionModel":
        """Return the image encoder and the decoder, loading them unless they are in memory."""
        from chartfuse.engines.pytorch.vision import VisionModel

        return self.model_pool.get_or_load(
            ("vision", self.files),
            lambda: VisionModel(self.files, self.model_pool.settings.precision),
        )

    def encode_images(self, images: Iterator["Image"]) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: embeddings}` for each of `images`."""
        return ({index: tokens} for index, tokens in enumerate(self.load_model().encode(images)))

    def build_prompts(self, requests: Sequence[GenerationRequest]) -> list[Prompt]:
        """Return each of `requests` as token IDs, with the embeddings of its image."""
        return [
            self.chat_format.build_prompt(request.chat, [request.image], request.max_tokens)
            for request in requests
        ]

    def load_engine(self) -> Engine:
        """Move the model's decoder into a new engine."""
        from chartfuse.engines.pytorch.transformers_engine import create_engine

        model = self.load_model()
        # The engine modifies the decoder in place, so the pool must not return this copy again.
        self.model_pool.unload(("vision", self.files))
        return create_engine(model.decoder)

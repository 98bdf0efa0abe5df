"""A vision-language model: images to embeddings, and prompts that contain them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from PIL import Image

from chartfuse.engines.chat_format import Chat, ChatFormat
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.prompt import ImageEmbedding, Prompt
from chartfuse.engines.pytorch.decoder import create_decoder
from chartfuse.engines.pytorch.devices import select_device, select_dtype
from chartfuse.engines.pytorch.parallel import map_across_cores
from chartfuse.runtime.errors import InputError

IMAGE_PREPROCESSING = "one tile"
"""Identifies the preprocessing in cache keys. Some models upscale an image and split it into 17
tiles by default. Here it is one tile, at the encoder's input size."""
_GPU_BATCH_SIZE = 16
_ARCHITECTURES = ("idefics3", "smolvlm", "gemma3", "llava")


class VisionFormat(ChatFormat):
    """The chat format of the vision model in `files`.

    The `images` key of a message is the number of images that precede its text.
    """

    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoConfig, AutoProcessor

        super().__init__(files)
        self._architecture = check_architecture(files)
        self._processor = files.load(AutoProcessor)
        # Gemma's processor gives this name to the token that only marks the start of an image.
        self._image_id = files.load(AutoConfig).image_token_id

    def preprocess_images(self, images: Sequence[Image.Image]) -> dict[str, torch.Tensor]:
        """Return the encoder's pixel inputs for `images`, with one tile for each."""
        image_processor = self._processor.image_processor
        if hasattr(image_processor, "do_image_splitting"):
            inputs = image_processor(
                [[image] for image in images],
                do_image_splitting=False,
                size=image_processor.max_image_size,
                return_tensors="pt",
            )
        else:
            inputs = image_processor(list(images), return_tensors="pt")
        return {name: values for name, values in inputs.items() if name.startswith("pixel_")}

    def render(self, chat: Chat) -> str:
        """Return `chat` formatted by the chat template, with placeholder tokens for its images."""
        messages = [
            {
                "role": message["role"],
                "content": [{"type": "image"}] * message.get("images", 0)
                + [{"type": "text", "text": self.escape_control_tokens(message["content"])}],
            }
            for message in chat
        ]
        text = self._apply_template(self._processor, messages)
        return text.replace(self._processor.image_token, self._image_text)

    def build_prompt(self, chat: Chat, images: Sequence[np.ndarray], max_tokens: int = 0) -> Prompt:
        """Return `chat` as a prompt for up to `max_tokens` tokens.

        `images` are embeddings from `VisionModel.encode`, and are inserted in the last message.
        """
        (ids,) = self.encode_chats([[*chat[:-1], {**chat[-1], "images": len(images)}]])
        embeddings, start = [], 0
        for tokens in images:
            start = ids.index(self._image_id, start)
            embeddings.append(
                ImageEmbedding(start, tokens, is_bidirectional=self._architecture == "gemma3")
            )
            start += len(tokens)
        # The image token's ID may exceed the embedding table. Its embedding is overwritten anyway.
        ids = [0 if token == self._image_id else token for token in ids]
        return Prompt(ids, max_tokens, embeddings)

    @cached_property
    def _image_text(self) -> str:
        """The placeholder text that the processor substitutes for one image."""
        can_split = hasattr(self._processor.image_processor, "do_image_splitting")
        expanded = self._processor(
            text=[self._processor.image_token],
            images=[[Image.new("RGB", (64, 64))]],
            add_special_tokens=False,
            **({"do_image_splitting": False} if can_split else {}),
        )
        return str(self.tokenizer.decode(expanded["input_ids"][0]))


class VisionModel:
    """The image encoder and the decoder of the model in `files`, loaded in `precision`."""

    def __init__(self, files: ModelFiles, precision: str = "auto") -> None:
        from transformers import AutoModelForImageTextToText

        device = select_device()
        self.format = VisionFormat(files)
        self._model: Any = files.load(
            AutoModelForImageTextToText, dtype=select_dtype(device, precision), device_map=device
        )
        self.decoder = create_decoder(self._model)

    def encode(self, images: Iterable[Image.Image]) -> Iterator[np.ndarray]:
        """Yield the decoder's input embeddings for each of `images`, of shape (tokens, width)."""
        is_cpu, remaining = self.decoder.device.type == "cpu", iter(images)
        batches = iter(lambda: list(islice(remaining, 1 if is_cpu else _GPU_BATCH_SIZE)), [])
        return chain.from_iterable(
            (map_across_cores if is_cpu else map)(self._encode_batch, batches)
        )

    @torch.inference_mode()
    def _encode_batch(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        pixels = {
            name: values.to(self._model.device)
            for name, values in self.format.preprocess_images(images).items()
        }
        pixels["pixel_values"] = pixels["pixel_values"].to(self._model.dtype)
        features = self._model.model.get_image_features(**pixels, return_dict=True).pooler_output
        return [tokens.float().cpu().numpy() for tokens in features]


def check_architecture(files: ModelFiles) -> str:
    """Return the architecture of `files`, or raise `InputError` if it is not supported.

    Other architectures give image tokens two-dimensional positions, or inject them between layers.
    """
    architecture: str = files.read_json("config.json").get("model_type", "unknown")
    if architecture not in _ARCHITECTURES:
        raise InputError(
            f"The vision model {files.name!r} has the architecture {architecture}; supported are "
            f"{', '.join(_ARCHITECTURES)}. Choose another as models.vision, or run it yourself and "
            "put its text in the images' `report` column."
        )
    return architecture

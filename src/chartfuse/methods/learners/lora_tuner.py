"""Fine-tuning a decoder with LoRA under a head: settings, cached frozen states and checkpoints."""

import hashlib
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from torch import nn

from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.engines.pytorch.devices import resolve_precision, select_device
from chartfuse.methods.learner import Scores
from chartfuse.methods.learners.lora_settings import LoraSettings
from chartfuse.methods.networks.output import OutputLayer
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.extras import describe_missing_module
from chartfuse.training import loop, lora

_CPU_LAYER_COUNT = 2
type Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class LoraTuner:
    """Trains and applies LoRA adapters on the top layers of one decoder, under an output layer."""

    files: ModelFiles
    settings: LoraSettings
    run_context: RunContext
    seed: int
    layer_count: int
    """The number of layers with adapters. It is saved, as its default depends on the device."""
    is_quantized: bool
    get_decoder: Callable[[], Decoder] | None
    """Returns a decoder that is part of a larger model. If None, `files` are a decoder."""

    @classmethod
    def create(
        cls,
        files: ModelFiles,
        settings: LoraSettings,
        run_context: RunContext,
        seed: int,
        get_decoder: Callable[[], Decoder] | None = None,
    ) -> Self:
        """Create a tuner for `files`, resolving the device-dependent values of `settings`."""
        has_cuda, depth = select_device().type == "cuda", _count_layers(files)
        layer_count = min(settings.layers or (depth if has_cuda else _CPU_LAYER_COUNT), depth)
        # Quantization is off without CUDA, so that a model trained with it scores on any machine.
        is_quantized = bool(settings.eight_bit) and has_cuda and get_decoder is None
        if is_quantized and importlib.util.find_spec("bitsandbytes") is None:
            raise InputError(f"eight_bit: {describe_missing_module('bitsandbytes', 'cuda')}")
        layer_count = layer_count if settings.rank else 0
        return cls(files, settings, run_context, seed, layer_count, is_quantized, get_decoder)

    @property
    def precision(self) -> str:
        """The precision of the base model's weights."""
        return "int8" if self.is_quantized else resolve_precision(self.run_context.models.precision)

    def compute_frozen_states(self, stage: str, prompts: Sequence[Prompt]) -> list[np.ndarray]:
        """Return the cached `lora.frozen_states` of each of `prompts`, timed as `stage`."""
        top_count = self.layer_count % _count_layers(self.files)
        prefix = compute_cache_key("frozen states", self.files.revision, self.precision, top_count)
        key_parts = [(prefix, _hash_prompt(prompt)) for prompt in prompts]
        compute = partial(self._run_frozen_layers, top_count)
        return self.run_context.map_cached(stage, key_parts, compute, prompts)

    def fit(
        self,
        head: OutputLayer,
        prompts: Sequence[Prompt],
        frozen: Sequence[np.ndarray],
        y: np.ndarray,
        is_held_out: np.ndarray,
        row_weights: np.ndarray | None = None,
    ) -> tuple[Weights | None, Scores]:
        """Train the adapters and `head` to predict `y` from `prompts` and their `frozen` states.

        Return the weights, or None if no step improved on the initial ones, and the scores of the
        rows where `is_held_out` is true. `row_weights`, rows by labels, weight the loss.
        """
        settings = self.settings
        schedule = loop.TrainingSchedule(
            settings.learning_rate, settings.batch_size, settings.epochs, settings.max_steps,
            settings.warmup_steps, settings.weight_decay, settings.patience, evals_per_epoch=2,
        )  # fmt: skip
        head_arrays = (tensor.numpy(force=True) for tensor in head.state_dict().values())
        key = compute_cache_key(
            [
                self.files.revision,
                self.precision,
                self.layer_count,
                self.seed,
                settings.model_dump(),
            ],
            [*map(_hash_prompt, prompts)],
            _hash_arrays(
                y, is_held_out, *head_arrays, *([] if row_weights is None else [row_weights])
            ),
        )
        checkpoint = self.run_context.cache.directory / "checkpoints" / key
        with self._attach_adapters(head, prompts, frozen) as (network, forward):
            initial_weights = loop.get_trained_weights(network)
            scores = loop.train_network(
                network,
                forward,
                head.objectives,
                y,
                is_held_out,
                schedule,
                self.seed,
                checkpoint_directory=checkpoint,
                row_weights=row_weights,
            )
            weights = loop.get_trained_weights(network)
        is_unchanged = all(np.array_equal(initial_weights[name], weights[name]) for name in weights)
        return None if is_unchanged else weights, scores

    def predict(
        self,
        head: OutputLayer,
        weights: Weights,
        prompts: Sequence[Prompt],
        frozen: Sequence[np.ndarray],
    ) -> Scores:
        """Score `prompts` from their `frozen` states, with `weights` in the adapters and `head`."""
        with self._attach_adapters(head, prompts, frozen) as (network, forward):
            loop.load_trained_weights(network, weights)
            return loop.predict_rows(
                network, forward, head.objectives, len(prompts), self.settings.batch_size
            )

    def _run_frozen_layers(
        self, top_count: int, prompts: Sequence[Prompt]
    ) -> Iterator[dict[int, np.ndarray]]:
        return lora.compute_frozen_states(self._load_decoder(), prompts, top_count)

    @contextmanager
    def _attach_adapters(
        self, head: OutputLayer, prompts: Sequence[Prompt], frozen: Sequence[np.ndarray]
    ) -> Iterator[tuple[nn.Module, loop.Forward]]:
        decoder, settings = self._load_decoder(), self.settings

        def forward(rows: np.ndarray) -> Any:
            batch = [prompts[row] for row in rows], [frozen[row] for row in rows]
            return head(lora.compute_last_states(decoder, *batch, self.layer_count), rows)

        with lora.attach_adapters(
            decoder, self.layer_count, settings.rank, settings.alpha, settings.dropout, self.seed
        ) as top:
            yield nn.ModuleDict({"top": top, "head": head.to(decoder.device)}), forward

    def _load_decoder(self) -> Decoder:
        def load() -> Decoder:
            from transformers import BitsAndBytesConfig

            options = (
                {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
                if self.is_quantized
                else {}
            )
            return Decoder.load(self.files, self.run_context.models.precision, **options)

        if self.get_decoder:
            return self.get_decoder()
        kind = "8-bit decoder" if self.is_quantized else "decoder"
        return self.run_context.model_pool.get_or_load((kind, self.files), load)


def _count_layers(files: ModelFiles) -> int:
    return int(files.text_config.get("num_hidden_layers", 2**31))


def _hash_prompt(prompt: Prompt) -> str:
    return _hash_arrays(np.asarray(prompt.ids), *(picture.tokens for picture in prompt.images))


def _hash_arrays(*arrays: np.ndarray) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()

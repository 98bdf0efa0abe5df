"""LoRA on a decoder's top layers. The layers below are frozen, so they run once for all folds."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.attention import PackedSequences
from chartfuse.engines.pytorch.decoder import Decoder, PackedDecoder
from chartfuse.training.loop import use_seed

_LAYERS_WITHOUT_CHECKPOINTS = 2
"""The top layers, whose activations the backward pass needs first."""


class _ConstantLayer(nn.Module):
    """Replaces a frozen layer by returning its precomputed output, `states`."""

    def __init__(self, states: Tensor) -> None:
        super().__init__()
        self._states = states[None]

    @override
    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        return self._states


def compute_frozen_states(
    decoder: Decoder, prompts: Sequence[Prompt], tuned_layer_count: int
) -> Iterator[dict[int, np.ndarray]]:
    """Run `decoder` on `prompts`, and yield batches of `{prompt index: hidden states}`.

    The last row of each array is the final state of the prompt's last token. If the layers below
    the top `tuned_layer_count` can be skipped, the rows before it are the output of those layers.
    """
    layers, captured = decoder.body.layers, threading.local()

    def compute_batch(batch: slice) -> list[np.ndarray]:
        layout, captured.states = PackedSequences(prompts[batch]), None
        final = decoder(decoder.embed_prompts(prompts[batch]), layout)[layout.last_indices].split(1)
        inputs = captured.states
        lower = (
            [state[:0] for state in final] if inputs is None else inputs[0].split(layout.lengths)
        )
        return [torch.cat(pair).float().cpu().numpy() for pair in zip(lower, final, strict=True)]

    def capture_output(_: nn.Module, __: Any, output: Tensor) -> None:
        captured.states = output

    with (
        layers[-tuned_layer_count - 1].register_forward_hook(capture_output)
        if _can_skip_frozen_layers(decoder, tuned_layer_count)
        else nullcontext()
    ):
        for batch, arrays in decoder.map_batches(
            compute_batch, [len(prompt.ids) for prompt in prompts]
        ):
            yield dict(enumerate(arrays, batch.start))


def compute_last_states(
    decoder: Decoder,
    prompts: Sequence[Prompt],
    frozen: Sequence[np.ndarray],
    tuned_layer_count: int,
) -> Tensor:
    """Return the final state of the last token of each of `prompts`, with gradients.

    If possible, only the top `tuned_layer_count` layers of `decoder` run, from `frozen` states.
    """
    layout, layers = PackedSequences(prompts), decoder.body.layers
    if not _can_skip_frozen_layers(decoder, tuned_layer_count):
        return decoder(decoder.embed_prompts(prompts), layout)[layout.last_indices].float()
    lower = torch.from_numpy(np.concatenate([states[:-1] for states in frozen]))
    lower = lower.to(decoder.device, decoder.dtype)
    try:
        decoder.body.layers = nn.ModuleList(
            [_ConstantLayer(lower)] * (len(layers) - tuned_layer_count)
            + [*layers[-tuned_layer_count:]]
        )
        with _restrict_to_positions(layers[-1].mlp, layout.last_indices):
            return decoder(lower, layout)[layout.last_indices].float()
    finally:
        decoder.body.layers = layers


@contextmanager
def attach_adapters(
    decoder: Decoder, tuned_layer_count: int, rank: int, alpha: float, dropout: float, seed: int
) -> Iterator[nn.Module]:
    """Add new adapters to the top `tuned_layer_count` layers of `decoder`, and yield those layers.

    `rank`, `alpha` and `dropout` are LoRA's, and `seed` initializes the adapters. They are removed
    on exit.
    """
    from peft import LoraConfig, LoraModel

    top: Any = nn.ModuleDict({"layers": nn.ModuleList(decoder.body.layers[-tuned_layer_count:])})
    names = [
        name
        for name, module in top.named_modules()
        # Llama 4's router subclasses a linear layer, but returns a tuple.
        if isinstance(module, nn.Linear) and "Router" not in type(module).__name__
    ]
    config = LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=names)
    # PEFT selects the adapter class by this attribute of the model, not by the layer's type.
    top.is_loaded_in_8bit = any(weight.dtype == torch.int8 for weight in top.parameters())
    with use_seed(seed):
        wrapped = LoraModel(top, config, "default")
    for weight in top.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    # Recomputing a layer's activations in the backward pass keeps one layer's in memory, not all.
    checkpointed = decoder.body.layers[-tuned_layer_count:-_LAYERS_WITHOUT_CHECKPOINTS]
    for layer in checkpointed:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield top
    finally:
        for layer in checkpointed:
            del layer.forward
        wrapped.unload()
        decoder.requires_grad_(False).eval()


def _can_skip_frozen_layers(decoder: Decoder, tuned_layer_count: int) -> bool:
    """Return whether there are frozen layers, and their last output is all that the others read.

    That is known only for packed architectures: Gemma 4's top layers reuse the keys of lower ones.
    """
    return isinstance(decoder, PackedDecoder) and 0 < tuned_layer_count < len(decoder.body.layers)


@contextmanager
def _restrict_to_positions(block: nn.Module, positions: Tensor) -> Iterator[None]:
    """Run `block` only at `positions`, since the last layer's other outputs are never used."""
    shapes: list[torch.Size] = []

    def gather_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        shapes.append(inputs[0].shape)
        return inputs[0][:, positions]

    def scatter_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shapes.pop()).index_copy(1, positions.to(output.device), output)

    with block.register_forward_pre_hook(gather_input), block.register_forward_hook(scatter_output):
        yield

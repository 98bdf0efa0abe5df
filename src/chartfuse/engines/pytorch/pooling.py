"""The mean hidden states of whole texts, at some of a causal language model's lower layers."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.attention import PackedSequences
from chartfuse.engines.pytorch.decoder import Decoder

_WINDOW_TOKENS = 512


class LayerPooler:
    """Runs the model `files` up to the last of `layers`, which are counted from 1.

    The weights are rounded to bfloat16 and the arithmetic is in float32 on every device. A text's
    states then depend on neither the machine nor the batch, beyond float32 rounding.
    """

    def __init__(self, files: ModelFiles, layers: Sequence[int]) -> None:
        self._decoder, self._captured = Decoder.load(files, "bf16"), threading.local()
        self._decoder.head = nn.Identity()
        del self._decoder.body.layers[max(layers) :]
        self._decoder.body.float()
        self._layer_count = len(layers)
        for index, layer in enumerate(layers):
            hook = partial(self._capture_output, index)
            self._decoder.body.layers[layer - 1].register_forward_hook(hook)

    def compute_means(
        self, texts: Sequence[Sequence[int]], start_id: int
    ) -> Iterator[dict[int, np.ndarray]]:
        """Yield `{index: layers by width}` batches for the nonempty token IDs in `texts`.

        A long text is read in windows. Each starts with `start_id`, whose state is omitted because
        a model gives its first token very large activations.
        """
        owners, windows = [], []
        for index, ids in enumerate(texts):
            for window in np.array_split(ids, -(-len(ids) // _WINDOW_TOKENS)):
                owners.append(index)
                windows.append(Prompt([start_id, *window.tolist()]))
        remaining, sums = Counter(owners), dict[int, Any]()
        for batch, window_sums in self._decoder.map_batches(
            lambda batch: self._sum_states(windows[batch]), [len(window.ids) for window in windows]
        ):
            for index, window_sum in zip(owners[batch], window_sums, strict=True):
                sums[index] = sums.get(index, 0) + window_sum
                remaining[index] -= 1
            finished = [index for index in sums if not remaining[index]]
            yield {index: sums.pop(index) / len(texts[index]) for index in finished}

    def _sum_states(self, windows: Sequence[Prompt]) -> list[np.ndarray]:
        """Return, for each of `windows`, the sum of its tokens' RMS-normalized states."""
        layout = PackedSequences(windows)
        self._captured.outputs = outputs = [list[Tensor]() for _ in range(self._layer_count)]
        self._decoder(self._decoder.embed_prompts(windows), layout)
        states = torch.stack([torch.cat(calls) for calls in outputs])
        states = nn.functional.rms_norm(states, states.shape[-1:])
        return [part[:, 1:].sum(1).cpu().numpy() for part in states.split(layout.lengths, 1)]

    def _capture_output(self, index: int, _: nn.Module, __: Any, output: Any) -> None:
        # Falcon-H1's layers return a tuple, and Gemma 3n's stack several residual streams.
        while isinstance(output, tuple) or output.ndim > 2:
            output = output[0]
        self._captured.outputs[index].append(output)

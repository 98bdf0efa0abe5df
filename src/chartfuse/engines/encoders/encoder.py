"""Inference of a frozen transformer on token windows, without padding and in int8 if accurate."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from chartfuse.engines.encoders import int8
from chartfuse.engines.encoders.window_tokenizer import TokenWindow, WindowTokenizer
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.pytorch.devices import select_device, select_dtype
from chartfuse.engines.pytorch.parallel import map_across_cores
from chartfuse.runtime.progress import log

_CHARACTERS_PER_GROUP = 200_000
_MIN_INT8_SIMILARITY = 0.98
_PROBE_TEXT = (
    "An 81-year-old woman was admitted with dyspnoea and swollen ankles. No fever or chest pain. "
    "BP 98/61, creatinine 2.4 mg/dL; furosemide 40 mg IV was given. Biopsy: invasive carcinoma."
)


def resolve_encoder_precision(precision: str) -> str:
    """Return "int8", "bf16" or "fp32": the `precision` on this machine, for cache keys."""
    device = select_device()
    if precision == "auto" and device.type == "cpu" and int8.is_supported():
        return "int8"
    return "bf16" if select_dtype(device, precision) == torch.bfloat16 else "fp32"


def get_max_window_size(tokenizer: Any, config: Any) -> int:
    """Return the maximum sequence length of the model with `tokenizer` and `config`."""
    positions = getattr(config, "max_position_embeddings", tokenizer.model_max_length)
    # RoBERTa's family lists two positions more than it can use.
    return int(min(tokenizer.model_max_length, positions - positions % 8))


def get_default_pooling(files: ModelFiles) -> str:
    """Return "mean" or "cls", as a sentence encoder's or ModernBERT's `files` specify."""
    if files.read_json("1_Pooling/config.json"):
        return get_sentence_pooling(files)
    return "mean" if files.read_json("config.json").get("classifier_pooling") == "mean" else "cls"


def get_sentence_pooling(files: ModelFiles) -> str:
    """Return "mean" if `files` is a sentence encoder trained with mean pooling, else "cls".

    This was the default for the saved models that do not record their pooling.
    """
    config = files.read_json("1_Pooling/config.json")
    is_mean = config.get("pooling_mode_mean_tokens") or config.get("pooling_mode") == "mean"
    return "mean" if is_mean else "cls"


def group_by_length(texts: Sequence[str]) -> Iterator[list[int]]:
    """Yield indices of `texts` in groups of bounded size and similar length, to fill batches."""
    ordered = np.array(sorted(range(len(texts)), key=lambda index: len(texts[index])))
    group = np.cumsum([len(texts[index]) for index in ordered]) // _CHARACTERS_PER_GROUP
    for indices in np.split(ordered, np.flatnonzero(np.diff(group)) + 1):
        yield indices.tolist()


class Encoder:
    """The model in `files`, loaded by the transformers class named `auto_class`, in `precision`.

    Its output for each token is the model's first output: a hidden state, or a tagger's logits.
    """

    def __init__(self, files: ModelFiles, auto_class: str, precision: str) -> None:
        import transformers

        self._device = select_device()
        self.precision = resolve_encoder_precision(precision)
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32

        def load_model() -> Any:
            model = files.load(getattr(transformers, auto_class), dtype=dtype)
            return model.to(self._device).eval().requires_grad_(False)

        self.tokenizer = files.load(transformers.AutoTokenizer)
        self._model = load_model()
        self.config = self._model.config
        if self.precision == "int8" and not self._quantize_and_verify():
            log.info("%s is inaccurate in int8, and runs in float32.", files.name)
            self._model, self.precision = load_model(), "fp32"

    def create_window_tokenizer(self, size: int, overlap: int) -> WindowTokenizer:
        """Return a tokenizer for windows of up to `size` tokens that share `overlap` tokens."""
        return WindowTokenizer(
            self.tokenizer, min(size, get_max_window_size(self.tokenizer, self.config)), overlap
        )

    def compute_outputs(self, windows: Sequence[TokenWindow]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index and the output of each of `windows`, longest first."""
        batches = list(self._split_batches(windows))
        batch_ids = ([windows[index].ids for index in batch] for batch in batches)
        map_batches = map_across_cores if self._device.type == "cpu" else map
        for batch, outputs in zip(batches, map_batches(self._run_batch, batch_ids), strict=True):
            for index, output in zip(batch, outputs, strict=True):
                yield index, output[: len(windows[index].ids)]

    def _split_batches(self, windows: Sequence[TokenWindow]) -> Iterator[list[int]]:
        """Yield index batches: of one exact length and cache-sized on a CPU, larger on a GPU."""
        step, token_budget = (1, 512) if self._device.type == "cpu" else (32, 32_768)
        lengths = [-(-len(window.ids) // step) * step for window in windows]
        ordered = sorted(range(len(windows)), key=lengths.__getitem__, reverse=True)
        for length, group in itertools.groupby(ordered, key=lengths.__getitem__):
            while batch := list(itertools.islice(group, max(token_budget // length, 1))):
                yield batch

    @torch.inference_mode()
    def _run_batch(self, batch: list[list[int]]) -> np.ndarray:
        ids, mask = pad_token_ids(batch, self.tokenizer.pad_token_id or 0)
        output = self._model(ids.to(self._device), attention_mask=mask.to(self._device))[0]
        return output.float().cpu().numpy()

    def _quantize_and_verify(self) -> bool:
        """Quantize the model, and return whether it stays accurate despite activation outliers."""
        window_tokenizer = self.create_window_tokenizer(512, 0)
        probe = [
            window_tokenizer.split_windows(window_tokenizer.tokenize_texts([_PROBE_TEXT])[0])[0].ids
        ]
        expected = self._run_batch(probe)[0]
        int8.quantize_linear_layers(self._model.base_model)
        actual = self._run_batch(probe)[0]
        # Centering keeps the component that all tokens share from hiding the error.
        expected, actual = (
            torch.tensor(states - states.mean(axis=0)) for states in (expected, actual)
        )
        return bool(torch.cosine_similarity(expected, actual).mean() >= _MIN_INT8_SIMILARITY)


def pad_token_ids(batch: Sequence[Sequence[int]], pad_id: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the token IDs in `batch`, right-padded with `pad_id`, and their attention mask."""
    lengths = np.array([len(ids) for ids in batch])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id)
    ids[mask] = np.concatenate(batch)
    return torch.from_numpy(ids), torch.from_numpy(mask).long()

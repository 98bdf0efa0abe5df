"""The text encoder, fine-tuned on one window of each encounter's notes."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, override

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from transformers import AutoConfig, AutoModel, AutoTokenizer

from chartfuse.cohort import Cohort
from chartfuse.engines.encoders.encoder import (
    get_default_pooling,
    get_max_window_size,
    get_sentence_pooling,
    pad_token_ids,
)
from chartfuse.engines.encoders.finetuning import get_default_learning_rate, load_for_tuning
from chartfuse.engines.encoders.window_tokenizer import WindowTokenizer
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.pytorch.devices import select_device
from chartfuse.features.ragged_array import to_object_array
from chartfuse.features.token_budget import TRAUMA_BUDGETS, TokenBudget, TokenizedNote, fill_window
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.heads.base import select_validation_rows
from chartfuse.methods.learner import (
    FitResult,
    Inputs,
    Learner,
    MethodSettings,
    Prediction,
    PreparedInputs,
    State,
)
from chartfuse.methods.networks.layers import Backbone, Batch, MaskedTokens
from chartfuse.methods.networks.output import PredictionNetwork
from chartfuse.outcomes.registry import get_objectives
from chartfuse.runtime.progress import log
from chartfuse.training import loop

_MIN_BUCKET_TOKENS = 32


class FinetunedEncoderSettings(MethodSettings):
    """The settings of `FinetunedEncoderLearner`."""

    window: int = Field(default=512, ge=16)
    """The encoder reads this many tokens, or its own limit if that is lower."""
    budgets: tuple[TokenBudget, ...] = Field(default=TRAUMA_BUDGETS, min_length=1)
    """These budgets divide the window among the kinds of note."""
    pooling: Literal["auto", "cls", "mean"] = "auto"
    """The window's vector is its first token's state (`cls`) or the mean of all (`mean`). `auto`
    follows the encoder's configuration."""
    learning_rate: float | None = Field(default=None, gt=0)
    """This is the peak learning rate of AdamW. The default depends on the encoder's width."""
    epochs: int = Field(default=3, ge=1)
    """Training runs for at most this many epochs, and checks the held-out loss twice in each."""
    batch_size: int = Field(default=16, ge=1)
    """Each training step uses this many encounters."""


class _PooledEncoder(Backbone):
    def __init__(self, encoder: Any, pooling: str) -> None:
        super().__init__(encoder.config.hidden_size)
        self.encoder, self.pooling = encoder, pooling

    @override
    def forward(self, batch: Batch) -> Tensor:
        states = self.encoder(batch["ids"], attention_mask=batch["mask"])[0]
        return (
            MaskedTokens(states, batch["mask"]).mean() if self.pooling == "mean" else states[:, 0]
        )


class FinetunedEncoderLearner(Learner[PredictionNetwork]):
    """Trains all weights of the encoder. Its fitted state is a new network for each fit."""

    Settings = FinetunedEncoderSettings

    @override
    def locate_models(
        self, cohort: Cohort, fitted: PredictionNetwork | None = None
    ) -> dict[str, ModelFiles]:
        return {"encoder": self._files}

    @override
    def prepare(self, cohort: Cohort, fitted: PredictionNetwork | None = None) -> PreparedInputs:
        key = ("window tokenizer", self._files, self.settings.window)
        tokenizer = self.run_context.model_pool.get_or_create(key, self._load_tokenizer)
        windows, dropped_count = [tokenizer.add_special_tokens([])] * len(cohort), 0
        note_rows = cohort.notes.select("row", "kind", "text").iter_rows()
        for row, chart in groupby(note_rows, key=lambda note: note[0]):
            _, kinds, texts = zip(*chart, strict=True)
            note_ids = tokenizer.tokenize_texts(texts)[0]
            notes = [
                TokenizedNote(kind or "", ids) for kind, ids in zip(kinds, note_ids, strict=True)
            ]
            window_ids = fill_window(notes, self.settings.budgets, tokenizer.content_size)
            windows[row] = tokenizer.add_special_tokens(window_ids)
            dropped_count += sum(map(len, note_ids)) - len(window_ids)
        if dropped_count:
            log.info("text-finetuned reads one window, and drops %s tokens.", f"{dropped_count:,}")
        return PreparedInputs(
            {"windows": to_object_array([np.array(ids, np.int32) for ids in windows])}
        )

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[PredictionNetwork]:
        settings, is_held_out = self.settings, select_validation_rows(targets, self.seed)
        network = self._build_network(targets.labels, get_default_pooling(self._files))
        network.initialize_bias(targets.y[~is_held_out])
        schedule = loop.TrainingSchedule(
            settings.learning_rate or get_default_learning_rate(self._files.load(AutoConfig)),
            settings.batch_size,
            settings.epochs,
            warmup_steps=min(len(targets) // settings.batch_size // 5, 200),
            evals_per_epoch=2,
        )
        scores = loop.train_network(
            network,
            _create_forward(network, inputs["windows"]),
            get_objectives(targets.labels),
            targets.y,
            is_held_out,
            schedule,
            self.seed,
            row_weights=targets.get_training_weights(),
        )
        return FitResult(network, scores)

    @override
    def predict(
        self, fitted: PredictionNetwork, inputs: Inputs, labels: tuple[Label, ...]
    ) -> Prediction:
        # Batching windows of similar length minimises the padding.
        order = np.argsort([len(ids) for ids in inputs["windows"]], kind="stable")
        forward = _create_forward(fitted, inputs["windows"][order])
        scores = loop.predict_rows(
            fitted, forward, get_objectives(labels), len(order), self.settings.batch_size
        )
        return Prediction([array[np.argsort(order)] for array in scores])

    @override
    def to_state(self, fitted: PredictionNetwork) -> State:
        return {"weights": loop.get_trained_weights(fitted), "pooling": fitted.body.pooling}

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> PredictionNetwork:
        network = self._build_network(
            labels, state.get("pooling") or get_sentence_pooling(self._files)
        )
        loop.load_trained_weights(network, state["weights"])
        return network

    @property
    def _files(self) -> ModelFiles:
        return self.run_context.model_pool.get_files("encoder", self.task.language)

    def _load_tokenizer(self) -> WindowTokenizer:
        tokenizer = self._files.load(AutoTokenizer)
        max_length = get_max_window_size(tokenizer, self._files.load(AutoConfig))
        return WindowTokenizer(tokenizer, min(self.settings.window, max_length), 0)

    def _build_network(self, labels: tuple[Label, ...], default_pooling: str) -> PredictionNetwork:
        pooling = self.settings.pooling.replace("auto", default_pooling)
        with loop.use_seed(self.seed), self.run_context.timings.measure_stage("load"):
            body = _PooledEncoder(load_for_tuning(self._files, AutoModel), pooling)
            network = PredictionNetwork(body, get_objectives(labels), 0, 0.1)
        return network.to(select_device())


def _create_forward(network: Any, windows: np.ndarray) -> loop.Forward:
    """Return a function that applies `network` to some rows of `windows`."""
    device, pad_id = select_device(), network.body.encoder.config.pad_token_id or 0

    def run_network(batch: np.ndarray) -> Sequence[Tensor]:
        ids, mask = pad_token_ids(list(batch), pad_id)
        return network({"ids": ids.to(device), "mask": mask.to(device)})

    def forward(rows: np.ndarray) -> Sequence[Tensor]:
        batch = windows[rows]
        if device.type != "cpu":
            return run_network(batch)
        # Bucket by powers of two, so that one long note does not pad the whole batch.
        buckets = np.array([(max(len(ids), _MIN_BUCKET_TOKENS) - 1).bit_length() for ids in batch])
        outputs = [run_network(batch[buckets == bucket]) for bucket in np.unique(buckets)]
        inverse_order = np.argsort(np.argsort(buckets, kind="stable"))
        return [torch.cat(parts)[inverse_order] for parts in zip(*outputs, strict=True)]

    return forward

"""The training loop of all networks. It takes arrays and tensors, and imports without Polars.

With a checkpoint directory, an interrupted run resumes with at most a minute lost.
"""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from chartfuse.outcomes.objective import Objective
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.progress import track_progress
from chartfuse.runtime.serialization import read_model_files, write_model_files

SAVE_INTERVAL_SECONDS = 60
Forward = Callable[[np.ndarray], Sequence[Tensor]]
"""Maps row indices to each label's raw scores."""


class Snapshot(NamedTuple):
    """The trainable weights at one step, with their held-out loss and each label's raw scores."""

    loss: float
    raw_scores: list[Tensor]
    weights: list[Tensor]


@dataclass
class TrainingState:
    """The progress of a training run."""

    best: Snapshot
    step: int = 0
    stale_count: int = 0
    """The number of validations since the best one."""

    def record_validation(self, snapshot: Snapshot) -> None:
        """Keep `snapshot` if its loss is the lowest so far, and otherwise count it as stale."""
        is_best = snapshot.loss < self.best.loss
        self.best, self.stale_count = (
            (snapshot, 0) if is_best else (self.best, self.stale_count + 1)
        )


class Checkpoint:
    """Stores `weights` and the state of `optimizer` in `directory`; with None, does nothing."""

    def __init__(
        self, directory: Path | None, weights: list[Any], optimizer: torch.optim.Optimizer
    ) -> None:
        self._directory, self._weights, self._optimizer = directory, weights, optimizer
        self._saved_at = time.monotonic()

    def load(self) -> TrainingState | None:
        """Restore the weights and the optimizer. Return None if there is no valid checkpoint."""
        if self._directory is None:
            return None
        try:
            saved = _map_leaves(read_model_files(self._directory)[0], np.ndarray, torch.tensor)
        except InputError:
            return None
        if "weights" in saved:
            for weight, saved_weight in zip(self._weights, saved["weights"], strict=True):
                weight.data.copy_(saved_weight)
            moments = {int(index): values for index, values in saved["moments"].items()}
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        return TrainingState(Snapshot(*saved["best"]), saved["step"], saved["stale"])

    def save(self, state: TrainingState, *, is_final: bool) -> None:
        """Write `state` if it `is_final`, or if `SAVE_INTERVAL_SECONDS` have passed."""
        is_due = is_final or time.monotonic() > self._saved_at + SAVE_INTERVAL_SECONDS
        if self._directory is None or not is_due:
            return
        content: dict[str, Any] = {
            "best": state.best,
            "step": state.step,
            "stale": state.stale_count,
        }
        if not is_final:
            content |= {"weights": self._weights, "moments": self._optimizer.state_dict()["state"]}
        arrays = _map_leaves(content, Tensor, lambda tensor: tensor.numpy(force=True))
        write_model_files(self._directory, arrays)
        self._saved_at = time.monotonic()


def _map_leaves(node: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key: _map_leaves(value, leaf_type, convert) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_map_leaves(value, leaf_type, convert) for value in node]
    return convert(node) if isinstance(node, leaf_type) else node


@dataclass(frozen=True)
class TrainingSchedule:
    """The hyperparameters of a training run."""

    learning_rate: float
    """The peak rate, between a linear warm-up and a linear decay."""
    batch_size: int
    epochs: int
    max_steps: int | None = None
    """Overrides `epochs` if set."""
    warmup_steps: int = 0
    weight_decay: float = 0.01
    patience: int = 3
    """For early stopping: the number of validations without a lower loss that end the run."""
    evals_per_epoch: int = 1
    """How often the held-out loss is computed in each epoch."""


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed PyTorch with `seed` inside the block, and then restore the caller's random state."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        yield


def train_network(
    network: nn.Module,
    forward: Forward,
    objectives: Sequence[Objective],
    y: np.ndarray,
    is_held_out: np.ndarray,
    schedule: TrainingSchedule,
    seed: int,
    *,
    penalty: Callable[[], Tensor] | None = None,
    checkpoint_directory: Path | None = None,
    row_weights: np.ndarray | None = None,
) -> list[np.ndarray]:
    """Train `network` with AdamW by `schedule`, and keep the weights with the best held-out loss.

    `forward` runs the network. `y` and the optional `row_weights` are rows by labels, with one of
    `objectives` for each label. The mask `is_held_out` selects the validation rows. `seed` sets
    the batches and dropout, and `penalty` is added to each batch's loss. An identical call with
    the same `checkpoint_directory` resumes the run.

    Return each label's predictions for the held-out rows, with NaN in the other rows.
    """
    training_rows, validation_rows = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    steps_per_epoch = math.ceil(len(training_rows) / schedule.batch_size)
    step_count = schedule.max_steps or schedule.epochs * steps_per_epoch
    validation_interval = math.ceil(steps_per_epoch / schedule.evals_per_epoch)
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, weight_decay=schedule.weight_decay, fused=True)
    checkpoint = Checkpoint(checkpoint_directory, weights, optimizer)
    loss_weights = np.ones(y.shape) if row_weights is None else row_weights

    def compute_batch_loss(rows: np.ndarray) -> Tensor:
        loss = _compute_loss(objectives, forward(rows), y[rows], loss_weights[rows])
        return loss + (penalty() if penalty else 0)

    def validate_weights() -> Snapshot:
        rows = validation_rows
        raw_scores = _compute_raw_scores(network, forward, rows, schedule.batch_size)
        loss = _compute_loss(objectives, raw_scores, y[rows], loss_weights[rows]).item()
        return Snapshot(loss, raw_scores, [weight.detach().clone() for weight in weights])

    state = checkpoint.load() or TrainingState(validate_weights())
    batches = _generate_batches(training_rows, steps_per_epoch, np.random.default_rng(seed))
    microbatch_count = 1
    with use_seed(seed), track_progress("training", step_count - state.step) as advance:
        for rows in itertools.islice(batches, state.step, step_count):
            if state.stale_count >= schedule.patience:
                break
            if not network.training:
                network.train()
            if checkpoint_directory:
                # Dropout then depends on the step alone, not on where the run was resumed.
                torch.manual_seed(seed * step_count + state.step)
            factor = min(
                (state.step + 1) / (schedule.warmup_steps + 1), 1 - state.step / step_count
            )
            optimizer.param_groups[0]["lr"] = schedule.learning_rate * factor
            microbatch_count = _accumulate_gradients(
                compute_batch_loss, rows, optimizer, microbatch_count
            )
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            state.step += 1
            advance(1)
            if state.step % validation_interval == 0 or state.step == step_count:
                state.record_validation(validate_weights())
            checkpoint.save(
                state, is_final=state.step == step_count or state.stale_count >= schedule.patience
            )
    for weight, best_weight in zip(weights, state.best.weights, strict=True):
        weight.data.copy_(best_weight)
    predictions = [np.full((len(y), objective.output_width), np.nan) for objective in objectives]
    held_out_predictions = _apply_inverse_links(objectives, state.best.raw_scores)
    for all_rows, held_out in zip(predictions, held_out_predictions, strict=True):
        all_rows[validation_rows] = held_out
    return predictions


def predict_rows(
    network: nn.Module,
    forward: Forward,
    objectives: Sequence[Objective],
    row_count: int,
    batch_size: int,
) -> list[np.ndarray]:
    """Return a prediction for each of `objectives`, for the rows below `row_count`.

    `forward` runs `network`, in evaluation mode, on `batch_size` rows at a time.
    """
    raw_scores = _compute_raw_scores(network, forward, np.arange(row_count), batch_size)
    return _apply_inverse_links(objectives, raw_scores)


def get_trained_weights(network: nn.Module) -> dict[str, np.ndarray]:
    """Return a copy of the trainable parameters of `network`, by name."""
    return {
        name: weight.detach().float().cpu().numpy().copy()
        for name, weight in network.named_parameters()
        if weight.requires_grad
    }


def load_trained_weights(network: nn.Module, weights: dict[str, np.ndarray]) -> None:
    """Set the trainable parameters of `network` to `weights`. A missing name raises `KeyError`."""
    for name, weight in network.named_parameters():
        if weight.requires_grad:
            weight.data.copy_(torch.tensor(weights[name]))


def _generate_batches(
    rows: np.ndarray, batches_per_epoch: int, generator: np.random.Generator
) -> Iterator[np.ndarray]:
    while True:
        yield from np.array_split(generator.permutation(rows), batches_per_epoch)


def _accumulate_gradients(
    compute_loss: Callable[[np.ndarray], Tensor],
    rows: np.ndarray,
    optimizer: torch.optim.Optimizer,
    microbatch_count: int,
) -> int:
    """Backpropagate `rows`, doubling `microbatch_count` until memory suffices, and return it."""
    while True:
        try:
            for microbatch in np.array_split(rows, min(microbatch_count, len(rows))):
                (compute_loss(microbatch) * (len(microbatch) / len(rows))).backward()
            return microbatch_count
        except torch.OutOfMemoryError:
            if microbatch_count >= len(rows):
                raise
            optimizer.zero_grad()
            microbatch_count *= 2


def _compute_raw_scores(
    network: nn.Module, forward: Forward, rows: np.ndarray, batch_size: int
) -> list[Tensor]:
    network.eval()
    with torch.no_grad():
        starts = range(0, len(rows), batch_size)
        batches = [forward(rows[start : start + batch_size]) for start in starts]
    return [torch.cat(label_scores).float().cpu() for label_scores in zip(*batches, strict=True)]


def _apply_inverse_links(
    objectives: Sequence[Objective], raw_scores: Sequence[Tensor]
) -> list[np.ndarray]:
    pairs = zip(objectives, raw_scores, strict=True)
    return [objective.apply_inverse_link(scores.double().numpy()) for objective, scores in pairs]


def _compute_loss(
    objectives: Sequence[Objective],
    raw_scores: Sequence[Tensor],
    y: np.ndarray,
    row_weights: np.ndarray,
) -> Tensor:
    """Return the weighted loss per row, summed over the labels. Unknown targets add nothing."""
    targets = torch.as_tensor(y, device=raw_scores[0].device)
    losses = [
        objective.compute_torch_loss(scores.float(), column)
        for objective, scores, column in zip(objectives, raw_scores, targets.T, strict=True)
    ]
    weights = torch.as_tensor(row_weights.T, dtype=torch.float32, device=targets.device)
    return (torch.stack(losses) * weights).sum() / len(y)

"""Cross-entropy loss with a softmax link."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, override

import numpy as np

from chartfuse.outcomes.objective import HessianProduct, Objective

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class CrossEntropy(Objective):
    """The objective for `class_count` classes. A target is a class index, or -1 if unknown.

    The compact raw score of two classes is the logit of the second.
    """

    class_count: int

    @property
    @override
    def output_width(self) -> int:
        return self.class_count

    @property
    @override
    def compact_width(self) -> int:
        return 1 if self.class_count == 2 else self.class_count

    @property
    @override
    def lightgbm_parameters(self) -> dict[str, Any]:
        if self.class_count == 2:
            return {"objective": "binary"}
        return {"objective": "multiclass", "num_class": self.class_count}

    @override
    def apply_link(self, predictions: np.ndarray, floor: float = 1e-7) -> np.ndarray:
        log_probabilities = np.log(np.clip(predictions, floor, None))
        return log_probabilities - log_probabilities.mean(axis=-1, keepdims=True)

    @override
    def apply_inverse_link(self, raw_scores: np.ndarray) -> np.ndarray:
        return np.exp(_compute_log_probabilities(raw_scores))

    @override
    def expand_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        return np.pad(raw_scores, ((0, 0), (self.class_count - raw_scores.shape[1], 0)))

    @override
    def compress_scores(self, raw_scores: np.ndarray) -> np.ndarray:
        return raw_scores[:, 1:]  # Centered logits are linearly dependent.

    @override
    def compute_baseline_scores(self, y: np.ndarray) -> np.ndarray:
        counts = np.bincount(y[y >= 0], minlength=self.class_count) + 1
        return np.log(counts / len(y), dtype=np.float32)

    @override
    def compute_loss(self, raw_scores: np.ndarray, y: np.ndarray) -> np.ndarray:
        return -_compute_log_probabilities(raw_scores)[np.arange(len(y)), ..., y]

    @override
    def compute_derivatives(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, HessianProduct]:
        width = raw_scores.shape[-1]
        probabilities = np.exp(_compute_log_probabilities(raw_scores)[..., -width:])
        one_hot = np.eye(self.class_count, dtype=raw_scores.dtype)[:, -width:].take(y, axis=0)
        residuals = probabilities - np.expand_dims(one_hot, tuple(range(1, raw_scores.ndim - 1)))
        weighted_probabilities = weights * probabilities

        def multiply_by_hessian(direction: np.ndarray) -> np.ndarray:
            mean = (probabilities * direction).sum(axis=-1, keepdims=True)
            return weighted_probabilities * (direction - mean)

        return weights * residuals, multiply_by_hessian

    @override
    def compute_loss_and_gradient(
        self, raw_scores: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        log_probabilities = _compute_log_probabilities(raw_scores)
        one_hot = np.eye(self.class_count).take(y, axis=0)
        gradient = weights[:, None] * (np.exp(log_probabilities) - one_hot)
        loss = -(weights[:, None] * one_hot * log_probabilities).sum()
        return loss, gradient[:, -raw_scores.shape[1] :]

    @override
    def compute_torch_loss(self, raw_scores: "Tensor", y: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(raw_scores, y.long(), ignore_index=-1, reduction="none")

    @override
    def compute_output_effects(self, score_effects: np.ndarray, output_index: int) -> np.ndarray:
        effects = self.expand_scores(score_effects)
        return effects[:, output_index] - np.delete(effects, output_index, axis=1).mean(axis=1)


def _compute_log_probabilities(logits: np.ndarray) -> np.ndarray:
    if logits.shape[-1] == 1:
        return -np.logaddexp(0, np.concatenate([logits, -logits], axis=-1))
    return compute_log_softmax(logits)


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    """Normalize the last axis of `logits`. Importing SciPy's would slow down every `predict`."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))

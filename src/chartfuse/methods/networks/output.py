"""The layer through which every network produces the raw scores of its labels."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from chartfuse.methods.networks.layers import Backbone, Batch, Projection
from chartfuse.outcomes.objective import Objective


class OutputLayer(nn.Module):
    """An affine map from features to raw scores, split by label according to `objectives`.

    It computes `((features - center) * scale) @ (gain * weight).T + bias + offsets`. Only `weight`
    and `bias` are trained. With `is_transposed`, `weight` is inputs by outputs. `offsets` has one
    row for each row of the data, or a single row for all.
    """

    center: Tensor | None
    scale: Tensor | None
    offsets: Tensor | None

    def __init__(
        self,
        objectives: Sequence[Objective],
        weight: np.ndarray,
        bias: np.ndarray,
        *,
        center: np.ndarray | None = None,
        scale: np.ndarray | None = None,
        offsets: np.ndarray | None = None,
        gain: float = 1.0,
        is_transposed: bool = False,
    ) -> None:
        super().__init__()
        self.objectives, self._gain, self._is_transposed = objectives, gain, is_transposed
        self.weight, self.bias = nn.Parameter(_to_tensor(weight)), nn.Parameter(_to_tensor(bias))
        for name, values in {"center": center, "scale": scale, "offsets": offsets}.items():
            self.register_buffer(name, None if values is None else _to_tensor(values))

    @classmethod
    def from_linear_heads(
        cls,
        objectives: Sequence[Objective],
        fitted_heads: Sequence[dict[str, Any]],
        center: np.ndarray,
        scale: np.ndarray,
        extra_blocks: Sequence[Any],
    ) -> Self:
        """Return the layer that equals the `fitted_heads` of `LinearHead`, one per objective.

        They were fitted on the features, standardized by `center` and `scale`, and then on
        `extra_blocks`, whose terms become fixed offsets.
        """
        pairs = zip(objectives, fitted_heads, strict=True)
        table = np.hstack([objective.expand_scores(head["weights"]) for objective, head in pairs])
        block_ends = np.cumsum([len(center), *(block.shape[1] for block in extra_blocks)])
        weight, *extra_weights, bias = np.split(table, block_ends)
        terms = (block @ part for block, part in zip(extra_blocks, extra_weights, strict=True))
        offsets = sum(terms, np.zeros((1, 1)))
        return cls(
            objectives,
            weight,
            bias,
            center=center,
            scale=scale,
            offsets=offsets,
            is_transposed=True,
        )

    def forward(self, features: Tensor, rows: np.ndarray | None = None) -> tuple[Tensor, ...]:
        """Return each label's raw scores for `features`. `rows` are their indices in `offsets`."""
        if self.center is not None:
            features = features - self.center
        if self.scale is not None:
            features = features * self.scale
        weight = self.weight * self._gain
        if self._is_transposed:
            raw_scores = features @ weight + self.bias
        else:
            raw_scores = nn.functional.linear(features, weight, self.bias)
        if self.offsets is not None:
            raw_scores = raw_scores + (
                self.offsets[rows] if len(self.offsets) > 1 else self.offsets
            )
        return raw_scores.split([objective.output_width for objective in self.objectives], dim=1)


class PredictionNetwork(nn.Module):
    """`body`, a layer of `hidden_width` units (0 for none), `dropout`, and an `OutputLayer`.

    The output layer has one group of raw scores for each of `objectives`.
    """

    def __init__(
        self, body: Backbone, objectives: Sequence[Objective], hidden_width: int, dropout: float
    ) -> None:
        super().__init__()
        self.body = body
        hidden = [nn.Linear(body.output_width, hidden_width), nn.GELU()] if hidden_width else []
        self.head = nn.Sequential(*hidden, nn.Dropout(dropout))
        initial = (Projection if body.needs_projection and not hidden_width else nn.Linear)(
            hidden_width or body.output_width,
            sum(objective.output_width for objective in objectives),
        )
        self.logits = OutputLayer(
            objectives,
            initial.weight.numpy(force=True),
            initial.bias.numpy(force=True),
            gain=initial.gain if isinstance(initial, Projection) else 1.0,
        )

    def initialize_bias(self, y: np.ndarray) -> None:
        """Start from the baseline of the targets `y`, so that no steps are spent on learning it."""
        self.logits.bias.data.copy_(_to_tensor(compute_baseline_bias(self.logits.objectives, y)))

    def forward(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return each label's raw scores for `batch`."""
        return self.logits(self.head(self.body(batch)))


def compute_baseline_bias(objectives: Sequence[Objective], y: np.ndarray) -> np.ndarray:
    """Return the output bias that predicts the baseline of each column of `y`, by `objectives`."""
    pairs = zip(objectives, y.T, strict=True)
    return np.concatenate(
        [objective.compute_baseline_scores(column) for objective, column in pairs]
    )


def _to_tensor(values: np.ndarray) -> Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)

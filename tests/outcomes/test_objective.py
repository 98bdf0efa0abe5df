import numpy as np
import pytest
import torch

from chartfuse.labels.targets import UNKNOWN
from chartfuse.outcomes.classification.objective import CrossEntropy

pytestmark = pytest.mark.parametrize("objective", [CrossEntropy(2), CrossEntropy(4)], ids=repr)
Y = np.arange(6) % 2
WEIGHTS = np.linspace(0.5, 2, len(Y))


def make_raw_scores(width, seed=0):
    return np.random.default_rng(seed).normal(size=(len(Y), width))


@pytest.mark.parametrize("width_name", ["compact_width", "output_width"])
def test_derivatives_match_finite_differences(objective, width_name):
    scores, direction = (make_raw_scores(getattr(objective, width_name), seed) for seed in (0, 1))
    gradient, multiply_by_hessian = objective.compute_derivatives(scores, Y, WEIGHTS[:, None])
    loss, same_gradient = objective.compute_loss_and_gradient(scores, Y, WEIGHTS)
    next_loss, next_gradient = objective.compute_loss_and_gradient(
        scores + 1e-7 * direction, Y, WEIGHTS
    )
    assert loss == pytest.approx(WEIGHTS @ objective.compute_loss(scores, Y))
    assert same_gradient == pytest.approx(gradient)
    assert (next_loss - loss) / 1e-7 == pytest.approx((gradient * direction).sum(), abs=1e-5)
    assert (next_gradient - gradient) / 1e-7 == pytest.approx(
        multiply_by_hessian(direction), abs=1e-5
    )


def test_linked_and_expanded_scores_give_the_same_predictions(objective):
    scores = make_raw_scores(objective.compact_width)
    predictions = objective.apply_inverse_link(scores)
    assert predictions.shape == (len(Y), objective.output_width)
    for equivalent in (objective.apply_link(predictions), objective.expand_scores(scores)):
        assert objective.apply_inverse_link(equivalent) == pytest.approx(predictions)


def test_the_torch_loss_matches_numpy_and_is_zero_for_unknown_targets(objective):
    scores, y = make_raw_scores(objective.output_width), np.r_[UNKNOWN, Y[1:]]
    losses = objective.compute_torch_loss(torch.tensor(scores), torch.tensor(y))
    assert losses.tolist() == pytest.approx([0, *objective.compute_loss(scores, Y)[1:]])

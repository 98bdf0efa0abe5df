from unittest.mock import patch

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from chartfuse import InputError
from chartfuse.labels.targets import UNKNOWN, Label, Targets
from chartfuse.methods.heads.base import TrainingSet, fit_labels
from chartfuse.methods.heads.boosted import BoostedHead
from chartfuse.methods.heads.lasso import select_columns
from chartfuse.methods.heads.linear import BatchedNewtonSolver, LinearHead
from chartfuse.methods.heads.stacking import BlendHead, MaskedAverageHead, StackingEnsemble
from chartfuse.outcomes.registry import get_outcome

HEADS = pytest.mark.parametrize("head", [LinearHead(), BoostedHead()], ids=["linear", "boosted"])


def make_outcome(class_count):
    return get_outcome(Label("y", tuple(map(str, range(class_count)))))


BINARY = make_outcome(2)


def make_dataset(class_count, row_count=400, column_count=12):
    """Only the first `class_count` columns are informative."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(row_count, column_count)).astype(np.float32)
    noise = generator.gumbel(size=(row_count, class_count))
    return x, (2 * x[:, :class_count] + noise).argmax(axis=1)


def make_binary_targets(y):
    return Targets((BINARY.label,), y[:, None], np.arange(len(y)).astype(str))


@pytest.mark.parametrize("class_count", [2, 4])
def test_each_fit_matches_scikit_learn_with_its_row_weights_and_column_scales(class_count):
    x, y = make_dataset(class_count)
    generator, objective = np.random.default_rng(1), make_outcome(class_count).objective
    weights = generator.uniform(0, 2, (len(y), 3)) * (generator.random((len(y), 3)) < 0.8)
    column_scales = (generator.random((12, 3)) < 0.8) * generator.uniform(0.1, 1, (12, 3))
    blocks = [x[:, :5], sparse.csr_array(x[:, 5:])]
    solver = BatchedNewtonSolver(blocks, y, objective, weights, column_scales)
    solver.solve(2.0)
    for fit_index, scales in enumerate(column_scales.T):
        reference = LogisticRegression(alpha=2, tol=1e-8).fit(x * scales, y, weights[:, fit_index])
        raw_scores = np.c_[x, np.ones(len(x))] @ solver.get_coefficients(fit_index)
        np.testing.assert_allclose(
            objective.apply_inverse_link(raw_scores), reference.predict_proba(x * scales), atol=0.01
        )


@HEADS
def test_out_of_fold_predictions_of_noise_are_no_better_than_chance(head):
    x, y = np.random.default_rng(0).normal(size=(300, 200)).astype(np.float32), np.arange(300) % 2
    fitted, out_of_fold = head.fit(TrainingSet([x], y, BINARY, np.arange(300) % 5))
    in_sample = head.predict(fitted, [x], BINARY)
    assert roc_auc_score(y, out_of_fold[:, 1]) < 0.6 < roc_auc_score(y, in_sample[:, 1])


@HEADS
def test_a_column_with_zero_scale_has_no_effect(head):
    x, y = make_dataset(2)
    column_scales = np.tile(np.arange(12)[:, None] > 0, 6)
    fitted, _ = head.fit(TrainingSet([x], y, BINARY, np.arange(len(y)) % 5, column_scales))
    predictions = head.predict(fitted, [x], BINARY)
    negated = np.column_stack([-x[:, 0], x[:, 1:]])
    np.testing.assert_array_equal(predictions, head.predict(fitted, [negated], BINARY))
    assert roc_auc_score(y, predictions[:, 1]) > 0.7


@HEADS
@pytest.mark.parametrize("class_count", [2, 3])
def test_the_informative_column_of_a_class_has_the_largest_effect(head, class_count):
    (x, y), outcome = make_dataset(class_count), make_outcome(class_count)
    fitted, _ = head.fit(TrainingSet([x], y, outcome, np.arange(len(y)) % 5))
    effects = head.compute_effects(fitted, [2 * np.eye(12, dtype=np.float32)[[1]]], outcome, 1)
    assert effects.shape == (12,)
    assert effects.argmax() == 1


@HEADS
def test_heads_accept_unknown_labels_zero_columns_and_a_singleton_class(head):
    y = np.array([0, 1] * 10 + [2, UNKNOWN])[:, None]
    targets = Targets((Label("y", ("a", "b", "c", "unseen")),), y, np.arange(22).astype(str))
    _, (out_of_fold,) = fit_labels(head, [np.zeros((22, 0), np.float32)], targets, 0)
    np.testing.assert_allclose(out_of_fold[:-1].sum(axis=1), 1, atol=1e-6)
    assert np.isnan(out_of_fold[-1]).all()


def test_a_single_patient_is_rejected():
    targets = Targets((BINARY.label,), np.array([[0], [1]]), np.array(["a", "a"]))
    with pytest.raises(InputError, match="Too few training patients have the label 'y'"):
        fit_labels(LinearHead(), [np.eye(2, dtype=np.float32)], targets, 0)


@pytest.mark.parametrize("class_count", [2, 3])
def test_lasso_keeps_the_signal_and_drops_most_noise(class_count):
    x, y = make_dataset(class_count, column_count=60)
    outcome = get_outcome(Label("y", tuple("abc"[:class_count])))
    is_selected = select_columns(sparse.csr_array(x), outcome.compute_selection_responses(y), 0)
    assert is_selected[:class_count].all()
    assert is_selected.sum() < 30


@pytest.mark.parametrize("dtype", [bool, float])
def test_lasso_follows_the_row_weights(dtype):
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(800, 2)), generator.logistic(size=800)
    is_weighted = np.arange(800) < 400
    x *= np.c_[is_weighted, ~is_weighted]
    responses = (2 * x.sum(axis=1) > noise).astype(dtype)[:, None]
    assert select_columns(sparse.csr_array(x), responses, 0).all()
    is_selected = select_columns(sparse.csr_array(x), responses, 0, 1.0 * is_weighted)
    assert is_selected.tolist() == [True, False]


@pytest.mark.parametrize("seed", range(3))
def test_rounding_errors_on_a_large_cohort_do_not_stall_the_solver(seed):
    generator, row_count = np.random.default_rng(seed), 200_000
    x = (generator.random((row_count, 3)) < 0.05).astype(np.float32)
    y = (generator.random(row_count) < 0.27 + 0.02 * x[:, 0]).astype(int)
    weights = BINARY.balance_weights(y, np.ones(row_count, bool))
    solver = BatchedNewtonSolver([x], y, BINARY.objective, np.column_stack([weights] * 2))
    with patch.object(solver, "_apply_step", wraps=solver._apply_step) as apply_step:
        solver.solve(1.0)
    expected = LogisticRegression(tol=1e-8).fit(x, y, weights).coef_[0]
    assert solver.get_coefficients(0)[:-1, 0] == pytest.approx(expected, abs=5e-3)
    assert apply_step.call_count <= 6


@pytest.mark.parametrize("cross_fit", [False, True])
def test_rows_that_a_member_did_not_hold_out_get_the_first_members_prediction(cross_fit):
    x, y = make_dataset(2)
    first, second = (BINARY.objective.apply_inverse_link(x[:, [column]]) for column in (2, 1))
    second[100:] = np.nan
    ensemble = StackingEnsemble(BlendHead([0.85, 0.15], cross_fit))
    _, (combined,) = ensemble.fit([[first], [second]], make_binary_targets(y), 0)
    np.testing.assert_array_equal(combined[100:], first[100:])
    assert roc_auc_score(y[:100], combined[:100, 1]) > roc_auc_score(y[:100], first[:100, 1]) + 0.05


def test_the_average_ignores_absent_members_unless_all_are_absent():
    members = [[np.tile([1 - risk, risk], (3, 1))] for risk in (0.2, 0.6)]
    is_present = np.array([[True, True], [False, True], [False, False]])
    ensemble = StackingEnsemble(MaskedAverageHead())
    (average,) = ensemble.predict([{}], members, [BINARY.label], is_present)
    assert average[:, 1] == pytest.approx([0.4, 0.6, 0.4])


def test_blend_weights_move_from_the_prior_as_the_data_grows():
    def fit_weights(row_count):
        generator = np.random.default_rng(0)
        noise, signal = generator.random((2, row_count))
        members = [np.column_stack([1 - risk, risk]) for risk in (noise, signal)]
        y = (generator.random(row_count) < signal) * 1
        data = TrainingSet(members, y, BINARY, np.arange(row_count) % 5)
        return BlendHead([1, 0], cross_fit=False).fit(data)[0]["weights"]

    assert fit_weights(10)[0] > 0.7
    np.testing.assert_allclose(fit_weights(5000), [0, 1], atol=0.1)

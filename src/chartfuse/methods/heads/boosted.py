"""Gradient-boosted trees, with the number of rounds chosen on the inner folds."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, override

import numpy as np
from scipy import sparse

from chartfuse.features.matrices import Matrix
from chartfuse.methods.heads.base import FittedHead, Head, TrainingSet
from chartfuse.methods.heads.tree_ensemble import parse_trees
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.objective import Objective

if TYPE_CHECKING:
    import lightgbm

_MAX_ROUNDS, _EARLY_STOPPING_ROUNDS = 1500, 25
_MAX_ROWS_WITHOUT_LIGHTGBM, _MIN_ROWS_FOR_THREADS = 16, 256
_MAX_SPARSE_COLUMNS = 1000
_ENTRIES_PER_TREE = 50
"""A tree reads about this many of a row's non-zero features, and at most half of them."""


class _FoldFit(NamedTuple):
    booster: lightgbm.Booster
    validation_rows: np.ndarray
    differentiate: Callable[..., Any] | None = None
    """None if LightGBM has the objective built in, and likewise `evaluate`."""
    evaluate: Callable[..., Any] | None = None


class _CustomLoss(NamedTuple):
    """LightGBM's callbacks for an objective that it lacks, on the rows of one dataset."""

    objective: Objective
    y: np.ndarray
    weights: np.ndarray

    @classmethod
    def select(cls, data: TrainingSet, rows: np.ndarray | slice) -> Self:
        weights = np.ones(len(data.y)) if data.weights is None else data.weights
        return cls(data.outcome.objective, data.y[rows], weights[rows])

    def differentiate(self, raw_scores: np.ndarray, _: lightgbm.Dataset) -> tuple[np.ndarray, ...]:
        matrix = raw_scores.reshape(len(self.y), -1)
        derivatives = self.objective.compute_gradient_and_curvature(matrix, self.y)
        return tuple((self.weights[:, None] * x).reshape(raw_scores.shape) for x in derivatives)

    def evaluate(self, raw_scores: np.ndarray, _: lightgbm.Dataset) -> tuple[str, float, bool]:
        losses = self.objective.compute_loss(raw_scores.reshape(len(self.y), -1), self.y)
        return "loss", float(np.average(losses, weights=self.weights)), False


class BoostedHead(Head):
    """LightGBM with the random `seed`. Other keyword `parameters` replace its defaults.

    If `is_flexible`, it fits `Objective.flexible_objective`.
    """

    def __init__(self, seed: int = 0, *, is_flexible: bool = False, **parameters: Any) -> None:
        self._is_flexible = is_flexible
        self._parameters = {"seed": seed, **parameters}

    @override
    def fit(self, data: TrainingSet) -> tuple[FittedHead, np.ndarray]:
        import lightgbm

        features, objective = _join_blocks(data.blocks), data.outcome.objective
        columns = _select_columns(features, data)
        features = features[:, columns]
        objective = objective.flexible_objective if self._is_flexible else objective
        # A random split is often useless, so extra trees choose among more columns.
        entry_count = _ENTRIES_PER_TREE * (2 if self._parameters.get("extra_trees") else 1)
        fraction = float(np.clip(entry_count * len(data.y) / max(features.nnz, 1), 0.15, 0.5))
        defaults = objective.lightgbm_parameters | _get_default_parameters(data, fraction)
        parameters = defaults | self._parameters
        is_custom = parameters["objective"] == "custom"
        # Binning does not depend on the label, so all fits share it.
        dataset = lightgbm.Dataset(
            features,
            np.zeros(len(data.y)) if is_custom else data.y,
            weight=data.weights,
            params=parameters,
            free_raw_data=False,
        ).construct()
        fits = []
        for fit_index, mask in enumerate(data.training_masks.T[:-1]):
            training, validation = np.flatnonzero(mask), np.flatnonzero(~mask)
            fit_parameters = _exclude_columns(parameters, data, columns, fit_index)
            booster = lightgbm.Booster(fit_parameters, dataset.subset(training.tolist()))
            booster.add_valid(dataset.subset(validation.tolist()), "held out")
            fit = _FoldFit(booster, validation)
            if is_custom:
                fit = fit._replace(
                    differentiate=_CustomLoss.select(data, training).differentiate,
                    evaluate=_CustomLoss.select(data, validation).evaluate,
                )
            fits.append(fit)
        rounds = _boost_folds(fits)
        out_of_fold = np.empty((len(data.y), objective.output_width))
        for booster, rows, *_ in fits:
            out_of_fold[rows] = _predict(
                booster, features[rows], data.outcome, num_iteration=rounds
            )
        if is_custom:
            parameters["objective"] = _CustomLoss.select(data, slice(None)).differentiate
        final = lightgbm.train(_exclude_columns(parameters, data, columns, -1), dataset, rounds)
        return {"trees": final.model_to_string(), "columns": columns}, out_of_fold

    @override
    def predict(self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome) -> np.ndarray:
        features = _join_blocks(blocks)[:, fitted.get("columns", slice(None))]
        if features.shape[0] > _MAX_ROWS_WITHOUT_LIGHTGBM:
            thread_count = 1 if features.shape[0] < _MIN_ROWS_FOR_THREADS else 0
            booster = _load_booster(fitted["trees"])
            return _predict(booster, features, outcome, num_threads=thread_count)
        raw_scores = parse_trees(fitted["trees"]).predict(features.toarray())
        return outcome.objective.apply_inverse_link(raw_scores)

    @override
    def compute_effects(
        self, fitted: FittedHead, blocks: Sequence[Matrix], outcome: Outcome, output_index: int
    ) -> np.ndarray:
        row, columns = _join_blocks(blocks).toarray(), fitted.get("columns", slice(None))
        shap_values = _load_booster(fitted["trees"]).predict(row[:, columns], pred_contrib=True)
        # The last value of each raw score is its base value, and the last column is the empty one.
        selected_effects = np.reshape(shap_values, (-1, row[:, columns].shape[1] + 1))[:, :-1].T
        score_effects = np.zeros((row.shape[1], selected_effects.shape[1]))
        score_effects[columns] = selected_effects
        return outcome.objective.compute_output_effects(score_effects[:-1], output_index)


@functools.lru_cache(maxsize=16)
def _load_booster(model_text: str) -> lightgbm.Booster:
    """Cached, because parsing `model_text` takes longer than scoring one encounter."""
    import lightgbm

    return lightgbm.Booster(model_str=model_text)


def _predict(
    booster: lightgbm.Booster, features: sparse.csr_matrix, outcome: Outcome, **options: Any
) -> np.ndarray:
    raw_scores = booster.predict(features, raw_score=True, **options)
    width = booster.num_model_per_iteration()
    return outcome.objective.apply_inverse_link(np.reshape(raw_scores, (-1, width)))


def _select_columns(features: sparse.csr_matrix, data: TrainingSet) -> np.ndarray:
    """Return the indices of the columns of `features` that trees read, with the empty last one.

    Each round costs time for every column, and the rarest flags are seldom worth a split.
    """
    counts = np.bincount(features.indices, minlength=features.shape[1])
    if data.column_scales is not None:
        counts[:-1] *= data.column_scales.any(axis=1)
    is_selected = counts >= len(data.y) / 2
    is_selected[np.argsort(-counts, kind="stable")[:_MAX_SPARSE_COLUMNS]] = True
    return np.r_[np.flatnonzero(is_selected & (counts > 0)), len(counts) - 1]


def _get_default_parameters(data: TrainingSet, feature_fraction: float) -> dict[str, Any]:
    row_count, patient_count = len(data.y), len(data.y) / data.rows_per_patient
    return {
        "learning_rate": 0.05 if patient_count < 20_000 else 0.1,
        "num_leaves": int(np.clip(np.sqrt(patient_count) / 5, 4, 63)),
        "min_data_in_leaf": int(np.clip(patient_count // 20, 2, 10) * data.rows_per_patient),
        "lambda_l2": 5.0 * data.rows_per_patient,
        "feature_fraction": feature_fraction,
        "bagging_fraction": 1.0 if row_count < 100 else max(0.8 / data.rows_per_patient**0.2, 0.5),
        "bagging_freq": 1,
        "max_bin": 63,
        "feature_pre_filter": False,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }


def _exclude_columns(
    parameters: dict[str, Any], data: TrainingSet, columns: np.ndarray, fit_index: int
) -> dict[str, Any]:
    """Return `parameters` with zero split gain for those of `columns` that the fit must not use."""
    if data.column_scales is None:
        return parameters
    is_included = data.column_scales[columns[:-1], fit_index] != 0
    return parameters | {"feature_contri": [*map(float, is_included), 0.0]}


def _boost_folds(fits: list[_FoldFit]) -> int:
    """Update all `fits` in lockstep, and return the round with the lowest validation loss."""
    fold_sizes = [len(fit.validation_rows) for fit in fits]
    best_round, best_loss = 1, np.inf
    for current_round in range(1, _MAX_ROUNDS + 1):
        for fit in fits:
            fit.booster.update(fobj=fit.differentiate)
        losses = [fit.booster.eval_valid(fit.evaluate)[0][2] for fit in fits]
        loss = np.average(losses, weights=fold_sizes)
        if loss < best_loss - 1e-5:
            best_round, best_loss = current_round, loss
        elif current_round - best_round >= _EARLY_STOPPING_ROUNDS:
            break
    return best_round


def _join_blocks(blocks: Sequence[Matrix]) -> sparse.csr_matrix:
    """Append an empty column to `blocks`, because LightGBM rejects a matrix without columns."""
    empty_column = sparse.csr_matrix((blocks[0].shape[0], 1), dtype=np.float32)
    return sparse.hstack([*map(sparse.csr_matrix, blocks), empty_column], format="csr")

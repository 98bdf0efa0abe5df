"""The coefficients of a regression on the structured inputs, as ratios with intervals."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from chartfuse.cohort.variables import NUMBER
from chartfuse.explanations.importance.input_table import MIN_PATIENT_COUNT
from chartfuse.features.extractors.structured import StructuredState
from chartfuse.features.fact_columns import get_numbers, round_to_step, select_facts
from chartfuse.features.facts import COUNT, Facts
from chartfuse.features.matrices import count_pairs, count_patients_per_column
from chartfuse.labels.targets import Targets
from chartfuse.methods.heads.glm import compute_gram, compute_hessian
from chartfuse.methods.learner import Inputs, take_rows
from chartfuse.methods.learners.early_fusion import FittedEarlyFusion
from chartfuse.methods.pipeline import FittedPipeline
from chartfuse.outcomes.base import Outcome
from chartfuse.outcomes.estimates import CRITICAL_Z
from chartfuse.outcomes.registry import get_outcome

_BLOCK = "structured"
_MAX_COVARIANCE_SIZE = 2000
"""With more coefficients, inverting their Hessian would take longer than the fit."""


class _Contrast(NamedTuple):
    """A change of `size` in `column`, and the opposite change in any `reference` column."""

    column: int
    description: str
    size: float = 1.0
    reference: int | None = None


def tabulate_coefficients(
    fitted: FittedPipeline, inputs: Inputs, rows: np.ndarray, targets: Targets
) -> Iterator[dict[str, Any]]:
    """Yield the rows of coefficients.csv, if `fitted` is a regression on structured inputs.

    It was fitted to the `rows` of `inputs`, with `targets`. An input that LASSO drops has no row.
    """
    model, state = fitted.learner_state, fitted.get_structured_state()
    if not (isinstance(model, FittedEarlyFusion) and state and "penalty" in model.heads[0]):
        return
    inputs, targets = fitted.pipeline.select_training_rows(take_rows(inputs, rows), targets)
    blocks, position = model.features.transform(inputs), model.features.names.index(_BLOCK)
    ends, keys = np.cumsum([block.shape[1] for block in blocks]), state.columns.list_keys()
    contrasts = list(_list_contrasts(fitted, state, inputs[_BLOCK], targets.patients))
    for index, (label, head) in enumerate(zip(fitted.labels, model.heads, strict=True)):
        outcome, is_known = get_outcome(label), targets.is_known[:, index]
        *parts, intercept = np.split(head["weights"].astype(np.float64), ends)
        raw_scores = sum((x @ part for x, part in zip(blocks, parts, strict=True)), intercept)
        coefficients = parts[position]
        covariance = _estimate_covariance(
            outcome,
            sparse.csr_array(blocks[position][is_known][:, coefficients.any(axis=1)]),
            raw_scores[is_known],
            targets.take(is_known),
            index,
            head["penalty"],
        )
        calibrator, objective = fitted.calibrators[index], outcome.objective
        typical = objective.apply_inverse_link(np.median(raw_scores, axis=0, keepdims=True))
        slope = calibrator.compute_local_slope(calibrator.apply(typical)[0])
        for output in outcome.main_outputs:
            mix = slope * objective.compute_output_effects(np.eye(len(intercept.T)), output.column)
            estimates = _estimate_contrasts(contrasts, coefficients, covariance, mix)
            for contrast, limits in estimates:
                limits = np.exp(limits) if outcome.predicts_risks else limits
                yield {
                    "label": label.name,
                    "class": output.class_name,
                    "name": keys[contrast.column][0],
                    "detail": keys[contrast.column][1] or None,
                    "contrast": contrast.description,
                    "measure": outcome.output_scale.coefficient_name,
                } | dict(zip(("value", "low", "high"), limits.tolist(), strict=True))


def _estimate_contrasts(
    contrasts: list[_Contrast], coefficients: np.ndarray, covariance: np.ndarray, mix: np.ndarray
) -> Iterator[tuple[_Contrast, np.ndarray]]:
    """Yield each of `contrasts` whose column is selected, with its value and limits.

    `mix` combines the raw scores into one output. `covariance` covers the selected `coefficients`.
    """
    is_selected = coefficients.any(axis=1)
    effects, positions = coefficients[is_selected] @ mix, is_selected.cumsum() - 1
    variances = np.einsum("k,ikjl,l->ij", mix, covariance, mix, optimize=True)
    for contrast in filter(lambda contrast: is_selected[contrast.column], contrasts):
        columns = contrast.column, contrast.reference
        indices = [positions[x] for x in columns if x is not None and is_selected[x]]
        changes = np.array([contrast.size, -contrast.size])[: len(indices)]
        value, margin = changes @ effects[indices], np.nan
        if variances.size:
            margin = CRITICAL_Z * np.sqrt(changes @ variances[np.ix_(indices, indices)] @ changes)
        yield contrast, np.array([value, value - margin, value + margin])


def _list_contrasts(
    fitted: FittedPipeline, state: StructuredState, facts: Facts, patients: np.ndarray
) -> Iterator[_Contrast]:
    """Yield a contrast for each number, and for each flag that many `patients` have."""
    keys, kinds = state.columns.list_keys(), fitted.pipeline.input_schema.variable_kinds
    columns = select_facts(facts, keys)
    counts = count_patients_per_column(columns.tocsr(), patients)
    bounds = np.ones((2, len(keys)))
    for index in np.flatnonzero(state.columns.is_numeric).tolist():
        bounds[:, index] = _choose_bounds(get_numbers(columns, index), state, index)
    # The block's own transform converts the bounds, which may be zero, to the model's scale.
    entries = bounds.ravel(), np.tile(np.arange(len(keys)), 2), np.arange(3) * len(keys)
    frame = pl.DataFrame(keys, facts.columns.schema, orient="row")
    bound_facts = replace(facts, values=sparse.csr_array(entries, bounds.shape), columns=frame)
    [scaled] = fitted.learner_state.features.select([_BLOCK]).transform({_BLOCK: bound_facts})
    sizes = np.diff(scaled.toarray(), axis=0)[0]
    references = {keys[index][0]: int(index) for index in np.argsort(counts, kind="stable")}
    for index, (source, detail, is_numeric) in enumerate(keys):
        is_level, reference = kinds.get(source, NUMBER) != NUMBER, references[source]
        if is_numeric and sizes[index]:
            yield _Contrast(
                index, "{1:.10g} against {0:.10g}".format(*bounds[:, index]), sizes[index]
            )
        elif is_numeric or counts[index] < MIN_PATIENT_COUNT:
            continue
        elif not is_level:
            is_count = detail == COUNT
            yield _Contrast(index, *(("doubled", np.log(2)) if is_count else ("present", 1.0)))
        elif index != reference:
            yield _Contrast(index, f"against {keys[reference][1]}", reference=reference)


def _choose_bounds(numbers: np.ndarray, state: StructuredState, index: int) -> np.ndarray:
    """Return a column's two values, or else round numbers about one standard deviation apart."""
    values, spread = np.unique(numbers[~np.isnan(numbers)]), state.spread[index]
    if len(values) <= 2:
        return values[[0, -1]]
    bounds = round_to_step(state.center[index] + np.array([0, spread]), 2.5 * spread)
    is_whole = (values == values.round()).all()
    return bounds[0].round() + np.array([0, max(np.ptp(bounds).round(), 1)]) if is_whole else bounds


def _estimate_covariance(
    outcome: Outcome,
    block: sparse.csr_array,
    raw_scores: np.ndarray,
    targets: Targets,
    label_index: int,
    penalty: float,
) -> np.ndarray:
    """Return the covariance of the coefficients as (column, score) by (column, score), or nothing.

    It is a sandwich estimate by patient. The ridge counts as a prior, which allows for its bias.
    """
    width, score_count = block.shape[1] + 1, raw_scores.shape[1]
    if width * score_count > _MAX_COVARIANCE_SIZE:
        return np.zeros((0, score_count, 0, score_count))
    design, y = sparse.hstack([block, np.ones((len(targets), 1))], "csr"), targets.y[:, label_index]
    weights = outcome.balance_weights(y, targets.get_training_weights()[:, label_index])
    ridge = np.diag(np.repeat([*[penalty] * (width - 1), 1e-6], score_count))
    bread = np.linalg.inv(
        compute_hessian(design, raw_scores, y, weights, outcome.objective) + ridge
    )
    gradient, _ = outcome.objective.compute_derivatives(raw_scores, y, weights[:, None])
    patient_ids, patients = np.unique(targets.patients, return_inverse=True)
    membership = count_pairs(patients, np.arange(len(y)), (len(patient_ids), len(y)))
    sums = sparse.hstack([membership @ (design * x[:, None]) for x in gradient.T], "csr")
    order = np.arange(width * score_count).reshape(score_count, width).T.ravel()
    meat = compute_gram(sums[:, order], np.ones(len(patient_ids))) + ridge
    return (bread @ meat @ bread).reshape(width, score_count, width, score_count)[:-1, :, :-1]

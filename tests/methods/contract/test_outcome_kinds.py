"""Every method learns a number and a time to an event beside classes, or refuses them at once."""

import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from tests.methods.contract.test_signals import list_signal_modalities
from tests.methods.planted import make_signal_table, write_cohort

OUTCOME_SETTINGS = {
    "duration": {"column": "days_followed", "unit": "d"},
    "status": "outcome",
    "censored": "censored",
    "horizons": ["30d", "90d"],
}


def make_table(modality):
    """Return charts whose `modality` determines a number, and which cause of two comes first."""
    table, rng = make_signal_table(96, noise=False), np.random.default_rng(0)
    is_severe = table[f"in_{modality}"].to_numpy() == 1
    days = rng.integers(1, 100, len(table))
    return table.with_columns(
        severe=is_severe * 1,
        stay=np.exp(1 + 2 * is_severe + rng.normal(0, 0.1, len(table))),
        days_followed=days,
        outcome=np.where(days % 8 == 0, "censored", np.where(is_severe, "death", "recovery")),
    )


def test_a_method_learns_all_kinds_together_or_refuses_them(spec, run_method, tmp_path):
    modality = list_signal_modalities(spec)[0]
    cohort = write_cohort(make_table(modality), tmp_path)
    labels, settings = ["stay", "severe", "outcome"], {"outcome": OUTCOME_SETTINGS}
    if spec.import_learner().requires_classes:
        with pytest.raises(cf.InputError, match=f"{spec.name} .* cannot predict 'stay', 'outcome'"):
            run_method(spec, tmp_path, labels, label_settings=settings)
        return
    options = {"epochs": {None: 15, "encoder": 3}.get(spec.cost.tuned_role, 1)}
    if "llm" in spec.cost.roles:
        options["modalities"] = [modality]
    results = run_method(spec, tmp_path, labels, 24, settings, **options)
    metrics = results.metrics.filter(pl.col("horizon").is_null(), pl.col("class").is_null())
    values = {(row["label"], row["metric"]): row["value"] for row in metrics.iter_rows(named=True)}
    assert values["stay", "mae_reduction"] > 0.3
    assert values["severe", "auroc"] > 0.9
    assert values["outcome", "auroc"] > 0.7

    held_out = results.evaluation.assessments[spec.name].held_out
    saved = cf.load(results.out / "models" / spec.name, results.out / "cache")
    outputs = saved.predict_proba(cohort.take(held_out.rows[:3]))
    for actual, expected in zip(outputs.values(), held_out.probabilities, strict=True):
        np.testing.assert_allclose(actual, expected[:3], rtol=1e-3, atol=1e-4)

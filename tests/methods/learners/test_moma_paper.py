import json

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import chartfuse as cf

TASK = cf.Task(labels=["y"], question="Is this patient septic?")


def make_visits(row_count, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    beds = rng.integers(1, 30, row_count)
    notes = [
        f"Bed {bed}: {'septic shock' if is_septic else 'feels well'}."
        for bed, is_septic in zip(beds, y, strict=True)
    ]
    return pl.DataFrame({"note": notes, "lactate": rng.normal(2 + 3 * y), "y": y})


@pytest.fixture
def create_moma(tiny_llm):
    models = {"llm": tiny_llm, "engine": "transformers", "agents": {"max_tokens": 3}}
    return lambda **settings: cf.method("moma-paper", **models, **settings)


def compute_test_auroc(model, **data_keys):
    test_data = make_visits(60, seed=1)
    model.fit(cf.Cohort(make_visits(100), **data_keys), TASK)
    return roc_auc_score(
        test_data["y"], model.predict_proba(cf.Cohort(test_data, **data_keys))["y"][:, 1]
    )


def test_the_tiny_preset_predicts_from_the_content_of_notes():
    complaints = ["sprained an ankle playing tennis", "is in septic shock from pneumonia"]
    notes = [f"A woman of {40 + index} {complaints[index % 2]}." for index in range(32)]
    table = make_visits(32).with_columns(note=pl.Series(notes))
    model = cf.method("moma-paper", preset="tiny", agents={"max_tokens": 24}, epochs=1)
    model.fit(
        cf.Cohort(table[:20], text=["note"]), cf.Task(labels=["y"], question="What is wrong?")
    )
    risks = model.predict_proba(cf.Cohort(table[20:], text=["note"]))["y"][:, 1]
    assert roc_auc_score(table["y"][20:], risks) > 0.85


def test_the_heads_can_use_inputs_that_the_summary_omits(create_moma):
    assert compute_test_auroc(create_moma(rank=0), features=["lactate"]) < 0.85
    assert compute_test_auroc(create_moma(rank=0, with_structured=True), features=["lactate"]) > 0.9
    assert compute_test_auroc(create_moma(rank=0, with_notes=True), text=["note"]) > 0.9


@pytest.mark.parametrize("layers", [2, 3])
def test_adapters_and_heads_reload_as_they_were_trained(create_moma, tmp_path, layers):
    """Detects a loaded classifier that has a reinitialised head, or no adapters."""
    data_keys = {"text": ["note"], "features": ["lactate"]}
    model = create_moma(
        with_notes=True, with_structured=True, layers=layers, learning_rate=3e-3, epochs=2
    )
    model.fit(cf.Cohort(make_visits(60), **data_keys), TASK).save(tmp_path / "model")
    saved = json.loads((tmp_path / "model" / "model.json").read_text())
    assert saved["details"]["predictor"]["layers with adapters"] == layers
    test_data, loaded = cf.Cohort(make_visits(10, seed=1), **data_keys), cf.load(tmp_path / "model")
    expected = model.predict_proba(test_data)["y"]
    np.testing.assert_allclose(loaded.predict_proba(test_data)["y"], expected, atol=1e-6)
    tuned = loaded.fitted.learner_state.predictor.tuned
    tuned |= {name: 0 * values for name, values in tuned.items() if "lora_B" in name}
    assert not np.allclose(loaded.predict_proba(test_data)["y"], expected, atol=1e-6)

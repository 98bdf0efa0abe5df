from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import chartfuse as cf
from chartfuse.methods.heads import auto as auto_head
from chartfuse.methods.learners import auto
from chartfuse.outcomes.folds import assign_folds, prefer_temporal_folds
from chartfuse.outcomes.targets import build_targets

TASK = cf.Task(labels=["y"])


def make_visits(row_count, seed=0):
    """Risk rises with a word, and with sodium on either side of normal. The rest is noise."""
    rng = np.random.default_rng(seed)
    sodium, septic = rng.normal(140, 5, row_count), rng.random(row_count) < 0.3
    risk = 1 / (1 + np.exp(2.5 - 2.5 * septic - ((sodium - 140) / 5) ** 2))
    words = rng.choice(["cough", "pain", "fall", "rash", "dizzy", "weak"], (row_count, 3))
    return pl.DataFrame(
        {
            "arrival": [
                datetime(2024, 1, 1) + timedelta(hours=int(hour))
                for hour in rng.permutation(row_count)
            ],
            "patient": np.arange(row_count) // 2,
            "sodium": sodium,
            "noise": rng.normal(size=row_count),
            "note": [
                " ".join([*row, "sepsis" * int(is_septic)])
                for row, is_septic in zip(words, septic, strict=True)
            ],
            "y": (rng.random(row_count) < risk).astype(int),
        }
    )


def make_cohort(table, **data_keys):
    return cf.Cohort(
        table, patient="patient", features=["sodium", "noise"], text=["note"], **data_keys
    )


@pytest.fixture
def create_model(tiny_encoder, tiny_llm):
    models = {"preset": "tiny", "encoder": tiny_encoder, "llm": tiny_llm, "engine": "transformers"}
    return lambda name, **settings: cf.method(name, agents={"max_tokens": 4}, **models, **settings)


def compute_auroc(model, table):
    return roc_auc_score(table["y"], model.predict_proba(make_cohort(table))["y"][:, 1])


@pytest.mark.parametrize("has_many_ngrams", [False, True])
def test_auto_outperforms_each_modality_and_early_fusion(
    create_model, monkeypatch, has_many_ngrams
):
    if has_many_ngrams:
        monkeypatch.setattr(auto_head, "_MAX_NGRAM_ENTRIES", 0)
    train, test = make_cohort(make_visits(600)), make_visits(1000, seed=1)
    baselines = [
        create_model("text-ngrams"),
        create_model("structured-boosted"),
        create_model("fusion-early"),
    ]
    best_baseline = max(compute_auroc(model.fit(train, TASK), test) for model in baselines)
    model = create_model("auto", effort="low").fit(train, TASK)
    assert compute_auroc(model, test) > best_baseline + 0.03
    assert ("contrasts" in model.details["weights"][0]) != has_many_ngrams


def test_the_inner_auroc_is_not_optimistic_on_random_labels(create_model):
    table = make_visits(600).with_columns(pl.col("y").shuffle(0))
    assert create_model("auto", effort="low").fit(make_cohort(table), TASK).inner_auroc < 0.58


def test_effort_and_note_length_select_the_text_blocks(create_model, monkeypatch):
    def list_text_blocks(effort):
        cohort = make_cohort(make_visits(20))
        pipeline = create_model("auto", effort=effort).build_pipeline(cohort, TASK)
        return set(pipeline.prepare(cohort).inputs) - {"structured", "ngrams"}

    assert list_text_blocks("low") == set()
    assert list_text_blocks("default") == {"words", "document"}
    monkeypatch.setattr(auto, "_MAX_ENCODER_CHARACTERS", 10)
    assert list_text_blocks("default") == {"words"}
    assert list_text_blocks("high") == {"words", "document"}


def test_the_highest_effort_adds_the_tuned_models_and_reloads(create_model, tmp_path):
    model = create_model("auto", effort="highest").fit(make_cohort(make_visits(60)), TASK)
    assert {"moma", "text-finetuned"} <= model.details.keys()
    model.save(tmp_path / "model")
    new_cohort = make_cohort(make_visits(8, seed=1))
    np.testing.assert_allclose(
        cf.load(tmp_path / "model").predict_proba(new_cohort)["y"],
        model.predict_proba(new_cohort)["y"],
        atol=1e-5,
    )


def test_contributions_name_the_predictive_word_and_variable(create_model):
    model = create_model("auto", effort="low").fit(make_cohort(make_visits(600)), TASK)
    septic = make_visits(1).with_columns(sodium=128.0, note=pl.lit("cough sepsis"))
    contributions = model.fitted.compute_contributions(make_cohort(septic), 0, 1)
    largest = {name: max(block, key=block.get) for name, block in contributions.items()}
    assert (largest["ngrams"], largest["structured"]) == ("sepsis", "sodium")


def test_temporal_inner_folds_are_ordered_and_split_no_patient():
    targets = build_targets(TASK, make_cohort(make_visits(600), time="arrival"))
    folds = assign_folds(prefer_temporal_folds(targets), 5, 0)
    assert (folds[::2] == folds[1::2]).all()
    first_times = np.minimum(targets.times[::2], targets.times[1::2])
    assert all(
        first_times[folds[::2] == fold].min() > first_times[folds[::2] == fold + 1].max()
        for fold in range(4)
    )
    small_targets = targets.take(np.arange(60))
    assert prefer_temporal_folds(small_targets) is small_targets


def test_the_cascade_summarises_only_uncertain_encounters_in_any_batch(create_model):
    cohort = make_cohort(make_visits(400))
    pipeline = create_model("moma-cascade", rank=0).build_pipeline(cohort, TASK)
    result = pipeline.fit(pipeline.prepare(cohort).inputs, build_targets(TASK, cohort))
    assert len({item.row for item in result.generations}) == pytest.approx(100, abs=2)
    new_visits = make_visits(200, seed=1)
    prediction = result.fitted.predict(make_cohort(new_visits))
    margins = np.abs(prediction.values[0][:, 1] - 0.5)
    is_summarised = np.isin(np.arange(200), [item.row for item in prediction.generations])
    assert 0.1 < is_summarised.mean() < 0.4
    assert margins[is_summarised].mean() < margins[~is_summarised].mean()
    assert not result.fitted.predict(make_cohort(new_visits.filter(~is_summarised))).generations

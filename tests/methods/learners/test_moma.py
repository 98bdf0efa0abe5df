import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import chartfuse as cf
from chartfuse.agents import pipeline
from chartfuse.engines.hub import locate_model
from chartfuse.engines.pytorch import pooling
from tests.methods.learners.test_moma_paper import TASK, compute_test_auroc, make_visits


@pytest.fixture
def create_moma(tiny_llm):
    models = {"llm": tiny_llm, "engine": "transformers", "agents": {"max_tokens": 3}}
    return lambda **settings: cf.method("moma", **models, **settings)


@pytest.fixture
def replace_summaries(monkeypatch):
    """A function that sets the summary of each chart from its `lactate`."""
    summarize_charts = pipeline.summarize_charts

    def replace(write_summary):
        def summarize(cohort, *arguments, **options):
            summaries = summarize_charts(cohort, *arguments, **options)
            summaries.texts[:] = map(write_summary, cohort.raw_encounters.get_cells("lactate", ""))
            return summaries

        monkeypatch.setattr(pipeline, "summarize_charts", summarize)

    return replace


def test_a_poor_summary_loses_neither_notes_nor_variables(create_moma):
    assert compute_test_auroc(create_moma(), features=["lactate"]) > 0.9
    assert compute_test_auroc(create_moma(), text=["note"]) > 0.95


def test_a_summary_gets_weight_only_if_it_adds_information(create_moma, replace_summaries):
    def fit_model(seed):
        def make_cohort(row_count, seed):
            visits = make_visits(row_count, seed)
            age = np.random.default_rng(seed + 10).integers(20, 90, row_count)
            return visits, cf.Cohort(visits.with_columns(age=age), features=["age"])

        model = create_moma().fit(make_cohort(200, seed)[1], TASK)
        visits, cohort = make_cohort(100, seed + 1)
        return model, roc_auc_score(visits["y"], model.predict_proba(cohort)["y"][:, 1])

    replace_summaries(lambda lactate: "septic shock" if float(lactate) > 3.5 else "feels well")
    assert fit_model(0)[1] > 0.85

    replace_summaries(lambda lactate: f"bed {str(lactate)[-1]}")
    model = create_moma().fit(cf.Cohort(make_visits(200), features=["lactate"]), TASK)
    cohort = cf.Cohort(make_visits(50, seed=1), features=["lactate"])
    (expected,) = model.fitted.predict(cohort).values
    replace_summaries(lambda lactate: f"bed {str(lactate)[-2]}")
    np.testing.assert_allclose(model.fitted.predict(cohort).values[0], expected, atol=1e-9)
    replace_summaries(lambda _: pytest.fail("A summary without weight was written."))
    np.testing.assert_allclose(model.predict_proba(cohort)["y"], expected, atol=1e-9)


def test_without_summaries_no_agent_runs(create_moma):
    model, cohort = create_moma(summaries=False), cf.Cohort(make_visits(60), text=["note"])
    assert not model.fit(cohort, TASK).fitted.predict(cohort).generations
    assert set(model.describe()["models"]) == {"predictor"}


def test_a_blend_with_adapters_reloads_with_the_same_risks(create_moma, tmp_path):
    model = create_moma(rank=2, learning_rate=3e-3, epochs=1, depth=1)
    model.fit(cf.Cohort(make_visits(60), text=["note"]), TASK).save(tmp_path / "model")
    assert len(model.fitted.learner_state.blends[0]["weights"]) == 3
    cohort = cf.Cohort(make_visits(10, seed=1), text=["note"])
    np.testing.assert_allclose(
        cf.load(tmp_path / "model").predict_proba(cohort)["y"],
        model.predict_proba(cohort)["y"],
        atol=1e-6,
    )


def test_mean_states_match_the_forward_pass_of_transformers(tiny_llm, monkeypatch):
    monkeypatch.setattr(pooling, "_WINDOW_TOKENS", 4)
    texts = [[5, 6, 7], [8, 9, 10, 11, 12, 13]]
    pooler = pooling.LayerPooler(locate_model(str(tiny_llm)), [1, 2])
    means = {key: value for batch in pooler.compute_means(texts, 3) for key, value in batch.items()}
    reference = AutoModelForCausalLM.from_pretrained(tiny_llm, dtype=torch.bfloat16).float()

    def compute_states(ids):
        states = reference(torch.tensor([[3, *ids]]), output_hidden_states=True).hidden_states
        states = torch.cat(states[1:3])[:, 1:].detach()
        return states / states.square().mean(-1, keepdim=True).sqrt()

    np.testing.assert_allclose(means[0], compute_states(texts[0]).mean(1), atol=1e-3)
    windows = [compute_states(texts[1][:3]), compute_states(texts[1][3:])]
    np.testing.assert_allclose(means[1], torch.cat(windows, 1).mean(1), atol=1e-3)


def test_the_predictor_can_have_the_layout_of_gpt2(create_moma, tiny_llm, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_llm)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=3, n_head=2)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = create_moma(predictor=str(tmp_path), summaries=False)
    assert compute_test_auroc(model, text=["note"]) > 0.95

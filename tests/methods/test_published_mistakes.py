"""Mistakes seen in published code for these methods.

Choosing an epoch on test rows, scaling before the split, and reloading with a reinitialised head
are tested for every method in contract/test_invariants.py.
"""

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModel

import chartfuse as cf
from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.labels.targets import Label
from chartfuse.methods.networks.layers import MaskedTokens, NetworkConfig, NullKeyAttention
from chartfuse.outcomes.registry import get_objectives
from chartfuse.training import lora
from chartfuse.training.loop import predict_rows, use_seed

TASK = cf.Task(labels=["y"])


def make_noise_table(row_count, variable_count, seed=0, **columns):
    rng = np.random.default_rng(seed)
    values = {f"x{index}": rng.normal(size=row_count) for index in range(variable_count)}
    return pl.DataFrame({"y": np.arange(row_count) % 2, **values, **columns})


def make_cohort(table, **data_keys):
    return cf.Cohort(
        table, features=[name for name in table.columns if name[0] == "x"], **data_keys
    )


def test_attention_over_one_key_still_depends_on_the_query():
    with use_seed(0):
        attention, queries, key = (
            NullKeyAttention(NetworkConfig()),
            torch.randn(1, 2, 64),
            torch.randn(1, 1, 64),
        )
    first, second = attention(queries, MaskedTokens(key, torch.ones(1, 1, dtype=torch.bool)))[0]
    assert (first - second).abs().max() > 0.01


def test_attention_gets_a_token_for_each_variable_and_window(tiny_encoder):
    cohort = make_cohort(make_noise_table(20, 7, note=["pain " * 40] * 20), text="note")
    model = cf.method("fusion-dual-attention", encoder=tiny_encoder, window=16, overlap=0, epochs=1)
    key_masks = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, arguments: (
            key_masks.append(arguments[1].mask) if isinstance(module, NullKeyAttention) else None
        )
    )
    with hook:
        model.fit(cohort, TASK)
    assert {int(count) for mask in key_masks for count in mask.sum(1)} == {7, 1 + 3}


def test_the_stacker_discounts_a_member_that_overfits():
    def make_noisy_cohort(seed):
        rng = np.random.default_rng(seed)
        y = np.arange(200) % 2
        is_severe = np.where(rng.random(200) < 0.8, y, 1 - y)
        return make_cohort(
            make_noise_table(200, 100, seed, note=np.where(is_severe, "severe", "mild")),
            text="note",
        )

    model = cf.method("fusion-late-stacking", features=["ngrams", "structured"]).fit(
        make_noisy_cohort(0), TASK
    )
    risks = model.predict_proba(make_noisy_cohort(1))["y"][:, 1]
    assert roc_auc_score(np.arange(200) % 2, risks) > 0.72
    assert model.inner_auroc < 0.9


def test_selection_is_repeated_in_each_inner_fold():
    model = cf.method("structured-selected").fit(make_cohort(make_noise_table(30, 100)), TASK)
    assert model.inner_auroc < 0.7


@pytest.mark.parametrize("name", ["structured", "structured-boosted"])
def test_neither_inner_nor_outer_folds_split_a_patient(name, tmp_path):
    """A patient's visits are alike and the label is noise: only a split patient is predictable."""
    visits = pl.concat([make_noise_table(80, 60, patient=np.arange(80))] * 4)
    visits.write_csv(tmp_path / "visits.csv")
    data = f"encounters = 'visits.csv'\npatient = 'patient'\nfeatures = {visits.columns[1:-1]}"
    (tmp_path / "study.toml").write_text(f"[data]\n{data}\n[task]\nlabels = ['y']\n")
    results = cf.run(tmp_path, tmp_path / "out", methods=name)
    assert results.metrics.filter(metric="auroc")["value"].item() < 0.7
    assert cf.load(tmp_path / "out" / "models" / name).inner_auroc < 0.7


def test_risks_come_from_the_difference_of_the_logits_not_from_one():
    logits = torch.tensor([[9.0, 5.0], [-5.0, 1.0]])
    objectives = get_objectives([Label("y", ("0", "1"))])
    (risks,) = predict_rows(torch.nn.Identity(), lambda rows: [logits[rows]], objectives, 2, 2)
    assert risks[0, 1] < 0.5 < risks[1, 1]


def test_the_last_state_is_the_last_unpadded_tokens_in_any_batch(tiny_llm):
    decoder = Decoder.load(locate_model(tiny_llm), "fp32")
    short, long = Prompt([10, 11, 12]), Prompt(list(range(20, 40)))
    batched = next(lora.compute_frozen_states(decoder, [short, long], 0))[0][-1]
    reference_model = locate_model(tiny_llm).load(AutoModel)
    with torch.no_grad():
        expected = reference_model(torch.tensor([short.ids])).last_hidden_state[0, -1]
    np.testing.assert_allclose(batched, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["structured", "structured-selected"])
def test_class_weights_leave_the_risks_at_the_true_prevalence(name):
    def make_rare_event_table(seed):
        table = make_noise_table(10_000, 2, seed)
        logistic_noise = np.random.default_rng(seed + 10).logistic(size=10_000)
        return table.with_columns(y=(pl.col("x0") + logistic_noise > 3).cast(pl.Int8))

    test_table = make_rare_event_table(1)
    model = cf.method(name).fit(make_cohort(make_rare_event_table(0)), TASK)
    risks = model.predict_proba(make_cohort(test_table))["y"][:, 1]
    assert test_table["y"].mean() < 0.1
    assert risks.mean() == pytest.approx(test_table["y"].mean(), abs=0.015)

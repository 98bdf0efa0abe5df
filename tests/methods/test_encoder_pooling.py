import numpy as np
import pytest

import chartfuse as cf
from chartfuse.methods.saving import read_model, write_model
from tests.methods.planted import make_signal_table
from tests.tiny_encoders import save_encoder

COHORT = cf.Cohort(make_signal_table(32), id="visit", text=["note"])
TASK = cf.Task(labels=["in_notes"])


def remove_pooling(state):
    if isinstance(state, dict):
        return {key: remove_pooling(value) for key, value in state.items() if key != "pooling"}
    return [*map(remove_pooling, state)] if isinstance(state, list) else state


@pytest.mark.parametrize("method", ["text-cls", "text-finetuned"])
def test_modernbert_is_pooled_as_configured_unless_a_saved_model_predates_that(method, tmp_path):
    encoder = save_encoder(tmp_path / "encoder", "modernbert", classifier_pooling="mean")
    risks = {}
    for pooling in ("auto", "mean", "cls"):
        model = cf.method(method, encoder=encoder, precision="fp32", pooling=pooling)
        risks[pooling] = model.fit(COHORT, TASK).predict_proba(COHORT)
        model.save(tmp_path / pooling)
    np.testing.assert_equal(risks["auto"], risks["mean"])
    np.testing.assert_equal(cf.load(tmp_path / "auto").predict_proba(COHORT), risks["mean"])
    assert not np.allclose(risks["cls"]["in_notes"], risks["mean"]["in_notes"])

    content = read_model(tmp_path / "cls")
    content["settings"]["pooling"], content["state"] = "auto", remove_pooling(content["state"])
    write_model(tmp_path / "cls", content)
    np.testing.assert_equal(cf.load(tmp_path / "cls").predict_proba(COHORT), risks["cls"])

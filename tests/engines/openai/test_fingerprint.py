"""New weights under an old name."""

import numpy as np
import pytest

from chartfuse.methods.provenance import check_revisions, pin_models

CHAT = [{"role": "user", "content": "Fever and cough."}]


def load_weights(server, seed, has_logprobs):
    """Give `server` the answers of the model `seed`, with new rounding noise in each."""
    noise = np.random.default_rng(len(server.headers))

    def respond_to_probe(handler, body):
        if not has_logprobs and body.get("logprobs"):
            return handler.send_json(400)
        values = -np.random.default_rng(seed).uniform(1, 6, 10) + noise.normal(0, 0.1, 10)
        top = [{"token": f"t{index}", "logprob": value} for index, value in enumerate(values)]
        top.append({"token": "masked", "logprob": float("nan")})
        logprobs = {"content": [{"top_logprobs": top}]} if has_logprobs else None
        return server.build_completion(body, "A" if has_logprobs else f"t{seed}", logprobs=logprobs)

    server.respond_to_probe = respond_to_probe
    server.respond = lambda _, body: server.build_completion(body, f"model {seed}")


@pytest.mark.parametrize("has_logprobs", [True, False])
def test_each_models_replies_are_cached_separately(server, create_client, has_logprobs):
    for seed in (1, 1, 2, 1, 2):
        load_weights(server, seed, has_logprobs)
        assert create_client().generate("agent", [CHAT], 8)[0].text == f"model {seed}"
    assert len(server.requests) == 2


def test_a_saved_model_warns_of_new_weights(server, create_client, caplog):
    def locate_models(seed):
        load_weights(server, seed, has_logprobs=True)
        return {"llm": create_client().files}

    pins = pin_models(locate_models(1))
    check_revisions("moma", pins, locate_models(1))
    assert not caplog.text
    check_revisions("moma", pins, locate_models(2))
    assert "answers fixed probes differently" in caplog.text

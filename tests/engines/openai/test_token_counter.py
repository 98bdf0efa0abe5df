import pytest

from chartfuse import InputError
from chartfuse.engines.openai import tokens

NOTE = "Cholangiocarcinoma with hyperbilirubinaemia"
CHAT = [{"role": "user", "content": NOTE}]


def tokenize_like_vllm(handler, body):
    if "prompt" not in body or body["model"] != "clinical":
        return handler.send_json(400)
    return {"tokens": [1] * (len(body["prompt"].split()) + body.get("add_special_tokens", True))}


def test_counts_and_the_context_length_come_from_the_server_unless_disabled(server, create_client):
    server.tokenize, server.model_fields = tokenize_like_vllm, {"max_model_len": 1000}
    assert create_client().count_tokens([NOTE, ""]) == [3, 0]
    assert create_client().count_free_tokens(CHAT, 100) == 1000 - 100 - 3 - 4 - 8
    client = create_client(server_tokenizer=False)
    assert client.count_tokens([NOTE]) == [tokens.estimate_max_tokens(NOTE)]
    expected = client.run_context.agents.context - tokens.estimate_max_chat_tokens(CHAT)
    assert client.count_free_tokens(CHAT, 0) == expected


@pytest.mark.parametrize("status", [200, 307, 403, 404])
def test_a_server_without_a_tokenizer_gets_no_chart_there(server, create_client, status):
    bodies = []
    server.tokenize = lambda handler, body: (bodies.append(body), handler.send_json(status))[1]
    assert create_client().count_tokens([NOTE]) == [tokens.estimate_max_tokens(NOTE)]
    assert bodies
    assert NOTE not in str(bodies)


def test_an_outage_is_not_mistaken_for_a_missing_tokenizer(server, create_client):
    server.tokenize = lambda handler, _: handler.send_json(503)
    with pytest.raises(InputError, match="answered 503"):
        create_client(retries=0).count_tokens([NOTE])

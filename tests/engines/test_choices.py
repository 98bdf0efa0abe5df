"""The probabilities of replies of several tokens, against transformers' own forward pass."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from chartfuse.agents.client import LanguageModelClient
from chartfuse.engines.backend import ChoiceRequest
from chartfuse.engines.pytorch.decoder import PackedDecoder
from chartfuse.engines.settings import ModelSettings
from chartfuse.run_context import RunContext

NOTE = "The patient has a cough and a fever since Monday. " * 4
REQUESTS = [
    ChoiceRequest([{"role": "user", "content": content}], options)
    for content, options in [
        (NOTE + "Which class?", ["T1", "T12", "T2", "Unknown"]),
        ("No complaints. Fever?", ["Yes", "No"]),
        (NOTE + "Fever?", ["Yes", "No"]),
    ]
]


def create_client(llm):
    return LanguageModelClient(RunContext(ModelSettings(llm=llm, engine="transformers")))


@torch.no_grad()
def decode_constrained(model, chat_format, request):
    (prompt,) = chat_format.encode_chats([request.chat])
    replies = [[*ids, chat_format.tokenizer.eos_token_id] for ids in chat_format.encode(request[1])]
    for reply in replies:
        logits, probability = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :], 1
        for length, token in enumerate(reply):
            allowed = list({other[length] for other in replies if other[:length] == reply[:length]})
            probability *= logits[length, allowed].softmax(-1)[allowed.index(token)].item()
        yield probability


def test_probabilities_equal_constrained_decoding_in_any_batch(tiny_llm):
    client, model = create_client(tiny_llm), AutoModelForCausalLM.from_pretrained(tiny_llm)
    for request, together in zip(REQUESTS, client.score_choices("a", REQUESTS), strict=True):
        expected = list(decode_constrained(model, client.chat_format, request))
        (alone,) = create_client(tiny_llm).score_choices("a", [request])
        np.testing.assert_allclose([together, alone], [expected, expected], atol=1e-5)
        assert together.sum() == pytest.approx(1)


def test_questions_about_one_note_share_its_tokens(tiny_llm, monkeypatch):
    token_counts, forward = [], PackedDecoder.forward

    def count_tokens(self, embedded, layout):
        token_counts.append(len(embedded))
        return forward(self, embedded, layout)

    monkeypatch.setattr(PackedDecoder, "forward", count_tokens)
    client = create_client(tiny_llm)
    client.score_choices("a", REQUESTS)
    (note_length,) = client.count_tokens([NOTE])
    prompts = client.chat_format.encode_chats([chat for chat, _ in REQUESTS])
    assert sum(token_counts) < sum(map(len, prompts)) - note_length

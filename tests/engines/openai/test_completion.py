"""Validation of a server's replies: reasoning, truncation, and degenerate output."""

import math

import pytest
from PIL import Image

from chartfuse import InputError
from chartfuse.agents.agent import Agent
from chartfuse.agents.images import VisionModelClient
from chartfuse.engines.backend import ChoiceRequest
from chartfuse.engines.registry import find_chat_model
from chartfuse.labels.task import Task
from chartfuse.runtime.errors import ChartError

CHAT = [{"role": "user", "content": "Fever and cough."}]


def build_logprobs(**probabilities):
    tokens = [
        {"token": token, "logprob": math.log(probability)}
        for token, probability in probabilities.items()
    ]
    return {"logprobs": {"content": [{"top_logprobs": tokens}]}}


@pytest.mark.parametrize(
    "content",
    [
        "<think>Is it flu?</think>\n\nPneumonia.",
        "Is it flu?\n</think>Pneumonia.",
        "[THINK]Is it flu?[/THINK]Pneumonia.",
        "<unused94>thought\nIs it flu?<unused95>Pneumonia.",
        "<|channel|>analysis<|message|>Flu?<|end|><|channel|>final<|message|>Pneumonia.",
    ],
)
def test_reasoning_is_removed_from_the_answer(server, create_client, content):
    server.respond = lambda _, body: server.build_completion(body, content)
    assert create_client().generate("agent", [CHAT], 16)[0].text == "Pneumonia."


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (
            {"content": "<think>Is it", "finish": "length", "completion_tokens": 16},
            "reasoning used all the reply tokens",
        ),
        ({"content": "", "message": {"reasoning": "Is it"}}, "reasoning used all the reply tokens"),
        (
            {"content": "", "message": {"reasoning_content": "Is it"}},
            "reasoning used all the reply tokens",
        ),
        ({"content": " \n"}, "is empty"),
        ({"finish": "length", "completion_tokens": 9}, "truncated a reply after 9 of 16 tokens"),
        ({"content": "<pad><pad><pad>"}, "only punctuation or special tokens"),
        ({"content": "!!!!!!!!"}, "only punctuation or special tokens"),
        ({"finish": "abort"}, "aborted a reply"),
        ({"completion_tokens": None}, r"without a valid usage\.completion_tokens"),
    ],
)
def test_an_invalid_reply_is_rejected_and_not_cached(server, create_client, reply, message):
    respond_normally, server.respond = (
        server.respond,
        lambda _, body: server.build_completion(body, **reply),
    )
    with pytest.raises(InputError, match=message):
        create_client().generate("agent", [CHAT], 16)
    server.respond = respond_normally
    assert create_client().generate("agent", [CHAT], 16)[0].text == "about Fever and cough."


@pytest.mark.parametrize("cause", ["bad request", "too long", "content filter"])
def test_a_rejected_chat_is_a_chart_error_and_the_other_replies_are_cached(
    server, create_client, cause
):
    def respond(handler, body):
        if body["messages"] != CHAT:
            return server.build_completion(body)
        if cause == "content filter":
            return server.build_completion(body, finish="content_filter")
        message = "Input exceeds the maximum allowed length" if cause == "too long" else "No."
        return handler.send_json(400, {"error": message})

    chats = [CHAT, *([{"role": "user", "content": f"chart {n}"}] for n in range(5))]
    server.respond = respond
    expected = {"bad request": "answered 400", "too long": "exceeds its context"}.get(cause, cause)
    with pytest.raises(ChartError, match=expected):
        create_client(concurrency=1).generate("agent", chats, 16)
    create_client().generate("agent", chats[1:], 16)
    assert len(server.requests) == len(chats)


def test_a_finished_reply_of_long_words_is_not_truncated(server, create_client):
    reply = "Cholangiocarcinoma, hyperbilirubinaemia, thrombocytopenia. Verdict: admitted"
    server.respond = lambda _, body: server.build_completion(body, reply, completion_tokens=9)
    assert create_client().generate("agent", [CHAT], 10)[0].text == reply


def test_requests_disable_penalties_unless_the_study_sets_them(server, create_client):
    create_client(request={"presence_penalty": 0.5}).generate("agent", [CHAT], 16)
    names = ("frequency_penalty", "repetition_penalty", "presence_penalty")
    assert [server.requests[0][name] for name in names] == [0, 1, 0.5]


def test_an_empty_reply_is_a_chart_error_and_the_other_replies_are_cached(server, create_client):
    chats = [CHAT, *([{"role": "user", "content": f"chart {n}"}] for n in range(5))]
    server.respond = lambda _, body: server.build_completion(
        body, "" if body["messages"] == CHAT else "a"
    )
    with pytest.raises(ChartError):
        create_client(concurrency=1).generate("agent", chats, 16)
    create_client().generate("agent", chats[1:], 16)
    assert len(server.requests) == len(chats)


@pytest.mark.parametrize("kept_tokens", [1024, 514], ids=["to the context", "to half of it"])
def test_prompt_truncation_is_detected_before_a_chart_is_sent(server, create_client, kept_tokens):
    def respond(_, body):
        completion = server.build_completion(body)
        return (
            completion
            if completion["usage"]["prompt_tokens"] < 1024
            else server.build_completion(body, max_prompt_tokens=kept_tokens)
        )

    server.respond = respond
    create_client().generate("agent", [[{"role": "user", "content": "pain " * 900}]], 16)
    server.requests.clear()
    with pytest.raises(
        InputError, match=f"truncated a chat .* to {kept_tokens}.* lower agents.context"
    ):
        create_client().generate("agent", [CHAT, [{"role": "user", "content": "pain " * 1030}]], 16)
    assert "pain" not in str(server.requests)


def test_truncation_is_detected_if_the_token_estimate_is_too_low(server, create_client):
    def respond(_, body):
        completion = server.build_completion(body, max_prompt_tokens=1024)
        if "ᚠ" in body["messages"][0]["content"]:
            completion["usage"]["prompt_tokens"] = 1024
        return completion

    server.respond = respond
    with pytest.raises(InputError, match="truncated a chat"):
        create_client().generate("agent", [[{"role": "user", "content": "ᚠ" * 400}]], 16)


def test_a_server_that_ignores_images_is_detected(server, create_client, tmp_path):
    Image.new("L", (8, 8)).save(tmp_path / "xray.png")
    server.respond = lambda _, body: server.build_completion(body, "Normal.", max_prompt_tokens=6)
    run_context = create_client().run_context
    with pytest.raises(InputError, match="ignores images"):
        VisionModelClient(
            run_context, find_chat_model(run_context.model_pool, "vision")
        ).describe_images("a", [CHAT], [tmp_path / "xray.png"], 9)


def test_condensing_terminates_if_replies_exceed_their_limit(server, create_client):
    server.respond = lambda _, body: server.build_completion(body, "12.5 " * 300)
    agent = Agent("text", Task(), create_client().run_context)
    (text,), _ = agent.condense_texts(["Fever. " * 200], [40])
    assert 0 < agent.llm.count_tokens([text])[0] <= 44


def test_class_probabilities_add_spellings_and_leave_none_at_zero(server, create_client):
    probabilities = build_logprobs(**{"The": 0.4, "1": 0.2, " 1": 0.1, "0": 0.15, "a": 0.1})
    server.respond = lambda _, body: server.build_completion(body, "The", "length", **probabilities)
    assert create_client().score_options("a", [CHAT], ["0", "1", "2"])[0] == pytest.approx(
        [0.3, 0.6, 0.1]
    )


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"content": "1"}, "no token probabilities"),
        ({"content": "The", **build_logprobs(The=0.9)}, "No class is among"),
        ({"content": "<think>", **build_logprobs(**{"1": 0.1})}, "reasons before it chooses"),
    ],
)
def test_missing_class_probabilities_are_an_error(server, create_client, reply, message):
    server.respond = lambda _, body: server.build_completion(body, **reply)
    with pytest.raises(InputError, match=message):
        create_client().score_options("a", [CHAT], ["0", "1"])


def test_options_of_several_tokens_are_listed_under_letters(server, create_client):
    probabilities = build_logprobs(A=0.1, B=0.3, Yes=0.4, No=0.1)
    server.respond = lambda _, body: server.build_completion(body, "A", "length", **probabilities)
    requests = [ChoiceRequest(CHAT, ["type 1", "type 2"]), ChoiceRequest(CHAT, ["Yes", "No"])]
    lettered, plain = create_client().score_choices("a", requests)
    assert [*lettered, *plain] == pytest.approx([0.25, 0.75, 0.8, 0.2])
    assert [body["messages"][-1]["content"] for body in server.requests] == [
        "Fever and cough.\nA. type 1\nB. type 2\nReply with the letter alone.",
        "Fever and cough.",
    ]

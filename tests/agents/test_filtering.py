import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse.agents.evidence.filtering import SentenceFilter, filter_description
from chartfuse.agents.evidence.sources import EvidenceSource
from chartfuse.agents.generation import Generation

NOTE = "A 71-year-old woman fell on the stairs. Temperature 37.26. She has pneumonia."
QUESTION = "Will this patient with pneumonia need intensive care?"
TOKEN_LIMIT = 20


def filter_reply(reply, new_tokens=5, keeps_verdict=False):
    charts = [[EvidenceSource("notes", "Note", NOTE)]]
    generation = Generation(0, "aggregator", [], reply, 9, new_tokens, source=f"Notes:\n{NOTE}")
    sentence_filter = SentenceFilter(charts, QUESTION, keeps_verdict=keeps_verdict)
    return sentence_filter.filter_reply(generation, TOKEN_LIMIT)


@pytest.mark.parametrize(
    "sentence",
    [
        "Her temperature is 39.",
        "Her temperature is 37.3.",
        "The woman fell on the stairs and came by ambulance.",
        "The woman with pneumonia was admitted.",
        "The woman with pneumonia needs intensive care.",
        "The woman has severe pneumonia.",
        "Her temperature is elevated.",
        "Verdict: yes.",
    ],
)
def test_an_unsupported_sentence_is_dropped_and_recorded(sentence):
    generation = filter_reply(f"She fell on the stairs. {sentence} She has pneumonia.")
    assert generation.text == "She fell on the stairs. She has pneumonia."
    assert generation.dropped == (sentence,)


def test_a_requested_verdict_is_kept():
    reply = "She has pneumonia. Verdict: 1"
    assert filter_reply(reply, keeps_verdict=True).text == reply


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("She has pneumonia. She fell on the", "She has pneumonia."),
        ("She has pneumonia, and a temperature of 37.", "She has pneumonia …"),
        ("She has pneumonia.", "She has pneumonia."),
    ],
)
def test_a_clause_that_the_token_limit_cut_off_is_left_out(reply, expected):
    assert filter_reply(reply, new_tokens=TOKEN_LIMIT).text == expected


@pytest.mark.parametrize("reply", ["", "He takes insulin."])
def test_a_reply_without_a_supported_sentence_is_replaced_by_an_excerpt(reply):
    assert filter_reply(reply).text == "A 71-year-old woman fell on the stairs. Temperature 37.26."


@given(st.lists(st.sampled_from([*NOTE.split(), "\n", "1.", "37", "72", "2)", "-"])).map(" ".join))
def test_no_summary_is_empty_or_has_a_number_that_the_chart_lacks(reply):
    text = filter_reply(reply).text
    assert text
    assert set(re.findall(r"\d+(?:\.\d+)?", text)) <= {"71", "37.26"}


def test_an_image_description_repeats_no_question_and_has_no_number():
    reply = "The patient with pneumonia needs intensive care. The lungs are dark. A 3 cm mass."
    generation = filter_description(Generation(0, "images", [], reply, 9, 5), QUESTION, TOKEN_LIMIT)
    assert generation.text == "The lungs are dark."

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse.agents.evidence import check_summary

NOTE = """A 71-year-old woman fell on the stairs. She denies chest pain, cough or fever.
On arrival her blood pressure was 148/92, heart rate 104 and temperature 37.26.
CT of the chest shows three fractured ribs on the left and a small
pneumothorax, but no hemothorax. The urine culture was negative. Stage pT2 melanoma in 2015."""
LABS = "• sodium 128 mmol/L low\n• potassium 4.1 mmol/L\n• leukocytes 12,400"


def list_flags(sentence, sources=(NOTE, LABS)):
    (claim,) = check_summary(sentence, sources)
    return [(flag.kind, sentence[flag.start : flag.end]) for flag in claim.flags]


@pytest.mark.parametrize(
    "sentence",
    [
        "The patient is a woman aged 71 who had a fall on the stairs.",
        "There was no fever or cough.",
        "BP was 148/92 with a pulse of 104.",
        "Temperature was 37.3.",
        "She has 3 left rib fractures and a pneumothorax without hemothorax.",
        "Sodium is decreased at 128, and WBC is 12400.",
        "There is no evidence of alcohol use.",
    ],
)
def test_a_faithful_rewording_is_not_flagged(sentence):
    assert list_flags(sentence) == []


@pytest.mark.parametrize(
    ("sentence", "flag"),
    [
        ("Her heart rate was 140.", ("number", "140")),
        ("Potassium is 128 mmol/L.", ("number", "128")),
        ("CT shows five fractured ribs.", ("number", "five")),
        ("She had a stage pT4 melanoma.", ("number", "pT4")),
        ("She reports a cough.", ("contradiction", "cough")),
        ("CT shows no pneumothorax.", ("contradiction", "pneumothorax")),
        ("The urine culture was positive.", ("contradiction", "culture")),
        ("There are fractured ribs on the right.", ("contradiction", "right")),
        ("Sodium is elevated.", ("contradiction", "elevated")),
        ("CT shows fractured ribs and pneumonia.", ("finding", "pneumonia")),
        ("He takes insulin for diabetes.", ("no source", "He takes insulin for diabetes.")),
    ],
)
def test_an_unsupported_statement_is_flagged_at_its_span(sentence, flag):
    assert flag in list_flags(sentence)


def test_french_negation_is_detected():
    note = ["Patient de 80 ans, sans fièvre. La créatinine est à 1,8 mg/dL."]
    assert list_flags("Il n'a pas de fièvre.", note) == list_flags("Créatinine à 1.8.", note) == []
    assert list_flags("Il a de la fièvre.", note) == [("contradiction", "fièvre")]


def test_a_sentence_links_to_its_passage_across_a_wrapped_line_and_headings_are_skipped():
    summary = "**Summary:**\n1. There is a small pneumothorax.\n- Sodium is low."
    first, second = check_summary(summary, [NOTE, LABS])
    assert summary[first.start : first.end] == "There is a small pneumothorax."
    (link,) = first.links
    assert NOTE[link.start : link.end].startswith("CT of the chest")
    assert NOTE[link.start : link.end].endswith("no hemothorax.")
    assert [LABS[link.start : link.end] for link in second.links] == ["sodium 128 mmol/L low"]


TEXT = st.lists(
    st.sampled_from([*NOTE.split(), "\n", "(", "²", "ß", "9" * 400, "½", "٣"]) | st.text(max_size=3)
).map(" ".join)


@given(TEXT, TEXT)
def test_spans_are_ordered_and_within_their_texts(summary, source):
    offset = 0
    for claim in check_summary(summary, [source]):
        assert offset <= claim.start < claim.end <= len(summary)
        assert all(claim.start <= flag.start < flag.end <= claim.end for flag in claim.flags)
        assert all(0 <= link.start < link.end <= len(source) for link in claim.links)
        offset = claim.end

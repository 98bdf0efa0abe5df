import re

from hypothesis import given
from hypothesis import strategies as st

from chartfuse.agents.passage_selection import (
    OMISSION_MARK,
    compute_excerpt_length,
    select_passages,
)

FILLER = "\n".join(f"On day {day} the dressing was changed." for day in range(200))
LINES = st.sampled_from(
    [
        "Plan:",
        "## Assessment",
        "\n[Progress note, 3 d earlier]",
        "- aspirin 75 mg",
        "No fever. Severe cough.",
        "Allergies: latex",
        "and then",
        "x" * 500,
        "pain " * 90,
        "",
    ]
)


def test_short_notes_are_unchanged():
    assert select_passages(FILLER, "fracture", len(FILLER)) == FILLER


def test_the_query_decides_which_sentence_is_kept():
    findings = [f"A {a}{b}{a}oma was seen." for a in "bcdfghjklm" for b in "aeiou"]
    notes = "\n".join([*findings[:20], "She drinks whisky.", "She plays tennis.", *findings[20:]])
    for query, unexpected in [("whisky", "tennis"), ("tennis", "whisky")]:
        excerpt = select_passages(notes, query, 300)
        assert query in excerpt and unexpected not in excerpt


def test_a_sentence_keeps_its_note_and_its_headings():
    history = f"[Clinic, 90 d earlier]\n{FILLER}\nFamily history:\nMother:\n{FILLER}\nHad a stroke."
    excerpt = select_passages(f"{history}\n\n[Ward]\nStatus: calm", "stroke", 300)
    parts = ["[Clinic, 90 d earlier]", "Family history:\nMother:", "Had a stroke."]
    assert re.search(".*".join(map(re.escape, parts)), excerpt, re.DOTALL)


def test_the_end_of_a_long_sentence_keeps_its_negation():
    sentence = f"No evidence of {'swelling, redness, ' * 15}or fracture."
    assert sentence in select_passages(f"{FILLER}\n{sentence}", "fracture", 300)


@given(st.lists(LINES | st.text(max_size=30), max_size=80))
def test_an_excerpt_is_verbatim_ordered_and_within_its_length(lines):
    notes = "\n".join(lines)
    excerpt = select_passages(notes, "cough", 300)
    kept = "".join(excerpt.replace(OMISSION_MARK, "").split())
    characters = iter(notes)
    assert all(character in characters for character in kept)
    assert sum(map(str.isalnum, kept)) <= compute_excerpt_length(len(notes), 300)

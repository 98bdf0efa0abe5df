from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse import InputError, method
from chartfuse.features.token_budget import TRAUMA_BUDGETS, TokenBudget, TokenizedNote, fill_window


def count_tokens_by_note(*notes, budgets=TRAUMA_BUDGETS):
    """Return `(note index, tokens read)` in reading order, for `(kind, length)` notes."""
    tokenized = [
        TokenizedNote(kind, [index] * length) for index, (kind, length) in enumerate(notes)
    ]
    return list(Counter(fill_window(tokenized, budgets, 510)).items())


def test_emergency_notes_get_300_longest_first_and_radiology_the_rest_earliest_first():
    counts = count_tokens_by_note(
        ("Radiology", 100), ("ED note", 200), ("CT chest", 400), ("Emergency", 250)
    )
    assert counts == [(3, 250), (1, 50), (0, 100), (2, 110)]


def test_unused_tokens_go_to_the_other_budget_and_then_to_other_notes():
    assert count_tokens_by_note(("ED", 900), ("radiology", 10)) == [(0, 500), (1, 10)]
    assert count_tokens_by_note(("ED", 10), ("radiology", 900), ("progress", 50)) == [
        (0, 10),
        (1, 500),
    ]
    assert count_tokens_by_note(("ED", 10), ("scheduled", 900)) == [(0, 10), (1, 500)]


def test_a_study_can_set_budgets():
    budgets = [TokenBudget(order="latest"), TokenBudget(kinds="^nursing$", tokens=10)]
    counts = count_tokens_by_note(("a", 400), ("Nursing", 90), ("b", 400), budgets=budgets)
    assert counts == [(2, 400), (0, 100), (1, 10)]


@given(st.lists(st.tuples(st.sampled_from(["ED", "radiology", ""]), st.integers(0, 600))))
def test_the_window_is_filled_if_there_are_enough_tokens(notes):
    assert sum(count for _, count in count_tokens_by_note(*notes)) == min(
        510, sum(size for _, size in notes)
    )


def test_an_invalid_pattern_is_rejected():
    with pytest.raises(InputError, match="not a regular expression"):
        method("text-finetuned", budgets=[{"kinds": "("}])

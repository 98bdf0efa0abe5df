import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse.entities.scores import compute_span_scores
from chartfuse.entities.tags import Mention, decode_labels, encode_labels, find_words

WORDS = np.array([(3 * index, 3 * index + 2) for index in range(30)])


@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.integers(1, 3),
            st.sampled_from(["Sign", "B-cell"]),
            st.sampled_from(["present", "negated", "uncertain"]),
        ),
        max_size=6,
    )
)
def test_mentions_that_do_not_overlap_round_trip_through_labels(runs):
    mentions, index = [], 0
    for gap, length, type_name, assertion in runs:
        index += gap + length
        mentions.append(Mention(3 * (index - length), 3 * index - 1, type_name, assertion))
    assert decode_labels(WORDS, encode_labels(WORDS, mentions)) == mentions


@pytest.mark.parametrize(
    "labels",
    [
        ["B-Drug", "I-Drug", "O", "I-Sign"],
        ["B-Drug", "E-Drug", "O", "S-Sign"],
        ["B_Drug", "L_Drug", "O", "U_Sign"],
        ["Drug", "Drug", "O", "Sign"],
    ],
)
def test_the_standard_schemes_are_decoded(labels):
    assert decode_labels(WORDS[:4], labels) == [Mention(0, 5, "Drug"), Mention(9, 11, "Sign")]


def test_words_do_not_depend_on_how_a_tokenizer_marks_spaces_or_drops_characters():
    text = "d'œdème \u200b aigu."
    words, first_tokens = find_words(
        text, np.array([(0, 1), (1, 2), (2, 4), (4, 7), (9, 14), (14, 15)])
    )
    assert [text[start:end] for start, end in words] == ["d", "'", "œdème", "aigu", "."]
    assert first_tokens.tolist() == [0, 1, 2, 4, 5]


def test_a_match_needs_the_document_the_span_and_the_type():
    annotated = [[Mention(0, 4, "A", "negated"), Mention(5, 9, "B")], [Mention(0, 4, "B")]]
    predicted = [[Mention(0, 4, "A"), Mention(5, 8, "B"), Mention(0, 4, "B")], [Mention(0, 4, "A")]]
    scores = compute_span_scores(annotated, predicted)
    assert scores["all"] == {"mentions": 3, "precision": 1 / 4, "recall": 1 / 3, "f1": 2 / 7}
    assert scores["types"]["B"]["f1"] == scores["negated_or_uncertain"]["f1"] == 0

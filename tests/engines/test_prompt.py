from hypothesis import given
from hypothesis import strategies as st

from chartfuse.engines.prompt import Prompt, StoppingCriteria, get_shared_prefix_length


def test_a_reply_ends_at_a_stop_token_a_loop_or_its_limit():
    criteria, sentence = StoppingCriteria(frozenset({2})), list(range(10, 30))
    assert criteria.finish_reply([5, 6, 2], 99) == [5, 6]
    assert criteria.finish_reply([5, 6], 2) == [5, 6]
    assert criteria.finish_reply([5, *sentence, *sentence[:-1]], 99) is None
    assert criteria.finish_reply([5, *sentence, *sentence], 99) == [5, *sentence]
    assert criteria.finish_reply([5, *[7] * 31], 99) is None
    assert criteria.finish_reply([5, *[7] * 32], 99) == [5, 7]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=5))
def test_the_shared_prefix_is_the_longest_that_leaves_each_prompt_a_token(sequences):
    length = get_shared_prefix_length([Prompt(ids) for ids in sequences])
    assert len({tuple(ids[:length]) for ids in sequences}) == 1
    longer = {tuple(ids[: length + 1]) for ids in sequences}
    assert len(longer) > 1 or length == min(map(len, sequences)) - 1

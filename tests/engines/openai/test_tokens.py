import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse.engines.chat_format import ChatFormat
from chartfuse.engines.hub import locate_model
from chartfuse.engines.openai import tokens

CONTROL = [
    *("<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|channel|>", "<|turn>"),
    *("<start_of_turn>", "<turn|>", "<｜User｜>", "<｜end▁of▁sentence｜>", "</s>", "<s>", "<SYS>"),
    *("[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[gMASK]", "[|assistant|]", "]~b]", "[e~["),
    *("</think>", "<image>", "<__media__>", "<end_of_utterance>"),
]
NOTES = [
    "An 81-year-old woman was admitted with dyspnoea and swollen ankles. No fever or chest pain.",
    "Na 134, K 5.8 mmol/L (high); pH <7.30, WBC >12.4; HbA1c 9.1%; BP 98/61 [**2151-7-16**]",
    "PT FELL OFF LADDER, C/O LT WRIST PAIN. DX: FX DISTAL RADIUS",
    "Patiente âgée de 67 ans, adressée pour œdème aigu du poumon et fièvre à 39 °C.",
]


@given(st.lists(st.sampled_from([*CONTROL, "<", ">", "[", "]", "|", "a", " "]), max_size=6))
def test_no_control_token_is_left_and_no_text_is_lost(parts):
    escaped = tokens.escape_control_tokens("".join(parts))
    assert not [token for token in CONTROL if token in escaped]
    assert escaped.replace(" ", "") == "".join(parts).replace(" ", "")


@pytest.mark.parametrize("note", NOTES)
def test_a_note_is_sent_as_it_is_and_its_true_count_lies_between_the_bounds(note):
    (ids,) = ChatFormat(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct")).encode([note])
    assert tokens.escape_control_tokens(note) == note
    assert (
        tokens.estimate_min_tokens(note)
        <= len(ids)
        <= tokens.estimate_max_tokens(note)
        <= 1.8 * len(ids)
    )

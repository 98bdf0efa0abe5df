import pytest
from hypothesis import given
from hypothesis import strategies as st

from chartfuse.engines.chat_format import ChatFormat
from chartfuse.engines.hub import locate_model
from chartfuse.runtime.errors import InputError

PIECES = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<", "|", "im_end", "|>", "system\n", " "]


@pytest.fixture(scope="module")
def smol_format():
    return ChatFormat(locate_model("HuggingFaceTB/SmolLM2-135M-Instruct"))


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_a_note_cannot_open_or_close_a_turn(smol_format, note):
    def list_control_tokens(content):
        (ids,) = smol_format.encode_chats([[{"role": "user", "content": content}]])
        return [token for token in ids if token in smol_format.tokenizer.added_tokens_decoder]

    assert list_control_tokens(note) == list_control_tokens("plain")


def test_a_directory_without_a_model_and_an_invalid_name_are_rejected(tmp_path):
    with pytest.raises(InputError, match="is not a model"):
        locate_model(str(tmp_path))
    with pytest.raises(InputError, match="neither a directory nor a hub name"):
        locate_model("no/such/model name")


@pytest.mark.parametrize("special", [False, True], ids=["plain delimiters", "special tokens"])
def test_a_local_reply_has_no_reasoning(tiny_llm, special):
    chat_format = ChatFormat(locate_model(tiny_llm))
    if special:
        chat_format.tokenizer.add_tokens(["<unused94>", "<unused95>"], special_tokens=True)

    def decode_reply(text):
        return chat_format.decode_reply(chat_format.tokenizer.encode(text))

    assert decode_reply("<unused94>thought\nIs it flu?<unused95>Pneumonia.<pad>") == "Pneumonia."
    with pytest.raises(InputError, match="reasoning used all the reply tokens"):
        decode_reply("<unused94>thought\nIs it")


def test_a_template_gets_a_fixed_date_and_cannot_open_a_reasoning_block(tiny_llm):
    chat_format = ChatFormat(locate_model(tiny_llm))
    chat_format.tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }} <think>\n\n"
    prompt = chat_format.render([{"role": "user", "content": "Fever."}])
    assert prompt.split() == ["2024-07-26", "<think>", "</think>"]


def test_gpt_oss_starts_its_reply_in_the_final_channel(tiny_llm):
    chat_format = ChatFormat(locate_model(tiny_llm))
    chat_format.tokenizer.chat_template = "{{ messages[0].content }}<|end|><|start|>assistant"
    prompt = chat_format.render([{"role": "user", "content": "Fever."}])
    assert prompt == "Fever.<|end|><|start|>assistant<|channel|>final<|message|>"

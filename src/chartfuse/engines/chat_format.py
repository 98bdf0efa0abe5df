"""Conversion of chats to token IDs and back, for one model."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.reasoning import ReasoningError, close_reasoning, strip_reasoning
from chartfuse.runtime.errors import InputError

Chat = list[dict[str, Any]]
"""Messages, each with a `role` and a `content`."""

# Some templates would otherwise enable reasoning, or write today's date into every prompt.
TEMPLATE_OPTIONS = {"enable_thinking": False, "date_string": "26 Jul 2024"}
_TEMPLATE_DATE = datetime(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*('[^']*'|"[^"]*")\s*\)""")


def split_control_tokens(control_tokens: re.Pattern[str], content: str) -> str:
    """Insert a space after the first character of each match of `control_tokens` in `content`."""
    return control_tokens.sub(lambda match: f"{match[0][0]} {match[0][1:]}", content)


def _fix_template_date(template: object) -> str | None:
    """Replace each `strftime_now(FORMAT)` in `template` with a constant date in that format.

    transformers converts a callable template argument to a string, so the function itself cannot
    be overridden. Returns None, which selects the model's default, unless `template` is a string.
    """
    if not isinstance(template, str):
        return None
    return _STRFTIME_CALL.sub(lambda call: _TEMPLATE_DATE.strftime(call[1]), template)


class ChatFormat:
    """The tokenizer and the chat template of the model in `files`."""

    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoTokenizer

        self.files = files
        self.tokenizer = files.load(AutoTokenizer)
        control_tokens = [
            re.escape(token.content)
            for token in self.tokenizer.added_tokens_decoder.values()
            if len(token.content) > 2 and (token.special or token.content[0] in "<[")
        ]
        self._control_tokens = re.compile("|".join(control_tokens) or "(?!)")

    @property
    def stop_ids(self) -> frozenset[int]:
        """The IDs of the tokens that end a reply."""
        eos_ids = self.files.read_json("generation_config.json").get("eos_token_id")
        ids = [*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)

    @property
    def bos_ids(self) -> list[int]:
        """The token IDs that the model expects before a text that is not a chat."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a")["input_ids"][0] == bos else []

    def escape_control_tokens(self, content: str) -> str:
        """Split the model's control tokens in `content`, so that a note cannot start a turn."""
        return split_control_tokens(self._control_tokens, content)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token IDs of each of `texts`, without special tokens."""
        return self._tokenize_texts([self.escape_control_tokens(text) for text in texts])

    def encode_chats(self, chats: Sequence[Chat]) -> list[list[int]]:
        """Return the token IDs of each of `chats`, formatted by the chat template."""
        return self._tokenize_texts([self.render(chat) for chat in chats])

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of `ids`, without special tokens."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Return the answer in the generated `ids`, without reasoning or special tokens."""
        # Some models' reasoning delimiters are special tokens, so those are removed last.
        reply = str(self.tokenizer.decode(ids)).strip()
        answer = strip_reasoning(reply)
        if answer == reply:
            return self.decode(ids).strip()
        if not (answer := self._control_tokens.sub("", answer).strip()):
            raise ReasoningError
        return answer

    def render(self, chat: Chat) -> str:
        """Return `chat` formatted by the chat template, up to the start of the reply."""
        messages = [
            {**message, "content": self.escape_control_tokens(message["content"])}
            for message in chat
        ]
        return self._apply_template(self.tokenizer, messages)

    def _apply_template(self, processor: Any, chat: Chat) -> str:
        try:
            prompt = processor.apply_chat_template(
                chat,
                tokenize=False,
                add_generation_prompt=True,
                chat_template=_fix_template_date(processor.chat_template),
                **TEMPLATE_OPTIONS,
            )
        except (ValueError, TemplateError) as error:
            raise InputError(
                f"The model {self.files.name!r} has no chat template that takes instructions. "
                "Choose an instruction-tuned model under [models]."
            ) from error
        return close_reasoning(str(prompt))

    def _tokenize_texts(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False)[
            "input_ids"
        ]

"""Bounds on the token count of a text, without the tokenizer that only the server has."""

import re

from chartfuse.engines.chat_format import Chat, split_control_tokens

_TOKEN_ESTIMATE = re.compile(r" ?[A-Z]?[a-z]{1,4}| ?[A-Z]{1,2}| {1,4}|[\s\S]")
TOKENS_PER_MESSAGE, TOKENS_PER_CHAT = 8, 40
_CONTROL_TOKEN = re.compile(
    r"""
    <(?=[|｜/_A-Za-z][^\s<>]*>)[^\s<>]     # <|im_start|>, <start_of_turn>, </s>, <<SYS>>
    | \[(?=\|\w+\|\] | /?[A-Z_]{3,}\] | [gs]MASK\])\S     # [|user|], [INST], [gMASK]
    | \]~ | \[e~     # MiniMax
    """,
    re.VERBOSE,
)


def estimate_max_tokens(text: str) -> int:
    """Return an upper estimate for `text`: a token per four letters, per digit and per symbol."""
    return len(_TOKEN_ESTIMATE.findall(text)) + (len(text.encode()) - len(text)) // 2


def estimate_min_tokens(text: str) -> int:
    """Return the word count of `text`, since no common tokenizer merges two words."""
    return len(text.split())


def estimate_max_chat_tokens(chat: Chat) -> int:
    """Return an upper estimate for `chat`, including its template."""
    return TOKENS_PER_CHAT + sum(
        TOKENS_PER_MESSAGE + estimate_max_tokens(escape_control_tokens(message["content"]))
        for message in chat
    )


def escape_control_tokens(content: str) -> str:
    """Split all that resembles a control token in `content`, since servers parse those tokens."""
    return split_control_tokens(_CONTROL_TOKEN, content)

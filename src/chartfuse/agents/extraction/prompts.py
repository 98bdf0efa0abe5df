"""The chats of chart review, from prompts.toml."""

import tomllib
from importlib import resources
from typing import Literal

from chartfuse.engines.chat_format import Chat

_PROMPTS = tomllib.loads(resources.files(__package__).joinpath("prompts.toml").read_text("utf-8"))


def get_prompt(name: Literal["answer", "synonyms"]) -> Chat:
    """Return the instructions and the worked examples of the prompt `name`."""
    chat = [{"role": "system", "content": _PROMPTS[name]["instructions"]}]
    for example, reply in _PROMPTS[name]["examples"]:
        chat += [{"role": "user", "content": example}, {"role": "assistant", "content": reply}]
    return chat


def build_chat(prompt: Chat, message: str) -> Chat:
    """Return `prompt`, followed by the user's `message`."""
    return [*prompt, {"role": "user", "content": message}]

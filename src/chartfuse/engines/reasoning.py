"""Removes a reasoning model's chain of thought from its replies, for every engine."""

import re

from chartfuse.runtime.errors import InputError

# The delimiters of Qwen and DeepSeek, Mistral, MedGemma, Gemma 4 and gpt-oss. A chat template may
# have written the opening delimiter, so a closing one is sufficient.
_OPENING_DELIMITER = re.compile(r"<think(?:ing)?>|\[THINK\]|<unused94>|<\|channel\|?>")
_CLOSING_DELIMITER = re.compile(
    r"</think(?:ing)?>|\[/THINK\]|<unused95>|<channel\|>|<\|channel\|>final<\|message\|>"
)
_OPEN_BLOCK_AT_END = re.compile(r"<(think(?:ing)?)>\s*$")


class ReasoningError(InputError):
    """The model produced reasoning instead of an answer. `problem` describes the symptom."""

    def __init__(self, problem: str = "The model's reasoning used all the reply tokens.") -> None:
        super().__init__(problem)

    def __str__(self) -> str:
        return (
            f"{self.args[0]} Choose a model that does not reason, or raise agents.max_tokens. "
            'For a server, turn reasoning off: models.request = { reasoning_effort = "none" }.'
        )


def strip_reasoning(reply: str) -> str:
    """Return the text of `reply` after its last reasoning block and before any unclosed one."""
    return _OPENING_DELIMITER.split(_CLOSING_DELIMITER.split(reply)[-1])[0].strip()


def close_reasoning(prompt: str) -> str:
    """Return `prompt` with the suffix, if any, that makes a model answer without reasoning."""
    if prompt.endswith("<|start|>assistant"):  # gpt-oss reasons unless it is given a channel.
        return f"{prompt}<|channel|>final<|message|>"
    match = _OPEN_BLOCK_AT_END.search(prompt[-32:])
    return f"{prompt}\n</{match[1]}>\n\n" if match else prompt

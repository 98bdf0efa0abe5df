"""The prompt that asks a language model for a class by its symbol, in English or French."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from chartfuse.agents.charts import join_nonempty
from chartfuse.agents.prompts import get_question, join_items, load_phrases
from chartfuse.engines.chat_format import Chat
from chartfuse.labels.targets import Label
from chartfuse.labels.task import Task
from chartfuse.outcomes.registry import get_outcome
from chartfuse.runtime.errors import InputError

_SYMBOLS = string.digits + string.ascii_uppercase
_BOOLEAN_CLASSES = {("0", "1"), ("false", "true"), ("no", "yes")}


@dataclass(frozen=True)
class Question:
    """A question about one label. It is multiple-choice if the label has classes."""

    language: str
    class_names: tuple[str, ...]
    """The classes as the prompt spells them."""
    instructions: str
    """The task and the list of answers."""

    @classmethod
    def create(cls, task: Task, label: Label, prompt: str | None = None) -> Self:
        """Build the question for `label`. `prompt` replaces the text that is built from `task`."""
        answers = get_outcome(label).answer_names
        if len(answers) > len(_SYMBOLS):
            raise InputError(
                f"The label {label.name!r} has {len(answers)} classes, and a language model "
                f"is asked to choose among at most {len(_SYMBOLS)}. Choose another method."
            )
        phrase_table = load_phrases(task.language)
        is_boolean = tuple(map(str.lower, answers)) in _BOOLEAN_CLASSES
        names = (phrase_table["no"], phrase_table["yes"]) if is_boolean else answers
        hints = [
            phrase_table[key].format(join_items(items))
            for key, items in (("criteria", task.criteria), ("confounders", task.confounders))
            if items
        ]
        descriptions = label.descriptions or [""] * len(names)
        choices = [
            f"{_SYMBOLS[index]} = {name}" + (f" ({description})" if description else "")
            for index, (name, description) in enumerate(zip(names, descriptions, strict=True))
        ]
        parts = [
            prompt or join_nonempty([phrase_table["role"], get_question(task), *hints], "\n"),
            "\n".join([phrase_table["choices"].format(label.name), *choices])
            if names
            else label.name,
        ]
        return cls(task.language, names, join_nonempty(parts, "\n"))

    @property
    def options(self) -> list[str]:
        """The symbol that stands for each class."""
        return list(_SYMBOLS[: len(self.class_names)])

    def format_request(self, chart: str) -> str:
        """Return the text of `chart`, followed by the request for one of `options`."""
        phrase_table = load_phrases(self.language)
        request = phrase_table["reply"].format(", ".join(self.options))
        request = request if self.options else phrase_table["answer"]
        return f"{chart or phrase_table['nothing']}\n\n{request}"

    def build_chat(self, chart: str) -> Chat:
        """Return the system and user messages that ask the question about `chart`."""
        return [
            {"role": "system", "content": self.instructions},
            {"role": "user", "content": self.format_request(chart)},
        ]

    def parse_answer(self, answer: str) -> int | None:
        """Return the index of the class in the free text `answer`, or None if it is ambiguous.

        The answer must contain exactly one symbol, or else start with the name of a class.
        """
        symbols = set(re.findall(r"\w+(?:[.,]\d+)?", answer)).intersection(self.options)
        if symbols:
            return self.options.index(symbols.pop()) if len(symbols) == 1 else None
        matches = [
            (len(name), index)
            for index, name in enumerate(self.class_names)
            if re.match(rf"\W*{re.escape(name)}\b", answer, re.IGNORECASE)
        ]
        return max(matches)[1] if matches else None


def restore_questions(
    task: Task, labels: Sequence[Label], instructions: Sequence[str]
) -> tuple[Question, ...]:
    """Rebuild the questions of `task` for `labels`, with the saved `instructions` of each."""
    return tuple(
        replace(Question.create(task, label), instructions=text)
        for label, text in zip(labels, instructions, strict=True)
    )

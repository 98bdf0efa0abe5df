"""Builds each agent's instructions from the task and the templates, and its chats from those."""

import functools
import tomllib
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from chartfuse.engines.agent_settings import AgentSettings
from chartfuse.engines.chat_format import Chat
from chartfuse.labels.task import Task

CHART_PLACEHOLDER = "{chart}"
"""In a text agent's prompt, this separates the system message from a request after the chart."""
_WORDS_PER_TOKEN = {"en": 0.5, "fr": 0.4}
"""Below the true ratio, so that a reply that respects its word limit is not truncated."""


@functools.cache
def load_phrases(language: str) -> dict[str, str]:
    """Return the headings and other fixed phrases of charts and prompts in `language`, by key."""
    path = files(__package__) / "templates" / language / "phrases.toml"
    return tomllib.loads(path.read_text("utf-8"))


def get_question(task: Task) -> str:
    """Return the question of `task`, or a default question that names its labels."""
    labels = ", ".join(task.labels) or "?"
    return task.question or load_phrases(task.language)["question"].format(labels=labels)


def build_query(task: Task, settings: AgentSettings) -> str:
    """Return what `task` and the aggregator's prompt in `settings` tell the agents to look for."""
    parts = get_question(task), join_items(task.criteria), join_items(task.confounders)
    return "\n".join(filter(None, (*parts, settings.aggregator.prompt)))


def build_instructions(agent: str, task: Task, settings: AgentSettings) -> str:
    """Return the prompt that `settings` has for `agent`, or else one built from `task`."""
    choices = {name: label.classes or label.groups for name, label in task.label.items()}
    word_count = settings.get_max_tokens(agent) * _WORDS_PER_TOKEN[task.language]
    if custom_prompt := settings.get_agent(agent).prompt:
        return custom_prompt
    instructions = render_template(
        agent,
        task.language,
        question=get_question(task),
        criteria=join_items(task.criteria),
        confounders=join_items(task.confounders),
        words=max(5, round(word_count / 5) * 5),
        verdict=settings.verdict,
        choices={name: ", ".join(classes) for name, classes in choices.items() if classes},
    )
    request = load_phrases(task.language)["request"]
    return instructions if agent == "images" else mark_chart_position(instructions, request)


def mark_chart_position(prompt: str, request: str = "") -> str:
    """Return `prompt` with the chart's placeholder and then `request`, unless it has one."""
    has_placeholder = CHART_PLACEHOLDER in prompt
    return prompt if has_placeholder else f"{prompt}\n\n{CHART_PLACEHOLDER}\n\n{request}".strip()


def render_template(template: str, language: str, **values: object) -> str:
    """Render the template named `template` in `language` with `values`."""
    return _create_environment(language).get_template(f"{template}.jinja").render(values).strip()


def join_items(items: str | tuple[str, ...] | None) -> str | None:
    """Join `items` with semicolons if it is a tuple, and otherwise return it unchanged."""
    return "; ".join(items) if isinstance(items, tuple) else items


class ChatBuilder:
    """Builds the chats of `agent` for `task` under `settings`.

    The instructions and examples come first, so that engines can cache that shared prefix.
    """

    def __init__(self, agent: str, task: Task, settings: AgentSettings) -> None:
        prompt = build_instructions(agent, task, settings)
        instructions, _, request = prompt.partition(CHART_PLACEHOLDER)
        self._request = request.strip()
        self._prefix = [{"role": "system", "content": instructions.strip()}]
        for example in settings.get_agent(agent).examples:
            self._prefix += [
                self._build_user_message(example.input),
                {"role": "assistant", "content": example.output},
            ]

    def build_chat(self, source: str) -> Chat:
        """Return the chat that requests a summary of the text `source`."""
        return [*self._prefix, self._build_user_message(source)]

    def _build_user_message(self, source: str) -> dict[str, str]:
        return {
            "role": "user",
            "content": f"{source}\n\n{self._request}" if self._request else source,
        }


@functools.cache
def _create_environment(language: str) -> Environment:
    loader = PackageLoader(__package__, str(Path("templates", language)))
    return Environment(
        loader=loader, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )

"""`chartfuse prompts`: a study's prompts, to read, to edit or to have rewritten."""

import os
from pathlib import Path

from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.prompts import (
    CHART_PLACEHOLDER,
    build_instructions,
    mark_chart_position,
    render_template,
)
from chartfuse.engines.agent_settings import AGENT_NAMES
from chartfuse.runtime.settings import Overrides
from chartfuse.study.output_files import write_text
from chartfuse.study.overwrite_check import check_unused
from chartfuse.study.study_file import Study, StudySource

_MAX_DRAFT_TOKENS = 600


def prompts(
    study: StudySource,
    out: str | os.PathLike[str] | None = None,
    *,
    draft: bool = False,
    overrides: Overrides | None = None,
) -> dict[str, str]:
    """Return the instructions of each agent in `study`, by agent name. No patient data is read.

    If `draft` is true, the language model first rewrites them for the study's question. If `out` is
    given, each is written to that directory as AGENT.txt; an existing file is never replaced.
    `overrides` sets study keys.
    """
    parsed_study = Study.read(study, overrides)
    paths = {} if out is None else {agent: Path(out, f"{agent}.txt") for agent in AGENT_NAMES}
    for path in paths.values():
        check_unused(path)
    texts = [
        build_instructions(agent, parsed_study.task, parsed_study.agents) for agent in AGENT_NAMES
    ]
    if draft:
        system_message = {
            "role": "system",
            "content": render_template("draft", parsed_study.task.language),
        }
        parts = [text.partition(CHART_PLACEHOLDER) for text in texts]
        chats = [[system_message, {"role": "user", "content": part[0].strip()}] for part in parts]
        client = LanguageModelClient(parsed_study.create_run_context())
        replies = client.generate("draft", chats, _MAX_DRAFT_TOKENS)
        texts = [
            mark_chart_position(reply.text, request.strip()) if placeholder else reply.text
            for reply, (_, placeholder, request) in zip(replies, parts, strict=True)
        ]
    prompt_by_agent = dict(zip(AGENT_NAMES, texts, strict=True))
    for agent, path in paths.items():
        write_text(prompt_by_agent[agent] + "\n", path)
    return prompt_by_agent

"""MoMA's label-free stage: the specialists, and then the aggregator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import numpy as np

from chartfuse.agents.agent import Agent, describe_images, locate_agent_model
from chartfuse.agents.charts import (
    add_headings,
    format_notes,
    format_results,
    format_section,
    format_variables,
    join_nonempty,
)
from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.evidence.filtering import SentenceFilter, filter_description
from chartfuse.agents.evidence.sources import list_evidence_sources
from chartfuse.agents.generation import Generation
from chartfuse.agents.images import VisionModelClient, check_images_once
from chartfuse.agents.passage_selection import select_passages
from chartfuse.agents.prompts import build_instructions, build_query, get_question, load_phrases
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.labels.task import Task
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError

type Specialist = Callable[[Cohort, Task, RunContext], Sequence[str]]
"""The function that a plug-in registers under a modality's name. It reads `cohort.extras[name]`,
and returns one text per encounter, which is empty if the encounter lacks the modality."""
type _Sections = tuple[list[str], list[Generation]]
_ENTRY_POINT_GROUP = "chartfuse.specialists"
_DEFAULT_SUMMARY_TOKENS = 256
"""Variables up to this length are never summarized, so a lower `max_tokens` adds no requests."""
_HEADING_TOKENS = 8
_CHARTS_PER_BATCH = 8192


@dataclass(frozen=True)
class Summaries:
    """The result of `summarize_charts`."""

    texts: list[str]
    """The summary of each encounter."""
    notes: list[str]
    """Each encounter's notes as the aggregator read them."""
    generations: list[Generation]
    """The generations of all agents, in the order in which they ran."""


def split_into_batches(cohort: Cohort) -> list[np.ndarray]:
    """Split the rows of `cohort` into batches to summarize, to limit the chats in memory."""
    return np.array_split(np.arange(len(cohort)), 1 + len(cohort) // _CHARTS_PER_BATCH)


def summarize_charts(
    cohort: Cohort, task: Task, run_context: RunContext, *, verified: bool = True
) -> Summaries:
    """Summarize each chart of `cohort` for `task`, with the agents of `run_context`.

    If `verified`, each agent's text keeps only the sentences that the chart supports, before the
    next agent reads it. Unless `agents.full_text` is set, the agents then also read an excerpt of
    long notes, and copy short texts. Otherwise they read and summarize everything, as in the paper.
    """
    is_selective = verified and not run_context.agents.full_text
    phrase_table, sentence_filter = load_phrases(task.language), None
    image_sections, generations = _run_image_specialist(cohort, task, run_context, verified)
    plugin_sections = []
    for modality in cohort.extras:
        texts, plugin_generations = _run_plugin(modality, cohort, task, run_context)
        plugin_sections.append(texts)
        generations += plugin_generations
    if verified:
        charts = list_evidence_sources(
            cohort, generations, task.language, run_context.agents.trends
        )
        sentence_filter = SentenceFilter(
            charts, get_question(task), keeps_verdict=run_context.agents.verdict
        )
    aggregator, condenser, specialist = (
        Agent(name, task, run_context, sentence_filter)
        for name in ("aggregator", "text", "measurements")
    )
    result_sections, result_generations = _run_measurement_specialist(
        cohort, task, specialist, run_context.agents.trends, is_selective
    )
    sections = [
        join_nonempty(parts)
        for parts in zip(image_sections, result_sections, *plugin_sections, strict=True)
    ]
    budget = aggregator.compute_chart_budget() - _HEADING_TOKENS
    notes = format_notes(cohort, task.language, run_context.agents.verbatim)
    if is_selective:
        query, length = build_query(task, run_context.agents), run_context.agents.excerpt_length
        excerpts = {text: select_passages(text, query, length) for text in set(notes)}
        notes = [excerpts[text] for text in notes]
    # The notes get the tokens that the other sections do not use, and at least half if needed.
    budgets = [budget - min(size, budget // 2) for size in aggregator.llm.count_tokens(notes)]
    sections, section_generations = condenser.condense_texts(sections, budgets)
    budgets = [budget - size for size in aggregator.llm.count_tokens(sections)]
    notes, note_generations = condenser.condense_texts(notes, budgets)
    sources = [
        join_nonempty([format_section(phrase_table["notes"], note), section])
        or phrase_table["nothing"]
        for note, section in zip(notes, sections, strict=True)
    ]
    generations += result_generations + section_generations + note_generations
    copies = _copy_short_charts(sources, generations, aggregator) if is_selective else {}
    rows = [row for row in range(len(cohort)) if row not in copies]
    replies = aggregator.generate_summaries(rows, [sources[row] for row in rows])
    summaries = sorted([*copies.values(), *replies], key=lambda summary: summary.row)
    generations += summaries
    return Summaries([summary.text for summary in summaries], notes, generations)


def format_free_text(cohort: Cohort, task: Task, run_context: RunContext) -> list[str]:
    """Return the notes, image reports and plug-ins' texts of each encounter of `cohort`.

    They are formatted for `task` and the agents of `run_context`. No agent runs.
    """
    reports: list[list[str]] = [[] for _ in range(len(cohort))]
    for row, report in cohort.images.select("row", "report").drop_nulls().iter_rows():
        reports[row].append(report)
    columns = [
        format_notes(cohort, task.language, run_context.agents.verbatim),
        [join_nonempty(dict.fromkeys(texts)) for texts in reports],
        *(_run_plugin(modality, cohort, task, run_context)[0] for modality in cohort.extras),
    ]
    return [join_nonempty(parts) for parts in zip(*columns, strict=True)]


def locate_agent_models(
    cohort: Cohort, task: Task, run_context: RunContext
) -> dict[str, ModelFiles]:
    """Return the model of each agent that `cohort` requires, by agent name.

    This checks the agents of `run_context` against `task`, and runs none of them.
    """
    for modality in cohort.extras:
        _load_specialist(modality)
    models = {}
    # Vision models are often gated, so this check precedes every other download.
    if cohort.images["report"].has_nulls():
        check_images_once(cohort, run_context)
        models["images"] = locate_agent_model("images", run_context)
        VisionModelClient(run_context, models["images"]).check_chat_template()
    for name in ("text", "measurements", "aggregator"):
        agent = Agent(name, task, run_context)
        agent.compute_chart_budget()
        agent.llm.describe_engine()
        models[name] = agent.llm.files
    return models


def describe_agents(
    models: dict[str, ModelFiles], task: Task, run_context: RunContext
) -> dict[str, Any]:
    """Return the engine and precision in `run_context`, and the prompt for `task`, by agent.

    `models` is a result of `locate_agent_models`.
    """
    return {
        name: (VisionModelClient if name == "images" else LanguageModelClient)(
            run_context, files
        ).describe_engine()
        | {"prompt": build_instructions(name, task, run_context.agents)}
        for name, files in models.items()
    }


def _load_specialist(modality: str) -> Specialist:
    """Return the installed specialist for `modality`, or raise `InputError`."""
    for entry_point in entry_points(group=_ENTRY_POINT_GROUP, name=modality):
        specialist: Specialist = entry_point.load()
        return specialist
    raise InputError(
        f"No installed package has a specialist for data.extras.{modality}. Install one (entry "
        f"point group {_ENTRY_POINT_GROUP}), or omit it from the method's `modalities`."
    )


def _run_image_specialist(
    cohort: Cohort, task: Task, run_context: RunContext, verified: bool
) -> _Sections:
    """Describe only the images that have no report."""
    images = add_headings(cohort.images, cohort, task.language)
    unreported = images.filter(images["report"].is_null())
    generations = describe_images(
        unreported["row"].to_list(), unreported["path"].to_list(), task, run_context
    )
    if verified:
        question, token_limit = get_question(task), run_context.agents.get_max_tokens("images")
        generations = [filter_description(item, question, token_limit) for item in generations]
    descriptions = (generation.text for generation in generations)
    sections: list[list[str]] = [[] for _ in range(len(cohort))]
    for row, heading, report in images.select("row", "heading", "report").iter_rows():
        key, text = (
            ("generated_report", next(descriptions)) if report is None else ("report", report)
        )
        sections[row].append(
            format_section(join_nonempty([load_phrases(task.language)[key], heading], ", "), text)
        )
    return [join_nonempty(dict.fromkeys(parts)) for parts in sections], generations


def _run_measurement_specialist(
    cohort: Cohort, task: Task, agent: Agent, trends: bool, is_selective: bool
) -> _Sections:
    """Summarize test results. Variables no longer than a summary reach the aggregator verbatim.

    If `is_selective`, so do such results.
    """
    phrase_table = load_phrases(task.language)
    variables, results = format_variables(cohort), format_results(cohort, task.language, trends)
    max_size = max(agent.max_tokens, _DEFAULT_SUMMARY_TOKENS)
    is_short = [size <= max_size for size in agent.llm.count_tokens(variables)]
    sources = [
        join_nonempty([variables[row], text], "\n") if text or not is_short[row] else ""
        for row, text in enumerate(results)
    ]
    pending = {row: source for row, source in enumerate(sources) if source}
    for row in agent.copy_short_texts(pending) if is_selective else ():
        variables[row], is_short[row], sources[row] = pending.pop(row), True, ""
    budgets = [agent.compute_chart_budget() // 2] * len(cohort)
    summaries, generations = agent.condense_texts(sources, budgets, forced_indices=list(pending))
    sections = [
        join_nonempty(
            [
                format_section(phrase_table["facts"], variables[row] if is_short[row] else ""),
                format_section(phrase_table["results"], summary),
            ]
        )
        for row, summary in enumerate(summaries)
    ]
    return sections, generations


def _copy_short_charts(
    sources: Sequence[str], generations: Sequence[Generation], aggregator: Agent
) -> dict[int, Generation]:
    """Return the `sources` that need no summary, by row.

    Each of `generations` is a summary already, so the longest one of a chart does not count.
    """
    replies = [generation for generation in generations if generation.messages]
    sizes = aggregator.llm.count_tokens([reply.text for reply in replies])
    ascending = sorted(zip(sizes, (reply.row for reply in replies), strict=True))
    return aggregator.copy_short_texts(
        dict(enumerate(sources)), {row: size for size, row in ascending}
    )


def _run_plugin(modality: str, cohort: Cohort, task: Task, run_context: RunContext) -> _Sections:
    with run_context.timings.measure_stage(modality) as stage:
        texts = list(_load_specialist(modality)(cohort, task, run_context))
        stage.items += sum(map(bool, texts))
    if len(texts) != len(cohort):
        raise InputError(
            f"The specialist for {modality!r} gave {len(texts)} texts for {len(cohort)} encounters."
        )
    heading = load_phrases(task.language)["generated"].format(name=modality)
    generations = [
        Generation(row, modality, [], text, 0, 0) for row, text in enumerate(texts) if text
    ]
    return [format_section(heading, text) for text in texts], generations

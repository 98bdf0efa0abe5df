"""What both MoMA methods do with the agents: locate them, and collect their summaries."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from chartfuse.agents import pipeline
from chartfuse.agents.generation import ReindexedGenerations, Transcript
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import emit_warning
from chartfuse.engines.hub import ModelFiles
from chartfuse.methods.learner import Learner

type AgentDescriptions = Mapping[str, Any]
"""The engine, precision and prompt of each agent, by name."""


class CohortSummaries(NamedTuple):
    """Each encounter's summary and `notes` as the aggregator read them, and all `generations`."""

    texts: list[str]
    notes: list[str]
    generations: Transcript


def describe_agents(learner: Learner[Any], cohort: Cohort) -> AgentDescriptions:
    """Describe the agents that `learner` needs for `cohort`."""
    models = locate_agents(learner, cohort)
    return pipeline.describe_agents(models, learner.task, learner.run_context)


def locate_agents(
    learner: Learner[Any], cohort: Cohort, training: AgentDescriptions | None = None
) -> dict[str, ModelFiles]:
    """Return the model of each agent that `learner` needs for `cohort`.

    When scoring, warn if an agent's engine differs from its description in `training`.
    """
    models = pipeline.locate_agent_models(cohort, learner.task, learner.run_context)
    if training:
        scoring = pipeline.describe_agents(models, learner.task, learner.run_context)
        _warn_about_engine_changes(training, scoring)
    return models


def summarize_cohort(learner: Learner[Any], cohort: Cohort, *, verified: bool) -> CohortSummaries:
    """Run the agents of `learner` on `cohort`. If `verified`, unsupported sentences are dropped."""
    task, run_context = learner.task, learner.run_context
    result = CohortSummaries([], [], Transcript(run_context.cache.directory))
    for rows in pipeline.split_into_batches(cohort):
        charts = cohort.take(rows).expand_events()
        batch = pipeline.summarize_charts(charts, task, run_context, verified=verified)
        result.texts.extend(batch.texts)
        result.notes.extend(batch.notes)
        result.generations.extend(ReindexedGenerations(batch.generations, rows))
    return result


def _warn_about_engine_changes(training: AgentDescriptions, scoring: AgentDescriptions) -> None:
    changes = {
        tuple(
            f"{agents[name]['engine']} in {agents[name]['precision']}"
            for agents in (training, scoring)
        )
        for name in training.keys() & scoring.keys()
    }
    for before, after in sorted(changes):
        if before != after:
            emit_warning(
                f"The model was trained on text from {before}, and is scored with {after}. "
                "Summaries, and so risks, can differ. Set models.engine and models.precision to "
                "match."
            )

"""Connects a model's input schema to the language model that extracts its variables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from chartfuse.agents.extraction.extractor import answer_questions
from chartfuse.cohort import Cohort
from chartfuse.cohort.question import FittedQuestion
from chartfuse.cohort.schema.input_schema import InputSchema
from chartfuse.engines.registry import find_chat_model
from chartfuse.methods import provenance
from chartfuse.run_context import RunContext


def bind_extractor(schema: InputSchema, method_name: str, run_context: RunContext) -> InputSchema:
    """Return `schema` of the model `method_name`, set to extract variables in `run_context`."""
    if not schema.questions:
        return schema
    return replace(schema, extract=partial(_extract, schema.questions, method_name, run_context))


def get_extractor_pins(questions: Mapping[str, FittedQuestion]) -> provenance.ModelPins:
    """Return the pin of the language model that answers `questions`, if there are any."""
    return {"extractor": next(iter(questions.values())).model} if questions else {}


def _extract(
    questions: Mapping[str, FittedQuestion],
    method_name: str,
    run_context: RunContext,
    cohort: Cohort,
) -> Cohort:
    files = {"extractor": find_chat_model(run_context.model_pool, "llm")}
    provenance.check_revisions(method_name, get_extractor_pins(questions), files)
    return answer_questions(cohort, questions, run_context)

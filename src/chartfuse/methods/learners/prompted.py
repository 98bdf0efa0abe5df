"""Direct prompting: the language model is asked for the class, and only calibration is fitted."""

from collections.abc import Sequence
from typing import Any, Literal, override

import numpy as np
from pydantic import Field

from chartfuse.agents.agent import Agent
from chartfuse.agents.charts import format_notes, format_structured_data, join_nonempty
from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.generation import Generation, ReindexedGenerations
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import emit_warning
from chartfuse.engines.hub import ModelFiles
from chartfuse.features.ragged_array import to_object_array
from chartfuse.labels.targets import Label, Targets
from chartfuse.methods.learner import (
    FitResult,
    Inputs,
    Learner,
    MethodSettings,
    Prediction,
    PreparedInputs,
    State,
    take_rows,
)
from chartfuse.methods.learners.questions import Question, restore_questions
from chartfuse.outcomes.folds import INNER_FOLDS, assign_folds
from chartfuse.runtime.errors import InputError

_STAGE = "prompting"
_MIN_CALIBRATION_ROWS = 400
_MARGIN_TOKENS, _MIN_CHART_TOKENS = 8, 32
_SMOOTHING = 0.1
"""Added to the one-hot encoding of a free answer, as calibration needs positive probabilities."""

type Questions = tuple[Question, ...]
"""The fitted state of `PromptedLearner`: one question for each label."""


class PromptedSettings(MethodSettings):
    """The settings of `PromptedLearner`."""

    answer: Literal["scored", "free"] = "scored"
    """`scored` reads the probabilities of the classes from one forward pass. `free` parses a reply
    from greedy decoding."""
    max_tokens: int = Field(default=16, ge=1)
    """A free reply has at most this many tokens."""
    prompt: str | None = None
    """These instructions replace those built from the task. The list of answers follows them."""


class PromptedLearner(Learner[Questions]):
    """Prompts the language model with each chart, once for each label."""

    Settings = PromptedSettings
    uses_cache_in_fit = requires_classes = True

    @override
    def locate_models(
        self, cohort: Cohort, fitted: Questions | None = None
    ) -> dict[str, ModelFiles]:
        text_agent = Agent("text", self.task, self.run_context)
        return {"llm": LanguageModelClient(self.run_context).files, "text": text_agent.llm.files}

    @override
    def prepare(self, cohort: Cohort, fitted: Questions | None = None) -> PreparedInputs:
        language = self.task.language
        notes = format_notes(cohort, language, self.run_context.agents.verbatim)
        structured = format_structured_data(cohort, language, self.run_context.agents.trends)
        charts = map(join_nonempty, zip(structured, notes, strict=True))
        return PreparedInputs(
            {"charts": to_object_array([*charts]), "rows": np.arange(len(cohort))}
        )

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[Questions]:
        """Score only as many inner folds as calibration needs. No row is trained on."""
        questions = tuple(
            Question.create(self.task, label, self.settings.prompt) for label in targets.labels
        )
        folds = assign_folds(targets, INNER_FOLDS, self.seed)
        is_scored = folds <= np.searchsorted(np.bincount(folds).cumsum(), _MIN_CALIBRATION_ROWS)
        prediction, unreadable_count = self._ask_questions(questions, take_rows(inputs, is_scored))
        scores = [np.full((len(targets), array.shape[1]), np.nan) for array in prediction.values]
        for label_scores, array in zip(scores, prediction.values, strict=True):
            label_scores[is_scored] = array
        is_free = self.settings.answer == "free"
        details: dict[str, Any] = {
            **LanguageModelClient(self.run_context).describe_engine(scoring=not is_free),
            "prompts": [question.instructions for question in questions],
        }
        if is_free:
            answer_count = int(is_scored.sum()) * len(questions)
            details |= {"answers": answer_count, "unreadable answers": unreadable_count}
        return FitResult(questions, scores, details, prediction.generations)

    @override
    def predict(self, fitted: Questions, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        return self._ask_questions(fitted, inputs)[0]

    @override
    def to_state(self, fitted: Questions) -> State:
        return {"briefings": [question.instructions for question in fitted]}

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> Questions:
        return restore_questions(self.task, labels, state["briefings"])

    def _ask_questions(self, questions: Questions, inputs: Inputs) -> tuple[Prediction, int]:
        """Return the scores, and the number of free answers that name no class."""
        llm, max_tokens = LanguageModelClient(self.run_context), self.settings.max_tokens
        budget = min(
            llm.count_free_tokens(question.build_chat(""), max_tokens) for question in questions
        )
        if budget < _MIN_CHART_TOKENS:
            raise InputError(
                f"agents.context={self.run_context.agents.context} leaves {max(budget, 0)} tokens "
                f"for the chart; at least {_MIN_CHART_TOKENS} are required. Raise agents.context."
            )
        rows, text_agent = inputs["rows"].tolist(), Agent("text", self.task, self.run_context)
        budgets = [budget - _MARGIN_TOKENS] * len(rows)
        charts, summaries = text_agent.condense_texts(inputs["charts"].tolist(), budgets)
        generations = list(ReindexedGenerations(summaries, inputs["rows"]))
        scores, unreadable_count = [], 0
        for question in questions:
            chats = [question.build_chat(chart) for chart in charts]
            if self.settings.answer == "scored":
                scores.append(llm.score_options(_STAGE, chats, question.options))
                continue
            replies = llm.generate(_STAGE, chats, max_tokens)
            exchanges = zip(rows, chats, replies, strict=True)
            generations += [Generation(row, _STAGE, chat, *reply) for row, chat, reply in exchanges]
            indices = [question.parse_answer(reply.text) for reply in replies]
            scores.append(_encode_answers(indices, len(question.options)))
            unreadable_count += indices.count(None)
        unique = {(item.row, item.agent, repr(item.messages)): item for item in generations}
        return Prediction(scores, [*unique.values()]), unreadable_count


def _encode_answers(indices: Sequence[int | None], class_count: int) -> np.ndarray:
    """Convert class `indices` to smoothed probabilities. None gives a uniform distribution."""
    if unreadable_count := indices.count(None):
        emit_warning(
            f"{unreadable_count} of {len(indices)} answers name no class, and favour none."
        )
    one_hot = np.reshape([np.arange(class_count) == index for index in indices], (-1, class_count))
    smoothed = one_hot + _SMOOTHING
    return smoothed / smoothed.sum(axis=1, keepdims=True)

"""The LLaVA-Med method: a vision-language model with LoRA learns to output a class's symbol."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import polars as pl
import torch
from pydantic import Field

from chartfuse.agents import images
from chartfuse.agents.agent import Agent
from chartfuse.agents.charts import format_notes, join_nonempty
from chartfuse.agents.generation import Generation
from chartfuse.cohort import Cohort
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.backend import VisionBackend
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.features.matrices import stack_last_states
from chartfuse.features.ragged_array import RaggedArray, to_object_array
from chartfuse.labels.targets import UNKNOWN, Label, Targets
from chartfuse.methods.heads.base import select_validation_rows
from chartfuse.methods.learner import (
    FitResult,
    Inputs,
    Learner,
    Prediction,
    PreparedInputs,
    Scores,
    State,
)
from chartfuse.methods.learners.lora_settings import LoraSettings
from chartfuse.methods.learners.lora_tuner import (
    LoraTuner,
    Weights,
)
from chartfuse.methods.learners.questions import Question, restore_questions
from chartfuse.methods.networks.output import OutputLayer, compute_baseline_bias
from chartfuse.outcomes.registry import get_objectives
from chartfuse.runtime.progress import log

_STAGE = "vision decoder"


class VlmSettings(LoraSettings):
    """The settings of `VlmLearner`."""

    rank: int = Field(default=8, ge=1)
    """This is the rank of the adapters."""
    summary_tokens: int = Field(default=256, ge=8)
    """The text specialist summarises notes that have more than this many tokens."""
    most_images: int = Field(default=4, ge=1)
    """The model reads at most this many of an encounter's latest images."""
    prompt: str | None = None
    """These instructions replace those built from the task. The list of answers follows them."""

    @override
    def list_ignored_keys(self) -> set[str]:
        return {"eight_bit"}


@dataclass(frozen=True)
class FittedVlm:
    """The fitted state of `VlmLearner`."""

    questions: tuple[Question, ...]
    layer_count: int
    center: np.ndarray
    """The mean last hidden state of the training prompts."""
    symbol_weights: np.ndarray
    """The rows of the model's output embedding for the options of each question. A question without
    options has a row of zeros for each raw score."""
    bias: np.ndarray
    tuned: Weights | None = None
    """The weights of the adapters and head, or None if fine-tuning did not lower the loss."""

    def build_output_layer(self, labels: Sequence[Label]) -> OutputLayer:
        """Return the untuned layer that scores the symbols of each of `labels`."""
        objectives = get_objectives(labels)
        return OutputLayer(objectives, self.symbol_weights, self.bias, center=self.center)


class VlmLearner(Learner[FittedVlm]):
    """Prompts once for each encounter and label. The prompts are ordered by label, then row."""

    Settings = VlmSettings
    uses_cache_in_fit = True

    @override
    def locate_models(
        self, cohort: Cohort, fitted: FittedVlm | None = None
    ) -> dict[str, ModelFiles]:
        text_model = {"text": self._create_text_agent().llm.files} if len(cohort.notes) else {}
        return {"vision": self.run_context.model_pool.get_files("vision"), **text_model}

    @override
    def prepare(self, cohort: Cohort, fitted: FittedVlm | None = None) -> PreparedInputs:
        notes = format_notes(cohort, self.task.language, self.run_context.agents.verbatim)
        generations: Sequence[Generation] = ()
        if any(notes):
            budgets = [self.settings.summary_tokens] * len(notes)
            notes, generations = self._create_text_agent().condense_texts(notes, budgets)
        later_image_count = pl.int_range(pl.len()).reverse().over("row")
        latest = cohort.images.filter(later_image_count < self.settings.most_images)
        if skipped_count := len(cohort.images) - len(latest):
            log.info("vlm-finetuned skips %d earlier images (see most_images).", skipped_count)
        tokens = images.compute_image_tokens(self.run_context, latest["path"].to_list())
        image_tokens = RaggedArray.from_arrays(
            tokens, latest["row"].to_list(), len(cohort), 0
        ).parts
        return PreparedInputs(
            {"notes": to_object_array(notes), "images": image_tokens}, generations
        )

    @override
    def fit(self, inputs: Inputs, targets: Targets) -> FitResult[FittedVlm]:
        questions = tuple(
            Question.create(self.task, label, self.settings.prompt) for label in targets.labels
        )
        tuner, prompts = self._create_tuner(), self._build_prompts(questions, inputs)
        frozen = tuner.compute_frozen_states(_STAGE, prompts)
        is_held_out, label_count = select_validation_rows(targets, self.seed), len(targets.labels)
        fitted = FittedVlm(
            questions,
            tuner.layer_count,
            stack_last_states(frozen).mean(axis=0),
            self._get_symbol_weights(questions, targets.labels),
            compute_baseline_bias(get_objectives(targets.labels), targets.y[~is_held_out]),
        )
        label_masks = np.eye(label_count, dtype=bool)
        y = np.vstack([np.where(mask, targets.y, UNKNOWN) for mask in label_masks])
        weights, scores = tuner.fit(
            fitted.build_output_layer(targets.labels),
            prompts,
            frozen,
            y,
            np.tile(is_held_out, label_count),
            np.tile(targets.get_training_weights(), (label_count, 1)),
        )
        details = {
            **images.VisionModelClient(self.run_context).describe_engine(),
            "layers with adapters": tuner.layer_count if weights else 0,
            "prompts": [question.instructions for question in questions],
        }
        return FitResult(replace(fitted, tuned=weights), _select_label_rows(scores), details)

    @override
    def predict(self, fitted: FittedVlm, inputs: Inputs, labels: tuple[Label, ...]) -> Prediction:
        tuner = replace(self._create_tuner(), layer_count=fitted.layer_count)
        prompts, head = (
            self._build_prompts(fitted.questions, inputs),
            fitted.build_output_layer(labels),
        )
        frozen = tuner.compute_frozen_states(_STAGE, prompts)
        if fitted.tuned:
            scores = tuner.predict(head, fitted.tuned, prompts, frozen)
        else:
            raw_scores = head(torch.tensor(stack_last_states(frozen)))
            scores = [
                objective.apply_inverse_link(tensor.detach().double().numpy())
                for objective, tensor in zip(head.objectives, raw_scores, strict=True)
            ]
        return Prediction(_select_label_rows(scores))

    @override
    def to_state(self, fitted: FittedVlm) -> State:
        return {
            "briefings": [question.instructions for question in fitted.questions],
            "layers": fitted.layer_count,
            "centre": fitted.center,
            "digits": fitted.symbol_weights,
            "bias": fitted.bias,
            "tuned": fitted.tuned,
        }

    @override
    def restore(self, state: State, labels: tuple[Label, ...]) -> FittedVlm:
        questions = restore_questions(self.task, labels, state["briefings"])
        return FittedVlm(
            questions, *(state[key] for key in ("layers", "centre", "digits", "bias", "tuned"))
        )

    def _create_tuner(self) -> LoraTuner:
        files = self.run_context.model_pool.get_files("vision")
        return LoraTuner.create(
            files, self.settings, self.run_context, self.seed, self._get_decoder
        )

    def _get_decoder(self) -> Decoder:
        model_pool = self.run_context.model_pool
        return VisionBackend(model_pool.get_files("vision"), model_pool).load_model().decoder

    def _create_text_agent(self) -> Agent:
        return Agent("text", self.task, self.run_context)

    def _build_prompts(self, questions: Sequence[Question], inputs: Inputs) -> list[Prompt]:
        chat_format = images.VisionModelClient(self.run_context).chat_format
        return [
            chat_format.build_prompt(
                [
                    {
                        "role": "user",
                        "content": join_nonempty(
                            [question.instructions, question.format_request(notes)]
                        ),
                    }
                ],
                image_tokens,
            )
            for question in questions
            for notes, image_tokens in zip(inputs["notes"], inputs["images"], strict=True)
        ]

    def _get_symbol_weights(
        self, questions: Sequence[Question], labels: Sequence[Label]
    ) -> np.ndarray:
        chat_format = images.VisionModelClient(self.run_context).chat_format
        embedding, blocks = self._get_decoder().head.get_parameter("weight"), []
        for question, objective in zip(questions, get_objectives(labels), strict=True):
            blocks.append(np.zeros((objective.output_width, embedding.shape[1]), np.float32))
            if question.options:
                tokens = [ids[-1] for ids in chat_format.encode(question.options)]
                blocks[-1] = embedding[tokens].float().numpy(force=True)
        return np.vstack(blocks)


def _select_label_rows(scores: Scores) -> Scores:
    """Keep, for each label, only the rows of `scores` whose prompt asked about that label."""
    return [np.split(array, len(scores))[index] for index, array in enumerate(scores)]

"""Attributing one encounter's risk to its modalities, variables, words and entities."""

import math
from collections.abc import Iterator, Sequence

from chartfuse.agents.evidence.sources import list_evidence_sources
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import collect_warnings
from chartfuse.explanations import occlusion
from chartfuse.explanations.captions import build_captions
from chartfuse.explanations.explanation import (
    Explanation,
    FeatureAttributions,
    LabelExplanation,
    NamedValues,
)
from chartfuse.explanations.model_inputs import ModelInputs
from chartfuse.methods.model import Model
from chartfuse.outcomes.registry import get_outcome
from chartfuse.readers.images import load_image

_FAST_ROLES = {"encoder", "tagger", "vision"}
"""The roles of the pretrained models that are fast enough to run once for each occlusion."""
_FEATURE_BLOCKS = {
    "structured": ("Variables and results", occlusion.occlude_structured_inputs),
    "ngrams": ("Text", occlusion.occlude_text),
    "entities": ("Entities", occlusion.occlude_entities),
}


def explain_chart(model: Model, encounter: Cohort, inputs: ModelInputs) -> Explanation:
    """Explain the prediction of `model`, which has `inputs`, for `encounter`, a cohort of one."""
    return _ChartExplainer(model, encounter, inputs).explain()


class _ChartExplainer:
    def __init__(self, model: Model, encounter: Cohort, inputs: ModelInputs) -> None:
        self._inputs = inputs
        self._model, self._chart = model, model.fitted.pipeline.select_inputs(encounter)
        self._prediction = model.fitted.predict(self._chart)
        self._decisions = model.fitted.decide(self._prediction.values)[0].tolist()
        self._outcomes = [get_outcome(label) for label in model.labels]
        self._output_indices = [
            outcome.select_explained_output(decision)
            for outcome, decision in zip(self._outcomes, self._decisions, strict=True)
        ]

    def explain(self) -> Explanation:
        """Return the risks with their attributions, and the generated texts with their sources."""
        model, generations = self._model, list(self._prediction.generations)
        (sources,) = list_evidence_sources(
            self._chart, generations, model.task.language, model.run_context.agents.trends
        )
        occlusions = list(occlusion.occlude_modalities(self._chart))
        risks_without = self._score_occlusions(occlusions if len(occlusions) > 1 else [])
        # A language model would have to read the chart again for each occluded word.
        is_fast = not generations and set(model.fitted.pipeline.models) <= _FAST_ROLES
        attributions = list(self._compute_attributions()) if is_fast else []
        risks = [
            LabelExplanation(
                label,
                self._prediction.values[index][0],
                self._decisions[index],
                self._output_indices[index],
                model.fitted.calibrators[index].threshold,
                risks_without[index],
                [by_label[index] for by_label in attributions],
            )
            for index, label in enumerate(model.labels)
        ]
        return Explanation(
            self._chart.encounters["id"][0],
            model.task.question,
            model.describe(),
            risks,
            generations,
            sources,
            {source.image: load_image(source.image) for source in sources if source.image},
            missing_variables=[x.name for x in self._chart.variables if not x.count()],
            extracted=self._chart.extraction.list_answers(0, model.input_schema.questions),
        )

    def _compute_attributions(self) -> Iterator[list[FeatureAttributions]]:
        """Yield each feature block's attributions by label, from model terms or occlusion."""
        terms = [self._compute_terms(index) for index in range(len(self._output_indices))]
        for block, (title, occlude) in _FEATURE_BLOCKS.items():
            if has_terms := block in terms[0]:
                effects_by_label = [label_terms[block] for label_terms in terms]
            else:
                effects_by_label = self._compute_effects(occlude(self._chart))
            if block == "structured":
                # A model also has terms for what the chart lacks, which are no reasons.
                captions = build_captions(self._chart, self._inputs)
                effects_by_label = [
                    [(captions[name], effect) for name, effect in effects if name in captions]
                    for effects in effects_by_label
                ]
            yield [
                FeatureAttributions(title, x, by_omission=not has_terms) for x in effects_by_label
            ]

    def _compute_terms(self, label_index: int) -> dict[str, NamedValues]:
        """Return the learner's additive terms by feature block, as calibrated effects."""
        fitted, output_index = self._model.fitted, self._output_indices[label_index]
        contributions = fitted.compute_contributions(self._chart, label_index, output_index)
        outputs = self._prediction.values[label_index][0]
        slope = fitted.calibrators[label_index].compute_local_slope(outputs)
        return {
            block: [(name, slope * term) for name, term in terms.items()]
            for block, terms in contributions.items()
        }

    def _compute_effects(self, occlusions: Sequence[occlusion.Occlusion]) -> list[NamedValues]:
        """Return, for each label, how far each of `occlusions` lowers the explained output."""
        rescored = self._score_occlusions(occlusions)
        links = (outcome.output_scale.apply_link for outcome in self._outcomes)
        return [
            [(name, link(values[0, index]) - link(output)) for name, output in outputs]
            for link, values, index, outputs in zip(
                links, self._prediction.values, self._output_indices, rescored, strict=True
            )
        ]

    def _score_occlusions(self, occlusions: Sequence[occlusion.Occlusion]) -> list[NamedValues]:
        """Return, for each label, the explained output under each of `occlusions`."""
        if not occlusions:
            return [[] for _ in self._output_indices]
        names = [name for name, _ in occlusions]
        copies = occlusion.apply_occlusions(self._chart, occlusions)
        with collect_warnings():  # They would be about the copies, and not about this chart.
            predictions = self._model.predict_proba(copies)
        return [
            # A copy has no output if it is outside the model's cohort.
            [x for x in zip(names, values[:, index].tolist(), strict=True) if not math.isnan(x[1])]
            for values, index in zip(predictions.values(), self._output_indices, strict=True)
        ]

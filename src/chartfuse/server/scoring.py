"""Scoring a batch of requests. Each gets the result that it would get alone."""

import io
from base64 import b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from chartfuse.cohort import Cohort
from chartfuse.cohort.cohort import concatenate_charts
from chartfuse.cohort.isolation import isolate_failures
from chartfuse.engines.openai.endpoint import ContextLengthError, ServerError
from chartfuse.explanations.attributions import explain_chart
from chartfuse.explanations.explanation import Explanation
from chartfuse.explanations.input_warnings import list_omissions, list_unusual_inputs
from chartfuse.explanations.model_inputs import describe_inputs
from chartfuse.methods.model import Model
from chartfuse.readers.requests.chart import ChartReader, is_blank
from chartfuse.readers.requests.fields import FieldProblem, InvalidFieldsError
from chartfuse.readers.requests.schemas import ChartRequest
from chartfuse.runtime.errors import InputError, InternalError
from chartfuse.runtime.progress import log


class BackendUnavailableError(InputError):
    """The language model's server failed, for a reason unrelated to any chart."""


@dataclass(frozen=True, repr=False)
class ScoringRequest:
    """One chart to score."""

    read_chart: Callable[[Path], Cohort]
    """Returns the chart as a cohort of one, given a directory for its images."""
    with_explanation: bool = False
    with_input_warnings: bool = True


@dataclass(repr=False)
class ScoringResult:
    """The result of one request. Its error and warnings may quote the chart, and are not logged."""

    id: str | None = None
    predictions: list[np.ndarray] = field(default_factory=list)
    """The calibrated outputs for each label, unless there is an `error`."""
    explanation: Explanation | None = None
    warnings: list[str] = field(default_factory=list)
    error: InputError | InternalError | None = None
    problems: Sequence[FieldProblem] = ()
    """The fields that `error` is about, if they are known."""


class BatchScorer:
    """Scores requests with the fitted `model`. It is not thread-safe."""

    def __init__(self, model: Model) -> None:
        self.model, self.inputs = model, describe_inputs(model)
        self.reader = ChartReader(model.input_schema, model.modalities, self.inputs.spellings)
        self._startup_warnings: list[str] = []

    def warm_up(self) -> None:
        """Load the pretrained models that every risk needs, by scoring a synthetic chart.

        Its warnings apply to every chart, so they are logged once and omitted from responses.
        """
        image = io.BytesIO()
        Image.linear_gradient("L").save(image, "PNG")
        tables: dict[str, Any] = {
            "notes": [{"text": "No complaints.", "entities": []}],
            "codes": [{"code": "none"}],
            "images": [{"data": b64encode(image.getvalue()).decode()}],
        }
        # A chart cannot be empty, so it has a note even for a model that reads none.
        fields = {
            name: tables[name] for name in tables if name in (*self.model.modalities, "notes")
        }
        if self.inputs.requires_time:
            fields = {name: [rows[0] | {"time": "0h"}] for name, rows in fields.items()}
        chart = ChartRequest.model_validate(
            fields | {"time": "0h"} if self.inputs.requires_time else fields
        )

        def read_chart(directory: Path) -> Cohort:
            # The chart has no variables, so it would be rejected as outside the training cohort.
            return replace(self.reader.read(chart, directory), faults={})

        (result,) = self.score_batch([ScoringRequest(read_chart, with_input_warnings=False)])
        if result.error:
            raise result.error
        self._startup_warnings = result.warnings
        for warning in result.warnings:
            log.warning("%s", warning)

    def score_batch(self, requests: Sequence[ScoringRequest]) -> list[ScoringResult]:
        """Return the result of each of `requests`, and delete their images and cache."""
        results, fitted = [ScoringResult() for _ in requests], self.model.fitted.omit_unused_texts()
        charts: dict[int, Cohort] = {}

        def read_and_explain(indices: np.ndarray) -> None:
            index = indices.item()
            try:
                chart = requests[index].read_chart(Path(directory))
            except InvalidFieldsError as error:
                results[index].problems = error.problems  # Isolation keeps only its message.
                raise
            chart.require_valid_charts()
            results[index].id = chart.encounters["id"][0] or None
            if requests[index].with_input_warnings:
                results[index].warnings += self._list_warnings(chart)
            if requests[index].with_explanation:
                explanation = results[index].explanation = explain_chart(
                    self.model, chart, self.inputs
                )
                results[index].predictions = [risk.probabilities for risk in explanation.risks]
            else:
                charts[index] = chart

        def predict_charts(indices: np.ndarray) -> None:
            inputs = fitted.prepare(concatenate_charts([charts[index] for index in indices])).inputs
            values_by_label = fitted.predict_prepared(inputs).values
            for row, index in enumerate(indices):
                results[index].predictions = [values[row] for values in values_by_label]

        with (
            TemporaryDirectory(prefix="chartfuse-") as directory,
            self.model.run_context.use_cache_directory(Path(directory)),
        ):
            for index in range(len(requests)):
                self._run_isolated(read_and_explain, [index], results)
            self._run_isolated(predict_charts, list(charts), results)
        return results

    def _list_warnings(self, chart: Cohort) -> list[str]:
        warnings = list_omissions(chart, self.inputs)
        if is_blank(chart, self.model.modalities):
            warnings.append("The model reads nothing in this chart, so it scored an empty one.")
        return warnings + list_unusual_inputs(chart, self.model, self.inputs)

    def _run_isolated(
        self,
        function: Callable[[np.ndarray], None],
        indices: list[int],
        results: Sequence[ScoringResult],
    ) -> None:
        """Call `function` on `indices`, and add each one's error and warnings to `results`."""
        try:
            isolated = isolate_failures(
                [np.array(indices)],
                function,
                is_chart_error=_is_chart_error,
                trace_warnings=True,
                ignored_warnings=self._startup_warnings,
            )
        except ServerError as error:
            for index in indices:
                results[index].error = BackendUnavailableError(str(error))
            return
        for index in indices:
            result = results[index]
            result.error = isolated.errors.get(index)
            result.warnings = [*dict.fromkeys(result.warnings + isolated.warnings.get(index, []))]


def _is_chart_error(error: BaseException) -> bool:
    return isinstance(error, ContextLengthError) or not isinstance(error, ServerError)

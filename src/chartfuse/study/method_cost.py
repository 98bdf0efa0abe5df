"""The cost of a method, from its registered cost and the sizes of the cohort and the models."""

import functools
import shutil
import time
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from chartfuse.agents.passage_selection import compute_excerpt_length
from chartfuse.cohort import Cohort
from chartfuse.engines.agent_settings import AgentSettings
from chartfuse.engines.settings import PARAMETER_COUNTS
from chartfuse.evaluation.splits import DEFAULT_FOLD_COUNT
from chartfuse.methods.model import Model
from chartfuse.outcomes.folds import INNER_FOLDS
from chartfuse.outcomes.thinning import compute_row_budget
from chartfuse.study.study_file import Study

_REPORT_SECONDS_PER_METHOD = 0.5
_TYPICAL_TEST_FRACTION = 0.3
_CALIBRATION_ROWS = 400
"""The minimum number of training rows that a prompting method reads for its calibration."""
_CHARACTERS_PER_TOKEN = 3.3
_TOKENS_PER_VARIABLE, _TOKENS_PER_TEST, _TOKENS_PER_REQUEST = 6, 22, 20
_TOKENS_PER_IMAGE_ENCODING, _TOKENS_PER_ENCODED_IMAGE = 400, 64
"""The cost of encoding an image, as tokens through the whole model, and the encoding's length."""
_DECODE_COST_RATIO = 2.5
"""The time to generate a token, divided by the time to read one."""
_MAX_TYPICAL_REPLY_TOKENS = 160
_ATTENTION_DOUBLING_FACTOR = 10
"""Attention doubles a token's cost in a chat of this many times the cube root of the weights."""
_ENCODER_WINDOW_TOKENS, _TOKENS_PER_EMPTY_ROW = 512, 10
_CPU_TUNING_PASSES = {"predictor": 0.4, "vision": 0.6, "encoder": 12.0}
"""The cost of one fit by role, in forward passes of the whole model over the training rows."""
_GPU_TUNING_PASSES = 7.0
_GPU_FLOPS = 5e13
_SUSTAINED_FLOPS_FRACTION = 0.8
_OPERATIONS_PER_ROW, _OPERATIONS_PER_NGRAM_TOKEN = 1e7, 1e5
"""The cost of fitting one regression with its inner folds."""
_ROWS_IN_CPU_CACHE = 10_000
"""Beyond this a row costs more: the features exceed the CPU cache, and training takes longer."""


@dataclass(frozen=True)
class MethodEstimate:
    """The seconds that one method takes with an empty cache."""

    prepare_seconds: dict[Hashable, float]
    """The label-free stages, by a key that is equal for the methods that share a stage."""
    validation_seconds: float
    """All the fits and predictions, and the report."""


def estimate_method(study: Study, cohort: Cohort, model: Model) -> MethodEstimate:
    """Estimate the seconds of `model` on the `cohort` of `study`. Nothing is loaded or timed."""
    cohort, cost = model.select_modalities(cohort), model.spec.cost
    note_tokens = count_note_bytes(cohort) / _CHARACTERS_PER_TOKEN
    inference_tokens, tuning_tokens = _count_tokens(model, cohort, note_tokens)

    def count_operations(role: str, token_count: float) -> float:
        name = study.models.get_model_name(role, study.task.language)  # type: ignore[arg-type]
        parameter_count = _count_parameters(name) if name else 0
        if role == "llm":
            chat_tokens = min(note_tokens.mean(), study.agents.context)
            doubling_tokens = _ATTENTION_DOUBLING_FACTOR * parameter_count ** (1 / 3)
            token_count *= 1 + chat_tokens / doubling_tokens
        return 2 * parameter_count * token_count

    operations = {role: count_operations(role, inference_tokens[role]) for role in cost.roles}
    uses_gpu = bool(any(operations.values()) or cost.tuned_role) and _has_gpu()
    flops, tuning_seconds = _GPU_FLOPS if uses_gpu else _measure_cpu_flops(), 0.0
    if (role := cost.tuned_role) and getattr(model.settings, "rank", None) != 0:
        passes = _GPU_TUNING_PASSES if uses_gpu else _CPU_TUNING_PASSES[role]
        tuning_seconds = passes * count_operations(role, tuning_tokens[role]) / flops
    row_count = len(cohort)
    if cohort.is_repeated:
        row_count = min(row_count, compute_row_budget(cohort.encounters["patient"].n_unique()))
    fit_operations = _OPERATIONS_PER_ROW * cost.regression_count * (row_count + cost.overhead_rows)
    fit_operations *= 1 + np.log10(max(row_count / _ROWS_IN_CPU_CACHE, 1))
    if {"encoder", "tagger", "llm"}.isdisjoint(cost.roles):
        fit_operations += _OPERATIONS_PER_NGRAM_TOKEN * note_tokens.sum()

    # What an agent reads depends on all the modalities, and what an encoder reads on only one.
    modalities = cohort.modalities if "llm" in cost.roles else ()
    prepare_seconds: dict[Hashable, float] = {
        (role, modalities): count / flops for role, count in operations.items() if count
    }
    # With k folds, the k training sets and the final refit add up to k fits on the whole cohort.
    test_fraction, fit_count = 1.0, float(study.validation.folds or DEFAULT_FOLD_COUNT)
    if study.validation.test_from or study.validation.split_column:
        test_fraction, fit_count = _TYPICAL_TEST_FRACTION, 1 - _TYPICAL_TEST_FRACTION
    deferred_seconds = 0.0
    if cost.deferred:
        calibration_fraction = max(
            _CALIBRATION_ROWS / len(cohort), (1 - test_fraction) / INNER_FOLDS
        )
        fraction = getattr(model.settings, "share", min(1, test_fraction + calibration_fraction))
        deferred_seconds, prepare_seconds = fraction * sum(prepare_seconds.values()), {}
        tuning_seconds *= fraction
    fit_seconds = tuning_seconds + fit_operations / _measure_cpu_flops()
    return MethodEstimate(
        prepare_seconds, deferred_seconds + fit_count * fit_seconds + _REPORT_SECONDS_PER_METHOD
    )


def _count_tokens(
    model: Model, cohort: Cohort, note_tokens: np.ndarray
) -> tuple[dict[str, float], dict[str, float]]:
    """Return, by role, the cost in prompt tokens of inference and of one pass of fine-tuning."""
    row_count, agents = len(cohort), model.run_context.agents
    distinct_bytes = cohort.notes["text"].unique().str.len_bytes().to_numpy().sum()
    distinct_tokens = distinct_bytes / _CHARACTERS_PER_TOKEN
    has_summaries = "predictor" in model.spec.cost.roles
    reply_tokens = min(agents.max_tokens, _MAX_TYPICAL_REPLY_TOKENS) if has_summaries else 0
    reply_cost = reply_tokens * _DECODE_COST_RATIO
    summary_tokens = row_count * (reply_tokens + _TOKENS_PER_REQUEST)
    # Only `moma` has a `depth`: it reads the notes too, with that fraction of the layers.
    depth = getattr(model.settings, "depth", None)
    is_selective = depth is not None and not agents.full_text
    inference_tokens = {
        "encoder": distinct_tokens,
        "tagger": distinct_tokens if cohort.entities.is_empty() else 0,
        "llm": _count_agent_tokens(cohort, agents, note_tokens, reply_tokens, is_selective),
        "vision": cohort.images["path"].n_unique() * (_TOKENS_PER_IMAGE_ENCODING + reply_cost / 2),
        "predictor": depth * (summary_tokens + distinct_tokens) if depth else summary_tokens,
    }
    if not getattr(model.settings, "summaries", True):
        inference_tokens |= {"llm": 0, "predictor": (depth or 1) * distinct_tokens}
    window_tokens = np.minimum(note_tokens + _TOKENS_PER_EMPTY_ROW, _ENCODER_WINDOW_TOKENS).sum()
    return inference_tokens, {
        "encoder": window_tokens,
        "predictor": summary_tokens,
        "vision": _TOKENS_PER_ENCODED_IMAGE * (row_count + len(cohort.images)) + window_tokens / 2,
    }


def _count_agent_tokens(
    cohort: Cohort,
    agents: AgentSettings,
    note_tokens: np.ndarray,
    reply_tokens: int,
    is_selective: bool,
) -> float:
    """Return the cost of all chats in prompt tokens. `is_selective` is as in `summarize_charts`."""
    copied_tokens = agents.max_tokens if is_selective else 0
    if is_selective:
        length = round(agents.excerpt_length / _CHARACTERS_PER_TOKEN)
        note_tokens = np.array([compute_excerpt_length(size, length) for size in note_tokens])
    variable_tokens = _TOKENS_PER_VARIABLE * cohort.variables.width
    test_rows = cohort.measurements.select("row", "name").unique()["row"]
    test_tokens = _TOKENS_PER_TEST * np.bincount(test_rows, minlength=len(cohort))
    has_specialist = (test_tokens > 0) & (test_tokens + variable_tokens > copied_tokens)
    specialist_chats = has_specialist + note_tokens // agents.context
    reply_counts = specialist_chats + np.bincount(cohort.images["row"], minlength=len(cohort))
    chart_tokens = note_tokens + variable_tokens + test_tokens * ~has_specialist
    has_aggregator = (chart_tokens > copied_tokens) | (reply_counts > 1)
    chat_cost = _TOKENS_PER_REQUEST + reply_tokens * _DECODE_COST_RATIO
    specialist_cost = specialist_chats * chat_cost + has_specialist * test_tokens
    aggregator_cost = chart_tokens + reply_counts * reply_tokens + chat_cost
    return float(np.sum(specialist_cost + has_aggregator * aggregator_cost))


def count_note_bytes(cohort: Cohort) -> np.ndarray:
    """Return the size of each encounter's notes in `cohort`."""
    return np.bincount(cohort.notes["row"], cohort.notes["text"].str.len_bytes(), len(cohort))


def _count_parameters(model_name: str) -> float:
    """Use a local model's file size. A hub model that no preset names counts as one billion."""
    byte_count = sum(path.stat().st_size for path in Path(model_name).glob("*.safetensors"))
    return byte_count / 2 or PARAMETER_COUNTS.get(model_name.partition("@")[0], 1e9)


def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):  # NVIDIA's driver installs it. PyTorch is slow to import.
        return False
    from chartfuse.engines.pytorch.devices import select_device

    return select_device().type == "cuda"


@functools.cache
def _measure_cpu_flops() -> float:
    """Return the operations per second, from the fastest of a few matrix products."""
    matrix, min_seconds = np.ones((768, 768), np.float32), np.inf
    for _ in range(5):
        start_time = time.perf_counter()
        matrix @ matrix
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return _SUSTAINED_FLOPS_FRACTION * 2 * len(matrix) ** 3 / min_seconds

"""The number of patients that Riley's criteria ask for, beside the number that a study has."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.schema.vocabulary import MIN_PATIENT_COUNT
from chartfuse.cohort.variables import NUMBER
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.registry import get_outcome


@dataclass(frozen=True)
class SampleSize:
    """The patients that a regression on the structured inputs needs, to be developed reliably."""

    required: int
    """The largest of `criteria`."""
    available: int
    """The number of patients with the label that the saved model is trained on."""
    parameters: int
    """The number of candidate parameters."""
    expected_r2: float
    """The study's `validation.expected_r2`."""
    criteria: dict[str, int]
    """The number of patients that each criterion requires."""

    def __str__(self) -> str:
        verdict = "enough" if self.available >= self.required else "too few"
        return (
            f"needs {self.required:,} patients for {self.parameters:,} parameter(s) at an expected "
            f"R² of {self.expected_r2:g}; there are {self.available:,} to train on: {verdict}"
        )


def estimate_sample_sizes(
    cohort: Cohort, targets: Targets, training_rows: np.ndarray, expected_r2: float
) -> dict[str, SampleSize]:
    """Return the sample size of each label of `targets` for the `training_rows` of `cohort`.

    The result is empty if `cohort` has no structured input. `expected_r2` is the model's.
    """
    rows = cohort.sort_rows_by_id(training_rows)
    parameter_count, sizes = _count_parameters(cohort), {}
    for index, label in enumerate(targets.labels if parameter_count else ()):
        known = rows[targets.is_known[rows, index]]
        # Of repeated predictions, the last one shows whether the encounter had the event.
        known = known[cohort.encounter_ids.gather(known).is_last_distinct().to_numpy()]
        criteria = get_outcome(label).compute_sample_size(
            targets.y[known, index], parameter_count, expected_r2
        )
        available = len(set(targets.patients[known]))
        sizes[label.name] = SampleSize(
            max(criteria.values(), default=0), available, parameter_count, expected_r2, criteria
        )
    return sizes


def _count_parameters(cohort: Cohort) -> int:
    """Count one for each number, test, code and category but the first. Rare ones count as one."""

    def count_values(values: pl.Series, rows: pl.Series | slice) -> int:
        table = pl.DataFrame({"value": values, "patient": patients[rows]}).drop_nulls()
        is_frequent = table.group_by("value").n_unique()["patient"] >= MIN_PATIENT_COUNT
        return int(is_frequent.sum()) + (not is_frequent.all())

    patients = cohort.encounters["patient"].rank("dense")
    events = (cohort.measurements, "name"), (cohort.codes, "code")
    return sum(count_values(table[key], table["row"]) for table, key in events) + sum(
        1 if kind == NUMBER else max(count_values(cohort.variables[name], slice(None)) - 1, 0)
        for name, kind in cohort.variable_kinds.items()
    )

"""The description of the cohort, after disclosure control: its flow, Table 1 and the folds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.profile import MIN_CELL_COUNT, Profile, format_volume_key
from chartfuse.cohort.spellings import find_spellings
from chartfuse.evaluation.counts import CountAudit
from chartfuse.evaluation.disclosure import DisclosedCount, DisclosedPartition, Disclosure
from chartfuse.evaluation.evaluation import Evaluation
from chartfuse.evaluation.groups import MISSING_LEVEL, OTHER_LEVEL
from chartfuse.outcomes.base import Noun, Outcome

MIN_EVENT_COUNT = 100
"""The number of held-out patients in each stratum below which estimates are imprecise."""
_MAX_MEASUREMENTS = 12


class SampleSize(NamedTuple):
    """A number of encounters, and of their patients; None if each patient has one encounter."""

    encounters: DisclosedCount
    patients: DisclosedCount | None


class InputSummary(NamedTuple):
    """One input of Table 1. Each list has an entry for each side of the split."""

    name: str
    statistics: list[dict[str, Any]] | None
    """`mean`, `sd` and `quartiles`, where enough values are known; None for a category."""
    levels: list[tuple[str, list[DisclosedCount]]]


class TargetSummary(NamedTuple):
    """The strata of one label."""

    name: str
    stratum_noun: Noun
    strata: list[tuple[str, list[DisclosedCount]]]
    """The encounters on each side of the split, followed by those whose label is unknown."""
    weighted_prevalences: dict[str, list[float | None]]
    """By stratum, on each side; None where it is withheld. Empty without censoring."""
    rarest_stratum: tuple[str, SampleSize] | None
    """The stratum with the fewest held-out patients, if they are fewer than `MIN_EVENT_COUNT`."""
    small_strata: list[str]
    """The strata with fewer than `MIN_CELL_COUNT` held-out patients."""


class CohortSummary:
    """What the report may show of the cohort of `evaluation`.

    `profiles` are the sides of the split by name, and `audit` has the counts that tables share.
    """

    def __init__(
        self, evaluation: Evaluation, profiles: dict[str, Profile], audit: CountAudit
    ) -> None:
        sides, disclosure = list(profiles.values()), audit.disclosure
        disclose_count = disclosure.disclose_count
        self.side_sizes = {
            name: (disclose_count(side["encounters"]), disclose_count(side["patients"]))
            for name, side in profiles.items()
        }
        """The encounters and the patients on each side of the split."""
        self.held_out_count = disclose_count(len(evaluation.splits.test_rows))
        self.invalid_chart_count = disclose_count(len(evaluation.cohort.faults))
        self.modalities, self.flow = (
            evaluation.cohort.modalities,
            EncounterFlow(evaluation, disclosure),
        )
        self.is_censored = evaluation.targets.weights is not None
        self.years = _get_year_ranges(evaluation)
        """The first and last year of prediction times on each side; None without such times."""
        self.targets = [
            _summarize_target(evaluation, index, audit) for index in range(len(evaluation.outcomes))
        ]
        self.inputs = list(_summarize_inputs(evaluation.cohort, sides, audit))
        self.coverage = {
            modality: [
                disclosure.disclose_share(side["coverage"].get(modality, 0), side["encounters"])
                for side in sides
            ]
            for modality in sides[0]["coverage"]
        }
        """By modality, the encounters on each side that have it."""
        self.volumes = {
            modality: InputSummary(key, _select_statistics(sides, "volume", key), [])
            for modality in self.coverage
            if (key := format_volume_key(modality)) in sides[0]["volume"]
        }
        """By modality, its amount in each encounter that has it."""
        self.fold_names = [fold.name for fold in evaluation.splits.folds]
        self.fold_counts = dict(_count_folds(evaluation, audit))
        """By column title, the held-out encounters of each fold."""
        self.other_steps = list(_list_other_steps(evaluation, audit))
        """The table, description and row count of each flow step that `flow` does not list."""


class EncounterFlow:
    """The encounters of `evaluation` that were read, excluded and analyzed, after `disclosure`."""

    def __init__(self, evaluation: Evaluation, disclosure: Disclosure) -> None:
        cohort, splits = evaluation.cohort, evaluation.splits
        disclose_count = disclosure.disclose_count

        def count_sample(rows: np.ndarray) -> SampleSize:
            patients = evaluation.targets.patients[cohort.select_last_rows(rows)]
            return _measure_sample(patients, disclose_count(len(patients)), disclosure)

        self.exclusions = [
            (step.reason, disclose_count(step.count))
            for step in (*cohort.flow, *(() if cohort.is_repeated else splits.flow))
            if step.table == "encounters" and step.kind == "left out"
        ]
        sides = {
            "folds": {f"Each held out once, in {len(splits.folds)} folds": splits.test_rows},
            "external": {},
        }.get(splits.kind, {"Training": splits.folds[0].train, "Test": splits.test_rows})
        self.sides = {name: count_sample(rows) for name, rows in sides.items()}
        rows = np.union1d(splits.folds[0].train, splits.test_rows)
        encounter_count = len(cohort.select_last_rows(rows))
        self.prediction_count = disclose_count(len(rows)) if cohort.is_repeated else None
        """The rows that were analyzed, if an encounter has several."""
        if cohort.is_repeated and (unused := cohort.encounter_ids.n_unique() - encounter_count):
            self.exclusions.append(("no prediction for training or test", disclose_count(unused)))
        has_small_side = len(sides) > 1 and any(
            size.encounters.is_small for size in self.sides.values()
        )
        self.analyzed = None if has_small_side else count_sample(rows)
        """None if it would disclose the size of a small side."""
        counts = [count for _, count in self.exclusions]
        exact_total = encounter_count + sum(count.low for count in counts if count.is_exact)
        small_count = sum(count.is_small for count in counts)
        # The number analyzed is on the page, so beside a suppressed count the total is a range.
        bounds = exact_total + small_count, exact_total + small_count * (MIN_CELL_COUNT - 1)
        read = DisclosedCount(*bounds) if small_count else disclose_count(exact_total)
        self.read = (
            None if has_small_side or (small_count and exact_total < MIN_CELL_COUNT) else read
        )
        """None if it would disclose a suppressed count."""


def _get_year_ranges(evaluation: Evaluation) -> dict[str, np.ndarray] | None:
    """Return only years, since the first and the last date each belong to one patient."""
    if (times := evaluation.targets.times) is None:
        return None
    splits = evaluation.splits
    sides = {"Training": splits.folds[0].train, "Test": splits.test_rows}
    return {
        name: np.datetime_as_string(np.sort(times[rows])[[0, -1]], unit="Y")
        for name, rows in ({"All": splits.test_rows} if splits.kind == "folds" else sides).items()
        if len(rows)
    }


def _measure_sample(
    patients: np.ndarray, encounters: DisclosedCount, disclosure: Disclosure
) -> SampleSize:
    count = len(set(patients))
    return SampleSize(
        encounters, None if count == len(patients) else disclosure.disclose_count(count)
    )


def _name_cells(
    names: Sequence[str | None], sides: Sequence[DisclosedPartition]
) -> list[tuple[str, list[DisclosedCount]]]:
    """Return each of `names` but None with its cell on all `sides`, unless those are all empty."""
    return [
        (name, cells)
        for name, *cells in zip(names, *(side.cells for side in sides), strict=True)
        if name is not None and any(cell.high for cell in cells)
    ]


def _select_statistics(sides: list[Profile], section: str, name: str) -> list[dict[str, Any]]:
    summaries = (side[section].get(name, {}) for side in sides)
    return [
        {key: summary[key] for key in ("mean", "sd", "quartiles") if key in summary}
        for summary in summaries
    ]


def _summarize_inputs(
    cohort: Cohort, sides: list[Profile], audit: CountAudit
) -> Iterator[InputSummary]:
    for name, summary in sides[0]["variables"].items():
        counts = [audit.get_levels(name, side) for side in range(len(sides))]
        if "levels" in summary:
            spellings = find_spellings(cohort, name)
            listed = (spellings.get(level, level) for level in audit.list_levels(name))
            levels = [*listed, OTHER_LEVEL, MISSING_LEVEL]
            yield InputSummary(name, None, _name_cells(levels, counts))
        else:
            statistics = _select_statistics(sides, "variables", name)
            yield InputSummary(name, statistics, _name_cells([None, MISSING_LEVEL], counts))
    for name in list(sides[0]["measurements"])[:_MAX_MEASUREMENTS]:
        known_counts = [side["measurements"].get(name, {}).get("known", 0) for side in sides]
        counts = [
            audit.disclosure.audit_counts([count, side["encounters"] - count])
            for count, side in zip(known_counts, sides, strict=True)
        ]
        yield InputSummary(
            f"{name}, last value",
            _select_statistics(sides, "measurements", name),
            _name_cells([None, MISSING_LEVEL], counts),
        )


def _summarize_target(evaluation: Evaluation, index: int, audit: CountAudit) -> TargetSummary:
    outcome, targets = evaluation.outcomes[index], evaluation.targets
    name, rows = outcome.label.name, evaluation.splits.test_rows
    strata = outcome.assign_strata(targets.y[:, index])
    sides = [audit.get_strata(name, side) for side in range(len(audit.sides))]
    patient_counts = outcome.count_strata(targets.y[rows, index], targets.patients[rows])
    rarest, names = int(patient_counts.argmin()), outcome.stratum_names
    encounters = DisclosedCount(*sides[-1].bounds[rarest])
    size = _measure_sample(
        targets.patients[rows[strata[rows] == rarest]], encounters, audit.disclosure
    )
    prevalences = {}
    if targets.weights is not None and np.ptp(targets.weights[strata >= 0, index]) > 0:
        prevalences = _weight_prevalences(outcome, strata, targets.weights[:, index], audit)
    return TargetSummary(
        name,
        outcome.stratum_noun,
        _name_cells([*names, "(unknown)"], sides),
        prevalences,
        (names[rarest], size) if patient_counts[rarest] < MIN_EVENT_COUNT else None,
        [names[stratum] for stratum in np.flatnonzero(patient_counts < MIN_CELL_COUNT)],
    )


def _weight_prevalences(
    outcome: Outcome, strata: np.ndarray, weights: np.ndarray, audit: CountAudit
) -> dict[str, list[float | None]]:
    def compute_prevalence(stratum: int, side: int) -> float | None:
        side_strata, side_weights = strata[audit.sides[side]], weights[audit.sides[side]]
        if not (side_strata >= 0).any():
            return np.nan
        if any(cell.is_small for cell in audit.get_strata(outcome.label.name, side).cells[:-1]):
            return None
        return side_weights[side_strata == stratum].sum() / side_weights[side_strata >= 0].sum()

    return {
        name: [compute_prevalence(stratum, side) for side in range(len(audit.sides))]
        for stratum, name in enumerate(outcome.stratum_names)
        if outcome.is_event_stratum(stratum)
    }


def _count_folds(
    evaluation: Evaluation, audit: CountAudit
) -> Iterator[tuple[str, list[DisclosedCount]]]:
    """Yield the size of the folds, and their encounters in each stratum but the largest."""
    yield evaluation.cohort.row_noun.capitalize(), audit.get_folds().cells
    for outcome, y in zip(evaluation.outcomes, evaluation.targets.y.T, strict=True):
        largest = outcome.count_strata(y).argmax()
        for stratum, name in enumerate(outcome.stratum_names):
            cells = audit.get_folds(outcome.label.name, stratum).cells
            # Stratified folds are nearly equal, so the other cells would disclose a suppressed one.
            if stratum != largest and all(cell.is_exact for cell in cells):
                yield f"{outcome.label.name} = {name}", cells


def _list_other_steps(
    evaluation: Evaluation, audit: CountAudit
) -> Iterator[tuple[str, str, DisclosedCount]]:
    audited: dict[str | None, Iterator[DisclosedCount]] = {
        label.name: iter(reasons.cells)
        for label in evaluation.targets.labels
        if (reasons := audit.get_unknown_reasons(label.name))
    }
    for step in (*evaluation.cohort.flow, *evaluation.targets.flow):
        if step.table == "encounters" and step.kind != "note":
            continue
        count = audit.disclosure.disclose_count(step.count)
        if step.kind != "left out":
            yield step.table, step.reason, count
        elif step.label is None:
            yield step.table, f"left out: {step.reason}", count
        else:
            count = next(audited[step.label]) if step.label in audited else count
            yield step.table, f"unknown: {step.reason}", count

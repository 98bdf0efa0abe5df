"""Running every diagnostic check on a cohort and its labels."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.cohort.event_spans import get_span_lengths
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.diagnostics import leaks
from chartfuse.diagnostics.finding import Finding, FindingKind
from chartfuse.diagnostics.future import find_future_variables
from chartfuse.diagnostics.label_words import (
    find_label_words_in_notes,
    find_label_words_in_variables,
)
from chartfuse.diagnostics.patients import find_duplicates, find_identifier_leaks
from chartfuse.diagnostics.signals import Contrast, build_contrasts
from chartfuse.labels.targets import Targets
from chartfuse.outcomes.folds import compute_stratum_masks
from chartfuse.outcomes.registry import get_outcome

_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 200, 20_000
_MAX_EVENT_ROWS = 2_000_000
_MAX_NOTE_BYTES = 10_000_000
_MIN_EVENTS_PER_INPUT = 10
_MIN_VALIDATION_EVENTS = 100


def collect_findings(cohort: Cohort, targets: Targets | None) -> list[Finding]:
    """Return all findings about `cohort`, the most severe first.

    Without `targets`, the checks that need labels are skipped.
    """
    labels = [] if targets is None else [label.name for label in targets.labels]
    results = [*find_identifier_leaks(cohort, labels)]
    results += [
        Finding.from_evidence(
            "leak",
            name,
            f"The feature {name!r} may be from after the prediction time: {reason}",
            "Unless it was known by then, remove it from data.features.",
        )
        for name, reason in explain_future_variables(cohort, targets).items()
    ]
    if targets is not None:
        flagged = {finding.subject for finding in results if finding.kind == "leak"}
        results += [
            *(leak for leak in find_label_leaks(cohort, targets) if leak.subject not in flagged),
            *find_label_words_in_notes(cohort, targets),
            *_check_event_counts(cohort, targets),
        ]
    results += [*find_duplicates(cohort), *_find_mixed_units(cohort)]
    return sorted(results, key=lambda finding: get_args(FindingKind.__value__).index(finding.kind))


def explain_future_variables(cohort: Cohort, targets: Targets | None) -> dict[str, str]:
    """Return, by variable of `cohort`, why it is not known at the prediction time.

    Without `targets`, a follow-up time is recognized only by its name or by a column of dates.
    """
    cohort = cohort.only(["variables"])
    if targets is None:
        return dict(find_future_variables(cohort.sample(_MAX_SAMPLE_SIZE), []))
    rows, sample_contrasts = _sample_rows(targets, 1.0)
    return dict(find_future_variables(cohort.take(rows), sample_contrasts))


def find_label_leaks(cohort: Cohort, targets: Targets) -> Iterator[Finding]:
    """Yield the inputs of `cohort` whose value or presence is too predictive of `targets`.

    A large cohort is sampled, because such a leak is detectable in a few hundred rows.
    """
    # The contrasts of one label can report the same signal.
    distinct: dict[tuple[object, ...], Finding] = {}
    for finding in _find_associations(cohort, targets):
        distinct.setdefault((finding.kind, finding.subject, finding.label, finding.signal), finding)
    yield from distinct.values()
    flagged = {finding.subject for finding in distinct.values() if finding.kind == "leak"}
    yield from find_label_words_in_variables(cohort.variables.drop(flagged, strict=False), targets)


def _find_associations(cohort: Cohort, targets: Targets) -> Iterator[Finding]:
    rows, sample_contrasts = _sample_rows(targets, 1.0)
    variables = cohort.only(["variables"]).take(rows).variables
    yield from leaks.find_variable_leaks(variables, sample_contrasts)
    yield from leaks.find_pair_leaks(variables, targets.take(rows))
    event_count = get_span_lengths(cohort.measurements).sum() + get_span_lengths(cohort.codes).sum()
    rows, sample_contrasts = _sample_rows(targets, _MAX_EVENT_ROWS / max(event_count, 1))
    yield from leaks.find_event_leaks(cohort.take(rows).expand_events(), sample_contrasts)
    byte_count = int(
        get_span_lengths(cohort.notes) @ cohort.notes["text"].str.len_bytes().to_numpy()
    )
    rows, sample_contrasts = _sample_rows(targets, _MAX_NOTE_BYTES / max(byte_count, 1))
    notes = cohort.only(["notes"]).take(rows).expand_events().notes
    yield from leaks.find_phrase_leaks(notes, sample_contrasts)


def _sample_rows(targets: Targets, fraction: float) -> tuple[np.ndarray, list[Contrast]]:
    """Return about `fraction` of the row indices, and the contrasts among those rows.

    Each stratum has the same quota, so a rare one is kept in full if it fits.
    """
    size = min(max(int(fraction * len(targets)), _MIN_SAMPLE_SIZE), _MAX_SAMPLE_SIZE)
    rows = np.arange(len(targets))
    if size < len(targets):
        shuffled = np.random.default_rng(0).permutation(len(targets))
        masks = compute_stratum_masks(targets)
        quota = max(size // len(masks), 1)
        rows = np.unique(np.concatenate([shuffled[mask[shuffled]][:quota] for mask in masks]))
    return rows, list(build_contrasts(targets.take(rows), targets))


def _find_mixed_units(cohort: Cohort) -> Iterator[Finding]:
    mixed_tests = _list_mixed_units(cohort.measurements)
    if len(mixed_tests) and not cohort.raw_encounters.is_converted:
        schema = ValueSchema.fit(cohort.only(["measurements"])).measurements
        mixed_tests = _list_mixed_units(schema.apply(cohort.measurements).table)
    for name, units in mixed_tests.iter_rows():
        yield Finding.from_evidence(
            "units",
            name,
            f"{name!r} has several units ({', '.join(units[:5])}) that cannot be converted, "
            "so models read them as different tests",
            "Convert them to one unit.",
        )


def _list_mixed_units(measurements: pl.DataFrame) -> pl.DataFrame:
    pairs = measurements.lazy().select("name", "unit").drop_nulls().unique().collect()
    units = pairs.sort("name", "unit").group_by("name", maintain_order=True).agg("unit")
    return units.filter(pl.col("unit").list.len() > 1)


def _check_event_counts(cohort: Cohort, targets: Targets) -> Iterator[Finding]:
    input_count = cohort.variables.width + cohort.measurements["name"].n_unique()
    for label, y in zip(targets.labels, targets.y.T, strict=True):
        outcome = get_outcome(label)
        counts = outcome.count_strata(y, targets.patients)
        problems = []
        if counts.min() < _MIN_EVENTS_PER_INPUT * input_count:
            problems.append("under ten for each variable and test, so a model may overfit")
        if counts.min() < _MIN_VALIDATION_EVENTS:
            problems.append("under a hundred, so intervals will be wide and calibration imprecise")
        if problems:
            stratum = outcome.stratum_names[counts.argmin()]
            rarest = f"The {outcome.stratum_noun.singular} {stratum!r} of {label.name!r}"
            message = f"{rarest} has few patients: {'; and '.join(problems)}."
            yield Finding("few events", label.name, message, int(counts.min()), label=label.name)

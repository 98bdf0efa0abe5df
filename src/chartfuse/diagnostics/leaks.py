"""Label leakage: inputs that nearly determine a label, by their value or by their presence."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.diagnostics.finding import Finding
from chartfuse.diagnostics.signals import (
    MIN_LEAK_AUROC,
    Contrast,
    assign_halves,
    score_presence,
    score_values,
    target_encode,
)
from chartfuse.labels.targets import UNKNOWN, Targets
from chartfuse.outcomes.registry import get_outcome

_MAX_LEVELS = 20
_MAX_LISTED_LEAKS, _MAX_LISTED_MISSINGNESS = 10, 3
_MAX_PAIRED_COLUMNS = 60
_MIN_CORRECTED_ROWS = 30
_MAX_BASELINE_ERROR_RATIO, _MAX_SINGLE_ERROR_RATIO = 0.15, 0.5
"""A leaking pair's errors, relative to those with neither column and with the stronger one."""


def find_variable_leaks(
    variables: pl.DataFrame, contrasts: Sequence[Contrast]
) -> Iterator[Finding]:
    """Yield the columns of `variables` whose value or presence predicts one of `contrasts`."""
    for cells in variables:
        for contrast in contrasts:
            if auroc := score_variable(cells, contrast):
                yield _describe_leak(cells.name, f"the column {cells.name!r}", contrast, auroc)
            elif cells.has_nulls():
                pairs = pl.DataFrame({"row": cells.is_not_null().arg_true()}).with_columns(
                    key=pl.lit(cells.name)
                )
                yield from _find_presence_leaks(pairs, "a value in the column {!r}", contrast)


def score_variable(
    cells: pl.Series, contrast: Contrast, min_auroc: float = MIN_LEAK_AUROC
) -> float:
    """Return the AUROC of the variable `cells` for `contrast`.

    The result is 0 if it is below `min_auroc` and no single value is a leak.
    """
    rows = pl.DataFrame({"key": 0, "level": cells}).with_row_index("row")
    aurocs: list[float] = []
    if cells.dtype.is_numeric():
        aurocs.extend(score_values(rows.rename({"level": "value"}), contrast, min_auroc)["auroc"])
    # A numeric column with few distinct values may hold unordered codes.
    if not cells.dtype.is_numeric() or cells.n_unique() <= _MAX_LEVELS:
        aurocs.extend(score_values(target_encode(rows, contrast), contrast, min_auroc)["auroc"])
        aurocs.extend(_select_leaks(rows.select("row", key="level"), contrast)["auroc"])
    return max(aurocs, default=0)


def find_event_leaks(cohort: Cohort, contrasts: Sequence[Contrast]) -> Iterator[Finding]:
    """Yield the modalities, note kinds, tests and codes of `cohort` that predict `contrasts`."""
    last_results = cohort.measurements.group_by("row", key="name").agg(
        pl.col("value").drop_nulls().last(), pl.col("text").last()
    )
    text_results = (
        last_results.filter(pl.col("value").is_null())
        .drop_nulls("text")
        .select("row", key=pl.struct(name="key", text="text"))
    )
    modalities = pl.concat(
        getattr(cohort, name).select("row", key=pl.lit(name)).unique()
        for name in ("notes", "measurements", "codes", "images")
    )
    tests = last_results.select("row", "key")
    codes = cohort.codes.select("row", key="code").unique()
    note_kinds = cohort.notes.select("row", key="kind").drop_nulls().unique()
    for contrast in contrasts:
        yield from _find_presence_leaks(modalities, "any {}", contrast)
        if note_kinds["key"].n_unique() > 1:
            yield from _find_presence_leaks(note_kinds, "a note of the kind {!r}", contrast)
        yield from _find_presence_leaks(tests, "a result of {!r}", contrast)
        text_leaks = _select_leaks(text_results, contrast).with_columns(
            key=pl.col("key").struct.field("name")
        )
        result_leaks = pl.concat([score_values(last_results.drop("text"), contrast), text_leaks])
        for name, auroc in result_leaks.head(_MAX_LISTED_LEAKS).iter_rows():
            yield _describe_leak(name, f"the last result of {name!r}", contrast, auroc)
        for code, auroc in _select_leaks(codes, contrast).head(_MAX_LISTED_LEAKS).iter_rows():
            yield _describe_leak(code, f"the code {code!r}", contrast, auroc)


def find_phrase_leaks(notes: pl.DataFrame, contrasts: Sequence[Contrast]) -> Iterator[Finding]:
    """Yield the kinds of `notes` in which a word or bigram predicts one of `contrasts`."""
    for (kind,), group in notes.group_by(pl.col("kind").fill_null("notes"), maintain_order=True):
        words = group.select("row", key=pl.col("text").str.to_lowercase().str.extract_all(r"\w+"))
        words = words.explode("key").drop_nulls()
        has_next = pl.col("row") == pl.col("row").shift(-1)
        bigrams = words.select(
            "row", key=pl.when(has_next).then(pl.col("key") + " " + pl.col("key").shift(-1))
        )
        phrases = pl.concat([words.unique(), bigrams.drop_nulls().unique()])
        # Only encounters with such a note are compared. Otherwise its presence, which is tested
        # separately, would make each of its common words a leak.
        for contrast in (contrast.select_rows(group["row"]) for contrast in contrasts):
            if min(contrast.sizes) and len(leaks := _select_leaks(phrases, contrast)):
                yield Finding.from_evidence(
                    "leak",
                    str(kind),
                    f"A phrase in {kind!r} alone nearly determines {contrast.label!r} "
                    f"(AUROC {leaks['auroc'][0]:.2f})",
                    "If the text was written after the outcome, set an earlier data.time or "
                    "exclude that kind of note. `chartfuse check` shows the phrase.",
                    examples=tuple(leaks["key"].head(5)),
                    label=contrast.label,
                    signal="a phrase",
                )


def find_pair_leaks(variables: pl.DataFrame, targets: Targets) -> Iterator[Finding]:
    """Yield the pairs of categorical `variables` that together determine a label of `targets`.

    An example is an initial assessment and a column that says whether it was correct. The subject
    is the less predictive column, which leaks by correcting the other.
    """
    encoded = {
        cells.name: cells.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        for cells in variables
        if 1 < cells.n_unique() <= _MAX_LEVELS
    }
    half = assign_halves(targets)
    for label, y in zip(targets.labels, targets.y.T, strict=True):
        strata = get_outcome(label).assign_strata(y)
        is_known = strata != UNKNOWN
        if is_known.sum() < _MIN_CORRECTED_ROWS:
            continue
        columns = {name: codes[is_known] for name, codes in encoded.items()}
        for weaker, stronger, accuracy in _search_pairs(columns, strata[is_known], half[is_known]):
            yield Finding.from_evidence(
                "leak",
                weaker,
                f"With {stronger!r}, the column {weaker!r} nearly determines {label.name!r} "
                f"(accuracy {accuracy:.0%})",
                "Unless both were known at the prediction time, remove it.",
                label=label.name,
                signal=f"its combination with {stronger!r}",
            )


def _select_leaks(pairs: pl.DataFrame, contrast: Contrast) -> pl.DataFrame:
    return score_presence(pairs, contrast).filter("is_leak").drop("is_leak")


def _find_presence_leaks(
    pairs: pl.DataFrame, template: str, contrast: Contrast
) -> Iterator[Finding]:
    """Yield the keys of `pairs` whose presence predicts `contrast`, described by `template`."""
    scores = score_presence(pairs, contrast)
    # The tests of one panel are missing together, so a few examples are enough.
    limit = _MAX_LISTED_LEAKS if scores["is_leak"].any() else _MAX_LISTED_MISSINGNESS
    for key, auroc, is_leak in scores.head(limit).iter_rows():
        signal = f"having {template.format(key)}"
        if is_leak:
            yield _describe_leak(key, signal, contrast, auroc)
        else:
            yield Finding.from_evidence(
                "missingness",
                key,
                f"Merely {signal} predicts {contrast.label!r} (AUROC {auroc:.2f})",
                "A model will learn how the data was collected, which may differ at other sites.",
                label=contrast.label,
                signal=signal,
            )


def _describe_leak(subject: str, signal: str, contrast: Contrast, auroc: float) -> Finding:
    return Finding.from_evidence(
        "leak",
        subject,
        f"Alone, {signal} nearly determines {contrast.label!r} (AUROC {auroc:.2f})",
        "Unless it was known at the prediction time, remove it.",
        label=contrast.label,
        signal=signal,
    )


def _search_pairs(
    columns: dict[str, np.ndarray], strata: np.ndarray, half: np.ndarray
) -> Iterator[tuple[str, str, float]]:
    """Yield the weaker column, the stronger column and the accuracy of each leaking pair."""
    baseline_errors = _count_errors(np.zeros_like(strata), strata, half)
    errors = {name: _count_errors(codes, strata, half) for name, codes in columns.items()}
    candidates = sorted(errors, key=errors.__getitem__)[:_MAX_PAIRED_COLUMNS]
    reported = set()
    for stronger, weaker in combinations(candidates, 2):
        max_errors = min(
            _MAX_BASELINE_ERROR_RATIO * baseline_errors,
            _MAX_SINGLE_ERROR_RATIO * errors[stronger],
            errors[stronger] - _MIN_CORRECTED_ROWS,
        )
        if max_errors < 0 or weaker in reported:
            continue
        pair_codes = columns[stronger] * (_MAX_LEVELS + 1) + columns[weaker]
        if (pair_errors := _count_errors(pair_codes, strata, half)) <= max_errors:
            reported.add(weaker)
            yield weaker, stronger, 1 - pair_errors / len(strata)


def _count_errors(codes: np.ndarray, strata: np.ndarray, half: np.ndarray) -> int:
    """Count the rows whose stratum is not the most frequent for their code in the other `half`."""
    shape = (2, codes.max() + 1, strata.max() + 1)
    cell_indices = np.ravel_multi_index((half, codes, strata), shape)
    counts = np.bincount(cell_indices, minlength=np.prod(shape)).reshape(shape)
    return int((counts.argmax(axis=2)[1 - half, codes] != strata).sum())

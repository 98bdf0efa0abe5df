"""Detecting rows of one patient: by an undeclared identifier column, or by shared notes or images.

Two rows of one patient agree on sex, birth and often the label, while rows with adjacent
identifiers do not. A lab value or a hierarchical code also determines other columns, but there
adjacent values agree too. A ward or a doctor has patients of both sexes.
"""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.sql.expressions import are_mostly_dates
from chartfuse.diagnostics.column_names import BIRTH_NAME, PATIENT_NAME, matches_name
from chartfuse.diagnostics.finding import Finding
from chartfuse.engines.hub import hash_file
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.text import is_missing_token, map_distinct, read_short_text
from chartfuse.runtime.progress import log

_MIN_GROUP_COUNT = 12
_MAX_GROUP_SHARE = 1 / 8
_SMALL_GROUP_SIZE = 12
_MAX_PAIR_COUNT = 5_000
_MAX_OTHER_COLUMNS = 40
_IDENTICAL_KAPPA, _CONSTANT_KAPPA, _CLUSTERED_KAPPA, _UNRELATED_KAPPA = 0.95, 0.85, 0.5, 0.25
_MIN_LOG_LIKELIHOOD_RATIO = 12.0
"""About one false positive in a million pairs of columns."""
_AGE_TOLERANCE_YEARS = 4
_MIN_NOTE_BYTES = 50
"""Shorter notes, such as "chest pain", can be identical by chance."""

_AGE_NAME = r"((patient|pat|pt|anchor)_)?(age|alter|edad|eta|idade)(_\w+)?"
_DEMOGRAPHIC_NAME = (
    r"((patient|pat|pt|is)_?)?(sex[eo]?|gender|geschlecht|(fe)?male|race|ethnicity)(_\w+)?"
    rf"|{_AGE_NAME}|{BIRTH_NAME}"
)
_SEX_VALUES = r"(?i)^(?:[mfwhk]|(?:fe)?male|(?:wo)?man|homme|femme|m[aä]nnlich|weiblich)$"
_NON_PATIENT_NAME = (
    r"\w*(doctor|physician|provider|surgeon|attending|clinician|nurse|medecin|arzt|ward|clinic"
    r"|diag|icd|drg|procedure|drug|product|zip|postcode)\w*"
)


class _Agreement(NamedTuple):
    kappa: float
    """Agreement within a group beyond chance: 0 is chance, 1 is constant."""
    is_specific: bool
    """Whether it is significant, and rows of adjacent groups do not share it."""

    def is_at_least(self, kappa: float) -> bool:
        return self.is_specific and self.kappa >= kappa


@dataclass(frozen=True, eq=False)
class _Column:
    cells: pl.Series

    @cached_property
    def words(self) -> pl.Series:
        return read_group_keys(self.cells)

    @cached_property
    def numbers(self) -> pl.Series | None:
        numbers = self.words.cast(pl.Float64, strict=False)
        return numbers if numbers.count() >= 0.9 * self.words.count() else None

    @cached_property
    def codes(self) -> np.ndarray:
        """The dense rank of each cell, from 1; 0 where it is missing."""
        is_numeric = self.numbers is not None and self.numbers.n_unique() == self.words.n_unique()
        values = self.numbers if self.numbers is not None and is_numeric else self.words
        return values.rank("dense").fill_null(0).to_numpy().astype(np.int64)

    @cached_property
    def is_demographic(self) -> bool:
        if matches_name(self.cells.name, _DEMOGRAPHIC_NAME):
            return True
        sample = self.cells.drop_nulls().head(200)
        is_sex = sample.str.contains(_SEX_VALUES)
        return sample.filter(is_sex).n_unique() == 2 and is_sex.sum() >= 0.9 * len(sample)

    @cached_property
    def scale(self) -> tuple[np.ndarray, int]:
        """The values to compare, and the largest difference at which two of them agree."""
        if self.numbers is not None and matches_name(self.cells.name, _AGE_NAME):
            is_in_years = (self.numbers > 18).any()  # and not a band's code or a z-score
            return self.numbers.to_numpy(), _AGE_TOLERANCE_YEARS * is_in_years
        return np.where(self.codes, self.codes, np.nan), 0

    def compute_kappa(self, pairs: np.ndarray) -> tuple[float, float]:
        """Return the kappa of the row `pairs` (2 by n), and its log-likelihood ratio to chance."""
        values, tolerance = self.scale
        values = values[pairs]
        values = values[:, ~np.isnan(values).any(axis=0)]
        pooled, pair_count = np.sort(values, axis=None), values.shape[1]
        if not pair_count or pooled[-1] - pooled[0] <= tolerance:
            return 0.0, 0.0
        rate = np.mean(np.abs(values[0] - values[1]) <= tolerance)
        stops = pooled.searchsorted(pooled + tolerance, "right")
        chance = np.mean(stops - pooled.searchsorted(pooled - tolerance)) / len(pooled)
        outcomes = ((rate, chance), (1 - rate, 1 - chance))
        divergence = sum(p * np.log(p / q) for p, q in outcomes if p)
        return float((rate - chance) / (1 - chance)), float(pair_count * divergence)


@dataclass(frozen=True, eq=False)
class _Candidate:
    """The rows grouped by one candidate column."""

    column: _Column
    row_hashes: np.ndarray
    """Orders the rows of a group, so that the order of the file has no effect."""

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.column.codes)[1:]

    @cached_property
    def typical_size(self) -> float:
        """The size of the median row's group."""
        return float(np.median(np.repeat(self.sizes, self.sizes)))

    @cached_property
    def pairs(self) -> list[np.ndarray]:
        """Row indices of pairs within a group, and of pairs from adjacent groups."""
        codes = self.column.codes
        order = np.lexsort((self.row_hashes, codes))[np.count_nonzero(codes == 0) :]
        same = codes[order[:-1]] == codes[order[1:]]
        starts = [np.flatnonzero(mask) for mask in (same, ~same)]
        starts = [start[:: len(start) // _MAX_PAIR_COUNT + 1] for start in starts]
        return [order[np.stack([start, start + 1])] for start in starts]

    def measure_agreement(self, other: _Column) -> _Agreement:
        within, adjacent = self.pairs
        kappa, log_ratio = other.compute_kappa(within)
        is_significant = log_ratio >= _MIN_LOG_LIKELIHOOD_RATIO
        return _Agreement(kappa, is_significant and other.compute_kappa(adjacent)[0] < kappa / 2)

    def has_constant(self, other: _Column) -> bool:
        left, right = other.codes[self.pairs[0]]
        # Most columns fail the first test, which is much faster.
        is_plausible = np.count_nonzero((left != right) & (left * right > 0)) < len(left) / 5
        return bool(is_plausible) and self.measure_agreement(other).is_at_least(_CONSTANT_KAPPA)


def read_group_keys(cells: pl.Series) -> pl.Series:
    """Return text `cells` as grouping keys: trimmed, and null where they are marked as missing."""

    def read_keys(distinct: pl.Series) -> pl.Series:
        words = read_short_text(distinct)
        return words.set(is_missing_token(words), None).str.replace(r"^(-?\d+)\.0$", "$1")

    return map_distinct(cells.cast(pl.Categorical), read_keys)


def find_patient_columns(
    table: pl.DataFrame, labels: Sequence[str], candidates: Collection[str] | None = None
) -> list[str]:
    """Return the columns that repeat for one patient's rows and identify that patient.

    The best one is first. The rest identify the same patients or parts of them, such as stays.

    Args:
        table: The encounters table, as text.
        labels: The names of the labels. Those that are not columns of `table` are ignored.
        candidates: The columns to test. By default, all of them.
    """
    table = table.drop(LINE_COLUMN, strict=False)
    columns = [_Column(cells) for cells in table]
    label_names = {column_names.find_column(label, table.columns) for label in labels}
    label_columns = [column for column in columns if column.cells.name in label_names]
    columns = [column for column in columns if column not in label_columns]
    tested = [
        column
        for column in columns
        if (candidates is None or column.cells.name in candidates) and _can_identify(column)
    ]
    if not tested:
        return []
    demographics = [
        column for column in columns if column.is_demographic and column.codes.max() > 1
    ]
    others = [column for column in columns if not column.is_demographic][:_MAX_OTHER_COLUMNS]
    row_hashes = table.hash_rows().to_numpy()
    matches = []
    for column in tested:
        candidate = _Candidate(column, row_hashes)
        if (score := _score_candidate(candidate, demographics, label_columns, others)) is not None:
            matches.append((score, len(candidate.sizes), column.cells.name))
    if not matches:
        return []
    best_score = max(score for score, _, _ in matches)
    # Of nested identifiers the patient is the coarsest. A measurement that is constant for each
    # patient is coarser still, but it merges patients, which lowers its score.
    _, group_count, best = min(
        matches,
        key=lambda match: (
            not matches_name(match[2], PATIENT_NAME),
            match[0] < best_score - 0.02,
            match[1],
        ),
    )
    return [best, *(name for _, count, name in matches if name != best and count >= group_count)]


def _can_identify(column: _Column) -> bool:
    """Return whether values repeat, and are neither fractions, dates nor prose."""
    sample = column.cells.drop_nulls().head(500)
    is_unsuitable = sample.str.contains(r"^\s*-?\d*[.,]\d*[1-9]\d*\s*$|(?:\S+\s+){5}")
    if 10 * is_unsuitable.sum() >= len(sample) or are_mostly_dates(sample) or column.is_demographic:
        return False
    minimum = 3 if matches_name(column.cells.name, PATIENT_NAME) else _MIN_GROUP_COUNT
    if not minimum <= column.cells.drop_nulls().n_unique() < column.cells.count():
        return False
    filled_count = column.words.count()
    return 2 * filled_count > len(column.cells) and column.codes.max() < filled_count


def _score_candidate(
    candidate: _Candidate, demographics: list[_Column], labels: list[_Column], others: list[_Column]
) -> float | None:
    """Return the mean kappa of the personal columns, or None if the groups are not patients."""
    name = candidate.column.cells.name
    is_named = matches_name(name, PATIENT_NAME)
    if not is_named and candidate.typical_size > _MAX_GROUP_SHARE * candidate.sizes.sum():
        return None
    personal = [candidate.measure_agreement(column) for column in demographics]
    outcomes = [candidate.measure_agreement(column) for column in labels]
    score = float(np.mean([agreement.kappa for agreement in personal or outcomes] or [0]))
    is_small = candidate.typical_size <= _SMALL_GROUP_SIZE
    is_consistent = all(agreement.kappa >= _UNRELATED_KAPPA for agreement in personal)
    has_constant = any(agreement.is_at_least(_CONSTANT_KAPPA) for agreement in personal)
    if is_named or (has_constant and is_consistent):
        return score
    if matches_name(name, _NON_PATIENT_NAME):
        return None
    # A skewed code has many rare values too, but also some that are far larger than the rest.
    is_even = candidate.sizes.max() <= max(0.02 * candidate.sizes.sum(), 3 * candidate.typical_size)
    label_kappa = _CLUSTERED_KAPPA if is_small and is_even else _IDENTICAL_KAPPA
    if (is_small or is_even) and any(agreement.is_at_least(label_kappa) for agreement in outcomes):
        return score
    if is_small and (
        has_constant or (is_consistent and _has_independent_constants(candidate, others))
    ):
        return score
    return None


def _has_independent_constants(candidate: _Candidate, columns: list[_Column]) -> bool:
    """Return whether two unrelated `columns`, such as sex and birth year, are constant by group.

    A code's description and its chapter are constant too, but one determines the other.
    """
    constants = [
        _Candidate(column, candidate.row_hashes)
        for column in columns
        if column is not candidate.column and candidate.has_constant(column)
    ]
    constants.sort(key=lambda constant: len(constant.sizes))
    return any(
        finer.measure_agreement(constants[0].column).kappa < _CONSTANT_KAPPA
        for finer in constants[1:]
    )


def infer_patients(cohort: Cohort, labels: Sequence[str]) -> Cohort:
    """Return `cohort` with the patients of a detected identifier column, if it names no `patient`.

    Splits and intervals then group by that column. A row where it is empty is its own patient.
    The whole encounters table is tested, so `data.where` and a sample do not change the result.

    Args:
        cohort: The study's cohort.
        labels: The names of the study's labels.
    """
    if (column := _find_undeclared_column(cohort, labels)) is None:
        return cohort
    log.info("The study has no data.patient, so rows are grouped by the column %r.", column)
    source = cohort.source_encounters
    keys = read_group_keys(source.raw_encounters.frame[column])
    all_encounters = source.encounters.with_columns(
        patient=pl.coalesce(keys, "row " + pl.col("id"))
    )
    patients = all_encounters["patient"].gather(cohort.source_indices)
    return replace(
        cohort,
        source_encounters=replace(source, encounters=all_encounters),
        encounters=cohort.encounters.with_columns(patients),
    )


def find_identifier_leaks(cohort: Cohort, labels: Sequence[str]) -> Iterator[Finding]:
    """Yield a finding for an undeclared patient column, and for each feature that is one.

    Args:
        cohort: The study's cohort.
        labels: The names of the study's labels.
    """
    table = cohort.source_encounters.raw_encounters.frame
    if column := _find_undeclared_column(cohort, labels):
        yield Finding(
            "duplicate",
            column,
            f"The column {column!r} behaves like a patient identifier, and the study has no "
            f'data.patient. Rows that share a value count as one patient. Set patient = "{column}" '
            "to confirm it, or set patient to the id column if every row is a different patient.",
        )
    features = {
        column_names.find_column(name, table.columns): name for name in cohort.variable_kinds
    }
    for column in find_patient_columns(table, labels, [name for name in features if name]):
        yield Finding(
            "leak",
            features[column],
            f"The feature {features[column]!r} behaves like a patient identifier, so a model can "
            "memorize patients by it. Remove it from data.features.",
        )


def _find_undeclared_column(cohort: Cohort, labels: Sequence[str]) -> str | None:
    if cohort.layout.get("patient"):
        return None
    return next(
        iter(find_patient_columns(cohort.source_encounters.raw_encounters.frame, labels)), None
    )


def find_duplicates(cohort: Cohort) -> Iterator[Finding]:
    """Yield a finding each for the notes and the images of `cohort` that patients share.

    Such patients may be one person, who could then be in two folds.
    """
    notes = cohort.notes.select("row", content=pl.col("text").hash()).filter(
        cohort.notes["text"].str.len_bytes() >= _MIN_NOTE_BYTES
    )
    yield from _find_shared_content(cohort, notes, "notes")
    yield from _find_shared_content(cohort, _hash_images(cohort.images), "images")


def _find_shared_content(cohort: Cohort, items: pl.DataFrame, modality: str) -> Iterator[Finding]:
    owners = items.hstack(cohort.encounters.select("id", "patient")[items["row"]])
    shared = owners.filter(pl.col("patient").n_unique().over("content") > 1)
    if len(shared):
        groups = shared.unique(["content", "patient"], keep="first", maintain_order=True)
        ids = groups.group_by("content", maintain_order=True).agg(pl.col("id").head(3))["id"]
        yield Finding.from_evidence(
            "duplicate",
            modality,
            f"Some {modality} occur under more than one patient",
            "If those patients are one person, they can fall on both sides of a split: give them "
            "one identifier.",
            count=len(ids),
            examples=tuple(ids.head(5).list.join(" = ")),
        )


def _hash_images(images: pl.DataFrame) -> pl.DataFrame:
    """Return `row` and a `content` hash. A file is read in full only if its fingerprint repeats."""
    paths = [path for path in images["path"].unique() if Path(path).is_file()]
    fingerprints = pl.Series([_compute_fingerprint(Path(path)) for path in paths], dtype=pl.String)
    contents = [
        hash_file(path) if is_repeated else fingerprint
        for path, fingerprint, is_repeated in zip(
            paths, fingerprints, fingerprints.is_duplicated(), strict=True
        )
    ]
    files = pl.DataFrame(
        {"path": paths, "content": contents}, {"path": images["path"].dtype, "content": pl.String}
    )
    return images.join(files, on="path", maintain_order="left").select("row", "content")


def _compute_fingerprint(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size // 2)
        return f"{size} {hashlib.sha256(file.read(4096)).hexdigest()}"

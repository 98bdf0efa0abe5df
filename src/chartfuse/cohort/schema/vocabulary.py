"""The names, categories and codes that a model knows, and how other spellings match them."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from chartfuse.cohort.event_spans import expand_events
from chartfuse.parsing.spelling import (
    CODE_SYSTEMS,
    find_abbreviations,
    normalize_category,
    normalize_code,
    normalize_code_kind,
)

MIN_PATIENT_COUNT = 5
"""A spelling that fewer patients share is not saved, since it could identify them."""
type PatientSets = Mapping[str, np.ndarray]
"""For each spelling, the distinct patients who have it."""
NO_KIND = ""


class Vocabulary:
    """The known `spellings`. Another spelling matches one if `normalize` gives both one key."""

    def __init__(self, spellings: Iterable[str], normalize: Callable[[str], str]) -> None:
        self.spellings = list(spellings)
        self._normalize, self._exact = normalize, set(self.spellings)
        keys = set(map(normalize, self.spellings))
        self._abbreviations = find_abbreviations(keys) if normalize is normalize_category else {}
        self._by_key = {self._get_key(spelling): spelling for spelling in reversed(self.spellings)}

    @classmethod
    def fit(cls, patients: PatientSets, normalize: Callable[[str], str]) -> Self:
        """Return the most frequent spelling of each key that enough `patients` share.

        `normalize` gives the key of a spelling.
        """
        by_frequency = cls(
            sorted(patients, key=lambda text: (-len(patients[text]), text)), normalize
        )
        groups: dict[str | None, list[np.ndarray]] = {}
        for spelling in by_frequency.spellings:
            groups.setdefault(by_frequency._by_key[by_frequency._get_key(spelling)], []).append(
                patients[spelling][:MIN_PATIENT_COUNT]
            )
        frequent = (
            spelling
            for spelling, sets in groups.items()
            if spelling and len(set(np.concatenate(sets).tolist())) >= MIN_PATIENT_COUNT
        )
        return cls(sorted(frequent), normalize)

    def match(self, spelling: str) -> str | None:
        """Return the known spelling of `spelling`, or None."""
        return spelling if spelling in self._exact else self._by_key.get(self._get_key(spelling))

    def _get_key(self, spelling: str) -> str:
        key = self._normalize(spelling)
        return self._abbreviations.get(key, key)


def group_patients(spellings: pl.Series, patients: pl.Series) -> dict[str, np.ndarray]:
    """Return the distinct `patients` of each of `spellings`, two columns of one table."""
    table = pl.DataFrame({"spelling": spellings, "patient": patients}).drop_nulls()
    groups = table.group_by("spelling").agg(pl.col("patient").unique())
    return {
        spelling: members.to_numpy()
        for spelling, members in zip(groups["spelling"], groups["patient"], strict=True)
    }


class CodeSchema(BaseModel, frozen=True):
    """The known `codes` by kind. NO_KIND is the key of those that had no kind in training."""

    codes: dict[str, list[str]] = {}

    @classmethod
    def fit(cls, codes: pl.DataFrame, patients: pl.Series) -> Self:
        """Return the schema of the table `codes`, whose rows belong to `patients`."""
        kinds = Vocabulary.fit(group_patients(codes["kind"], patients), normalize_code_kind)
        pairs = codes.select("kind", "code").unique().rows()
        kinds_by_code: dict[str, set[str]] = {}
        for kind, code in pairs:
            if kind and (known_kind := kinds.match(kind)):
                kinds_by_code.setdefault(normalize_code(code), set()).add(known_kind)

        def find_kind(kind: str | None, code: str) -> str | None:
            if kind:
                return kinds.match(kind)
            candidates = kinds_by_code.get(normalize_code(code), set())
            return min(candidates) if len(candidates) == 1 else NO_KIND

        known_kinds = pl.DataFrame(
            [(*pair, find_kind(*pair)) for pair in pairs],
            dict.fromkeys(("kind", "code", "known"), pl.String),
            orient="row",
        )
        table = codes.select("kind", "code", patient=patients).join(
            known_kinds.drop_nulls("known"), on=["kind", "code"], nulls_equal=True
        )
        vocabularies = {
            str(kind): Vocabulary.fit(group_patients(part["code"], part["patient"]), normalize_code)
            for (kind,), part in table.group_by("known")
        }
        return cls(codes={kind: vocabularies[kind].spellings for kind in sorted(vocabularies)})

    def apply(
        self, codes: pl.DataFrame, is_verbatim: bool
    ) -> tuple[pl.DataFrame, dict[int, str], int]:
        """Return the table `codes` in the spellings of training, with its faults and a count.

        The faults, by encounter index, name codes that fit several kinds. The count is that of
        the rows of an unknown kind. An unknown code is normalized unless `is_verbatim`.
        """
        matches = [
            (kind, code, *self._resolve_code(kind, code, is_verbatim))
            for kind, code in codes.select("kind", "code").unique().iter_rows()
        ]
        columns = dict.fromkeys(("kind", "code", "known_kind", "known_code", "cause"), pl.String)
        table = codes.join(
            pl.DataFrame(matches, columns | {"is_unknown": pl.Boolean}, orient="row"),
            on=["kind", "code"],
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )
        causes = expand_events(table.drop_nulls("cause")).sort("cause")
        faults = dict(causes.select("row", "cause").iter_rows())
        matched = table.with_columns(kind="known_kind", code="known_code").select(codes.columns)
        return matched, faults, int(table["is_unknown"].sum())

    def _resolve_code(
        self, kind: str | None, code: str, is_verbatim: bool
    ) -> tuple[str | None, str, str | None, bool]:
        """Return the kind and the code to use, any fault, and whether `kind` is unknown."""
        matches = [
            (known_kind, known_code)
            for known_kind in self._find_kinds(kind, code)
            if (known_code := self._match_code(known_kind, code))
        ]
        if len(matches) == 1:
            return matches[0][0] or None, matches[0][1], None, False
        cause = None
        if matches:
            kinds = " and ".join(repr(known_kind) for known_kind, _ in matches)
            cause = f"The code {code!r} was trained as {kinds}. Say which in data.codes.kind."
        known_kind = self._match_kind(kind)
        return (
            (kind if known_kind is None else known_kind) or None,
            code if is_verbatim else normalize_code(code),
            cause,
            known_kind is None and not cause,
        )

    def _match_kind(self, kind: str | None) -> str | None:
        """Return the known kind for an unknown code of this `kind`, or None."""
        if kind and (known_kind := self._kinds.match(kind)):
            return known_kind
        if list(self.codes) == [NO_KIND] or (not kind and NO_KIND in self.codes):
            return NO_KIND
        return next(iter(self.codes)) if not kind and len(self.codes) == 1 else None

    def _find_kinds(self, kind: str | None, code: str) -> list[str]:
        if kind and (known_kind := self._kinds.match(kind)) and self._match_code(known_kind, code):
            return [known_kind]
        if NO_KIND in self.codes and self._match_code(NO_KIND, code):
            return [NO_KIND]
        if not kind:
            return list(self.codes)
        # A kind such as "diagnosis" names no system, so it can be any.
        return (
            []
            if self._kinds.match(kind)
            else [
                known_kind
                for known_kind in self.codes
                if not _are_different_systems(kind, known_kind)
            ]
        )

    def _match_code(self, kind: str, code: str) -> str | None:
        return self._vocabularies[kind].match(code) or self._match_undotted(kind, code)

    def _match_undotted(self, kind: str, code: str) -> str | None:
        """Match a code such as 38.93 to 3893, but never to 389.3."""
        candidates = self._by_undotted[kind].get(normalize_code(code).replace(".", ""), [])
        matches = [
            known_code for known_code in candidates if "." not in known_code or "." not in code
        ]
        return matches[0] if len(matches) == 1 else None

    @cached_property
    def _kinds(self) -> Vocabulary:
        return Vocabulary(filter(None, self.codes), normalize_code_kind)

    @cached_property
    def _vocabularies(self) -> dict[str, Vocabulary]:
        return {kind: Vocabulary(codes, normalize_code) for kind, codes in self.codes.items()}

    @cached_property
    def _by_undotted(self) -> dict[str, dict[str, list[str]]]:
        index: dict[str, dict[str, list[str]]] = {kind: {} for kind in self.codes}
        for kind, codes in self.codes.items():
            for code in codes:
                index[kind].setdefault(normalize_code(code).replace(".", ""), []).append(code)
        return index


def _are_different_systems(first: str, second: str) -> bool:
    systems = {normalize_code_kind(first), normalize_code_kind(second)}
    return len(systems) == 2 and systems <= CODE_SYSTEMS

"""A problem in the data that the user should review before trusting a result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, Self

type FindingKind = Literal["leak", "duplicate", "missingness", "units", "few events"]
"""In decreasing order of severity."""


@dataclass(frozen=True)
class Finding:
    """One result of a diagnostic check."""

    kind: FindingKind
    subject: str
    """The name of a column, test, modality or label."""
    message: str
    """The text for a report. It contains no patient's text or identifier, and no count."""
    count: int | None = None
    """The number of encounters, notes or images concerned."""
    examples: tuple[str, ...] = ()
    """Phrases or identifiers from the data, for the terminal. A report must not show them."""
    evidence: str = ""
    """What was observed: `message` without the advice and the final period."""
    label: str | None = None
    """The label that `subject` was tested against, if any."""
    signal: str | None = None
    """The property of `subject` that predicts `label`, such as its last result."""

    @classmethod
    def from_evidence(
        cls, kind: FindingKind, subject: str, evidence: str, advice: str, **fields: Any
    ) -> Self:
        """Return a finding whose message is `evidence`, then `advice`. `fields` set the rest."""
        return cls(kind, subject, f"{evidence}. {advice}", evidence=evidence, **fields)


def condense_findings(findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield `findings`, with each run of missingness or unit findings merged into its first."""
    for kind, group in groupby(findings, key=lambda finding: finding.kind):
        first, *others = group
        subjects = dict.fromkeys(
            other.subject for other in others if other.subject != first.subject
        )
        if kind in ("missingness", "units") and len(subjects) > 1:
            suffix = f" The same applies to {', '.join(map(repr, subjects))}."
            yield replace(first, message=first.message + suffix)
        else:
            yield from (first, *others)

"""When a result became known, for sources that record only when its sample was taken."""

import re
from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache

import polars as pl

from chartfuse.parsing.durations import parse_duration

_CULTURE = r"[ck]ultur(?:e|es|en|a)?\b|\bcult\b|cultivo|\b[bu]?cx\b"
_ORGANISM = (
    r"coccus|bacter\b|bacill|bacteroides|escherichia|\be\.? ?coli\b|klebsiella|pseudomonas|proteus"
    r"|serratia|haemophilus|candida\b|\bstaph\b"
)
# The first match is used. The LOINC codes and OMOP concept ids are those of common cultures, for
# extracts without the vocabulary.
_DEFAULT_DELAY_DAYS = {
    rf"^(?=.*(?:mycobact|acid.fast|\bafb\b|\btb\b|tubercul)).*(?:{_CULTURE})": 42,
    rf"^(?=.*(?:fung|nocardia)).*(?:{_CULTURE})": 21,
    r"genetic|genotyp|karyotyp|mutation|sequencing|\bgene\b": 14,
    r"patholog(?:y|ie)|histolog|cytolog|biops|immunohisto|send.?out|(?:reference|outside) lab": 7,
    rf"^(?=.*(?:blood|\bbld\b|\bblut|\bh[eé]mo)).*(?:{_CULTURE})|\bbcx\b"
    r"|LOINC:(?:600-7|17928-3|17934-1)\b|OMOP:3023368\b": 5,
    rf"{_CULTURE}|microbiolog|susceptib|antibiogram|\bmic\b|\bisolate\b|\b(?:mrsa|vre) screen"
    r"|(?:bacteria|organism|fungus|virus) identified"
    r"|LOINC:(?:630-4|624-7|634-6|635-3|6462-6|6463-4|11475-1)\b|OMOP:3026008\b": 3,
    r"viral load|serolog|electrophoresis|immunofixation|flow cytometry|antibod|\bab\b": 2,
    r"gram stain|acid.fast|\bpcr\b|\bnaat?\b|\b[dr]na\b": 1,
    _ORGANISM: 3,
}
_DEFAULT_DELAYS = [
    (re.compile(pattern, re.IGNORECASE), timedelta(days=days))
    for pattern, days in _DEFAULT_DELAY_DAYS.items()
]
_CULTURE_RESULT = re.compile(
    rf"\bno growth|\bisolated\b|^(?:resistant|susceptible|sensitive|intermediate)$|{_ORGANISM}",
    re.IGNORECASE,
)


class ResultDelays:
    """The time from sampling to result of each test. It is zero for routine tests.

    `overrides` is `data.result_delays`: durations by a phrase in the test's description. They
    take precedence over the defaults, and a longer phrase over a shorter one.
    """

    def __init__(self, overrides: Mapping[str, str]) -> None:
        self._rules = [
            (re.compile(re.escape(phrase), re.IGNORECASE), parse_duration(overrides[phrase]))
            for phrase in sorted(overrides, key=lambda phrase: (-len(phrase), phrase))
        ] + _DEFAULT_DELAYS
        self._match_rule = lru_cache(maxsize=100_000)(self._search_rules)

    def get_delay(self, description: str, result_text: str | None = None) -> timedelta:
        """Return the delay of the test with this `description`: its names, codes and categories.

        `result_text` identifies a culture whose description does not, by "No growth" for example.
        """
        delay = self._match_rule(description)
        if delay is None and result_text and _CULTURE_RESULT.search(result_text):
            delay = self._match_rule("culture")
        return delay or timedelta()

    def get_delays(
        self, batch: pl.DataFrame, description: pl.Expr, result_text: pl.Expr
    ) -> pl.Series:
        """Return `get_delay` of the `description` and `result_text` of each row of `batch`."""
        tests = batch.select(description=description.fill_null(""), result_text=result_text)
        distinct = tests.unique()
        delays = pl.Series(
            [self.get_delay(*row) for row in distinct.rows()], dtype=pl.Duration("us")
        )
        return tests.join(
            distinct.with_columns(delay=delays),
            on=tests.columns,
            how="left",
            nulls_equal=True,
            maintain_order="left",
        )["delay"]

    def _search_rules(self, description: str) -> timedelta | None:
        words = " ".join(description.replace("_", " ").split())
        return next((delay for pattern, delay in self._rules if pattern.search(words)), None)

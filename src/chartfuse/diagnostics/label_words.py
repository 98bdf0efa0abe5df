"""Words that state the label, as "ADMITTED" does in a note that predicts `admitted`.

Such a word can be too rare for the general tests, which try every word and so need strong
evidence. Only a few words are tested here, so a few encounters are enough.
"""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from chartfuse.cohort import Cohort
from chartfuse.diagnostics.column_names import normalize_name
from chartfuse.diagnostics.finding import Finding
from chartfuse.labels.targets import UNKNOWN, Targets
from chartfuse.outcomes.registry import get_outcome

_MIN_PATIENT_COUNT = 5
_MIN_PRECISION = 0.9
_MAX_P_VALUE = 1e-3
_STEM_LENGTH = 5
_SYNONYM_STEMS = (
    r"die[ds]?\b|dying|dead\b|death|deceas|expired|mortal|mort[eos]?\b|deces|deced|fallec"
    r"|muert|obito|exitus|verst[oa]rb|gestorben|tod\b|overled|surviv",
    r"admit|admis|hospitali[sz]|inpatient|aufgenommen|aufnahme|stationar|ingres|internad|ricover"
    r"|opgenomen",
    r"readmi|rehospitali|reingres|wiederaufn|heropn",
    r"sepsis|septi[cqs]",
)
"""Irregular forms and translations of common outcomes, which share no prefix with their name."""
_STOP_WORDS = re.compile(
    r"label|target|outcome|status|class|flag|event|true|false|yes|not|non|none|other|within|with"
    r"|days?|hours?|months?|years?|has|had|was|any|the|and|for|patient"
)
_ACCENTS = {
    "a": "[aàáâãä]",
    "c": "[cç]",
    "e": "[eèéêë]",
    "i": "[iìíîï]",
    "n": "[nñ]",
    "o": "[oòóôõö]",
    "u": "[uùúûü]",
}
_NEGATION = r"(?:(?:not?|non|pas|nicht|never) )?"


def find_label_words_in_notes(cohort: Cohort, targets: Targets) -> Iterator[Finding]:
    """Yield a finding for each kind of note in which a word names a label and predicts it.

    Args:
        cohort: All of its notes are searched, so that the counts are exact.
        targets: The labels of the rows of `cohort`.
    """
    notes = cohort.notes.select("row", "text", source=pl.col("kind").fill_null("notes"))
    advice = "Set an earlier data.time, or exclude the text that was written after the outcome."
    return _find_label_words(notes, targets, advice)


def find_label_words_in_variables(variables: pl.DataFrame, targets: Targets) -> Iterator[Finding]:
    """Yield the categorical `variables` in which a value names a label of `targets`."""
    texts = [
        pl.DataFrame({"text": cells, "source": cells.name}).with_row_index("row")
        for cells in variables
        if cells.dtype == pl.String
    ]
    if texts:
        advice = "Unless it was known at the prediction time, remove it from data.features."
        yield from _find_label_words(pl.concat(texts), targets, advice)


def _find_label_words(texts: pl.DataFrame, targets: Targets, advice: str) -> Iterator[Finding]:
    for label, y in zip(targets.labels, targets.y.T, strict=True):
        outcome = get_outcome(label)
        names = outcome.stratum_names
        if not (pattern := _build_pattern([label.name, *names])):
            continue
        rows = pl.DataFrame({"stratum": outcome.assign_strata(y), "patient": targets.patients})
        rows = rows.with_row_index("row").filter(pl.col("stratum") != UNKNOWN)
        matches = (
            texts.select("row", "source", word=pl.col("text").str.extract_all(pattern))
            .explode("word")
            .drop_nulls()
            .with_columns(pl.col("word").str.to_lowercase())
            .join(rows, on="row")
        )
        for (source,), source_matches in matches.sort("source").group_by(
            "source", maintain_order=True
        ):
            # Having such a text at all is tested elsewhere, so it is the baseline here.
            covered = rows.join(texts.filter(source=source), on="row", how="semi")
            baseline = np.bincount(covered["stratum"], minlength=len(names)) / len(covered)
            # Inflections that are each too rare can be enough together.
            pooled = source_matches.with_columns(
                word=pl.lit("/".join(source_matches["word"].unique().sort()[:5]))
            )
            words = _select_predictive_words(source_matches, baseline) or _select_predictive_words(
                pooled, baseline
            )
            if words:
                yield Finding.from_evidence(
                    "leak",
                    str(source),
                    f"A word in {source!r} names the label {label.name!r} and nearly determines it",
                    advice,
                    count=words[0][1],
                    examples=tuple(
                        f"{word} ({hits:,} of {count:,} have {label.name} = {names[index]})"
                        for word, count, hits, index in words[:5]
                    ),
                    label=label.name,
                    signal="a word",
                )


def _select_predictive_words(
    matches: pl.DataFrame, baseline: np.ndarray
) -> list[tuple[str, int, int, int]]:
    """Return (word, encounter count, count in the stratum, stratum index), most frequent first."""
    from scipy.special import bdtrc

    counts = (
        matches.unique(["row", "word"])
        .with_columns(count=pl.len().over("word"))
        .group_by("word", "count", "stratum")
        .agg(hits=pl.len(), patients=pl.col("patient").n_unique())
        .filter(pl.col("patients") >= _MIN_PATIENT_COUNT)
        .sort("count", "word", descending=[True, False])
    )
    return [
        (word, count, hits, index)
        for word, count, index, hits, _ in counts.iter_rows()
        if hits / count >= max(_MIN_PRECISION, 1 - (1 - baseline[index]) / 4)
        and bdtrc(hits - 1, count, baseline[index]) <= _MAX_P_VALUE
    ]


def _build_pattern(names: list[str]) -> str | None:
    """Return a regular expression for the words that share a stem with one of `names`."""
    words = re.findall(r"[^\W\d_]{3,}", normalize_name(" ".join(names)))
    words = [word for word in words if not _STOP_WORDS.fullmatch(word)]
    stems = [
        re.sub(r"(?<=\w{4})(ed|es|[aeiosy])$", "", word)[:_STEM_LENGTH] + r"\b" * (len(word) == 3)
        for word in words
    ]
    stems += [group for group in _SYNONYM_STEMS if any(re.match(group, word) for word in words)]
    if not stems:
        return None
    # Letters inside a character class or after a backslash stay as they are.
    accented = re.sub(r"\[.*?\]|\\.|.", lambda m: _ACCENTS.get(m[0], m[0]), "|".join(stems))
    pattern = rf"(?i)\b{_NEGATION}(?:{accented})\w*"
    # A Unicode word boundary takes the regex engine off its fast path on any non-ASCII text.
    return pattern.replace(r"\b", r"(?-u:\b)") if "".join(words).isascii() else pattern

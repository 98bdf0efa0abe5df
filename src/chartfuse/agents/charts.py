"""Formats a chart as the text that a language model reads, with one short line for each test."""

import re
from collections.abc import Iterable
from itertools import groupby

import polars as pl

from chartfuse.agents.note_deduplication import deduplicate_sentences
from chartfuse.agents.prompts import load_phrases
from chartfuse.cohort import Cohort
from chartfuse.cohort.variables import SECOND_NUMBER
from chartfuse.parsing.results import format_number
from chartfuse.runtime.progress import log

_SOFT_LINE_BREAK = re.compile(r"\n(?<=[^\n]{49}[^\n.:]\n)(?=[a-zà-ÿ])")
_LONG_UPPERCASE_WORD = re.compile(r"\b[A-ZÀ-ÖØ-Þ]{6,}\b")
"""Shorter uppercase words are often abbreviations, whose case matters: ALL, PE, DRESS."""
_SCANNED_BARCODE = re.compile(r"(?<!\S)[Iil1|^!`'~ ]{20,}(?!\S)")
_MIN_RELATIVE_CHANGE = 0.1
"""A test is rising or falling if a later value differs from an earlier one by more than this."""
_MIN_SERIES_LENGTH = 3
"""With this many results, a line also gives their count."""


def join_nonempty(parts: Iterable[str], separator: str = "\n\n") -> str:
    """Join the nonempty `parts` with `separator`."""
    return separator.join(filter(None, parts))


def format_section(heading: str, text: str) -> str:
    """Return `text` under `heading`, or an empty string if `text` is empty."""
    return f"{heading}:\n{text}" if text else ""


def format_structured_data(cohort: Cohort, language: str = "en", trends: bool = True) -> list[str]:
    """Return the variables, measurements and codes of each encounter of `cohort`, in `language`.

    `trends` is as in `format_results`.
    """
    charts = zip(format_variables(cohort), format_results(cohort, language, trends), strict=True)
    return [join_nonempty(parts, "\n") for parts in charts]


def format_notes(cohort: Cohort, language: str = "en", verbatim: bool = False) -> list[str]:
    """Return the notes of each encounter of `cohort` as one text, earliest first.

    Headings are in `language`, and text copied from an earlier note is omitted. `verbatim` keeps
    uppercase words, line wrapping and scanned barcodes.
    """
    texts, omitted_length = [""] * len(cohort), 0
    notes = add_headings(cohort.notes, cohort, language).select(
        "row", "heading", _strip_padding(pl.col("text"))
    )
    for row, group in groupby(notes.iter_rows(), key=lambda note: note[0]):
        _, headings, originals = zip(*group, strict=True)
        has_several, parts = len(originals) > 1, []
        deduplicated = deduplicate_sentences(originals) if has_several else originals
        for heading, original, note in zip(headings, originals, deduplicated, strict=True):
            omitted_length += len(original) - len(note)
            lines = (note if verbatim else _compact_note(note)).split("\n")
            if text := join_nonempty(map(str.strip, lines), "\n"):
                parts.append(f"[{heading}]\n{text}" if heading and has_several else text)
        texts[row] = join_nonempty(parts)
    if omitted_length:
        counts = f"{omitted_length:,}", f"{len(cohort):,}"
        log.info("Omitted %s characters of %s charts: they repeat an earlier note.", *counts)
    return texts


def add_headings(table: pl.DataFrame, cohort: Cohort, language: str) -> pl.DataFrame:
    """Add a `heading` in `language` to `table`, the notes or images of `cohort`.

    It has each row's kind and age in days, because a calendar date could identify the patient.
    """
    now = pl.coalesce(cohort.encounters["time"].gather(table["row"]), pl.max("time").over("row"))
    age = _format_age(now - pl.col("time"), load_phrases(language))
    return table.with_columns(heading=pl.concat_str("kind", age, separator=", ", ignore_nulls=True))


def _format_age(age: pl.Expr, phrase_table: dict[str, str]) -> pl.Expr:
    """Format the duration `age` in whole days. Less than a day gives null."""
    days, (prefix, suffix) = age.dt.total_days(), phrase_table["days_earlier"].split("{days}")
    return pl.when(days > 0).then(pl.concat_str(pl.lit(prefix), days, pl.lit(suffix)))


def _strip_padding(text: pl.Expr) -> pl.Expr:
    """Remove horizontal rules, control characters and repeated spaces from `text`."""
    return (
        text.str.replace_all(r"[-_=*#~.]{4,}|[\p{Cc}&&[^\n]]", " ")
        .str.replace_all(r"[^\S\n]+", " ")
        .str.replace_all(r" ?\n ?", "\n")
        .str.strip_chars()
    )


def _compact_note(text: str) -> str:
    """Save tokens: drop scanned barcodes, join wrapped lines, and lowercase long words."""
    text = _SCANNED_BARCODE.sub(lambda run: "" if re.search("[Iil]{5}", run[0]) else run[0], text)
    return _LONG_UPPERCASE_WORD.sub(lambda word: word[0].lower(), _SOFT_LINE_BREAK.sub(" ", text))


def format_variables(cohort: Cohort) -> list[str]:
    """Return, for each encounter of `cohort`, `name: value` for each variable that it has."""
    if not cohort.variables.width:
        return [""] * len(cohort)
    texts = {
        name: pl.nth(index) if dtype == pl.String else format_number(pl.nth(index))
        for index, (name, dtype) in enumerate(cohort.variables.schema.items())
    }
    for name in [name for name in texts if name + SECOND_NUMBER in texts]:
        texts[name] += ("/" + texts.pop(name + SECOND_NUMBER)).fill_null("")
    entries = [pl.lit(f"{name.replace('_', ' ')}: ") + text for name, text in texts.items()]
    line = pl.concat_str(entries, separator="; ", ignore_nulls=True)
    return cohort.variables.select(line).to_series().to_list()


def format_results(cohort: Cohort, language: str = "en", trends: bool = True) -> list[str]:
    """Return the tests and codes of each encounter of `cohort`, with headings in `language`.

    The order is abnormal tests, tests without a reference range, normal tests, and codes. With
    `trends`, a series also has the age of its last result, any reversal, and its count of results.
    """
    phrase_table = load_phrases(language)
    tests = _summarize_tests(cohort.measurements, cohort.encounters["time"], phrase_table, trends)
    unflagged_tests = tests.filter(~pl.col("is_abnormal"))
    codes = cohort.codes.with_columns(line=pl.coalesce("description", "code"))
    codes = codes.sort("row", "time", "line").select("row", "line")
    groups = [
        ("abnormal", tests.filter("is_abnormal"), "\n"),
        ("other", unflagged_tests.filter(~pl.col("has_range")), "\n"),
        ("normal", unflagged_tests.filter("has_range").with_columns(line="short_line"), "; "),
        ("codes", codes.unique(maintain_order=True), "; "),
    ]
    sections: list[list[str]] = [[] for _ in range(len(cohort))]
    for key, table, separator in groups:
        for row, lines in table.group_by("row").agg(pl.col("line").str.join(separator)).iter_rows():
            sections[row].append(f"{phrase_table[key]}:\n{lines}")
    return ["\n".join(parts) for parts in sections]


def _summarize_tests(
    measurements: pl.DataFrame,
    prediction_times: pl.Series,
    phrase_table: dict[str, str],
    trends: bool,
) -> pl.DataFrame:
    """Return a row for each encounter, test and unit, with its `line` and `short_line`.

    `prediction_times` has an entry for each encounter.
    """
    value, time = pl.col("value"), pl.col("time")
    numeric_time = time.filter(value.is_not_null())
    first, last = (
        value.filter(time.eq_missing(bound)).median()
        for bound in (numeric_time.first(), numeric_time.last())
    )
    flag = (
        pl.when(value > pl.col("high"))
        .then(pl.lit(phrase_table["high"]))
        .when(value < pl.col("low"))
        .then(pl.lit(phrase_table["low"]))
    )
    tests = (
        measurements.with_columns(flag=flag, result=pl.coalesce("text", format_number(value)))
        .drop_nulls("result")
        # Results with the same time have no order. An abnormal one, or else the maximum, is last.
        .sort("row", "time", pl.col("flag").is_not_null(), "value", "result", "flag")
        .group_by("row", "name", "unit")
        .agg(
            pl.col("result", "flag").last(),
            flags=pl.col("flag").drop_nulls().unique().sort(),
            text_results=pl.col("text").filter(value.is_null()).unique(maintain_order=True),
            has_range=(value.is_not_null() & pl.coalesce("low", "high").is_not_null()).all(),
            minimum=value.min(),
            maximum=value.max(),
            first=first,
            middle=value.filter(
                time.is_between(numeric_time.first(), numeric_time.last(), "none")
            ).median(),
            last=last,
            result_count=pl.len(),
            last_time=time.max(),
        )
        .sort("row", pl.col("flag").is_null(), "name", "unit")
    )
    tests = tests.with_columns(age=prediction_times.gather(tests["row"]) - tests["last_time"])
    short_line = pl.concat_str("name", "result", separator=" ")
    history = _format_history(phrase_table, trends)
    line = pl.concat_str(
        short_line,
        "unit",
        "flag",
        pl.when(history != "").then("(" + history + ")"),
        separator=" ",
        ignore_nulls=True,
    )
    is_abnormal = pl.col("flags").list.len() > 0
    return tests.select(
        "row", "has_range", is_abnormal=is_abnormal, short_line=short_line, line=line
    )


def _format_history(phrase_table: dict[str, str], trends: bool) -> pl.Expr:
    """Format what the last result omits: its age, the range, the trend, and the other results."""
    minimum, maximum, result_count = map(pl.col, ("minimum", "maximum", "result_count"))
    value_range = pl.concat_str(
        pl.lit(phrase_table["range"] + " "),
        format_number(minimum),
        pl.lit(" - "),
        format_number(maximum),
    )
    first, middle, last = map(pl.col, ("first", "middle", "last"))
    early, late, overall = (
        _format_direction(*pair, phrase_table)
        for pair in ((first, middle), (middle, last), (first, last))
    )
    earlier = (
        pl.concat_list("flags", "text_results")
        .list.set_difference(pl.concat_list("flag", "result"))
        .list.sort()
        .list.join(" / ")
    )
    return pl.concat_str(
        pl.when(trends & (result_count > 1)).then(_format_age(pl.col("age"), phrase_table)),
        pl.when(minimum < maximum).then(value_range),
        pl.when(trends & (early != late)).then(early + " -> " + late).otherwise(overall),
        pl.when(trends & (result_count >= _MIN_SERIES_LENGTH)).then(
            pl.format("n={}", result_count)
        ),
        pl.when(earlier != "").then(phrase_table["earlier"] + " " + earlier),
        separator=", ",
        ignore_nulls=True,
    )


def _format_direction(earlier: pl.Expr, later: pl.Expr, phrase_table: dict[str, str]) -> pl.Expr:
    """Format the change from the value `earlier` to `later`. A small change gives null."""
    rising, falling = pl.lit(phrase_table["rising"]), pl.lit(phrase_table["falling"])
    is_large = (later - earlier).abs() > _MIN_RELATIVE_CHANGE * earlier.abs()
    return pl.when(is_large).then(pl.when(later > earlier).then(rising).otherwise(falling))

"""Checks generated texts against the chart itself, so that no agent can inherit a fabrication."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, time
from itertools import batched, filterfalse

from chartfuse.agents.charts import format_structured_data
from chartfuse.agents.evidence.checking import check_summary
from chartfuse.agents.generation import Generation
from chartfuse.cohort import Cohort
from chartfuse.parsing.offsets import format_offset
from chartfuse.run_context import RunContext

_TEXTS_PER_CACHE_WRITE, _TEXTS_PER_BATCH = 200, 4096
_RULES_VERSION = 2
"""Part of the cache key. It must rise when `check_summary` changes its results."""


@dataclass(frozen=True)
class EvidenceSource:
    """A part of a chart as `text`: a note, the structured data, or the report of an `image`."""

    modality: str
    title: str
    text: str
    image: str | None = None
    generated: bool = False
    """Whether `text` is a specialist's description of data that has no text of its own."""


def list_evidence_sources(
    cohort: Cohort, generations: Sequence[Generation], language: str, trends: bool = True
) -> list[list[EvidenceSource]]:
    """Return the sources of each encounter of `cohort`, with headings in `language`.

    `generations` provides the text of extra modalities, and of images that have no report.
    `trends` is the setting of the agents.
    """
    charts: list[list[EvidenceSource]] = [[] for _ in range(len(cohort))]
    for row, kind, timestamp, text in cohort.notes.select(
        "row", "kind", "time", "text"
    ).iter_rows():
        charts[row].append(
            EvidenceSource("notes", _format_title("Note", kind, timestamp, cohort), text)
        )
    for chart, text in zip(charts, format_structured_data(cohort, language, trends), strict=True):
        if text:
            lines = (line if line.endswith(":") else f"• {line}" for line in text.splitlines())
            title = "Variables, measurements and codes"
            chart.append(EvidenceSource("measurements", title, "\n".join(lines)))
    descriptions = {(item.row, item.image): item.text for item in generations if item.image}
    for row, kind, timestamp, path, report in cohort.images.select(
        "row", "kind", "time", "path", "report"
    ).iter_rows():
        title, text = (
            _format_title("Image", kind, timestamp, cohort),
            report or descriptions.get((row, path), ""),
        )
        charts[row].append(EvidenceSource("images", title, text, path, not report))
    for item in generations:
        if item.agent in cohort.extras:
            charts[item.row].append(
                EvidenceSource(item.agent, item.agent, item.text, generated=True)
            )
    return charts


def is_checkable(generation: Generation) -> bool:
    """Return whether `generation` was made from text, which it can be checked against."""
    return bool(generation.source)


def list_readable_texts(agent: str, chart: Sequence[EvidenceSource]) -> list[str]:
    """Return the text of each source in `chart`, or an empty string if `agent` cannot read it."""
    return [
        source.text if agent != "measurements" or source.modality == agent else ""
        for source in chart
    ]


def count_flags_by_agent(
    cohort: Cohort, generations: Sequence[Generation], language: str, run_context: RunContext
) -> dict[str, Counter[str]]:
    """Check `generations` against the charts of `cohort` in `language`, cached in `run_context`.

    Each agent's counts are `texts`, `flagged texts`, `sentences`, `flagged` sentences, the
    sentences with each kind of flag, and the `dropped` ones. They refer to the whole replies.
    """
    descriptions = defaultdict(list)
    for item in filterfalse(is_checkable, generations):
        descriptions[item.row].append(replace(item, messages=[]))
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    replies = (item for item in generations if is_checkable(item) and not item.is_copied)
    for batch in batched(replies, _TEXTS_PER_BATCH, strict=False):
        rows = sorted({item.row for item in batch})
        reindexed = [
            replace(item, row=index) for index, row in enumerate(rows) for item in descriptions[row]
        ]
        charts = dict(
            zip(
                rows,
                list_evidence_sources(
                    cohort.take(rows).expand_events(),
                    reindexed,
                    language,
                    run_context.agents.trends,
                ),
                strict=True,
            )
        )
        cases = [
            (item.reply or item.text, list_readable_texts(item.agent, charts[item.row]))
            for item in batch
        ]
        key_prefix = "evidence", _RULES_VERSION
        key_parts = [(*key_prefix, *case) for case in cases]
        results = run_context.map_cached("evidence", key_parts, _check_cases, cases, local=True)
        for item, counts in zip(batch, results, strict=True):
            totals[item.agent].update(counts, dropped=len(item.dropped))
    return dict(totals)


def _format_title(noun: str, kind: str | None, timestamp: datetime | None, cohort: Cohort) -> str:
    if timestamp and cohort.uses_offsets:
        return " · ".join(filter(None, (noun, kind, format_offset(timestamp))))
    # A date without a time is stored as the last microsecond of that day.
    date_or_time = timestamp.date() if timestamp and timestamp.time() == time.max else timestamp
    return " · ".join(str(part) for part in (noun, kind, date_or_time) if part)


def _check_cases(cases: Sequence[tuple[str, list[str]]]) -> Iterator[dict[int, dict[str, int]]]:
    for batch in batched(enumerate(cases), _TEXTS_PER_CACHE_WRITE, strict=False):
        yield {index: _count_flags(*case) for index, case in batch}


def _count_flags(text: str, sources: list[str]) -> dict[str, int]:
    claims = check_summary(text, sources)
    flagged_count = sum(bool(claim.flags) for claim in claims)
    kinds = Counter[str](kind for claim in claims for kind in {flag.kind for flag in claim.flags})
    return {
        **kinds,
        "texts": 1,
        "flagged texts": int(flagged_count > 0),
        "sentences": len(claims),
        "flagged": flagged_count,
    }

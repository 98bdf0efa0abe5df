"""Precision, recall and F1 of predicted mentions against annotated ones."""

from collections.abc import Sequence
from typing import Any

from rich.table import Column, Table
from rich.text import Text

from chartfuse.entities.tags import PRESENT, Mention

type MentionsByDocument = Sequence[Sequence[Mention]]


def compute_span_scores(
    annotated: MentionsByDocument, predicted: MentionsByDocument
) -> dict[str, Any]:
    """Score `predicted` against all `annotated` mentions, including nested ones.

    A match has the same document, start, end and type. For negated or uncertain mentions, it has
    the same assertion too.
    """
    sides = [
        {(index, mention) for index, mentions in enumerate(documents) for mention in mentions}
        for documents in (annotated, predicted)
    ]
    spans = [{(index, item.start, item.end, item.type) for index, item in side} for side in sides]
    return {
        "all": _compute_scores(*spans),
        "negated_or_uncertain": _compute_scores(
            *(
                {(index, item) for index, item in side if item.assertion != PRESENT}
                for side in sides
            )
        ),
        "types": {
            name: _compute_scores(*({span for span in side if span[-1] == name} for side in spans))
            for name in sorted({name for *_, name in spans[0]})
        },
    }


def format_score_table(scores: dict[str, Any]) -> Table:
    """Format `scores`, the content of a trained tagger's scores.json, for the console."""
    columns = (Column(name, justify="right") for name in ("Mentions", "Precision", "Recall", "F1"))
    title = f"Exact spans in {scores['documents']['tested']} held-out documents"
    table = Table("Type", *columns, title=title, box=None)
    rows = sorted(scores["types"].items(), key=lambda item: -item[1]["mentions"])
    if scores["negated_or_uncertain"]["mentions"]:
        rows.append(("Negated or uncertain", scores["negated_or_uncertain"]))
    for name, row in [*rows, ("All", scores["all"])]:
        cells = (f"{row[key]:.3f}" for key in ("precision", "recall", "f1"))
        table.add_row(Text(name), str(row["mentions"]), *cells)
    return table


def _compute_scores(annotated: set[Any], predicted: set[Any]) -> dict[str, float]:
    match_count = len(annotated & predicted)
    return {
        "mentions": len(annotated),
        "precision": match_count / max(len(predicted), 1),
        "recall": match_count / max(len(annotated), 1),
        "f1": 2 * match_count / max(len(annotated) + len(predicted), 1),
    }

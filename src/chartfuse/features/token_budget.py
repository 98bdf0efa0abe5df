"""Fills one window from an encounter's notes, with a token budget for each kind of note."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import Field

from chartfuse.runtime.settings import Settings


class TokenBudget(Settings):
    """The tokens of a window that are reserved for some kinds of note."""

    kinds: str = ""
    """The budget applies to notes whose kind contains this regular expression, in any case. By
    default it applies to the notes that no other budget matches."""
    tokens: int | None = Field(default=None, ge=0)
    """The budget has this many tokens. By default it has those that no other budget reserves."""
    order: Literal["longest", "earliest", "latest"] = "earliest"
    """This selects which notes are read first."""

    def model_post_init(self, context: object) -> None:
        """Check that `kinds` is a regular expression."""
        try:
            re.compile(self.kinds)
        except re.error as error:
            raise ValueError(f"kinds is not a regular expression: {error}.") from None


TRAUMA_BUDGETS = (
    TokenBudget(kinds=r"\b(ed|er)\b|emergency|urgence", tokens=300, order="longest"),
    TokenBudget(kinds=r"radio|imag|x-?ray|\b(rr|ct|mri|cxr)\b"),
    TokenBudget(tokens=0, order="longest"),
)


class TokenizedNote(NamedTuple):
    """A note's `kind` and token `ids`."""

    kind: str
    ids: list[int]


def fill_window(
    notes: Sequence[TokenizedNote], budgets: Sequence[TokenBudget], max_tokens: int
) -> list[int]:
    """Return up to `max_tokens` token IDs of the chronological `notes`, divided by `budgets`.

    Tokens that one budget does not use go to the others, in order.
    """
    groups: list[list[list[int]]] = [[] for _ in budgets]
    by_specificity = sorted(range(len(budgets)), key=lambda index: not budgets[index].kinds)
    for note in notes:
        for index in by_specificity:
            if re.search(budgets[index].kinds, note.kind, re.IGNORECASE):
                groups[index].append(note.ids)
                break
    queues = [_concatenate_notes(*pair) for pair in zip(groups, budgets, strict=True)]
    unreserved = max(max_tokens - sum(budget.tokens or 0 for budget in budgets), 0)
    counts = [0] * len(budgets)
    for limits in (
        [unreserved if budget.tokens is None else budget.tokens for budget in budgets],
        [max_tokens] * len(budgets),
    ):
        for index, limit in enumerate(limits):
            counts[index] += min(
                len(queues[index]) - counts[index], limit, max_tokens - sum(counts)
            )
    return [token for queue, count in zip(queues, counts, strict=True) for token in queue[:count]]


def _concatenate_notes(notes: list[list[int]], budget: TokenBudget) -> list[int]:
    if budget.order == "longest":
        notes = sorted(notes, key=len, reverse=True)
    return [token for note in notes[:: -1 if budget.order == "latest" else 1] for token in note]

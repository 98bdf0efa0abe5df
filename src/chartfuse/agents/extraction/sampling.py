"""Chooses the charts to review: half at random, and half where a review teaches most."""

import hashlib
from collections.abc import Collection, Iterable
from itertools import accumulate

import polars as pl

_MIN_RANDOM_COUNT, _MIN_RANDOM_FRACTION = 10, 0.25
_SKIP_PENALTY = 3


def shuffle_ids(ids: Iterable[str], salt: str = "") -> list[str]:
    """Return `ids` in a random order that depends only on each id and on `salt`."""
    return sorted(ids, key=lambda text: hashlib.sha256(f"{salt}{text}".encode()).digest())


def select_for_review(
    answers: pl.DataFrame, count: int, reviewed_ids: Collection[str]
) -> list[str]:
    """Return `count` ids of `answers` to one question, other than `reviewed_ids`.

    Half are the next ones of `shuffle_ids`. The rest take each value in turn, least certain first,
    so that a rare class is reviewed too. The order does not show which are which.
    """
    ids = [text for text in shuffle_ids(answers["id"]) if text not in reviewed_ids]
    random_ids = ids[: (count + 1) // 2]
    candidates = answers.filter(pl.col("id").is_in(ids[len(random_ids) :]))
    ranking = candidates.sort("probability", "id").sort(
        pl.int_range(pl.len()).over("value"), maintain_order=True
    )
    return shuffle_ids([*random_ids, *ranking["id"][: count - len(random_ids)]], "sheet")


def find_random_part(ids: Iterable[str], reviewed_ids: Collection[str]) -> list[str]:
    """Return the `reviewed_ids` that start the random order of the cohort's `ids`, if many do.

    They are a random sample, however the others were chosen. A few skipped charts are allowed.
    """
    order = shuffle_ids(ids)
    steps = (1 if text in reviewed_ids else -_SKIP_PENALTY for text in order)
    totals = list(accumulate(steps, initial=0))
    random_ids = [text for text in order[: totals.index(max(totals))] if text in reviewed_ids]
    min_count = max(_MIN_RANDOM_COUNT, _MIN_RANDOM_FRACTION * len(reviewed_ids))
    return random_ids if len(random_ids) >= min(min_count, len(order)) else []

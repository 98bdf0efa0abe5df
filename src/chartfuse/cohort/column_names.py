"""Column lookup by name, regardless of letter case, spaces, hyphens and underscores."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator

from chartfuse.runtime.errors import InputError, suggest_name

DUPLICATE_SUFFIX = " (again, "
"""The suffix that a reader appends to the name of a duplicate column."""


def wrap_in_tuple(value: Any) -> Any:
    """Return `value` if it is a list or a tuple, and otherwise a tuple that contains it."""
    return value if isinstance(value, list | tuple) else (value,)


Names = Annotated[tuple[str, ...], BeforeValidator(wrap_in_tuple)]
"""The type of a setting that accepts one name or a list of names."""


@lru_cache(maxsize=65_536)
def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, with each run of separators as one underscore."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Return the exact match for `name` in `columns`, else the only normalized match, else None."""
    matches = [
        column for column in columns if normalize_column_name(column) == normalize_column_name(name)
    ]
    if name in matches:
        return name
    return matches[0] if len(matches) == 1 else None


def require_column(name: str, columns: Iterable[str], source: str, key: str) -> str:
    """Return the match for `name` in `columns`, or raise InputError if it is missing or duplicated.

    The message names the table `source` and the study key `key`.
    """
    visible = [column for column in columns if not column.startswith("__")]
    if (match := find_column(name, visible)) is None:
        raise InputError(f"{source} has no column {name!r} ({key}). {suggest_name(name, visible)}")
    if any(column.startswith(match + DUPLICATE_SUFFIX) for column in visible):
        raise InputError(f"{source} has two columns named {match!r} ({key}). Rename one.")
    return match

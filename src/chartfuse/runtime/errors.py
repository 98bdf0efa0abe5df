"""Errors whose messages are safe to show and log, because they quote no note."""

import difflib
import os
import traceback
from collections.abc import Iterable
from pathlib import Path

_MAX_QUOTED_LENGTH = 40


class InputError(ValueError):
    """An error that the user can fix. The message names the location, the cause and the fix."""


class ChartError(InputError):
    """An error caused by the content of one chart, which the raising code cannot identify."""


class InternalError(RuntimeError):
    """An unexpected error, with its traceback but without its message, which may quote a chart."""

    @classmethod
    def from_error(cls, error: Exception) -> "InternalError":
        """Return an `InternalError` with the location and the traceback of `error`."""
        return cls(describe_error(error)).with_traceback(error.__traceback__)


EXPECTED_ERRORS = (InputError, InternalError, OSError, MemoryError, ImportError)
"""The error types whose messages never quote a chart."""


def describe_error(error: Exception) -> str:
    """Return the message of `error` if its type is safe to show, and otherwise its location.

    A library's message can quote a chart, so it is shown only if `CHARTFUSE_DEBUG` is set.
    """
    if isinstance(error, EXPECTED_ERRORS):
        return str(error) or "out of memory."
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = (
        f"{type(error).__name__} in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
    )
    if os.environ.get("CHARTFUSE_DEBUG"):
        return f"{location}: {error}\n{''.join(traceback.format_tb(error.__traceback__))}"
    return f"{location}. CHARTFUSE_DEBUG=1 shows its message, which may quote a chart."


def quote_cell(cell: str) -> str:
    """Return `cell` quoted for a message, or only its length if it may be part of a note."""
    if len(cell) > _MAX_QUOTED_LENGTH or "\n" in cell or sum(map(str.isalpha, cell.split())) > 2:
        return f"(a text of {len(cell):,} characters)"
    return repr(cell)


def suggest_name(name: str, options: Iterable[str]) -> str:
    """Return a sentence with the one of `options` closest to `name`, or a list if none is close."""
    names = {option.casefold(): option for option in options}
    if nearest := difflib.get_close_matches(name.casefold(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    # The "names" of a table without a header are its first patient's cells.
    quoted = [
        option if len(option) <= 2 * _MAX_QUOTED_LENGTH else quote_cell(option)
        for option in names.values()
    ]
    choices = ", ".join(quoted[:40]) + (", ..." if len(names) > 40 else "")
    return f"Choose from: {choices}." if names else "There are none to choose from."

"""Reading the answers that reviewers gave: a table with `id`, `name` and `reviewed`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chartfuse.cohort import column_names
from chartfuse.cohort.question import QuestionSettings
from chartfuse.cohort.raw_encounter_table import RawEncounterTable
from chartfuse.parsing.conventions import LINE_COLUMN
from chartfuse.parsing.text import NO, YES, is_missing_token
from chartfuse.readers.settings import DataSettings, TableSettings
from chartfuse.readers.tables import open_table
from chartfuse.readers.tables.raw_table import read_raw_table
from chartfuse.runtime.errors import InputError, quote_cell, suggest_name

type Reviews = dict[str, str | None]
"""By encounter id, the reviewed answer to one question. None if the chart does not say."""

_COLUMNS = ("id", "name", "reviewed")
_KEY = "a table of reviews"
_NOT_STATED = ["not stated", "non précisé", "non precise"]


def open_reviews(source: Any, data: DataSettings, directory: Path) -> RawEncounterTable:
    """Return the rows that have a review in `source`, a frame or a path relative to `directory`."""
    is_path = isinstance(source, str | os.PathLike)
    settings = TableSettings(path=os.fspath(source)) if is_path else TableSettings(frame=source)
    table = read_raw_table(
        open_table(settings, "reviewed", data, directory, _COLUMNS), data.conventions
    )
    return table.take(table.read_text("reviewed", _KEY).is_not_null().arg_true().to_numpy())


def read_reviews(
    table: RawEncounterTable, questions: Mapping[str, QuestionSettings]
) -> dict[str, Reviews]:
    """Return the reviews in `table`, by the name of one of `questions`."""
    # The sheet has an apostrophe before an id that a spreadsheet would evaluate.
    ids = table.read_identifiers("id", _KEY).str.replace(r"^'([=+\-@])", "$1")
    cells = table.read_text("reviewed", _KEY)
    is_silent = is_missing_token(cells) | cells.str.to_lowercase().is_in(_NOT_STATED)
    rows = zip(
        table.frame[LINE_COLUMN], ids, table.read_text("name", _KEY), cells, is_silent, strict=True
    )
    reviews: dict[str, Reviews] = {}
    for line, encounter_id, stated_name, cell, is_missing in rows:
        location = f"{table.source}, row {line}"
        if not (encounter_id and stated_name):
            raise InputError(f"{location}: a review needs its id and its name.")
        if not (name := column_names.find_column(stated_name, questions)):
            raise InputError(
                f"{location}: the study has no question {quote_cell(stated_name)}. "
                + suggest_name(stated_name, questions)
            )
        value = _parse_answer(cell, questions[name])
        if value is None and not is_missing:
            is_number = questions[name].kind == "number"
            expected = "a number" if is_number else ", ".join(questions[name].classes)
            raise InputError(
                f"{location}: {quote_cell(cell)} is not an answer to {name}. Write {expected}, "
                'or "unknown" if the chart does not say.'
            )
        if reviews.setdefault(name, {}).setdefault(encounter_id, value) != value:
            raise InputError(
                f"{location}: an earlier row gives the encounter {quote_cell(encounter_id)} "
                f"another answer to {name}. Keep one of them."
            )
    return reviews


def _parse_answer(cell: str, settings: QuestionSettings) -> str | None:
    """Return the class or the number that `cell` states, or None if it states neither."""
    word = cell.lower()
    if settings.kind == "number":
        digits = word.removesuffix((settings.unit or "").lower()).strip().replace(",", ".")
        is_number = digits.removeprefix("-").replace(".", "", 1).isdecimal()
        return str(float(digits)) if is_number else None
    spellings = {name.lower(): name for name in settings.classes}
    if classes := settings.yes_no_classes:
        spellings |= dict.fromkeys(NO, classes[0]) | dict.fromkeys(YES, classes[1])
    return spellings.get(word, spellings.get(word.removesuffix(".0")))

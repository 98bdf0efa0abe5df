"""Reading a classification target: the label's classes, their order, and each encounter's class."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from chartfuse.cohort.cohort import Cohort
from chartfuse.cohort.faults import InvalidChartsError
from chartfuse.labels.cells import clear_missing_markers
from chartfuse.labels.dates import read_event_indicator
from chartfuse.labels.settings import LabelSettings
from chartfuse.labels.targets import UNKNOWN, Label, LabelColumn
from chartfuse.parsing.text import NO, YES, read_short_text
from chartfuse.runtime.errors import InputError, quote_cell, suggest_name

MAX_CLASSES = 100
_MIN_ROWS_PER_TYPO = 100


def read_class_target(
    cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
) -> LabelColumn:
    """Read the label `name` of `cohort` from the dates or the column that `settings` name.

    With `saved_label`, use its classes. Without it, raise `InputError` unless two classes occur.
    """
    if settings.event:
        label = saved_label or _create_label(name, list(settings.classes) or ["0", "1"], settings)
        column = read_event_indicator(cohort, label, settings)
    else:
        column = _read_class_column(cohort, name, settings, saved_label)
    if not saved_label:
        _require_two_classes(column, cohort)
    return column


def suggest_positive_class(cohort: Cohort, name: str) -> str | None:
    """Return the rarer class of the label `name` of `cohort`, if it needs a `positive` setting."""
    cells = _normalize_cells(cohort.raw_encounters.get_cells(name, "task.labels"), ())
    classes = _remove_typos(_select_spellings(cells, cells), cells)
    if len(classes) != 2 or _find_affirmative_class(classes):
        return None
    return min(classes, key=lambda option: (cells.str.to_lowercase() == option.lower()).sum())


def _read_class_column(
    cohort: Cohort, name: str, settings: LabelSettings, saved_label: Label | None
) -> LabelColumn:
    """Spellings that differ only in case, or as 1 and 1.0 do, are one class."""
    declared = saved_label.classes if saved_label else tuple(settings.classes or settings.groups)
    # Classes come from the entire source table, so that sampling and filtering keep their order.
    source_cells = _normalize_cells(
        cohort.source_encounters.raw_encounters.get_cells(name, "task.labels"), declared
    )
    groups = {value.lower(): group for group, values in settings.groups.items() for value in values}
    if groups:
        source_cells = source_cells.str.to_lowercase().replace_strict(groups, default=source_cells)
    cells = source_cells.gather(cohort.source_indices)
    location = f"{cohort.raw_encounters.source}: the label {name!r}"
    spellings = _select_spellings(source_cells, cells)
    label = saved_label or _infer_label(
        name, spellings if declared else _remove_typos(spellings, cells), settings, location
    )
    indices = {
        cell: _find_class(cell, label.classes) for cell in cells.drop_nulls().unique().sort()
    }
    errors = {
        cell: _format_invalid_class(cell, label.classes, location)
        for cell, index in indices.items()
        if index is None
    }
    if errors:
        if not saved_label:
            hint = f" If it is a class, list it in task.label.{name}.classes."
            errors = {cell: message.rstrip() + hint for cell, message in errors.items()}
        invalid = cohort.encounters.select("id", cell=cells).filter(cells.is_in(list(errors)))
        raise InvalidChartsError({encounter: errors[cell] for encounter, cell in invalid.rows()})
    y = cells.replace_strict(indices, default=UNKNOWN, return_dtype=pl.Int64).fill_null(UNKNOWN)
    return LabelColumn(label, y.to_numpy(), {"blank": cells.null_count()})


def _require_two_classes(column: LabelColumn, cohort: Cohort) -> None:
    observed = [column.label.classes[index] for index in np.unique(column.y[column.y != UNKNOWN])]
    if len(observed) < 2:
        content = f"only one class, {observed[0]!r}," if observed else "no value"
        reasons = "".join(
            f" {count:,} unknown: {reason}."
            for reason, count in column.unknown_counts.items()
            if count
        )
        raise InputError(
            f"{cohort.raw_encounters.source}: the label {column.label.name!r} has {content} "
            f"in these {len(cohort):,} encounters, and a model needs two classes to learn from."
            f"{reasons} Check the column, data.where and any --limit."
        )


def _normalize_cells(cells: pl.Series, declared_classes: tuple[str, ...]) -> pl.Series:
    """Return `cells` as text. Markers of missing values become null unless they are declared."""
    words = read_short_text(cells).str.replace(r"^(-?\d+)[.,]0+$", "$1")
    return clear_missing_markers(words, declared_classes)


def _select_spellings(source_cells: pl.Series, cells: pl.Series) -> list[str]:
    """Return the most frequent spelling in `source_cells` of each class that occurs in `cells`."""
    observed = {cell.casefold() for cell in cells.drop_nulls().unique()}
    is_boolean = observed <= {*YES, *NO}
    spellings: dict[str | bool, str] = {}
    counts = source_cells.drop_nulls().alias("class").value_counts()
    for spelling, _ in counts.sort("count", "class", descending=[True, False]).iter_rows():
        if (key := spelling.casefold()) in observed:
            spellings.setdefault(key in YES if is_boolean else key, spelling)
    return sorted(spellings.values(), key=_get_natural_sort_key)


def _get_natural_sort_key(spelling: str) -> tuple[float, str]:
    number = int(spelling) if spelling.removeprefix("-").isdecimal() else np.inf
    return number, spelling.casefold()


def _remove_typos(spellings: list[str], cells: pl.Series) -> list[str]:
    """If two classes are frequent, drop the `spellings` that occur once and misspell either."""
    words = cells.drop_nulls().str.to_lowercase()
    singletons = set(words.filter(words.is_unique()))
    frequent = [word for word in map(str.lower, spellings) if word not in singletons]
    is_rare = len(singletons) <= len(words) // _MIN_ROWS_PER_TYPO
    # Classes that differ by one character, such as "stage i" and "stage ii", form a series.
    if len(frequent) != 2 or not is_rare or _is_one_edit_apart(*frequent):
        return spellings
    typos = {
        word for word in singletons if any(_is_one_edit_apart(word, name) for name in frequent)
    }
    return [spelling for spelling in spellings if spelling.lower() not in typos]


def _is_one_edit_apart(first: str, second: str) -> bool:
    """A different initial or digit does not count as an edit, since it marks a different class."""
    variants = [
        {word, *(word[:index] + word[index + 1 :] for index in range(len(word)))}
        for word in (first, second)
    ]
    has_same_digits = set(filter(str.isdigit, first)) == set(filter(str.isdigit, second))
    return first[0] == second[0] and has_same_digits and bool(variants[0] & variants[1])


def _infer_label(name: str, spellings: list[str], settings: LabelSettings, location: str) -> Label:
    classes = list(settings.classes or settings.groups) or spellings
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{location} has {len(classes):,} different values, and the limit is {MAX_CLASSES} "
            'classes. Name `groups` of them, make a label from dates, or set kind = "number".'
        )
    if settings.positive is not None and len(classes) > 2:
        raise InputError(
            f"{location} has {len(classes)} classes ({', '.join(classes[:8])}), and `positive` is "
            "for two. Name two `groups` of them, or remove `positive`."
        )
    if len(classes) == 2:
        positive = _select_positive_class(name, classes, settings, location)
        classes.sort(key=lambda option: option == positive)
    return _create_label(name, classes, settings)


def _create_label(name: str, classes: list[str], settings: LabelSettings) -> Label:
    descriptions = tuple(settings.classes.get(option, "") for option in classes)
    return Label(name, tuple(classes), descriptions if any(descriptions) else ())


def _select_positive_class(
    name: str, classes: list[str], settings: LabelSettings, location: str
) -> str:
    if settings.positive is not None:
        if (index := _find_class(settings.positive, classes)) is None:
            raise InputError(
                _format_invalid_class(settings.positive, classes, f"{location}, `positive`,")
            )
        return classes[index]
    if positive := _find_affirmative_class(classes):
        return positive
    if settings.classes or settings.groups:
        return classes[-1]
    raise InputError(
        f"{location} has the classes {classes[0]!r} and {classes[1]!r}. Say which one to predict: "
        f'positive = "{classes[1]}" under [task.label.{name}].'
    )


def _find_affirmative_class(classes: list[str]) -> str | None:
    pairs = (classes, classes[::-1])
    return next((yes for no, yes in pairs if no.casefold() in NO and yes.casefold() in YES), None)


def _find_class(spelling: str, classes: Sequence[str]) -> int | None:
    """Return the index of `spelling` in `classes`. Boolean classes also match their synonyms."""
    keys, key = [option.casefold() for option in classes], spelling.casefold()
    if key in keys:
        return keys.index(key)
    for synonyms in (YES, NO):
        matches = [index for index, option in enumerate(keys) if option in synonyms]
        if key in synonyms and len(matches) == 1 and set(keys) <= {*YES, *NO}:
            return matches[0]
    return None


def _format_invalid_class(spelling: str, classes: Sequence[str], location: str) -> str:
    return (
        f"{location} has the value {quote_cell(spelling)}, which is not one of its classes. "
        + suggest_name(spelling, classes)
    )

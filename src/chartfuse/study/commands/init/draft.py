"""A study file under construction: its keys, each with a comment that explains the value."""

import math
import os
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Item, Table

from chartfuse.cohort import Cohort
from chartfuse.cohort.isolation import run_on_valid_charts
from chartfuse.labels.targets import Targets
from chartfuse.labels.task import Task
from chartfuse.outcomes.targets import build_targets
from chartfuse.readers import DataSettings, read_cohort
from chartfuse.study.output_files import replace_unprintable

_HEADER = "Written by `chartfuse init`. Read its guesses, then run `chartfuse check`."
_TABLE_ORDER = ("data", "task", "validation", "models", "run")
_MAX_LINE_LENGTH = 100


@dataclass
class StudyDraft:
    """The keys and comments of a study file, by TOML table."""

    directory: Path
    """The directory that the file will be written to."""
    overrides: dict[str, Any]
    """The keys that the user set. They take precedence over the inferred ones."""
    inferred: dict[str, dict[str, Any]] = field(default_factory=dict)
    reasons: dict[tuple[str, str], str] = field(default_factory=dict)
    """The comment above each inferred key, by table and key."""
    comments: dict[str, list[str]] = field(default_factory=dict)
    """The comments at the end of each table."""

    def set_key(self, table: str, key: str, value: Any, reason: str = "") -> None:
        """Set `key` of `table` to `value`, commented with `reason`. An empty value is ignored."""
        if value not in (None, [], {}):
            self.inferred.setdefault(table, {})[key] = value
            self.reasons[table, key] = reason

    def set_label(self, name: str, settings: dict[str, Any], reason: str) -> None:
        """Set the `settings` of the label `name`, and add `reason` to the labels' comment."""
        labels, reasons = self.inferred.get("task", {}).get("label", {}), self.reasons
        previous = reasons.get(("task", "label"), "")
        comment = previous if reason in previous else f"{previous} {reason}".strip()
        self.set_key("task", "label", labels | {name: settings}, comment)

    def add_comments(self, table: str, *comments: str) -> None:
        """Append `comments` to the end of `table`."""
        self.comments.setdefault(table, []).extend(comments)

    def get_table(self, name: str) -> dict[str, Any]:
        """Return the keys of the table `name`, with the user's overrides applied."""
        return self.inferred.get(name, {}) | self.overrides.get(name, {})

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the study file, or absolute if they share only the root."""
        path = path.parent.resolve() / path.name
        if path.parts[:2] != self.directory.parts[:2]:
            return path.as_posix()
        return Path(os.path.relpath(path, self.directory)).as_posix()

    def read_cohort(self, with_events: bool = False, **data_keys: Any) -> Cohort:
        """Read the draft's cohort with `data_keys` applied, and its events if `with_events`."""
        data = DataSettings.parse(self.get_table("data") | data_keys, "the study")
        # A path that starts with ".." resolves only if the directory exists.
        self.directory.mkdir(parents=True, exist_ok=True)
        return read_cohort(data if with_events else data.without_events(), self.directory)

    def read_labelled_cohort(self, **data_keys: Any) -> tuple[Cohort, Targets]:
        """Return the valid charts of the draft with `data_keys` applied, and their targets."""
        task = Task.parse(self.get_table("task"), "the study")
        cohort = self.read_cohort(**data_keys)
        return run_on_valid_charts(cohort, lambda valid: (valid, build_targets(task, valid)))

    def to_toml(self) -> str:
        """Return the text of the study file."""
        document = tomlkit.document().add(tomlkit.comment(_HEADER))
        for name in dict.fromkeys([*_TABLE_ORDER, *self.inferred, *self.overrides]):
            table = tomlkit.table(is_super_table=False)
            for key, value in self.get_table(name).items():
                if key not in self.overrides.get(name, {}):
                    _add_comment(table, self.reasons[name, key])
                if key == "label":
                    for label, settings in value.items():
                        table.add(tomlkit.key([key, label]), _make_item(settings))
                else:
                    table.add(key, _make_item(value, _MAX_LINE_LENGTH - len(f"{key} = ")))
            for comment in self.comments.get(name, ()):
                _add_comment(table, comment)
            document.add(name, table)
        return document.as_string()


def _add_comment(table: Table, text: str) -> None:
    for line in textwrap.wrap(replace_unprintable(text), _MAX_LINE_LENGTH - len("# ")):
        table.add(tomlkit.comment(line))


def _make_item(value: Any, max_length: float = math.inf) -> Item:
    """Return `value` with inline tables. A list of over `max_length` characters is multiline."""
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _make_item(item) for key, item in value.items()})
        return table
    if isinstance(value, list | tuple):
        array = tomlkit.array()
        array.extend(map(_make_item, value))
        return array.multiline(len(array.as_string()) > max_length)
    return tomlkit.item(value)

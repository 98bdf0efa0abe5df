"""The reference of study keys, from the settings' types, defaults and attribute docstrings."""

import json
from collections import defaultdict
from datetime import date, datetime
from types import NoneType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from chartfuse.cohort.question import QuestionSettings
from chartfuse.engines.agent_settings import PerAgentSettings
from chartfuse.labels.settings import LabelSettings
from chartfuse.methods.registry import list_methods
from chartfuse.readers.settings import EventSettings, TableSettings, TimeSettings
from chartfuse.study.study_file import StudyTables
from scripts.reference.markdown import format_header, format_table

_GUIDE_PAGES = {
    "data": "[Data](data.md)",
    "task": "[Labels](labels.md) and [MoMA](moma.md)",
    "validation": "[Evaluation](evaluation.md)",
    "models": "[Models and hardware](models.md)",
    "agents": "[MoMA](moma.md)",
    "run": "[Running a study](running.md)",
}
_NESTED_TABLES = {
    "data": {
        "A table of data": TableSettings,
        "A table of events": EventSettings,
        "A time": TimeSettings,
        "A question": QuestionSettings,
    },
    "task": {"A label": LabelSettings},
    "agents": {"An agent": PerAgentSettings},
}
_TITLES = {cls: title for tables in _NESTED_TABLES.values() for title, cls in tables.items()}
_TYPE_NAMES = {str: "text", int: "whole number", float: "number", bool: "true or false"}
_TYPE_NAMES |= {Any: "value", date: "date", datetime: "time"}
_BOUND_WORDS = {"ge": "from", "gt": "over", "le": "up to", "lt": "under"}


def render_blocks():
    fields = StudyTables.model_fields
    yield format_header(
        "Study keys",
        "A study file is TOML in UTF-8, and paths in it are relative to it. An unknown key is an "
        "error that\nsuggests the nearest one. `--set KEY=VALUE` overrides any key. "
        "`chartfuse init` writes a file to start from.",
    )
    yield "One key stands above the first table."
    yield _format_keys([_describe_key("synthetic", fields["synthetic"])])
    for name, guide_page in _GUIDE_PAGES.items():
        yield f"## `[{name}]`"
        yield f"See {guide_page} for examples."
        yield _format_settings(fields[name].annotation)
        for title, settings_class in _NESTED_TABLES.get(name, {}).items():
            yield f"### {title}"
            yield " ".join((settings_class.__doc__ or "").split())
            if base_title := _TITLES.get(settings_class.__base__):
                yield f"It also takes the keys of {base_title.lower()}."
            yield _format_settings(settings_class)
    yield "## `[methods.NAME]`"
    yield " ".join(fields["methods"].description.split())
    yield "See [Methods](methods.md), [MoMA](moma.md) and [`auto`](auto.md) for examples."
    yield from _render_method_keys()


def _render_method_keys():
    """Group the keys by the set of built-in methods that use them."""
    specs = [spec for spec in list_methods().values() if spec.learner.startswith("chartfuse.")]
    uses_by_key = defaultdict(list)
    for spec in specs:
        settings = spec.parse_settings({}, spec.name)
        for name, field in type(settings).model_fields.items():
            if name not in settings.list_ignored_keys():
                default = spec.defaults.get(name, field.default)
                uses_by_key[name, field.description].append((spec.name, field, default))
    rows_by_methods = defaultdict(list)
    for (name, _), uses in uses_by_key.items():
        methods, fields, defaults = zip(*uses, strict=True)
        rows_by_methods[methods].append(_describe_key(name, fields[0], defaults))
    for methods, rows in sorted(rows_by_methods.items(), key=lambda item: -len(item[0])):
        names = ", ".join(f"`{name}`" for name in methods)
        yield f"These keys apply to {'every method' if len(methods) == len(specs) else names}."
        yield _format_keys(rows)


def _format_settings(settings_class):
    """Omit the keys that are inherited from a class which has its own section."""
    base = settings_class.__base__
    inherited = base.model_fields if base in _TITLES else {}
    return _format_keys(
        _describe_key(name, field)
        for name, field in settings_class.model_fields.items()
        if not field.exclude and name not in inherited
    )


def _format_keys(rows):
    return format_table(["Key", "Value", "Default", "Meaning"], rows)


def _describe_key(name, field, defaults=()):
    distinct_defaults = {*map(_format_default, defaults or [field.default])}
    bounds = [
        f"{word} {getattr(constraint, bound):,}"
        for constraint in field.metadata
        for bound, word in _BOUND_WORDS.items()
        if hasattr(constraint, bound)
    ]
    return (
        f"`{field.alias or name}`",
        " ".join([_format_type(field.annotation), *bounds]),
        "by method" if len(distinct_defaults) > 1 else distinct_defaults.pop(),
        field.description or "",
    )


def _format_type(annotation):
    annotation = getattr(annotation, "__value__", annotation)  # A `type` alias.
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _format_type(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{json.dumps(value)}`" for value in arguments)
    if origin is Union:
        return ", or ".join(_format_type(option) for option in arguments if option is not NoneType)
    if origin in (tuple, list):
        return f"list: {_format_type(arguments[0])}"
    if origin is dict:
        return f"by name: {_format_type(arguments[1])}"
    if title := _TITLES.get(annotation):
        return f"[{title.lower()}](#{title.lower().replace(' ', '-')})"
    if annotation in _TYPE_NAMES:
        return _TYPE_NAMES[annotation]
    return "`{ " + ", ".join(annotation.model_fields) + " }`"


def _format_default(value):
    if isinstance(value, tuple) and any(isinstance(item, BaseModel) for item in value):
        return "built in"
    is_empty = isinstance(value, BaseModel) or value in (None, (), {}, PydanticUndefined)
    return "" if is_empty else f"`{json.dumps(value)}`"

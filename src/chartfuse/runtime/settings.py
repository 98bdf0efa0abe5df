"""The base class of all settings, and overrides of their values by dotted key."""

import tomllib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from chartfuse.runtime.errors import InputError, suggest_name

Overrides = Mapping[str, Any] | Sequence[str]
"""Values by dotted key, or `key=value` as on the command line."""


class Settings(BaseModel):
    """An immutable table of settings. An unknown key is an error that suggests the closest one."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and cls.model_config["extra"] == "forbid":
            valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
            for key in values:
                if key not in valid_keys:
                    raise ValueError(f"unknown key {key!r}. {suggest_name(str(key), valid_keys)}")
        return values

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        """Validate `values`. If they are invalid, raise an `InputError` that names `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                key = ".".join(map(str, problem["loc"]))
                cause = problem["msg"].removeprefix("Value error, ")
                if problem["type"] == "missing":
                    cause = "this key is required. Add it."
                problems.append(f"{source}: {key}: {cause}" if key else f"{source}: {cause}")
            raise InputError("\n".join(dict.fromkeys(problems))) from None


def apply_overrides(
    tables: Mapping[str, Any], overrides: Overrides | None, only: Collection[str] | None = None
) -> dict[str, Any]:
    """Return a copy of the nested `tables` with `overrides` set.

    If `only` is not None, an override outside the tables that it names is an error.
    """
    result = _copy_tables(tables)
    for key, value in parse_overrides(overrides).items():
        *path, leaf_key = key.split(".")
        if only is not None and (not path or path[0] not in only):
            raise InputError(f"--set {key}: only keys of {' and '.join(only)} can be set here.")
        table = result
        for name in path:
            if isinstance(table.get(name), str) and path[0] == "data":
                table[name] = {"column" if name == "time" else "path": table[name]}
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"--set {key}: {name} is a value, and has no keys of its own.")
        table[leaf_key] = value
    return result


def _copy_tables(tables: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the nested mappings but not their values, which may be large data frames."""
    return {
        key: _copy_tables(value) if isinstance(value, Mapping) else value
        for key, value in tables.items()
    }


def parse_overrides(overrides: Overrides | None) -> Mapping[str, Any]:
    """Return `overrides` as values by dotted key. A value that is not valid TOML is a string."""
    return (
        overrides
        if isinstance(overrides, Mapping)
        else dict(map(_parse_assignment, overrides or ()))
    )


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key:
        raise InputError(f"--set {text}: write it as KEY=VALUE, such as agents.max_tokens=64.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value

"""How the results were produced: time, tokens, settings and software versions."""

import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import UNDEFINED, format_fixed, format_percent
from chartfuse.runtime.progress import format_duration

_DISTRIBUTIONS_BY_MODULE = {
    "chartfuse": "chartfuse",
    "polars": "polars",
    "numpy": "numpy",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "lightgbm": "lightgbm",
    "torch": "torch",
    "transformers": "transformers",
    "openvino_genai": "openvino-genai",
}
_REDACTED = "(withheld: may hold patient text or identifiers)"


def build_cost_section(content: ReportContent) -> Section:
    """Return the section on the timings and token counts of `content`."""
    stages, method_rows = content.timings.stages, []
    for method in content.descriptions:
        duration = _format_seconds(stages[method].seconds) if method in stages else UNDEFINED
        tokens = [f"{count:,}" for count in content.token_counts.get(method, ())]
        method_rows.append(Row([method, duration, *(tokens or [UNDEFINED] * 2)]))
    stage_rows = [
        Row(
            [
                name,
                _format_seconds(stage.seconds),
                format_percent(stage.cached / stage.items, 0) if stage.items else "",
            ]
        )
        for name, stage in stages.items()
        if name not in content.descriptions
    ]
    note = (
        "A method's own time covers all its folds, without the shared work below. Tokens are those "
        "of the agents' chats, cached or not."
    )
    columns = ["Method", "Own time", "Tokens read", "Tokens written"]
    return Section(
        "Time and tokens",
        [
            ReportTable("Each method", columns, method_rows, note),
            ReportTable(
                "Work that methods share", ["Stage", "Time", "Found in the cache"], stage_rows
            ),
        ],
    )


def _format_seconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 10 else format_duration(seconds)


def build_settings_section(content: ReportContent) -> Section:
    """Return the section that lists the settings, models, versions and prompts of `content`."""
    data = content.settings.get("data", {})
    id_columns = [name for name in (data.get("id"), data.get("patient")) if name]
    study = [
        Row([table, "; ".join(_format_assignments(_redact_settings(values, id_columns)))])
        for table, values in content.settings.items()
        if values
    ]
    methods = [
        Row([name, "; ".join(_describe_method(content, name))]) for name in content.descriptions
    ]
    roles_by_model: dict[tuple[str, str], dict[str, None]] = {}
    title_by_prompt: dict[str, str] = {}
    for name, description in content.descriptions.items():
        for role, pin in description.get("models", {}).items():
            roles_by_model.setdefault((pin["name"], pin["revision"]), {})[role] = None
        for owner, prompt in _find_prompts(name, description.get("details", {})):
            title_by_prompt.setdefault(prompt, f"Prompt in {name}: {owner}")
    models = [Row([*model, ", ".join(roles)]) for model, roles in roles_by_model.items()]
    software = [Row(item) for item in describe_environment().items()]
    tables = [
        ReportTable("The study", ["Table", "Keys"], study, style="words"),
        ReportTable("Each method", ["Method", "Settings"], methods, style="words"),
        *[
            ReportTable(
                "Pretrained models", ["Model", "Revision", "Used for"], models, style="words"
            )
        ]
        * bool(models),
        ReportTable("Software and machine", ["Part", "Version"], software, style="words"),
    ]
    listings = {title: prompt for prompt, title in title_by_prompt.items()}
    return Section("Settings and versions", tables, listings)


def describe_environment() -> dict[str, str]:
    """Return the versions of the imported libraries as "Software", and the "Machine"."""
    versions = [
        f"{name} {version(name)}"
        for module, name in _DISTRIBUTIONS_BY_MODULE.items()
        if module in sys.modules
    ]
    machine = f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores"
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        machine += f", {torch.cuda.get_device_name()}"
    return {
        "Software": ", ".join([*versions, f"Python {platform.python_version()}"]),
        "Machine": machine,
    }


def _find_prompts(owner: str, details: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in details.items():
        if isinstance(value, dict):
            yield from _find_prompts(key, value)
        elif key == "prompt" and value:
            yield owner, str(value)


def _describe_method(content: ReportContent, name: str) -> Iterator[str]:
    if score := content.inner_scores[name]:
        yield f"inner score = {format_fixed(score)}"
    description = content.descriptions[name]
    thresholds = description.get("thresholds", {}).items()
    values = description.get("settings", {}) | {
        **{key: description.get(key) for key in ("method", "modalities", "seed", "details")},
        "threshold": {label: round(threshold, 4) for label, threshold in thresholds if threshold},
        "earlier run": content.earlier_settings.get(name, {}),
    }
    yield from _format_assignments(_redact_settings(values, []))


def _redact_settings(value: Any, id_columns: list[str], key: str = "") -> Any:
    """Return `value` without few-shot examples, and without SQL that mentions `id_columns`.

    Examples are often real charts, and SQL can list the patients that it excludes.
    """
    if key == "examples" and value:
        return f"{len(value)} {_REDACTED}"
    if isinstance(value, dict):
        return {
            name: _redact_settings(item, id_columns, key if key == "derive" else name)
            for name, item in value.items()
        }
    if isinstance(value, str) and key in ("where", "derive"):
        pattern = "|".join([r"\w*_id", "mrn", *map(re.escape, id_columns)])
        return _REDACTED if re.search(rf"\b({pattern})\b", value, re.IGNORECASE) else value
    return value


def _format_assignments(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield `dotted.path = JSON` for each leaf of `value`.

    A method's `details` are listed without that prefix, and their prompts are listed separately.
    """
    is_detail = path[:1] == ("details",)
    if isinstance(value, dict):
        for name, item in value.items():
            if name != "prompt" or not is_detail:
                yield from _format_assignments(item, (*path, str(name)))
    elif value not in (None, [], ()):
        text = json.dumps(value, ensure_ascii=False, default=str)
        yield f"{'.'.join(path[is_detail:])} = {text}" if path else text

"""The predefined tasks that `task.ready` names: questions, criteria and confounders."""

import functools
import tomllib
from importlib.resources import files
from typing import Any

from chartfuse.labels.task import Task
from chartfuse.runtime.errors import InputError, suggest_name


@functools.cache
def load_ready_tasks() -> dict[str, Any]:
    """Return the definition of each predefined task, by name."""
    return tomllib.loads((files(__package__) / "ready_tasks.toml").read_text("utf-8"))


def apply_ready_task(task: Task) -> Task:
    """Return `task` with its unset keys taken from the predefined task that it names, if any."""
    if task.ready is None:
        return task
    if not (definition := load_ready_tasks().get(task.ready)):
        suggestion = suggest_name(task.ready, load_ready_tasks())
        raise InputError(f"task.ready: there is no task {task.ready!r}. {suggestion}")
    overrides = task.model_dump(exclude_defaults=True, exclude={"ready"})
    if "groups" in definition:
        label_tables = {name: {"groups": definition["groups"]} for name in task.labels}
        overrides["label"] = label_tables | overrides.get("label", {})
    return Task.parse(definition[task.language] | overrides, "task")

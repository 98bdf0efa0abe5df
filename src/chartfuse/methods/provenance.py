"""Pins the pretrained models and prompts of a fit, so that scoring uses the same ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from chartfuse.agents.images import check_images_once
from chartfuse.agents.prompts import build_instructions, mark_chart_position
from chartfuse.cohort import Cohort
from chartfuse.cohort.faults import emit_warning
from chartfuse.engines.agent_settings import AGENT_NAMES
from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.openai.fingerprint import is_same_model
from chartfuse.engines.settings import CONNECTION_KEYS, ModelSettings, Role
from chartfuse.labels.task import Task
from chartfuse.methods.learner import Learner
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.settings import Overrides, apply_overrides

_USER_ONLY_KEYS = {*CONNECTION_KEYS, "trust_remote_code"}
type ModelPins = dict[str, dict[str, str]]
"""The `name` and `revision` of a pretrained model, and a served one's `fingerprint`, by role."""


def locate_models[F](
    learner: Learner[F], cohort: Cohort, fitted: F | None = None
) -> dict[str, ModelFiles]:
    """Validate the charts of `cohort`, and return the models that `learner` needs for them.

    When scoring, `fitted` is the learner's fitted state.
    """
    cohort.require_valid_charts()
    models = learner.locate_models(cohort, fitted)
    if "vision" in models:
        check_images_once(cohort, learner.run_context)
    return models


def pin_models(models: Mapping[str, ModelFiles]) -> ModelPins:
    """Return the name and revision of each of `models`."""
    return {role: files.create_pin() for role, files in models.items()}


def check_revisions(method_name: str, pins: ModelPins, models: Mapping[str, ModelFiles]) -> None:
    """Raise InputError if one of `models` differs from the `pins` of the model `method_name`.

    Other weights would give plausible but incorrect risks.
    """
    for role, files in models.items():
        pin = pins.get(role)
        if pin and pin["revision"] != files.revision:
            raise InputError(
                f"The model {method_name} was trained with {pin['name']} at revision "
                f"{pin['revision']} as its {role} model, and {files.name} has other weights. Point "
                "the key under [models] at a copy of that revision, or train again."
            )
        if (
            pin
            and "fingerprint" in pin
            and not is_same_model(pin["fingerprint"], files.fingerprint)
        ):
            emit_warning(
                f"{files.name} answers fixed probes differently than when {method_name} was "
                "trained, so its weights or its chat template have changed, and the risks can be "
                "incorrect. Serve the original model, or train again."
            )


def dump_settings(run_context: RunContext, task: Task, pins: ModelPins) -> dict[str, Any]:
    """Return the `[models]` and `[agents]` tables of `run_context`, to save with a model.

    They include the revisions in `pins` and the prompts for `task`, so that a later change of a
    preset, a hub model or a template does not affect the saved model.
    """
    revisions = {pin["name"]: pin["revision"] for pin in pins.values()}

    def pin_name(name: str | None) -> str | None:
        if name and (directory := Path(name).expanduser()).is_dir():
            return str(directory.resolve())
        return f"{name}@{revisions[name]}" if name in revisions else name

    models = run_context.models.model_dump(mode="json", exclude=set(CONNECTION_KEYS))
    for role in get_args(Role):
        if role != "predictor" or run_context.models.predictor:
            models[role] = pin_name(run_context.models.get_model_name(role, task.language))
    agents = run_context.agents.model_dump(mode="json")
    for agent in AGENT_NAMES:
        agents[agent]["model"] = pin_name(agents[agent]["model"])
        prompt = build_instructions(agent, task, run_context.agents)
        # Only the prompts of earlier releases are stored without the placeholder.
        agents[agent]["prompt"] = prompt if agent == "images" else mark_chart_position(prompt)
    return {"models": models, "agents": agents}


def resolve_settings(
    saved: Mapping[str, Any], site: ModelSettings | None, overrides: Overrides | None
) -> dict[str, Any]:
    """Merge the `saved` tables of `dump_settings` with the user's `site` and `overrides`.

    A saved model is untrusted input, so only `site` and `overrides` can enable remote code or name
    a server that receives charts.
    """
    models = {key: value for key, value in saved["models"].items() if key not in _USER_ONLY_KEYS}
    if site:
        keys = _USER_ONLY_KEYS if models["engine"] != "auto" else _USER_ONLY_KEYS - CONNECTION_KEYS
        models |= site.model_dump(include=keys, exclude_defaults=True)
    # A model that predates `server_tokenizer` was trained on charts condensed by estimated counts.
    models = {"server_tokenizer": False} | models
    # A model that predates `agents.verbatim` was trained on unmodified notes.
    agents = {"verbatim": True} | saved["agents"]
    tables = apply_overrides(
        {"models": models, "agents": agents}, overrides, only=("models", "agents")
    )
    if saved["models"].get("trust_remote_code") and not tables["models"].get("trust_remote_code"):
        raise InputError(
            "This model was trained with pretrained models whose own code was allowed to run. If "
            "you have read and trust that code, add --set models.trust_remote_code=true."
        )
    return tables

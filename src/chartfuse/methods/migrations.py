"""Converts the content of a model that an earlier release saved to the current form."""

from typing import Any

from chartfuse.agents.prompts import load_phrases, mark_chart_position
from chartfuse.cohort.faults import emit_warning

_PAPER_METHOD = "moma-paper"


def migrate_model(content: dict[str, Any]) -> dict[str, Any]:
    """Return `content` as the current release would have saved the same model."""
    return _rename_moma(_restore_agent_inputs(_append_requests(content)))


def _append_requests(content: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases put a fixed request after each chart, and did not store it in the prompt."""
    request = load_phrases(content["task"].get("language", "en"))["request"]
    agents = dict(content["workspace"]["agents"])
    for name in ("text", "measurements", "aggregator"):
        if prompt := agents[name].get("prompt"):
            agents[name] = agents[name] | {"prompt": mark_chart_position(prompt, request)}
    return content | {"workspace": content["workspace"] | {"agents": agents}}


def _restore_agent_inputs(content: dict[str, Any]) -> dict[str, Any]:
    """The agents of the releases that lack these keys read no trends, and read whole notes."""
    agents = {"trends": False, "full_text": True} | content["workspace"]["agents"]
    return content | {"workspace": content["workspace"] | {"agents": agents}}


def _rename_moma(content: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases, whose settings have `repair`, called `moma` what is now `moma-paper`."""
    settings, state = dict(content["settings"]), content["state"]
    if content["method"] == "auto" and "predictor" in state["costly"].get("moma", ()):
        members = {
            _PAPER_METHOD if name == "moma" else name: member
            for name, member in state["costly"].items()
        }
        return content | {"state": state | {"costly": members}}
    if not content["method"].startswith("moma") or "repair" not in settings:
        return content
    if settings.pop("repair"):
        emit_warning(
            "The model was trained with `repair`, which no longer exists. It now reads the "
            "aggregator's first summary, so its risks can differ. Train it again."
        )
    if content["method"] == "moma-cascade":
        return content | {"settings": settings | {"second_stage": _PAPER_METHOD}}
    return content | {"settings": settings, "method": _PAPER_METHOD}

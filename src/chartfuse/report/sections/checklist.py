"""The TRIPOD-LLM or TRIPOD+AI checklist, filled in from the run."""

import functools
import tomllib
from importlib import resources
from typing import Any

from jinja2 import StrictUndefined, Template

from chartfuse.outcomes.evaluator import ChecklistAnswers
from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.sections.provenance import describe_environment

_GUIDELINES = {
    "TRIPOD-LLM": (
        "tripod_llm.toml",
        "Gallifant et al., The TRIPOD-LLM reporting guideline for studies using large language "
        "models, Nature Medicine 2025;31:60–69",
    ),
    "TRIPOD+AI": ("tripod_ai.toml", "Collins et al., TRIPOD+AI statement, BMJ 2024;385:e078378"),
}
"""By name, the file of the items and their source."""
_NOT_APPLICABLE = {
    "language_models": "No language model was used.",
    "generating_methods": "No text was generated.",
    "prompted_methods": "No prompt was used.",
    "summarizing_methods": "No text was summarised.",
}


def build_checklist_section(content: ReportContent) -> Section:
    """Return the checklist for `content`. An answer states only what happened in that run."""
    facts, rows = _collect_facts(content), []
    guideline = "TRIPOD-LLM" if facts["has_language_model"] else "TRIPOD+AI"
    file_name, source = _GUIDELINES[guideline]
    for number, item in _load_items(file_name).items():
        if item.get("develops") and facts["external"]:
            rows.append(Row([number, item["asks"], "No model was built.", "Does not apply"]))
            continue
        if (required := item.get("requires")) and not facts[required]:
            rows.append(Row([number, item["asks"], _NOT_APPLICABLE[required], "Does not apply"]))
            continue
        answer = item["answer"].render(facts)
        needs_author = item.get("author") or not answer
        status = ("Author to complete" if answer else "Author") if needs_author else "From the run"
        rows.append(Row([number, item["asks"], answer, status], "open" if needs_author else ""))
    columns = ["Item", "What to report", "In this run", "Status"]
    note = f"Items follow {source}. They are reworded and shortened here: submit the original form."
    table = ReportTable("Reporting checklist", columns, rows, note, "words")
    return Section(f"{guideline} checklist", [table])


@functools.cache
def _load_items(file_name: str) -> dict[str, dict[str, Any]]:
    """Return the items in `file_name` by number. Answers are plain text, which the page escapes."""
    file = resources.files("chartfuse.report").joinpath("templates", file_name)
    return {
        number: item | {"answer": Template(item.get("answer", ""), undefined=StrictUndefined)}
        for number, item in tomllib.loads(file.read_text("utf-8")).items()
    }


def _collect_facts(content: ReportContent) -> dict[str, Any]:
    cohort, descriptions = content.cohort, content.descriptions.values()
    pins = [pin for description in descriptions for pin in description.get("models", {}).values()]
    pins += content.extraction_pins
    modalities = {
        name for description in descriptions for name in description.get("modalities", ())
    }
    years = [f"{side}: {first} to {last}" for side, (first, last) in (cohort.years or {}).items()]
    sentences = {
        key: " ".join(
            dict.fromkeys(getattr(label.layout.checklist, key) for label in content.labels)
        )
        for key in ChecklistAnswers._fields
    }
    return (
        _collect_language_model_facts(content)
        | sentences
        | {
            "question": content.question or "not stated",
            "labels": "; ".join(
                f"{label.name} ({', '.join(label.stratum_names)})" for label in content.labels
            ),
            "design": content.design,
            "external": content.split_kind == "external",
            "cross_validated": content.split_kind == "folds",
            "censored": cohort.is_censored,
            "modalities": ", ".join(name for name in cohort.modalities if name in modalities),
            "synthetic": content.is_synthetic,
            "has_findings": bool(content.findings),
            "has_subgroups": bool(content.settings.get("validation", {}).get("subgroups")),
            "has_two_sides": len(cohort.side_sizes) > 1,
            "sides": "; ".join(
                f"{side}: {count} encounters" for side, (count, _) in cohort.side_sizes.items()
            ),
            "years": (
                f"Prediction times. {'; '.join(years)}."
                if years
                else "The study has no prediction times."
            ),
            "methods": ", ".join(content.descriptions),
            "method_count": len(descriptions),
            "pending": ", ".join(content.pending_methods),
            "baseline": content.baseline,
            "recommended": content.recommended,
            "language_models": "; ".join(
                dict.fromkeys(f"{pin['name']} at {pin['revision'][:10]}" for pin in pins)
            ),
            "machine": describe_environment()["Machine"],
            "software": describe_environment()["Software"],
        }
    )


def _collect_language_model_facts(content: ReportContent) -> dict[str, Any]:
    descriptions = content.descriptions
    prompted = [
        name
        for name, description in descriptions.items()
        if _has_value(description, "prompt", "prompts")
    ]
    summarizing = list(content.evidence)
    extraction = ["the extraction of variables"] if content.extraction_pins else []
    summarized = {
        modality for name in summarizing for modality in descriptions[name].get("modalities", ())
    }
    settings = {
        name: content.settings | content.earlier_settings.get(name, {}) for name in descriptions
    }
    roles = {role for entry in descriptions.values() for role in entry.get("models", {})}
    return {
        # A vision model is a language model only where it is prompted.
        "has_language_model": bool(prompted or summarizing or extraction or roles - {"vision"}),
        "prompted_methods": ", ".join(prompted + extraction),
        "has_custom_prompts": any(
            _has_value(table, "prompt")
            for name in prompted
            for table in (settings[name].get("agents"), descriptions[name].get("settings"))
        ),
        "generating_methods": ", ".join(
            name for name, (_, generated) in content.token_counts.items() if generated
        ),
        "summarizing_methods": ", ".join(summarizing),
        "has_measurements": "measurements" in summarized,
        "deduplicates": "notes" in summarized
        and not any(settings[name].get("agents", {}).get("verbatim") for name in summarizing),
        "tuned_methods": ", ".join(
            name
            for name, description in descriptions.items()
            if _has_value(description, "layers with adapters")
            or ".finetuned" in description.get("learner", "")
        ),
    }


def _has_value(tree: object, *keys: str) -> bool:
    """Return whether a dictionary nested in `tree` has a true value under one of `keys`."""
    return isinstance(tree, dict) and any(
        (key in keys and value) or _has_value(value, *keys) for key, value in tree.items()
    )

"""The ValueSchema of a version 1 model, recovered from its feature columns and its profile."""

from collections.abc import Iterator, Mapping
from typing import Any

from chartfuse.cohort.schema.quantity import Quantity
from chartfuse.cohort.schema.value_schema import ValueSchema
from chartfuse.cohort.schema.vocabulary import NO_KIND
from chartfuse.cohort.variables import NUMBER

_RESERVED_DETAILS = {"(rare)", "(missing)", "count", "below range", "above range"}


def recover_value_schema(saved: Mapping[str, Any]) -> ValueSchema:
    """Return what can be recovered of the schema of `saved`, the content of a version 1 model."""
    profile = saved["extras"].get("training", {}).get("profile", {})
    flags: dict[str, list[str]] = {}
    units: dict[str, list[str | None]] = {}
    summaries = {
        name: (summary["quartiles"][1], summary["sd"])
        for section in ("measurements", "variables")
        for name, summary in profile.get(section, {}).items()
        if "quartiles" in summary
    }
    for block in _find_structured_blocks(saved["state"]):
        columns = block["columns"]
        rows = zip(columns["source"], columns["detail"], columns["number"], strict=True)
        for index, (source, detail, is_number) in enumerate(rows):
            if not is_number:
                flags.setdefault(source, []).append(detail)
            elif detail.partition(" ")[0] in ("", "last"):
                summaries[source] = float(block["centre"][index]), float(block["spread"][index])
        for test, phrases in block["units"].items():
            units[test] = [phrase[3:] if phrase.startswith("in ") else None for phrase in phrases]

    def get_spellings(source: str) -> list[str]:
        return [
            text for text in dict.fromkeys(flags.get(source, ())) if text not in _RESERVED_DETAILS
        ]

    variables = {}
    for name, kind in saved["variable_kinds"].items():
        summary = profile.get("variables", {}).get(name, {})
        fields: dict[str, Any] = {"kind": kind}
        if summary:
            fields["missing_rate"] = round(1 - summary["known"] / profile["encounters"], 2)
        if kind == NUMBER:
            fields["quantity"] = Quantity.from_summary(name, [None], summaries.get(name))
            fields["is_binary"] = "levels" in summary
        else:
            fields["categories"] = [
                *dict.fromkeys([*get_spellings(name), *summary.get("levels", ())])
            ]
        variables[name] = fields
    sources = [source for source in flags if source not in variables]
    tests = [
        source
        for source in flags
        if "count" in flags[source] and (source in units or source in sources)
    ]
    code_kinds = [source for source in sources if source not in tests]
    return ValueSchema.model_validate(
        {
            "variables": variables,
            "measurements": {
                "tests": {
                    name: Quantity.from_summary(name, units.get(name, []), summaries.get(name))
                    for name in dict.fromkeys([*tests, *profile.get("measurements", ())])
                },
                "words": {name: get_spellings(name) for name in tests},
                "is_verbatim": True,
            },
            "codes": {
                "codes": {
                    NO_KIND if kind == "codes" else kind: get_spellings(kind) for kind in code_kinds
                }
            },
        }
    )


def _find_structured_blocks(state: Any) -> Iterator[Mapping[str, Any]]:
    """Yield what `features.structured` fitted, wherever in `state` the learner saved it."""
    if isinstance(state, Mapping) and {"columns", "centre", "units"} <= state.keys():
        yield state
    elif isinstance(state, Mapping | list):
        for child in state.values() if isinstance(state, Mapping) else state:
            yield from _find_structured_blocks(child)

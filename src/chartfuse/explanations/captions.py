"""The captions of a chart's variables, tests and codes in the list of a risk's reasons."""

from chartfuse.cohort import Cohort
from chartfuse.cohort.spellings import find_spellings
from chartfuse.explanations.model_inputs import ModelInputs
from chartfuse.features.extractors.structured import RARE

_MAX_LISTED_RESULTS = 3


def build_captions(chart: Cohort, inputs: ModelInputs) -> dict[str, str]:
    """Return the caption of each variable, test and code that `chart` has, by name.

    `inputs` describe the codes that have no description in the chart.
    """
    return _caption_codes(chart, inputs) | _caption_tests(chart) | _caption_variables(chart, inputs)


def _caption_variables(chart: Cohort, inputs: ModelInputs) -> dict[str, str]:
    """A variable that is not among `inputs` was extracted from the notes."""
    return {
        column.name: f"{column.name}: "
        + (find_spellings(chart, column.name).get(value) or _format_value(value))
        + " (generated from the notes)" * (column.name not in inputs.variables)
        for column in chart.variables
        if (value := column[0]) is not None
    }


def _caption_tests(chart: Cohort) -> dict[str, str]:
    captions = {}
    for (name,), rows in chart.measurements.sort("time", "value", "text").group_by("name"):
        last = rows.filter(rows["unit"].eq_missing(rows["unit"][-1])).tail(_MAX_LISTED_RESULTS)
        results = [text or _format_value(value) for value, text in last["value", "text"].rows()]
        listed = ", ".join(["…"] * (len(last) < len(rows)) + results)
        captions[name] = f"{name}: {listed} {last['unit'][-1] or ''}".strip()
    return captions


def _caption_codes(chart: Cohort, inputs: ModelInputs) -> dict[str, str]:
    known = {(entry.kind, entry.code): entry.description for entry in inputs.codes}
    captions, rare_codes = {}, set()
    rows = chart.codes.select("kind", "code", "description").sort("description", "kind")
    for kind, code, description in rows.iter_rows():
        text = description or known.get((kind, code))
        captions[code] = " ".join(filter(None, [kind, code])) + (f": {text}" if text else "")
        if (kind, code) not in known:
            rare_codes.add(code)
    if rare_codes:
        captions[RARE] = f"codes that were rare in training: {', '.join(sorted(rare_codes))}"
    return captions


def _format_value(value: float | str) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)

"""Warnings about the parts of one chart that a model leaves out or does not recognise."""

from collections.abc import Iterator, Sequence

import numpy as np

from chartfuse.cohort import Cohort
from chartfuse.cohort.flow import FlowReason
from chartfuse.explanations.model_inputs import ModelInputs
from chartfuse.methods.model import Model
from chartfuse.readers.images import load_image
from chartfuse.readers.images.statistics import is_unusual_image
from chartfuse.runtime.errors import suggest_name

_MAX_NAMED_INPUTS = 5
_UNSEEN = "was rare or unseen in training."


def list_omissions(chart: Cohort, inputs: ModelInputs) -> list[str]:
    """Return a warning for each part of `chart` that a model with these `inputs` leaves out.

    `chart` must have been read alone, since the counts of a cohort's flow are of all its charts.
    """
    # `list_unusual_inputs` names the unknown tests.
    omitted_reasons = (FlowReason.UNMATCHED_OWNER, FlowReason.UNKNOWN_TEST)
    steps = [x for x in chart.flow if x.kind != "read" and x.reason not in omitted_reasons]
    unused = [name for name in chart.modalities if name not in (*inputs.modalities, "entities")]
    return [*map(str, steps), *(f"The model reads no {name}." for name in unused)]


def list_unusual_inputs(chart: Cohort, model: Model, inputs: ModelInputs) -> list[str]:
    """Return a warning for each part of `chart` unlike those that `model` was trained on."""
    chart = chart.only({*inputs.modalities}.intersection(chart.modalities))
    return [
        *_check_categories(chart, inputs),
        *_check_tests(chart, model, inputs),
        *_check_codes(chart, inputs),
        *_check_images(chart, model),
    ]


def _check_categories(chart: Cohort, inputs: ModelInputs) -> Iterator[str]:
    for column in (column for column in chart.variables if column.name in inputs.variables):
        values, value = inputs.variables[column.name].values, column[0]
        if values and value is not None and value not in values:
            yield f"The value {value!r} of {column.name} {_UNSEEN} {suggest_name(value, values)}"


def _check_tests(chart: Cohort, model: Model, inputs: ModelInputs) -> Iterator[str]:
    if not inputs.measurements or not len(chart.measurements):
        return
    unknown = sorted(set(chart.measurements["name"]) - inputs.measurements.keys())
    for name in unknown[:_MAX_NAMED_INPUTS]:
        yield f"The test {name!r} {_UNSEEN} {suggest_name(name, inputs.measurements)}"
    yield from _count_others(unknown, "tests")
    tests = model.input_schema.values.measurements.tests
    results = chart.measurements.drop_nulls("value").group_by("name", "unit").agg("value")
    for name, unit, values in results.sort("name", "unit").iter_rows():
        for scale in tests[name].scales if name in tests else ():
            if scale.unit == unit and scale.find_implausible(np.array(values)).any():
                yield f"{name} is far outside its range in training, {scale.format_range()}."


def _check_codes(chart: Cohort, inputs: ModelInputs) -> Iterator[str]:
    if inputs.codes and len(chart.codes):
        unknown = sorted(set(chart.codes["code"]) - {known.code for known in inputs.codes})
        yield from (f"The code {code!r} {_UNSEEN}" for code in unknown[:_MAX_NAMED_INPUTS])
        yield from _count_others(unknown, "codes")


def _count_others(names: Sequence[str], noun: str) -> Iterator[str]:
    if others := names[_MAX_NAMED_INPUTS:]:
        yield f"Further {noun} that were rare or unseen in training: {len(others)}."


def _check_images(chart: Cohort, model: Model) -> Iterator[str]:
    ranges_by_kind = model.extras.get("display", {}).get("image_ranges")
    for number, path in enumerate(chart.images["path"] if ranges_by_kind else (), start=1):
        if is_unusual_image(load_image(path), ranges_by_kind):
            subject = (
                f"Image {number} of {len(chart.images)}" if len(chart.images) > 1 else "The image"
            )
            yield (
                f"{subject} is unlike the training images in its color, brightness or detail. "
                "Check that it is the right file: the prediction may be wrong."
            )

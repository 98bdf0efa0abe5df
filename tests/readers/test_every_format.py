"""The contract that every source format meets."""

from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chartfuse import Cohort, Task
from chartfuse.agents.charts import format_notes, format_structured_data
from chartfuse.features.facts import compute_facts
from chartfuse.outcomes.targets import build_targets
from tests.readers.layouts import DAY, WRITERS, Event, Hospital, make_hospital

FIRST_DAY_KEYS = {"time": {"column": "start", "offset": "24h"}, "features": ["age"]}
parametrize_formats = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
extra_events = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.sampled_from([1, 2, 60, 3600]) | st.integers(1, 10**8),
        st.sampled_from(["lab", "note", "code", "image"]),
        st.sampled_from(["Lactate", "Died.", "ÉCG, “final”\nread"]),
        st.integers(0, 255),
    ),
    min_size=1,
    max_size=12,
)


def collect_model_inputs(cohort):
    facts = compute_facts(cohort)
    return (
        facts.columns.rows(),
        facts.values.toarray().tolist(),
        format_notes(cohort),
        format_structured_data(cohort),
        [Path(path).read_bytes() for path in cohort.images["path"]],
        cohort.images.drop("path").rows(),
    )


def add_events(source, extras, sign):
    added = []
    for stay_index, seconds, *content in extras:
        stay = source.stays[stay_index]
        added.append(
            Event(stay.patient, stay.start + DAY + sign * timedelta(seconds=seconds), *content)
        )
    return Hospital(source.stays, source.events + added)


@pytest.fixture
def baseline_inputs(write, tmp_path):
    return collect_model_inputs(Cohort(**write(make_hospital(3), tmp_path), **FIRST_DAY_KEYS))


@parametrize_formats
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(extras=extra_events)
def test_later_events_change_no_feature_or_prompt(write, baseline_inputs, tmp_path_factory, extras):
    keys = write(add_events(make_hospital(3), extras, +1), tmp_path_factory.mktemp("later"))
    assert collect_model_inputs(Cohort(**keys, **FIRST_DAY_KEYS)) == baseline_inputs


@parametrize_formats
def test_events_at_exactly_the_prediction_time_are_read(write, baseline_inputs, tmp_path):
    extras = [(0, 0, kind, "Lactate", 9) for kind in ("lab", "note", "code")]
    inputs = collect_model_inputs(
        Cohort(**write(add_events(make_hospital(3), extras, -1), tmp_path), **FIRST_DAY_KEYS)
    )
    assert all(
        actual != previous
        for actual, previous in zip(inputs[1:4], baseline_inputs[1:4], strict=True)
    )


@parametrize_formats
def test_each_format_gives_the_same_cohort_and_modifies_no_file(write, tmp_path):
    source = make_hospital(6)
    keys = write(source, tmp_path)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    cohort = Cohort(**keys, **FIRST_DAY_KEYS)
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert cohort.encounters["time"].to_list() == [stay.start + DAY for stay in source.stays]
    labs = [
        (row, event.time, event.name, event.value)
        for row, (_, event) in enumerate(source.list_events("lab"))
    ]
    assert cohort.measurements.select("row", "time", "name", "value").rows() == labs
    assert cohort.notes.select("time", "text").rows() == [
        (event.time, event.name) for _, event in source.list_events("note")
    ]
    assert cohort.codes["code"].str.ends_with("heparin").sum() == 6
    labels = {"here": {"event": "death", "horizon": "end"}}
    assert build_targets(Task(labels=["here"], label=labels), cohort).y.ravel().tolist() == [
        1,
        0,
        0,
        0,
        0,
        0,
    ]


@parametrize_formats
def test_only_the_events_of_selected_patients_are_read(write, tmp_path):
    cohort = Cohort(
        **write(make_hospital(6), tmp_path), **FIRST_DAY_KEYS, where="start < '2015-03-01'"
    )
    assert len(cohort) == len(cohort.measurements) == len(cohort.notes) == 2

"""Parsers read any input or raise InputError. FUZZ=50 runs 50 times as many examples."""

import copy
import csv
import os
from contextlib import suppress

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chartfuse import Cohort, InputError
from chartfuse.readers.brat import read_brat
from chartfuse.readers.tables import open_file
from tests.readers.layouts import make_fhir_resources, make_hospital, write_resources

fuzz = settings(max_examples=60 * int(os.environ.get("FUZZ", "1")))


def join_fragments(*fragments, max_size=12):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


CELLS = join_fragments(
    *"019.,:/-+ TZe<%\0٣²",
    "12",
    "31",
    "2024",
    "2024-01-31",
    "10:30",
    "Jan",
    "PM",
    "999",
    "NA",
    max_size=6,
) | st.text(max_size=5)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | CELLS,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["reference", "coding", "value", "start", "data"]), inner, max_size=2
        )
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@fuzz
@given(
    rows=st.lists(st.tuples(*[join_fragments(*'a,;\t"\n\0é#', " b", max_size=6)] * 3), max_size=5),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_csv_round_trip(directory, rows, separator, quoting):
    with (directory / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows([("x", "y", "z"), *rows])
    assert (
        open_file(directory / "a.csv", ["x", "y", "z"])
        .collect()
        .fill_null("")
        .select("x", "y", "z")
        .rows()
        == rows
    )


@fuzz
@given(
    head=st.sampled_from([b"", b"a,b\n"]),
    body=join_fragments(*'ab1,;"\n\r\t \0\ufeff*^$', max_size=30).map(str.encode) | st.binary(),
)
def test_any_bytes_as_a_table(directory, head, body):
    (directory / "a.csv").write_bytes(head + body)
    with suppress(InputError):
        assert len(Cohort(directory / "a.csv")) > 0


@fuzz
@given(
    cells=st.lists(CELLS, min_size=1, max_size=3),
    role=st.sampled_from(["time", "id", "features", "value"]),
)
def test_any_cells_as_times_identifiers_and_numbers(cells, role):
    frame = pl.DataFrame({"n": range(len(cells)), "name": "T", "value": cells})
    keys = {"id": "n", "measurements": frame} if role == "value" else {role: "value"}
    with suppress(InputError):
        assert 0 < len(Cohort(frame, **keys)) <= len(cells)


@fuzz
@given(data=st.data())
def test_any_value_in_any_field_of_a_fhir_resource(directory, data):
    resources = copy.deepcopy(list(make_fhir_resources(make_hospital(1))))
    node = data.draw(st.sampled_from(resources))
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or data.draw(st.booleans()):
            break
        node = node[key]
    node[key] = data.draw(JSON)
    with suppress(InputError):
        assert (
            len(Cohort(**write_resources(resources, directory), time="end", features=["age"])) == 1
        )


@fuzz
@given(
    text=join_fragments(*"ab \n", "\r\n"),
    lines=join_fragments("T1\tX 0 1\ta", *"TAEN1 \t\n;:a", "T1", "2 3", "\r\n", max_size=20),
)
def test_any_brat_file_gives_spans_inside_its_text(directory, text, lines):
    (directory / "a.txt").write_bytes(text.encode())
    (directory / "a.ann").write_bytes(lines.encode())
    with suppress(InputError):
        assert all(
            0 <= span.start < span.end <= len(text) for span in read_brat(directory)[0].spans
        )

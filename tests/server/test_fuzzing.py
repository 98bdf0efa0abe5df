import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.test_bundles import make_bundle

TEXTS = st.text(max_size=12) | st.sampled_from(["", "NA", "1,234", "<5", "1e400", "mmol/L", "\0"])
CELLS = (
    TEXTS
    | st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
)
ISO_TIMES = st.datetimes().map(lambda time: time.isoformat()) | st.dates().map(str)
TIMES = ISO_TIMES | st.sampled_from(["2024-03-09", "2024-03-09T00:00", "2024-03-10 08:00+23:59"])
NAMES = st.sampled_from(["sodium", "troponin"]) | TEXTS


def generate_rows(required, **optional):
    row = st.fixed_dictionaries(required, optional={"time": TIMES, **optional})
    return st.lists(row, max_size=3)


CHARTS = st.fixed_dictionaries(
    {"time": TIMES},
    optional={
        "since": TIMES,
        "variables": st.dictionaries(st.sampled_from(["age", "sex", "smokes"]), CELLS),
        "notes": generate_rows({"text": TEXTS}, kind=TEXTS),
        "measurements": generate_rows({"name": NAMES, "value": CELLS}, unit=TEXTS, low=TEXTS),
        "codes": generate_rows({"code": TEXTS}, kind=TEXTS, description=TEXTS),
    },
)


@pytest.fixture(scope="module")
def service(trained_study, start_server):
    return start_server(trained_study[1]("auto"))


def walk_elements(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from walk_elements(value)


@settings(max_examples=25)
@given(CHARTS, st.fixed_dictionaries({"evidence": st.booleans(), "strict": st.booleans()}))
def test_a_well_formed_chart_is_scored_or_refused_whatever_its_values(service, chart, options):
    response = service.post("/predict", json=chart, params=options)
    assert response.status_code in (200, 422)


@settings(max_examples=25)
@given(st.data())
def test_a_bundle_with_one_arbitrary_element_is_scored_or_refused(service, data):
    bundle = make_bundle(1)
    elements = list(walk_elements(bundle["entry"]))
    node, key = elements[data.draw(st.integers(0, len(elements) - 1))]
    node[key] = data.draw(CELLS | TIMES | st.sampled_from([[], {}, [{}], {"reference": 1}]))
    response = service.post("/predict/fhir?time=2024-03-10T12:00:00Z", json=bundle)
    assert response.status_code in (200, 422)


def test_schemathesis_finds_no_server_error_and_no_undocumented_response(
    trained_study, start_server, tmp_path
):
    service = start_server(trained_study[1]("structured"))
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = [
        "--checks",
        checks,
        "--seed",
        "0",
        "--max-examples",
        "25",
        "--phases",
        "examples,fuzzing",
    ]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{service.base_url}/openapi.json"]
    process = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert 'route="/predict",status="200"' in service.get("/metrics").text

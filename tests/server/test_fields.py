"""Which fields of a request are refused, and which are left to the rules of a file."""

import pytest

DAY = "2024-03-09"


@pytest.fixture(scope="module")
def service(ward_model, start_server):
    return start_server(ward_model)


def make_chart(*values, age=68, **fields):
    rows = [{"name": "Lactate", "value": value, "unit": "mmol/L"} | fields for value in values]
    return {"variables": {"age": age}, "measurements": rows}


def list_locations(response):
    assert response.status_code == 422, response.text
    return [".".join(map(str, problem["location"])) for problem in response.json()["problems"]]


@pytest.mark.parametrize(
    ("chart", "expected"),
    [
        *((make_chart(x), "measurements.0.value") for x in ("4..1", "4.l", -4.1, "-4.1", "1,250")),
        *((make_chart(4.1, age=age), "variables.age") for age in (680, "680", -68, "n", "6 8")),
        (make_chart("4 1"), "measurements.0.value"),
        (make_chart(4.1, high="2.o"), "measurements.0.high"),
        (make_chart(4.1, unit="kg"), "measurements.0.unit"),
        ({"measurements": [{"name": "Lactate"}]}, "measurements.0.value"),
        ({"images": [{"data": "JVBERi0xLjQ="}]}, "images.0"),
        ({}, ""),
        ({"variables": {"age": None}, "notes": [{"text": " "}]}, ""),
    ],
)
def test_an_invalid_field_gives_422_with_its_location(service, chart, expected):
    assert list_locations(service.post("/predict", json=chart)) == [expected]


def test_every_invalid_field_is_named_at_once(service):
    response = service.post("/predict", json=make_chart("4..1", 2, "4.l", age="n"))
    expected = ["variables.age", "measurements.0.value", "measurements.2.value"]
    assert list_locations(response) == expected
    assert response.json()["detail"].startswith("variables.age: 'n' is not a number.")


@pytest.mark.parametrize(
    ("chart", "expected"),
    [
        (make_chart(2.0, 2.2, -4.1), "measurements.2.value"),
        (make_chart("hemolyzed"), "measurements.0.value"),
        (make_chart("4l"), "measurements.0.value"),
        (make_chart(4.1, age="68 kg"), "variables.age"),
        (make_chart(None), "measurements.0.value"),
        (make_chart(4.1, low=2, high=1), "measurements.0.high"),
        (make_chart(4.1, age=999), "variables.age"),
        ({"variables": {"blood_group": "C+"}}, "variables.blood_group"),
        ({"notes": [{"text": "A note that the model does not read."}]}, ""),
    ],
)
def test_what_is_normal_in_a_feed_is_refused_only_if_strict(service, chart, expected):
    assert service.post("/predict", json=chart).status_code == 200
    assert list_locations(service.post("/predict?strict=true", json=chart)) == [expected]


@pytest.mark.parametrize("value", ["4.1", "4,1", " 4.1 H", "4.10 mmol/L"])
def test_other_spellings_of_a_number_get_its_risk(service, value):
    actual, expected = (
        service.post("/predict?strict=true", json=make_chart(x, age="68")) for x in (value, 4.1)
    )
    assert actual.json()["risks"] == expected.json()["risks"]


def test_a_mistyped_result_after_the_prediction_time_changes_nothing(service):
    chart = make_chart(4.1, "4..1", time=DAY) | {"time": "2024-03-10T12:00"}
    assert list_locations(service.post("/predict", json=chart)) == ["measurements.1.value"]
    chart["measurements"][1]["time"] = "2024-03-11"
    expected = service.post("/predict", json=make_chart(4.1)).json()["risks"]
    assert service.post("/predict", json=chart).json()["risks"] == expected

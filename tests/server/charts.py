"""Synthetic charts, as requests and as the files of a study."""

import base64
import io
import time

import numpy as np
import polars as pl
from PIL import Image

STUDY = """
[data]
encounters = "encounters.csv"
id = "visit"
time = "seen"
lookback = "30d"
text = ["complaint"]
features = ["age", "sex", "smokes"]
notes = "notes.csv"
measurements = "measurements.csv"
codes = "codes.csv"
images = "images.csv"
[task]
labels = ["died"]
question = "Will this patient die?"
"""
CHART_COUNT = 40


def make_png(brightness):
    content = io.BytesIO()
    Image.linear_gradient("L").resize((32, 32)).point(lambda value: value * brightness).save(
        content, "PNG"
    )
    return content.getvalue()


def make_chart(index):
    """Odd indices died. Each chart has a note after the prediction time, and an old result."""
    rng, died = np.random.default_rng(index), index % 2
    sodium = round(float(140 - 9 * died + rng.normal(0, 3)), 1)
    complaint = "Severe dyspnea at rest." if died != (index % 7 == 0) else "Walks well."
    image = {"data": base64.b64encode(make_png(1 - died / 2)).decode(), "time": "2024-03-09"}
    return {
        "id": f"V{index}",
        "time": "2024-03-10T12:00:00",
        "variables": {
            "age": None if index % 9 == 0 else int(60 + 10 * died + rng.integers(20)),
            "sex": [" Female", "MALE"][index // 2 % 2],
            "smokes": bool(index % 3),
        },
        "notes": [
            {"text": f"{complaint}\r\nBed {index}. "},
            {
                "text": "Pale and tired." * (1 + died),
                "kind": "nurse",
                "time": "2024-03-08T08:00:00",
            },
            {"text": "Died." if died else "Went home.", "kind": "nurse", "time": "2024-03-10"},
        ],
        "measurements": [
            {"name": "sodium", "value": sodium, "unit": "mmol/L", "low": 135, "time": "2024-03-09"},
            {"name": "sodium", "value": 139, "unit": "mmol/L", "time": "2024-03-01T06:30:00"},
            {"name": "sodium", "value": 100, "unit": "mmol/L", "time": "2023-01-01T06:30:00"},
            {"name": "troponin", "value": ["<0.01", "2,5"][died], "time": "2024-03-09T07:00:00"},
        ],
        "codes": [{"code": ["Z00", "I50"][died], "kind": "diagnosis", "time": "2024-03-02"}],
        "images": [image] * (index % 4 < 2),
    }


def write_study(directory):
    charts = [make_chart(index) for index in range(CHART_COUNT)]
    tables = {name: [] for name in ("encounters", "notes", "measurements", "codes", "images")}
    for index, chart in enumerate(charts):
        visit, (complaint, *notes) = {"visit": chart["id"]}, chart["notes"]
        columns = {"seen": chart["time"], "complaint": complaint["text"], "died": index % 2}
        tables["encounters"].append(visit | columns | chart["variables"])
        tables["notes"] += [visit | note for note in notes]
        tables["measurements"] += [visit | row for row in chart["measurements"]]
        tables["codes"] += [visit | row for row in chart["codes"]]
        for image in chart["images"]:
            (directory / f"{index}.png").write_bytes(base64.b64decode(image["data"]))
            tables["images"].append(visit | {"path": f"{index}.png", "time": image["time"]})
    for name, rows in tables.items():
        cells = [
            {key: None if value is None else str(value) for key, value in row.items()}
            for row in rows
        ]
        pl.DataFrame(cells).write_csv(directory / f"{name}.csv")
    (directory / "study.toml").write_text(STUDY)
    return directory / "study.toml"


def get_risk(response):
    assert response.status_code == 200, response.text
    return response.json()["risks"]["died"]["probabilities"]["1"]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)

"""A small synthetic study on disk, and markup with which tests check escaping."""

import json

import numpy as np
import polars as pl
from scipy.special import expit

MARKUP = '<img src=x onerror="window.ran=1"></svg></pre><script>window.ran=1</script>{{7*7}}'


def make_encounters(rows=400, seed=0, first=0, older_by=0):
    rng = np.random.default_rng(seed)
    age, short_of_breath = rng.normal(60, 15, rows).round(1), rng.random(rows) < 0.3
    risk = expit((age - 60) / 12 + 2.5 * short_of_breath - 1.8)
    sentences = np.where(
        short_of_breath, "Severe dyspnea index rest.", "Walks well, no complaints."
    )
    return pl.DataFrame({
        "visit": [f"VISIT{first + index:05}" for index in range(rows)],
        "person": [f"PERSON{(first + index) // 2:05}" for index in range(rows)],
        "age": age + older_by,
        "sex": rng.choice(["female", "male"], rows),
        "ward": ["secretward"] * 4 + ["general"] * (rows - 4),
        "note": [f"{text} Secretword {rng.integers(10**5)}." for text in sentences],
        "died": 1 * (rng.random(rows) < risk),
    })  # fmt: skip


def write_study(directory, frame, **tables):
    """Write `frame` and a study file to `directory`. `tables` add or replace its keys."""
    study = {
        "data": {
            "encounters": "encounters.csv",
            "id": "visit",
            "patient": "person",
            "text": ["note"],
            "features": ["age", "sex", "ward"],
        },
        "task": {"labels": ["died"]},
        "validation": {"folds": 2, "subgroups": ["sex", "ward"]},
        "run": {"methods": ["structured", "text-ngrams"]},
    }
    lines = []
    for name in {**study, **tables}:
        keys = study.get(name, {}) | tables.get(name, {})
        lines += [
            f"[{name}]",
            *(f"{key} = {json.dumps(value)}" for key, value in keys.items() if value is not None),
        ]
    directory.mkdir(exist_ok=True)
    frame.write_csv(directory / "encounters.csv")
    (directory / "study.toml").write_text("\n".join(lines))
    return directory / "study.toml"

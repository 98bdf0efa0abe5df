"""A small synthetic study in which later results and discharge summaries state the outcome."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

import chartfuse as cf

TIME_FORMAT = "%Y-%m-%d %H:%M"
RULES = {
    "time": {"column": "admitted", "offset": "24h"},
    "lookback": "30d",
    "features": ["age", "sex"],
}
TABLES = ("encounters", "measurements", "notes", "codes")


def make_tables(encounter_count, seed, time_format=TIME_FORMAT):
    """Return the tables of `encounter_count` encounters, as frames of text."""
    random, rows = np.random.default_rng(seed), {name: [] for name in TABLES}
    for index in range(encounter_count):
        died, visit = index % 2, f"V{seed}-{index:03}"
        start = datetime(2024, 1, 1, 8) + timedelta(days=int(random.integers(300)))
        is_ill = died ^ (random.random() < 0.2)

        def add_event(table, hours, visit=visit, start=start, **cells):
            time = (start + timedelta(hours=hours)).strftime(time_format)
            rows[table].append({"visit": visit, "time": time, **cells})

        rows["encounters"].append(
            {
                "visit": visit,
                "admitted": start.strftime(time_format),
                "age": int(random.integers(60, 85)) + 5 * is_ill,
                "sex": random.choice(["female", "male"]),
                "site": "north",
                "died": died,
            }
        )
        for hours, level in ((-2000, died), (2, is_ill), (2, is_ill), (41, died)):
            value = round(1 + 3 * level + random.random(), 1)
            add_event(
                "measurements", hours, name="Lactate", value=value, unit="mmol/L", status="final"
            )
        add_event("notes", 1, kind="triage", text="septic shock" if is_ill else "looks well")
        add_event("notes", 1, kind="nursing", text=random.choice(["slept", "restless"]))
        add_event(
            "notes", 3, kind="discharge summary", text="septic shock" if died else "looks well"
        )
        add_event("codes", 1, code="I50.9" if is_ill else "Z00.0", kind="icd10")
        add_event("codes", 1, code=random.choice(["E11.9", "N18.3"]), kind="icd10")
    return {name: pl.DataFrame(rows[name]).cast(pl.String) for name in TABLES}


def make_training_data(tables, **keys):
    """Return the [data] keys of the training study, with `keys` replacing its rules."""
    notes = {"frame": tables["notes"], "exclude_kinds": ["discharge summary"]}
    return {**tables, "id": "visit", "notes": notes, **RULES, **keys}


def train_model(directory, data, method="structured", **settings):
    """Fit `method` to the [data] keys `data`, save it in `directory` and return that."""
    model = cf.method(method, **settings).fit(cf.Cohort(**data), cf.Task(labels=["died"]))
    model.save(directory)
    return directory


def predict_risks(model, data, **overrides):
    """Return, by id, the risk or None that `cf.predict` gives the [data] keys `data`."""
    table = cf.predict(model, {"data": {"id": "visit", **data}}, overrides=overrides)
    return dict(table.filter(**{"class": "1"}).select("id", "probability").rows())


def make_request(tables, visit):
    """Return the request for the encounter `visit` of `tables`."""
    encounter = tables["encounters"].filter(visit=visit).row(0, named=True)
    time = datetime.strptime(encounter["admitted"], TIME_FORMAT) + timedelta(hours=24)
    events = {
        name: tables[name].filter(visit=visit).drop("visit", "status", strict=False).to_dicts()
        for name in TABLES[1:]
    }
    variables = {name: encounter[name] for name in RULES["features"]}
    return {"id": visit, "time": time.isoformat(), "variables": variables, **events}

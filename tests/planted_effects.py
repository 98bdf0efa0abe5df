"""A synthetic study whose three labels depend on known inputs, beside inputs that are noise."""

import numpy as np
import polars as pl
from scipy.special import expit

EFFECTS = {"harmful": 1.2, "protective": -1.0, "lactate": 0.9, "K70": 1.8, "confused": 1.8}
NOISE = ("noise", "ward", "sodium", "I10", "window")
RARE_WORD = "zyxwvut"
"""It marks the 20 highest risks, which are too few patients for a word to be shown."""
DURATION = {"duration": {"column": "days", "unit": "d"}, "status": "status", "horizons": ["1y"]}


def make_table(row_count, seed=0):
    """Return the encounters. `risk` is the true probability of `died`."""
    rng = np.random.default_rng(seed)
    values = {
        name: rng.normal(size=row_count).round(2)
        for name in ("harmful", "protective", "noise", "lactate", "sodium")
    }
    values |= {name: rng.random(row_count) < 0.3 for name in ("K70", "I10", "confused", "window")}
    score = sum(effect * values[name] for name, effect in EFFECTS.items())
    values[RARE_WORD] = score >= np.sort(score)[-20]
    days, follow_up = rng.exponential(1500 * np.exp(-score)), rng.uniform(100, 1500, row_count)
    words = (pl.when(word).then(pl.lit(word)) for word in ("confused", "window", RARE_WORD))
    return pl.DataFrame(values).with_columns(
        id=np.arange(row_count),
        ward=rng.choice(["east", "west", "north"], row_count),
        note=pl.concat_str(pl.lit("seen"), *words, separator=" ", ignore_nulls=True),
        risk=expit(score - 2.5),
        died=(rng.random(row_count) < expit(score - 2.5)).astype(int),
        stay=score + rng.normal(0, 1, row_count),
        days=np.minimum(days, follow_up).round() + 1,
        status=(days <= follow_up).astype(int),
        split=np.where(np.arange(row_count) % 2, "train", "test"),
    )


def describe_data(table):
    """Return the [data] table that reads `table`, a result of `make_table`."""
    tests = table.unpivot(["lactate", "sodium"], index="id", variable_name="name")
    codes = table.unpivot(["K70", "I10"], index="id", variable_name="code").filter("value")
    return {
        "encounters": table,
        "id": "id",
        "features": ["harmful", "protective", "noise", "ward"],
        "text": ["note"],
        "measurements": tests.with_columns(pl.col("value") + 10),
        "codes": codes.drop("value"),
    }


def make_study(table, labels=("died",), **task):
    """Return a study of `table` with a test set. "relapse" is the time to an event."""
    label = task.pop("label", {})
    if "relapse" in labels:
        label = label | {"relapse": DURATION | label.get("relapse", {})}
    return {
        "data": describe_data(table),
        "task": {"labels": list(labels), "label": label, **task},
        "validation": {"split_column": "split"},
        "methods": {"linear": {"method": "fusion-early", "features": ["ngrams", "structured"]}},
    }

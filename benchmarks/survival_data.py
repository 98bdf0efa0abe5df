"""A simulated cohort with two competing causes, and censoring that depends on the variables."""

import numpy as np
import polars as pl

from chartfuse import Cohort, Task

HORIZONS, HORIZON_DAYS = ("1y", "2y", "3y"), np.array([365, 730, 1095])
TASK = Task(
    labels=["outcome"],
    label={
        "outcome": {
            "duration": {"column": "days", "unit": "d"},
            "status": "status",
            "censored": "censored",
            "horizons": HORIZONS,
        }
    },
)
_SHAPE, _SCALE_DAYS = 1.3, 1095


def compute_rates(variables):
    """Return rows by causes: the cumulative hazards at `_SCALE_DAYS`."""
    x = variables.T
    return np.exp([-0.9 + 0.7 * x[0] + 0.4 * x[1], -1.4 + 0.3 * x[0] - 0.6 * x[2]]).T


def compute_incidences(variables):
    """Return rows by outputs: the true incidence of each cause by each horizon."""
    rates = compute_rates(variables)[:, :, None]
    total = rates.sum(axis=1, keepdims=True)
    failure = -np.expm1(-total * (HORIZON_DAYS / _SCALE_DAYS) ** _SHAPE)
    return (rates / total * failure).reshape(len(variables), -1)


def simulate_times(variables, rng, censoring_rate=0.72):
    """Return the days and statuses. By default, half are censored before any event."""
    rates = compute_rates(variables)
    event_days = _SCALE_DAYS * rng.exponential(1 / rates) ** (1 / _SHAPE)
    rate = censoring_rate * np.exp(0.6 * variables[:, 0] - 0.3 * variables[:, 2])
    days = np.c_[_SCALE_DAYS * rng.exponential(1 / rate), event_days]
    return days.min(axis=1), days.argmin(axis=1)


def build_cohort(variables, days, statuses, **columns):
    features = {f"x{index}": values for index, values in enumerate(variables.T)}
    status = np.array(["censored", "first", "second"])[statuses]
    table = pl.DataFrame({"id": np.arange(len(days)), "days": days, "status": status})
    table = table.with_columns(pl.DataFrame(features | columns))
    return Cohort(table, id="id", features=list(features))

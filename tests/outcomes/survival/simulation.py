"""Small simulated times to an event, in days."""

import numpy as np

from chartfuse.labels.targets import Label
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.survival.encoding import encode_event_times

DAY = 86_400
LABEL = Label("y", ("relapse", "death"), kind="survival", horizons=("5d", "10d"))


def simulate_targets(seed, row_count, *, has_ties=False, censoring_effect=0.0):
    """Return a variable, the targets, and the true incidences as rows by outputs."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=row_count)
    rates = 0.04 * np.exp(np.outer(x, [censoring_effect, 0.8, -0.3]))
    times = rng.exponential(1 / rates)
    days = np.ceil(times.min(axis=1)) if has_ties else times.min(axis=1)
    total = rates[:, 1:].sum(axis=1)[:, None, None]
    incidences = rates[:, 1:, None] / total * -np.expm1(-total * [5, 10])
    return x, encode_event_times(days * DAY, times.argmin(axis=1)), incidences.reshape(-1, 4)


def fit_outcome(y):
    return get_outcome(get_outcome(LABEL).fit_label(y))


def build_predictions(y, outputs, **fields):
    return LabelPredictions((), y, outputs, y, np.arange(len(y)), len(y), **fields)

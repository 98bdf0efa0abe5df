"""The largest difference of each time-to-event metric from other libraries, on simulated cohorts.

    python -m benchmarks.survival_agreement PEER_PYTHON

PEER_PYTHON is the interpreter of the environment that `survival_peers.py` describes. The cohorts
have one cause or two, with and without ties among the times and the risks.
"""

import argparse
import itertools
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.survival import run_peer_script
from benchmarks.survival_data import compute_incidences, simulate_times
from chartfuse.labels.targets import Label
from chartfuse.outcomes.metrics import LabelPredictions, MetricKey
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.survival.encoding import encode_event_times

ROW_COUNT, HORIZON_DAYS = 1000, 730


def compare_metrics(python, directory, cause_count, has_ties):
    """Yield the name of each reference value, and its absolute difference from Chartfuse's."""
    rng = np.random.default_rng([cause_count, has_ties])
    variables = rng.normal(size=(ROW_COUNT, 3))
    days, statuses = simulate_times(variables, rng)
    seconds = 86_400 * (7 * np.ceil(days / 7) if has_ties else days)
    seconds, statuses = seconds.round(), statuses.clip(max=cause_count)
    risks = compute_incidences(variables)[:, 1::3][:, :cause_count].round(2 if has_ties else 12)
    horizon = 86_400 * HORIZON_DAYS
    data = {"seconds": seconds, "statuses": statuses, "risk": risks[:, 0], "horizon": horizon}
    np.savez(directory / "data.npz", **data)
    label = Label("y", ("a", "b")[:cause_count], kind="survival", horizons=("2y",))
    outcome, y = get_outcome(label), encode_event_times(seconds, statuses)
    patients = np.arange(ROW_COUNT)
    predictions = LabelPredictions(outcome.output_names, y, risks, y, patients, ROW_COUNT)
    values = outcome.evaluator.compute_metrics(predictions)
    for name, expected in run_peer_script(python, "score", directory).items():
        yield name, abs(values[MetricKey(name.partition(",")[0], "a", "2y")] - expected)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    python, differences = parser.parse_args().python, defaultdict(list)
    with tempfile.TemporaryDirectory() as directory:
        for design in itertools.product((1, 2), (False, True)):
            for name, difference in compare_metrics(python, Path(directory), *design):
                differences[name].append(difference)
    for name, values in sorted(differences.items()):
        print(f"{name}: {max(values):.1e} in {len(values)} cohort(s)")


if __name__ == "__main__":
    main()

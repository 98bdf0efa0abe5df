"""`auto` against scikit-survival on a time to an event, side by side in one run.

    OMP_NUM_THREADS=1 python -m benchmarks.survival PEER_PYTHON STUDY... [--development]

PEER_PYTHON is the interpreter of the environment that `survival_peers.py` describes. The peers are
a Cox model, a forest (200 trees, leaves of 15) and boosting, fitted by cause on the variables.
`auto` reads all of the study's inputs, with an empty cache. Each is timed from the cohort in memory
to its test risks, after its imports. All are scored by Chartfuse's metrics, on the study's own test
rows or, with --development, on a quarter of its training rows.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import chartfuse.methods.learners.auto  # noqa: F401  (imports are not timed)
from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.evaluation.splits import make_splits
from chartfuse.labels.event_times import parse_horizons
from chartfuse.outcomes.folds import assign_folds
from chartfuse.outcomes.survival.encoding import decode_event_times
from chartfuse.outcomes.survival.metrics import AUROC, SCALED_BRIER
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study


def run_peer_script(python, command, directory):
    script = Path(__file__).with_name("survival_peers.py")
    output = subprocess.run(
        [python, script, command, directory], check=True, stdout=subprocess.PIPE
    )
    return json.loads(output.stdout)


def fit_auto(study, training_cohort, test_cohort, directory):
    wall, cpu = time.perf_counter(), time.process_time()
    model = study.create_model("auto", study.create_run_context(directory / "cache"))
    (risks,) = model.fit(training_cohort, study.task).predict_proba(test_cohort).values()
    return {"risks": risks, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def compare_methods(path, options, directory):
    """Print the figures of each method, and return the gain of `auto` in AUROC."""
    study = Study.read(path, {})
    cohort = study.read_cohort()
    targets = build_targets(study.task, cohort)
    ((_, train, test, *_),) = make_splits(cohort, targets, study.validation, 0).folds
    if options.development:
        is_held_out = assign_folds(targets.take(train), 4, 1) == 0
        train, test = train[~is_held_out], train[is_held_out]
    (label,), (seconds, statuses) = targets.labels, decode_event_times(targets.y[train, 0])
    horizons = parse_horizons(label.horizons)
    np.savez(directory / "labels.npz", seconds=seconds, statuses=statuses, horizons=horizons)
    for name, rows in {"train": train, "test": test}.items():
        cohort.variables[rows].write_parquet(directory / f"{name}.parquet")
    peers = run_peer_script(options.python, "fit", directory)
    auto = fit_auto(study, cohort.take(train), cohort.take(test), directory)

    print(f"{path}: {len(train):,} training and {len(test):,} test rows")
    estimates = {}
    for name, result in (peers | {"auto": auto}).items():
        risks = [np.array(result["risks"])]
        held_out = HeldOutPredictions(name, test, ["test"] * len(test), risks, targets.y[test])
        metrics = assess_predictions(held_out, targets, 0).labels[label.name].metrics
        estimates[name] = [metrics[metric.key] for metric in (AUROC, SCALED_BRIER)]
        auroc, scaled_brier = (estimate.value for estimate in estimates[name])
        print(
            f"  {name:9}AUROC {auroc:.4f}, scaled Brier {scaled_brier:.4f}, "
            f"{result['cpu']:.1f} CPU s, {result['wall']:.1f} s"
        )
    gains = []
    for index, metric in enumerate((AUROC, SCALED_BRIER)):
        best = max(peers, key=lambda name: estimates[name][index].value)
        gain, low, high, *_ = estimates["auto"][index].subtract(estimates[best][index])
        print(f"  {metric.title} against {best}: {gain:+.4f} ({low:+.4f} to {high:+.4f})")
        gains.append(gain)
    for clock in ("cpu", "wall"):
        ratio = auto[clock] / sum(result[clock] for result in peers.values())
        print(f"  {clock} time against the three together: {ratio:.2f}")
    return gains[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python")
    parser.add_argument("studies", nargs="+")
    parser.add_argument("--development", action="store_true")
    options, gains = parser.parse_args(), []
    for path in options.studies:
        with tempfile.TemporaryDirectory() as directory:
            gains.append(compare_methods(path, options, Path(directory)))
    print(f"mean gain in AUROC: {np.mean(gains):+.4f}")


if __name__ == "__main__":
    main()

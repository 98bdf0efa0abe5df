"""Bias and interval coverage under censoring that depends on the variables, with two causes.

    OMP_NUM_THREADS=1 python -m benchmarks.survival_coverage [--studies 1000] [--fits 10]

Bias is the mean predicted incidence of a method less the true one, on new encounters. Coverage is
for two fixed, imperfect models on test sets, against their metrics on a large uncensored cohort.
The C-index has no censoring weights, so its truth is from a large cohort with the same censoring.
"""

import argparse
from collections import defaultdict

import numpy as np
import polars as pl

import chartfuse as cf
from benchmarks import survival_data as data
from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.labels.censoring import compute_censoring_scores
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.registry import get_outcome
from chartfuse.outcomes.survival.encoding import decode_event_times, encode_event_times

LABEL = Label("y", ("first", "second"), kind="survival", horizons=data.HORIZONS)
VARIABLE_COUNT, POPULATION_SIZE, RESAMPLE_COUNT = 5, 400_000, 200
DIFFERENCE_SHARE = 4
"""One study in this many also scores the second model, for the paired differences."""


def measure_bias(method, fit_count, row_count):
    errors = []
    for seed in range(fit_count):
        rng = np.random.default_rng([seed, 2])
        training, test = rng.normal(size=(2, row_count, VARIABLE_COUNT))
        cohorts = [data.build_cohort(x, *data.simulate_times(x, rng)) for x in (training, test)]
        (risks,) = cf.method(method).fit(cohorts[0], data.TASK).predict_proba(cohorts[1]).values()
        errors.append((risks - data.compute_incidences(test)).mean(axis=0))
    print(
        f"{method}: bias of each output, over {fit_count} fits:", np.mean(errors, axis=0).round(4)
    )
    print(f"  mean absolute error of one fit: {np.abs(errors).mean():.4f}", flush=True)


def simulate_study(rng, row_count, **options):
    """Return the variables, targets and the risks of two models that measure them with error."""
    variables = rng.normal(size=(row_count, VARIABLE_COUNT))
    days, statuses = data.simulate_times(variables, rng, **options)
    risks = [
        data.compute_incidences(0.9 * variables + noise * rng.normal(size=variables.shape))
        for noise in (0.3, 0.6)
    ]
    return variables, encode_event_times(86_400 * days.clip(max=36_500), statuses), risks


def compute_truths():
    """Return the metrics of each of the two models."""
    truths, evaluator = [{}, {}], get_outcome(LABEL).evaluator
    for options in ({"censoring_rate": 1e-12}, {}):
        _, y, risks = simulate_study(np.random.default_rng(0), POPULATION_SIZE, **options)
        for truth, outputs in zip(truths, risks, strict=True):
            values = evaluator.compute_metrics(LabelPredictions((), y, outputs, y, 0 * y, 1))
            truth |= {key: values[key] for key in values if options or key.name == "c_index"}
    return truths


def measure_coverage(study_count, row_count):
    truths, is_covered, rows = compute_truths(), defaultdict(list), np.arange(row_count)
    horizon, censored_shares = 86_400 * data.HORIZON_DAYS[-1], []
    for seed in range(study_count):
        variables, y, risks = simulate_study(np.random.default_rng([seed, 1]), row_count)
        seconds, statuses = decode_event_times(y)
        is_censored = (statuses == 0) & (seconds < horizon)
        censored_shares.append([np.mean(statuses == 0), is_censored.mean()])
        scores = compute_censoring_scores(
            pl.DataFrame(variables), seconds.clip(max=horizon), is_censored
        )
        targets = Targets((LABEL,), y[:, None], rows, censoring_scores=scores[:, None])
        first, *others = (
            assess_predictions(
                HeldOutPredictions("model", rows, 0 * rows, [outputs], targets.y),
                targets,
                seed,
                RESAMPLE_COUNT,
            )
            .labels["y"]
            .metrics
            for outputs in risks[: 1 if seed % DIFFERENCE_SHARE else 2]
        )
        for key, estimate in first.items():
            is_covered[key.name, key[1:]].append(estimate.low <= truths[0][key] <= estimate.high)
            for second in others if key.name != "observed_expected" else ():
                _, low, high, *_ = estimate.subtract(second[key])
                is_covered["difference", ()].append(low <= truths[0][key] - truths[1][key] <= high)
    print(
        "censored: {:.0%}, and {:.0%} before the last horizon".format(*np.mean(censored_shares, 0))
    )
    for name in dict.fromkeys(name for name, _ in is_covered):
        rates = [np.mean(values) for key, values in is_covered.items() if key[0] == name]
        print(f"{name}: {np.mean(rates):.1%}; the mean, then each output:", np.round(rates, 3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    parser.add_argument("--fits", type=int, default=10)
    parser.add_argument("--rows", type=int, default=2000)
    options = parser.parse_args()
    if options.studies:
        measure_coverage(options.studies, options.rows)
    for method in ("structured", "auto") if options.fits else ():
        measure_bias(method, options.fits, options.rows)


if __name__ == "__main__":
    main()

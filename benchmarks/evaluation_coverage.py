"""Whether intervals cover the truth, and tests keep their false-positive rate, in simulation.

OMP_NUM_THREADS=1 python -m benchmarks.evaluation_coverage [--studies 1000] [--parts test-set]
"""

import argparse
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import expit, logit, ndtr

from benchmarks.evaluation_data import censor_models, simulate_models
from chartfuse.evaluation.assessment import LabelAssessment
from chartfuse.evaluation.bootstrap import Bootstrap
from chartfuse.evaluation.groups import Grouping
from chartfuse.evaluation.subgroups import MIN_TESTED_PATIENTS, compute_breakdowns
from chartfuse.labels.targets import Label, Targets
from chartfuse.outcomes.classification.intervals import estimate_metrics
from chartfuse.outcomes.classification.metrics import ClassificationScorer, compute_metrics
from chartfuse.outcomes.classification.one_vs_rest import select_ranking_folds
from chartfuse.outcomes.estimates import SIGNIFICANCE_LEVEL, Estimate, compute_heterogeneity_p
from chartfuse.outcomes.folds import assign_folds
from chartfuse.outcomes.metrics import LabelPredictions
from chartfuse.outcomes.registry import get_outcome

StudyResults = Iterator[tuple[str, float]]
"""By row of the table, 1 where the event occurred, 0 where not, NaN where there was no result."""

RESAMPLE_COUNT = 200
LABEL = Label("y", ("no", "yes"))
POPULATION_SIZE = 400_000
DESIGNS = ("independent", "clustered", "censored")
# Studies cycle through these prevalences and model errors; true AUROCs are about 0.65 to 0.92.
SCENARIOS = list(itertools.product((0.05, 0.1, 0.25), (0.3, 0.7, 1.2, 2.5)))
RATES_AND_SIZES = {"independent": (1.0, 1.0), "clustered": (2.5, 1.5), "censored": (1.0, 0.72)}
"""By design, visits per patient, and the patients with a known event per patient and prevalence."""


@functools.cache
def compute_truth(prevalence: float, noise: float) -> dict[str, float]:
    population, _, _ = simulate_models(
        POPULATION_SIZE, np.random.default_rng(0), 1, prevalence, noise
    )
    return {key.name: value for key, value in compute_metrics(population).items()}


def draw_study(seed: int, design: str, cases: float) -> list[LabelPredictions]:
    """Return two equally good models on a cohort in which about `cases` patients have the event."""
    rng, (prevalence, noise) = np.random.default_rng([seed, 1]), SCENARIOS[seed % len(SCENARIOS)]
    visits, case_rate = RATES_AND_SIZES[design]
    *models, _ = simulate_models(
        round(cases / prevalence / case_rate), rng, visits, prevalence, noise
    )
    return censor_models(models, rng)[0] if design == "censored" else models


def score_models(
    models: list[LabelPredictions], seed: int, overlap: float = 0.0, include_slow: bool = True
) -> list[dict[str, Estimate]]:
    """Return the estimates of `models` by metric name. Only the first gets the slow metrics."""
    scorers = [
        ClassificationScorer(model, include_slow=include_slow and model is models[0], max_knots=24)
        for model in models
    ]
    resampled = Bootstrap(models[0].patient_count, seed, RESAMPLE_COUNT).compute_replicates(scorers)
    return [
        {str(key): estimate for key, estimate in estimate_metrics(*pair, overlap).items()}
        for pair in zip(models, resampled, strict=True)
    ]


def check_coverage(estimate: Estimate, truth: float) -> float:
    return np.nan if np.isnan(estimate.low) else estimate.low <= truth <= estimate.high


def check_rejection(p: float) -> float:
    return np.nan if np.isnan(p) else p < SIGNIFICANCE_LEVEL


def run_test_set(seed: int, design: str, cases: int) -> StudyResults:
    first, second = score_models(draw_study(seed, design, cases), seed)
    truth = compute_truth(*SCENARIOS[seed % len(SCENARIOS)])
    for name, estimate in first.items():
        yield f"`{name}`", check_coverage(estimate, truth[name])
    for name in ("auroc", "auprc", "f1", "brier"):
        yield (
            f"Equal models differ in `{name}`",
            check_rejection(first[name].subtract(second[name]).p),
        )


def run_subgroups(seed: int, design: str, cases: int) -> StudyResults:
    """Two to five equal groups; all but the first have about `cases` patients with the event."""
    shares = np.array([2.0, *[1.0] * (1 + seed // len(SCENARIOS) % 4)])
    predictions, _ = draw_study(seed, design, max(cases, MIN_TESTED_PATIENTS + 1) * shares.sum())
    rng = np.random.default_rng([seed, 2])
    group = rng.choice(len(shares), predictions.patient_count, p=shares / shares.sum())[
        predictions.patients
    ]
    column = Grouping("group", [str(index) for index in range(len(shares))], group.astype(str))
    outcome = get_outcome(LABEL)
    tested = dict.fromkeys(metric.key for metric in outcome.evaluator.select_metrics("subgroups"))
    assessment = LabelAssessment(outcome, np.arange(len(group)), predictions, tested, [])
    (breakdown,) = compute_breakdowns(
        assessment, [column], Bootstrap(predictions.patient_count, seed, RESAMPLE_COUNT)
    )
    yield (
        "Equal groups differ in any metric",
        check_rejection(np.fmin.reduce([*breakdown.p_values.values()])),
    )
    for key in tested:
        p = compute_heterogeneity_p(
            [part.metrics[key] for part in breakdown.groups if part.metrics]
        )
        yield f"In `{key}`, before Holm's correction", check_rejection(p)


def run_cross_validation(seed: int, design: str, cases: int) -> StudyResults:
    """Five folds of a nearest-centroid learner on 2, 10 or 50 normal features.

    `design` is `noise`, `clustered noise` or `signal`. The true AUROC of each fold's model has a
    closed form, and the truth is their mean.
    """
    rng, feature_count = np.random.default_rng([seed, 3]), (2, 10, 50)[seed % 3]
    patient_count = 5 * cases
    visits = rng.geometric(0.4 if "clustered" in design else 1, patient_count)
    patient = np.repeat(np.arange(patient_count), visits)
    truth = (patient < cases).astype(np.int64)
    shift = np.zeros(feature_count)
    shift[0] = rng.uniform(0.5, 2) if design == "signal" else 0
    targets = Targets((LABEL,), truth[:, None], patient)
    folds, models, true_aurocs = assign_folds(targets, 5, seed), [], []
    ranking_folds = select_ranking_folds(truth, np.ones(len(truth)), folds)
    for _ in range(2):
        features = 0.7**0.5 * rng.normal(size=(patient_count, feature_count))[patient]
        features += 0.3**0.5 * rng.normal(size=features.shape) + np.outer(truth, shift)
        risk, aurocs = np.empty(len(truth)), []
        for fold in range(5):
            train = folds != fold
            case_mean, control_mean = (features[train & (truth == y)].mean(axis=0) for y in (1, 0))
            direction = (case_mean - control_mean) / np.linalg.norm(case_mean - control_mean)
            score = (features[~train] - features[train].mean(axis=0)) @ direction
            risk[~train] = expit(logit(truth[train].mean()) + 0.5 * score)
            aurocs.append(ndtr(shift @ direction / 2**0.5))
        columns = truth, np.c_[1 - risk, risk], (risk > 0.2).astype(np.int64), patient
        models.append(
            LabelPredictions(("no", "yes"), *columns, patient_count, ranking_folds=ranking_folds)
        )
        true_aurocs.append(np.mean(aurocs))
    first, second = (
        metrics["auroc"] for metrics in score_models(models, seed, 1.0, include_slow=False)
    )
    yield "`auroc`", check_coverage(first, true_aurocs[0])
    difference = first.subtract(second)
    paired = Estimate(difference.value, np.zeros(0), difference.low, difference.high)
    yield "Paired difference in `auroc`", check_coverage(paired, np.subtract(*true_aurocs))
    if design != "signal":
        yield "Called better than chance", first.low > 0.5


def run_noise_test_set(seed: int, design: str, cases: int) -> StudyResults:
    """Random risks on exactly `cases` cases, in one of two classes or in each of three."""
    rng, class_count = np.random.default_rng([seed, 4]), 2 if design == "two classes" else 3
    truth = np.repeat(np.arange(class_count), [10 * cases, *[cases] * (class_count - 1)])
    risks = rng.dirichlet(np.ones(class_count), len(truth))
    columns = truth, risks, risks.argmax(axis=1), np.arange(len(truth))
    predictions = LabelPredictions(tuple("abc"[:class_count]), *columns, len(truth))
    (metrics,) = score_models([predictions], seed, include_slow=False)
    yield "`auroc`", check_coverage(metrics["auroc"], 0.5)


PARTS: dict[str, tuple[Callable[..., StudyResults], tuple[str, ...], tuple[int, ...]]] = {
    "test-set": (run_test_set, DESIGNS, (5, 15, 50)),
    "subgroups": (run_subgroups, DESIGNS, (5, 20)),
    "cross-validation": (run_cross_validation, ("noise", "clustered noise", "signal"), (5, 15, 50)),
    "noise": (run_noise_test_set, ("two classes", "three classes"), (4, 15)),
}


def print_table(part: str, study_count: int, first_seed: int) -> None:
    run_study, designs, case_counts = PARTS[part]
    columns, start_time = list(itertools.product(designs, case_counts)), time.process_time()
    results = defaultdict(lambda: defaultdict(list))
    for column, seed in itertools.product(columns, range(first_seed, first_seed + study_count)):
        for row, result in run_study(seed, *column):
            results[row][column].append(result)
    print(f"| {part} |", " | ".join(f"{design}, {cases}" for design, cases in columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row, cells in results.items():
        shares = (f"{100 * np.nanmean(cells[key]):.1f}" if cells[key] else "" for key in columns)
        print(f"| {row} |", " | ".join(shares), "|")
    print(f"\n{time.process_time() - start_time:.0f} CPU seconds\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="studies per cell")
    parser.add_argument("--first-seed", type=int, default=100_000)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    for part in options.parts:
        print_table(part, options.studies, options.first_seed)
    print(f"Simulation error: ±{196 * (0.05 * 0.95 / options.studies) ** 0.5:.1f} points")


if __name__ == "__main__":
    main()

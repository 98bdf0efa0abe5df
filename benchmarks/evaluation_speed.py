"""The bootstrap against a loop over scikit-learn, side by side, in CPU seconds.

OMP_NUM_THREADS=1 python -m benchmarks.evaluation_speed [--rows 100000] [--loop 2000]
"""

import argparse
import resource
import time
from collections.abc import Callable

import numpy as np
from sklearn import metrics

from benchmarks.evaluation_data import simulate_models
from chartfuse.evaluation.bootstrap import RESAMPLE_COUNT, Bootstrap
from chartfuse.outcomes.classification.metrics import ClassificationScorer
from chartfuse.outcomes.metrics import LabelPredictions


def compute_auroc(y: np.ndarray, risk: np.ndarray, decisions: np.ndarray) -> list[float]:
    return [metrics.roc_auc_score(y, risk)]


def compute_common_metrics(y: np.ndarray, risk: np.ndarray, decisions: np.ndarray) -> list[float]:
    """Return the metrics except specificity, macro F1, calibration slope and intercept."""
    return [
        metrics.roc_auc_score(y, risk),
        metrics.average_precision_score(y, risk),
        metrics.brier_score_loss(y, risk),
        *metrics.precision_recall_fscore_support(y, decisions, average="binary")[:3],
    ]


def time_loop(
    predictions: LabelPredictions, score: Callable[..., list[float]], resamples: int
) -> float:
    """Return the CPU seconds of a full bootstrap. It draws rows, which is cheaper than patients."""
    rng, risk = np.random.default_rng(0), predictions.outputs[:, 1].copy()
    start_time = time.process_time()
    for _ in range(resamples):
        rows = rng.integers(len(risk), size=len(risk))
        score(predictions.y[rows], risk[rows], predictions.decisions[rows])
    return (time.process_time() - start_time) * RESAMPLE_COUNT / resamples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument(
        "--loop", type=int, default=RESAMPLE_COUNT, help="resamples that the loop runs"
    )
    options = parser.parse_args()
    for visits in (1, 2.5):
        predictions, _, _ = simulate_models(
            round(options.rows / visits), np.random.default_rng(0), visits
        )
        start_time = time.process_time()
        (values,) = Bootstrap(predictions.patient_count, 0).compute_replicates(
            [ClassificationScorer(predictions)]
        )
        seconds = time.process_time() - start_time
        print(
            f"{len(predictions.y):,} rows of {predictions.patient_count:,} patients, "
            f"{RESAMPLE_COUNT} resamples"
        )
        print(f"  Chartfuse, {len(values)} metrics: {seconds:.1f} s")
        for score in (compute_common_metrics, compute_auroc) if options.loop else ():
            loop_seconds = time_loop(predictions, score, options.loop)
            print(
                f"  scikit-learn, {score.__name__}: {loop_seconds:.0f} s, "
                f"{loop_seconds / seconds:.1f}x"
            )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main()

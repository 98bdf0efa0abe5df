"""The greatest difference from scikit-learn, statsmodels and dcurves, over random cohorts.

pip install dcurves; python -m benchmarks.evaluation_agreement
"""

from collections import defaultdict
from dataclasses import replace

import dcurves
import numpy as np
import pandas as pd

from benchmarks.evaluation_data import simulate_models
from chartfuse.outcomes.classification.curves import compute_net_benefit
from chartfuse.outcomes.classification.metrics import compute_metrics
from tests.outcomes.reference_metrics import compute_reference_metrics

THRESHOLDS = np.arange(1, 100) / 100


def main() -> None:
    errors = defaultdict(list)
    for seed in range(20):
        predictions, _, _ = simulate_models(100 * (seed + 1), np.random.default_rng(seed))
        # Every other cohort has risks rounded to tie with each other and with the thresholds.
        risk = predictions.outputs[:, 1]
        risk = risk.round(2).clip(0.01, 0.99) if seed % 2 else risk
        predictions = replace(predictions, outputs=np.c_[1 - risk, risk])
        actual = compute_metrics(predictions)
        for key, value in compute_reference_metrics(predictions).items():
            errors[str(key)].append(abs(actual[key] - value))
        frame = pd.DataFrame({"event": predictions.y, "risk": risk})
        curves = dcurves.dca(frame, "event", ["risk"], thresholds=list(THRESHOLDS))
        for model, risks in (("risk", risk), ("all", np.ones(len(risk)))):
            expected = curves[curves["model"] == model]["net_benefit"].to_numpy()
            benefit = compute_net_benefit(
                predictions.y == 1, risks, THRESHOLDS, np.ones(len(risks))
            )
            errors["net_benefit"].append(np.abs(benefit - expected).max())
    for name, values in errors.items():
        print(f"{name:22} {np.max(values):.1e}")


if __name__ == "__main__":
    main()

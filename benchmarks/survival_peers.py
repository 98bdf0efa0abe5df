"""The side of `survival.py` and `survival_agreement.py` that runs in the peers' environment.

    PEER_PYTHON benchmarks/survival_peers.py {fit,score} DIRECTORY

The environment needs scikit-survival, lifelines, statsmodels and pyarrow, and not Chartfuse.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

GRID_SIZE = 2000


def encode_variables(train, test):
    """Return standardized numbers with medians for blanks, and indicators of the categories."""
    numeric = train.select_dtypes("number").columns
    table = pd.concat([train, test], ignore_index=True)
    table[numeric] = table[numeric].fillna(train[numeric].median())
    table[numeric] = (table[numeric] - train[numeric].mean()) / train[numeric].std()
    matrix = pd.get_dummies(table, dummy_na=True).to_numpy(float)
    matrix = matrix[:, matrix[: len(train)].std(axis=0) > 0]
    return matrix[: len(train)], matrix[len(train) :]


def combine_hazards(models, matrix, horizons):
    """Return rows by outputs: the incidences that the cause-specific `models` imply."""
    times = np.union1d(np.linspace(0, horizons[-1], GRID_SIZE), horizons)
    hazards = []
    for model in models:
        cumulative = model.predict_cumulative_hazard_function(matrix, return_array=True)
        steps = np.searchsorted(model.unique_times_, times, "right")
        hazards.append(np.diff(np.pad(cumulative, ((0, 0), (1, 0)))[:, steps], prepend=0))
    total = sum(hazards)
    failures = -np.diff(np.exp(-total.cumsum(axis=1)), prepend=1)
    incidences = [(failures * hazard / total.clip(1e-300)).cumsum(axis=1) for hazard in hazards]
    return np.hstack([values[:, np.searchsorted(times, horizons)] for values in incidences])


def fit_peers(directory):
    from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest
    from sksurv.linear_model import CoxPHSurvivalAnalysis
    from sksurv.util import Surv

    peers = {
        "Cox": lambda: CoxPHSurvivalAnalysis(alpha=1.0),
        "forest": lambda: RandomSurvivalForest(200, min_samples_leaf=15, random_state=0),
        "boosting": lambda: GradientBoostingSurvivalAnalysis(random_state=0),
    }
    tables = (pd.read_parquet(directory / f"{name}.parquet") for name in ("train", "test"))
    (train, test), labels = encode_variables(*tables), np.load(directory / "labels.npz")
    seconds, statuses, results = labels["seconds"], labels["statuses"], {}
    for name, create_model in peers.items():
        wall, cpu = time.perf_counter(), time.process_time()
        models = [
            create_model().fit(train, Surv.from_arrays(statuses == cause, seconds))
            for cause in range(1, statuses.max() + 1)
        ]
        risks = combine_hazards(models, test, labels["horizons"])
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        results[name] = {"risks": risks.tolist(), "wall": wall, "cpu": cpu}
    return results


def compute_reference_metrics(directory):
    from lifelines.utils import concordance_index
    from sksurv import metrics
    from sksurv.nonparametric import cumulative_incidence_competing_risks, kaplan_meier_estimator
    from sksurv.util import Surv
    from statsmodels.duration.survfunc import CumIncidenceRight

    data = np.load(directory / "data.npz")
    seconds, statuses, risk, horizon = (
        data[name] for name in ("seconds", "statuses", "risk", "horizon")
    )
    y = Surv.from_arrays(statuses > 0, seconds)
    is_case = (statuses == 1) & (seconds <= horizon)
    curve = CumIncidenceRight(seconds, statuses)
    observed = curve.cinc[0][np.searchsorted(curve.times, horizon, "right") - 1]
    results = {"observed_expected, statsmodels": observed / risk.mean()}
    if statuses.max() > 1:
        times, incidences = cumulative_incidence_competing_risks(statuses, seconds)
        observed = incidences[1, np.searchsorted(times, horizon, "right") - 1]
        return results | {"observed_expected, scikit-survival": observed / risk.mean()}
    results |= {
        "c_index, lifelines": concordance_index(seconds, -risk, is_case),
        "c_index, scikit-survival": metrics.concordance_index_censored(is_case, seconds, risk)[0],
    }
    if np.isin(seconds[statuses == 0], seconds[statuses > 0]).any():
        # Its weights count a censoring that is tied with an event as earlier than the event.
        return results
    times, survival = kaplan_meier_estimator(statuses > 0, seconds)
    null_risk = np.full(len(y), 1 - survival[np.searchsorted(times, horizon, "right") - 1])
    brier, null_brier = (
        metrics.brier_score(y, y, 1 - values, [horizon])[1][0] for values in (risk, null_risk)
    )
    return results | {
        "auroc, scikit-survival": metrics.cumulative_dynamic_auc(y, y, risk, [horizon])[0][0],
        "brier, scikit-survival": brier,
        "scaled_brier, scikit-survival": 1 - brier / null_brier,
    }


if __name__ == "__main__":
    command = {"fit": fit_peers, "score": compute_reference_metrics}[sys.argv[1]]
    print(json.dumps(command(Path(sys.argv[2]))))

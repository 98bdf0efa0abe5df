"""Each metric as scikit-learn or statsmodels computes it."""

import numpy as np
import statsmodels.api as sm
from scipy.special import logit
from sklearn import metrics

from chartfuse.outcomes.metrics import MetricKey


def compute_binary_metrics(event, risk, decisions):
    log_odds, binomial = logit(risk), sm.families.Binomial()
    with_slope = sm.GLM(event, sm.add_constant(log_odds), binomial).fit(tol=1e-12)
    in_the_large = sm.GLM(event, np.ones(len(event)), binomial, offset=log_odds).fit(tol=1e-12)
    return {
        "auroc": metrics.roc_auc_score(event, risk),
        "auprc": metrics.average_precision_score(event, risk),
        "precision": metrics.precision_score(event, decisions),
        "recall": metrics.recall_score(event, decisions),
        "specificity": metrics.recall_score(event, decisions, pos_label=0),
        "f1": metrics.f1_score(event, decisions),
        "brier": metrics.brier_score_loss(event, risk),
        "observed_expected": event.mean() / risk.mean(),
        "calibration_slope": with_slope.params[1],
        "calibration_intercept": in_the_large.params[0],
    }


def key_by_class(values, class_name=None):
    return {MetricKey(name, class_name): value for name, value in values.items()}


def compute_reference_metrics(predictions):
    y, risks, decisions = predictions.y, predictions.outputs, predictions.decisions
    values = {
        f"{kind}_f1": metrics.f1_score(y, decisions, average=kind) for kind in ("macro", "micro")
    }
    if len(predictions.output_names) == 2:
        return key_by_class(values | compute_binary_metrics(y, risks[:, 1], decisions))
    by_class = {}
    for index, name in enumerate(predictions.output_names):
        class_values = compute_binary_metrics(
            1 * (y == index), risks[:, index], 1 * (decisions == index)
        )
        by_class |= key_by_class(class_values, name)
    auroc = metrics.roc_auc_score(y, risks, multi_class="ovr")
    values |= {
        "auroc": auroc,
        "macro_auroc": auroc,
        "auprc": metrics.average_precision_score(np.eye(risks.shape[1])[y], risks),
        "precision": metrics.precision_score(y, decisions, average="macro"),
        "recall": metrics.recall_score(y, decisions, average="macro"),
        "brier": metrics.brier_score_loss(y, risks),
    }
    return by_class | key_by_class(values)

"""AutoGluon's side of benchmarks/auto.py. It runs in AutoGluon's own environment.

PYTHON benchmarks/auto_autogluon.py DIRECTORY SECONDS
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from autogluon.tabular import TabularPredictor

directory, time_limit = Path(sys.argv[1]), int(sys.argv[2])
started = time.perf_counter()
train, test = (pd.read_parquet(directory / f"{name}.parquet") for name in ("train", "test"))
predictor = TabularPredictor(
    "y", eval_metric="roc_auc", path=str(directory / "autogluon"), verbosity=1
)
predictor.fit(train, presets="best_quality", time_limit=time_limit, excluded_model_types=["FASTAI"])
risks = predictor.predict_proba(test)[1].tolist()
fit_ended = time.perf_counter()
scoring_table = pd.read_parquet(directory / "scoring.parquet")
TabularPredictor.load(predictor.path).predict_proba(scoring_table)
result = {"risks": risks, "fit": fit_ended - started, "score": time.perf_counter() - fit_ended}
result["models"] = predictor.model_names()
(directory / "autogluon.json").write_text(json.dumps(result))

"""Thresholds, the bedside score, importance, and what they add to the time of a run.

    OMP_NUM_THREADS=1 python -m benchmarks.decisions thresholds DATA/studies/injuries
    OMP_NUM_THREADS=1 python -m benchmarks.decisions planted [--studies 20] [--methods auto]
    OMP_NUM_THREADS=1 python -m benchmarks.decisions cost STUDY... [--methods NAME,NAME] [--limit N]

`thresholds` sets `flag_share = 0.1` and compares `points` with the other methods. `planted`
simulates studies with known effects. `cost` gives the CPU time of the functions that compute and
show thresholds, importance and coefficients, against that of the rest of the same run.
"""

import argparse
import pkgutil
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import polars as pl
from scipy.special import expit

import chartfuse as cf
from chartfuse.study.study_file import Study

ROW_COUNT, NOISE_COUNT = 2000, 8
EFFECTS = {
    "harmful": 0.9,
    "protective": -0.7,
    "lactate": 0.6,
    "K70": 1.3,
    "confused": 1.3,
    "walking": -1.3,
}
NOISE_WORDS = ("monday", "window", "daughter", "coffee", "glasses", "blanket", "radio", "garden")
TIMED_FUNCTIONS = (
    "methods.calibration:fit_operating_points",
    "study.cross_validator:ImportancePlan",
    "study.cross_validator:list_swaps",
    "study.cross_validator:predict_swaps",
    "study.cross_validator:CrossValidator._describe_model",
    "study.results:assess_operating_points",
    "study.results:tabulate_operating_points",
    "study.results:tabulate_models",
    "study.results:write_optional_csv",
    "study.results:render_points_page",
    "study.results:Results.add_comparators",
    "report.content:DecisionSummary",
    "report.sections.comparators:build_comparator_section",
    "report.sections.thresholds:build_threshold_section",
    "report.sections.importance:build_importance_section",
)


def run_study(study, methods, overrides=None, limit=None):
    with tempfile.TemporaryDirectory() as directory:
        results = cf.run(study, directory, methods=methods, overrides=overrides, limit=limit)
    if results.failures:
        raise RuntimeError(results.failures)
    return results


def measure_thresholds(study):
    overrides = {f"task.label.{Study.read(study).task.labels[0]}.flag_share": 0.1}
    results = run_study(study, "structured,text-ngrams,points,auto", overrides)
    aurocs = results.metrics.filter(metric="auroc").select("method", auroc="value")
    chosen = results.thresholds.filter("chosen").select("method", "share_flagged", "sensitivity")
    print(chosen.join(aurocs, "method"), results.points.select("item", "points"), sep="\n")


def simulate_study(kind, validation, seed):
    """Return a study whose label of `kind` depends on `EFFECTS` and on nothing else."""
    rng, ids = np.random.default_rng(seed), np.arange(ROW_COUNT)
    variables = ["harmful", "protective", *(f"noise_{index}" for index in range(NOISE_COUNT))]
    tests, codes = ["lactate", "sodium"], ["K70", "I10", "E11"]
    words = ["confused", "walking", *NOISE_WORDS]
    values = {name: rng.normal(size=ROW_COUNT).round(2) for name in (*variables, *tests)}
    values |= {name: rng.random(ROW_COUNT) < 0.3 for name in (*codes, *words)}
    score = sum(effect * values[name] for name, effect in EFFECTS.items())
    days, follow_up = rng.exponential(800 * np.exp(-score)), rng.uniform(100, 1500, ROW_COUNT)
    labels = {
        "classes": (rng.random(ROW_COUNT) < expit(score - 1.8)).astype(int),
        "number": score + rng.normal(0, 1.8, ROW_COUNT),
        "time": (days <= follow_up).astype(int),
    }
    encounters = pl.DataFrame({name: values[name] for name in variables}).with_columns(
        id=ids,
        y=labels[kind],
        days=np.minimum(days, follow_up).round() + 1,
        split=np.where(ids % 3, "train", "test"),
        note=pl.Series([" ".join(["seen", *(x for x in words if values[x][row])]) for row in ids]),
    )
    data = {
        "encounters": encounters,
        "id": "id",
        "features": variables,
        "text": ["note"],
        "measurements": pl.concat(
            pl.DataFrame({"id": ids, "name": name, "value": values[name] + 10}) for name in tests
        ),
        "codes": pl.concat(pl.DataFrame({"id": ids[values[x]], "code": x}) for x in codes),
    }
    duration = {"duration": {"column": "days", "unit": "d"}, "status": "y", "horizons": ["1y"]}
    return {
        "data": data,
        "task": {"labels": ["y"], "label": {"y": duration} if kind == "time" else {}},
        "validation": validation,
        "methods": {
            "auto": {"effort": "low"},
            "linear": {"method": "fusion-early", "features": ["ngrams", "structured"]},
        },
    }


@patch.object(cf.Results, "write", lambda _: None)
def measure_planted(study_count, method):
    designs = {"test set": {"split_column": "split"}, "5 folds": {"folds": 5}}
    for kind in ("classes", "number", "time"):
        for design, validation in designs.items():
            counts = Counter()
            for seed in range(study_count):
                table = run_study(simulate_study(kind, validation, seed), method).importance
                table = table.filter(pl.col("kind") != "modality").with_columns(
                    effect=pl.col("name").replace_strict(EFFECTS, default=0.0)
                )
                planted, noise = table.filter(pl.col("effect") != 0), table.filter(effect=0)
                holds_zero = (noise["low"] <= 0) & (noise["high"] >= 0)
                counts += {
                    "ranked first": int(set(table["name"].head(len(EFFECTS))) == set(EFFECTS)),
                    "planted": len(EFFECTS),
                    "right sign": (planted["direction"] == planted["effect"].sign()).sum(),
                    "above zero": (planted["low"] > 0).sum(),
                    "noise": len(noise),
                    "noise holds zero": holds_zero.sum(),
                    "all noise holds zero": int(holds_zero.all()),
                }
            print(f"{kind}, {design}, {study_count} studies: {dict(counts)}", flush=True)


def measure_cost(study, methods, limit):
    seconds = Counter()

    def add_timer(name, function):
        def call(*args, **kwargs):
            start, nested = time.process_time(), seconds.total()
            result = function(*args, **kwargs)
            seconds[name] += time.process_time() - start - (seconds.total() - nested)
            return result

        return call

    with ExitStack() as stack:
        for name in TIMED_FUNCTIONS:
            function = pkgutil.resolve_name(f"chartfuse.{name}")
            target = f"chartfuse.{name.replace(':', '.')}"
            stack.enter_context(patch(target, add_timer(name, function)))
        start = time.process_time()
        run_study(study, methods, limit=limit)
        rest = time.process_time() - start - seconds.total()
    added = seconds.total()
    print({name.partition(":")[2]: round(value, 2) for name, value in seconds.most_common(5)})
    print(f"{study}, {methods or 'default'}: {rest:.1f} s + {added:.1f} s = +{added / rest:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["thresholds", "planted", "cost"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--methods")
    parser.add_argument("--limit", type=int)
    arguments = parser.parse_args()
    pl.Config(float_precision=3, fmt_str_lengths=200, tbl_width_chars=200)
    if arguments.part == "planted":
        measure_planted(arguments.studies, arguments.methods or "linear")
    for path in arguments.paths:
        if arguments.part == "thresholds":
            measure_thresholds(path)
        else:
            measure_cost(path, arguments.methods, arguments.limit)


if __name__ == "__main__":
    main()

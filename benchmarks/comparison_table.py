"""The comparison tables of docs/benchmarks.md, from the directories that comparison.py wrote."""

from collections import defaultdict

import numpy as np
import polars as pl

from chartfuse.evaluation.assessment import HeldOutPredictions, assess_predictions
from chartfuse.methods import registry
from chartfuse.outcomes.estimates import Estimate
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study

MIN_TEST_ROWS = 200
METHODS = registry.list_methods()
ENTITIES = [name for name in METHODS if name.startswith("text-entities")]
FUSIONS = [name for name in METHODS if name.startswith("fusion")]
FAMILIES = ["structured", "text", "image", "fusion", "prompt"]
CONTRASTS = {
    "`text-entities-*` minus `text-cls`": (ENTITIES, ["text-cls"]),
    "`fusion-*` minus `text-cls`": (FUSIONS, ["text-cls"]),
    "`fusion-*` minus `structured`": (FUSIONS, ["structured"]),
    "`fusion-*` minus `image`": (FUSIONS, ["image"]),
    "`fusion-*attention*` minus `fusion-early`": (
        [name for name in FUSIONS if "attention" in name],
        ["fusion-early"],
    ),
    "`structured` minus `prompt-structured`": (["structured"], ["prompt-structured"]),
    "`text-cls` minus `prompt-text`": (["text-cls"], ["prompt-text"]),
    "`fusion-early` minus `prompt-both`": (["fusion-early"], ["prompt-both"]),
    "`auto` minus `structured`": (["auto"], ["structured"]),
    "`auto` minus `text-ngrams`": (["auto"], ["text-ngrams"]),
    "`auto` minus `image`": (["auto"], ["image"]),
}
"""Families are compared by their mean, so that no method is picked for its test score."""


class StudyPredictions:
    """One study's predictions. Of two runs of a method, the one with more encounters counts."""

    def __init__(self, study, directories):
        cohort = study.read_cohort()
        self.targets = build_targets(study.task, cohort)
        self.ids = cohort.encounters.select("id").with_row_index("row")
        self.frames = {}
        for directory in directories:
            table = pl.read_csv(directory / "predictions.csv", infer_schema=False)
            for (name,), frame in table.join(self.ids, on="id", maintain_order="left").group_by(
                "method"
            ):
                is_large = frame["row"].n_unique() >= MIN_TEST_ROWS
                if is_large and len(frame) > len(self.frames.get(name, ())):
                    self.frames[name] = frame

    def get_rows(self, name):
        return set(self.frames[name]["row"])

    def compute_aurocs(self, name, rows):
        """By label, on `rows`. The same rows give the same resamples of patients."""
        rows = np.array(sorted(rows))
        frame = (
            self.frames[name]
            .filter(pl.col("row").is_in(rows.tolist()))
            .sort("row", maintain_order=True)
        )
        risks = [
            frame.filter(label=label.name)["probability"]
            .cast(float)
            .to_numpy()
            .reshape(len(rows), -1)
            for label in self.targets.labels
        ]
        decisions = np.column_stack([table.argmax(1) for table in risks])
        assessment = assess_predictions(
            HeldOutPredictions(name, rows, [""] * len(rows), risks, decisions), self.targets, 0
        )
        return {label: result.primary_estimate for label, result in assessment.labels.items()}

    def compute_contrast(self, families):
        families = [[name for name in family if name in self.frames] for family in families]
        if not all(families):
            return {}
        rows = set.intersection(*(self.get_rows(name) for family in families for name in family))
        first, second = (
            [self.compute_aurocs(name, rows) for name in family] for family in families
        )
        return {
            label: average_estimates(first, label).subtract(average_estimates(second, label))
            for label in first[0]
        }


def average_estimates(family, label):
    members = [estimates[label] for estimates in family]
    return Estimate(
        *(
            np.mean([getattr(member, part) for member in members], axis=0)
            for part in ("value", "replicates")
        )
    )


def print_tables(studies_directory, output_directory):
    directories = defaultdict(list)
    for path in sorted(output_directory.glob("*_*_*_*/predictions.csv")):
        directories[path.parent.name.split("_")[0]].append(path.parent)
    scores, contrasts = defaultdict(dict), defaultdict(dict)
    for study, run_directories in directories.items():
        predictions = StudyPredictions(Study.read(studies_directory / study), run_directories)
        is_multilabel = len(predictions.targets.labels) > 1
        heading = {
            label.name: f"{study}: {label.name}" if is_multilabel else study
            for label in predictions.targets.labels
        }
        max_row_count = max(map(len, map(predictions.get_rows, predictions.frames)))
        for name in predictions.frames:
            rows = predictions.get_rows(name)
            note = "" if len(rows) == max_row_count else f" (n={len(rows)})"
            for label, auroc in predictions.compute_aurocs(name, rows).items():
                low, high = auroc.low, auroc.high
                scores[name][heading[label]] = f"{auroc.value:.3f} ±{(high - low) / 2:.3f}{note}"
                scores["Held-out encounters"][heading[label]] = f"{max_row_count:,}"
        for title, families in CONTRASTS.items():
            for label, difference in predictions.compute_contrast(families).items():
                margin = difference.high - difference.value
                contrasts[title][heading[label]] = f"{difference.value:+.3f} ±{margin:.3f}"
    columns = list(scores["Held-out encounters"])
    names = [name for family in FAMILIES for name in METHODS if name.startswith(family)]
    names += [name for name in METHODS if name not in names]
    by_method = {f"`{name}`": scores[name] for name in names}
    print_table(
        "AUROC", {"Held-out encounters": scores["Held-out encounters"], **by_method}, columns
    )
    print_table("Difference in AUROC", {title: contrasts[title] for title in CONTRASTS}, columns)


def print_table(corner, rows, columns):
    print("|", " | ".join([corner, *columns]), "|")
    print("|---" * (len(columns) + 1) + "|")
    for title, cells in rows.items():
        print("|", " | ".join([title, *(cells.get(column, "") for column in columns)]), "|")
    print()

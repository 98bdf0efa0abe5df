"""Whether condensing a chart loses anything: abnormal tests, sentences, or AUROC.

    python benchmarks/charts_truth.py DATA

Every encounter goes through the real pipeline with `agents.full_text`, with the models' replies
left blank, and the chats are searched. A sentence is found if its letters and digits are, in order.
Then `text-ngrams` is fitted in the study's own folds on the plain pipeline's text, on the condensed
text, on its default excerpt, and on as much of its start.
"""

import argparse
import re
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from auto import compute_paired_interval
from charts_plain import STUDIES, format_all_results, join_notes, load_study_and_cohort
from sklearn.metrics import roc_auc_score

import chartfuse as cf
from chartfuse.agents import pipeline
from chartfuse.agents.charts import (
    format_notes,
    format_structured_data,
    format_variables,
    join_nonempty,
)
from chartfuse.agents.client import LanguageModelClient
from chartfuse.agents.passage_selection import select_passages
from chartfuse.agents.prompts import build_query
from chartfuse.engines.backend import GenerationResult
from chartfuse.evaluation.splits import make_splits
from chartfuse.outcomes.targets import build_targets


def strip_punctuation(text):
    return re.sub(r"[\W_]+", "", text.casefold())


def report_coverage(study, cohort):
    cohort, sources = cohort.only(["notes", "variables", "measurements"]), [""] * len(cohort)
    with patch.object(
        LanguageModelClient,
        "generate",
        lambda _, __, chats, ___: [GenerationResult(".", 0, 1)] * len(chats),
    ):
        for generation in pipeline.summarize_charts(
            cohort, study.task, study.create_run_context()
        ).generations:
            sources[generation.row] += strip_punctuation(generation.source)
    is_abnormal = (pl.col("value") < pl.col("low")) | (pl.col("value") > pl.col("high"))
    tests = cohort.measurements.filter(is_abnormal).select("row", "name").unique().rows()
    sentences = {
        (row, strip_punctuation(sentence)): sentence
        for row, text in cohort.notes.select("row", "text").iter_rows()
        for sentence in re.split(r"[.!?]\s|\n", text)
    }
    lost = [sentence for (row, key), sentence in sentences.items() if key not in sources[row]]
    # A line whose barcode was removed no longer matches, so its words are searched separately.
    words = [
        word
        for (row, key), sentence in sentences.items()
        if key not in sources[row]
        for word in re.findall(r"\w+", sentence)
        if strip_punctuation(word) not in sources[row] and set(word) - set("Iil1")
    ]
    test_count = sum(strip_punctuation(name) in sources[row] for row, name in tests)
    print(f"  abnormal tests that reach an agent: {test_count:,} of {len(tests):,}")
    print(f"  distinct sentences: {len(sentences) - len(lost):,} of {len(sentences):,}")
    print(f"  of the others, words lost that contain more than I, i, l and 1: {len(words)}")


def report_auroc(study, cohort):
    targets = build_targets(study.task, cohort)
    folds = make_splits(cohort, targets, study.validation, 0).folds
    notes, structured = format_notes(cohort), format_structured_data(cohort)
    query, length = build_query(study.task, study.agents), study.agents.excerpt_length
    excerpts = [select_passages(text, query, length) for text in notes]
    variants = {
        "plain": (format_variables(cohort), format_all_results(cohort), join_notes(cohort)),
        "condensed": (structured, notes),
        "excerpt": (structured, excerpts),
        "start": (structured, [x[: len(y)] for x, y in zip(notes, excerpts, strict=True)]),
    }
    test, risks = np.concatenate([fold.test for fold in folds]), []
    for columns in variants.values():
        table = cohort.encounters.select("id", "patient").with_columns(
            chart=pl.Series([*map(join_nonempty, zip(*columns, strict=True))]), y=targets.y[:, 0]
        )
        charts = cf.Cohort(table, id="id", patient="patient", text=["chart"])
        fitted = (
            cf.method("text-ngrams").fit(charts.take(fold.train), cf.Task(labels=["y"]))
            for fold in folds
        )
        scored = zip(fitted, folds, strict=True)
        risks.append(
            np.vstack([model.predict_proba(charts.take(fold.test))["y"] for model, fold in scored])[
                :, 1
            ]
        )
    y = targets.y[test, 0]
    for name, scores in zip(variants, risks, strict=True):
        low, high = compute_paired_interval(y, scores, risks[0], targets.patients[test])
        print(
            f"  AUROC, {name}: {roc_auc_score(y, scores):.3f}; {low:+.3f} to {high:+.3f} on plain"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name in STUDIES:
        print(name, flush=True)
        study, cohort = load_study_and_cohort(data, name, ["agents.full_text=true"])
        report_coverage(study, cohort)
        if name != "fhir-bulk":  # Thirteen patients give no AUROC.
            report_auroc(study, cohort)


if __name__ == "__main__":
    main()

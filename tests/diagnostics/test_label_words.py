import numpy as np
import polars as pl
import pytest

import chartfuse as cf
from chartfuse.diagnostics.checks import collect_findings
from chartfuse.outcomes.targets import build_targets

INDICES = np.arange(600)
IS_CASE = INDICES % 6 == 0
IS_MARKED = IS_CASE & (INDICES < 72)


def list_leaks(label, texts, key="text"):
    cohort = cf.Cohort(pl.DataFrame({label: IS_CASE, "story": texts}), **{key: ["story"]})
    results = collect_findings(cohort, build_targets(cf.Task(labels=[label]), cohort))
    return [finding for finding in results if finding.kind == "leak"]


@pytest.mark.parametrize(
    ("label", "word"),
    [
        ("admitted", "ADMITTED"),
        ("hospital_admission", "admit"),
        ("admitted", "hospitalisée"),
        ("died_90d", "Expired"),
        ("mortality", "décédé"),
        ("deces", "Décès"),
        ("verstorben", "verstarb"),
        ("intubation", "intubated"),
        ("Transfused", "transfusión"),
        ("умер", "умерла"),
    ],
)
def test_a_rare_word_that_names_the_label_is_reported_with_its_count(label, word):
    (leak,) = list_leaks(label, np.where(IS_MARKED, f"fell at home, {word}.", "fell at home."))
    assert leak.count == 12 and leak.examples[0].startswith(f"{word.lower()} (12 of 12 ")


def test_negated_uses_do_not_hide_the_word():
    texts = np.where(IS_MARKED, "admitted", np.where(INDICES % 50 == 1, "not admitted", "seen"))
    assert [leak.count for leak in list_leaks("admitted", texts)] == [12]


def test_rare_inflections_are_counted_together():
    words = np.array(["admitted", "admits", "admission", "admitting"])[INDICES // 6 % 4]
    assert [leak.count for leak in list_leaks("admitted", np.where(IS_MARKED, words, "-"))] == [12]


def test_a_category_that_names_the_label_is_reported():
    (leak,) = list_leaks("died", np.where(IS_MARKED, "Deceased", "Other"), key="features")
    assert (leak.subject, leak.count) == ("story", 12)


@pytest.mark.parametrize(
    "texts",
    [
        np.where(IS_MARKED, "skull fracture", "bruise"),
        np.where(INDICES < 72, "admits to drinking", "bruise"),
        np.where(INDICES % 60 == 1, "admits to drinking", "bruise"),
    ],
    ids=["another word", "in both classes", "in the majority class by chance"],
)
def test_other_words_are_not_reported(texts):
    assert list_leaks("admitted", texts) == []

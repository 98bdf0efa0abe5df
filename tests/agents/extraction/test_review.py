"""The sample to review, the weights learned from it, and the agreement."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import cohen_kappa_score, precision_score, recall_score

from chartfuse.agents.extraction.agreement import compute_agreement
from chartfuse.agents.extraction.candidates import NO_ANSWER, Candidate
from chartfuse.agents.extraction.learning import learn_from_reviews
from chartfuse.agents.extraction.sampling import find_random_part, select_for_review, shuffle_ids
from chartfuse.agents.extraction.scoring import PRIOR_WEIGHTS, ReviewedChart, fit_weights
from chartfuse.cohort.question import FittedQuestion, QuestionSettings

SETTINGS = QuestionSettings(question="Asthma?")
IDS = [str(index) for index in range(2000)]
ANSWERS = pl.DataFrame(
    {"id": IDS, "value": ["yes"] * 40 + [None] * 1960, "probability": np.linspace(1, 0.5, 2000)}
)


def test_half_of_a_sample_is_random_and_is_recognised_later():
    sample = select_for_review(ANSWERS, 100, set())
    assert sample == select_for_review(ANSWERS.reverse(), 100, set())
    assert len(set(sample)) == 100
    assert sum(int(key) < 40 for key in sample) >= 25
    assert find_random_part(IDS, set(sample)) == shuffle_ids(IDS)[:50]
    skipped = set(shuffle_ids(IDS)[5:30:10])
    assert len(find_random_part(IDS, set(sample) - skipped)) == 47
    both = {*sample, *select_for_review(ANSWERS, 100, set(sample))}
    assert len(both) == 200 and len(find_random_part(IDS, both)) >= 100
    assert find_random_part(IDS, set(IDS[:100])) == []


def test_metrics_equal_scikit_learn_and_their_intervals_cover():
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        truth = rng.random(60) < 0.5
        values = truth ^ (rng.random(60) < 0.1)
        pairs = [("yes" if x else "no", "yes" if y else None) for x, y in zip(truth, values)]  # noqa: B905
        metrics = compute_agreement(pairs, SETTINGS, True).metrics
        covered.append([x.low <= y <= x.high for x, y in zip(metrics, (0.8, 0.9, 0.9))])  # noqa: B905
    references = cohen_kappa_score, recall_score, precision_score
    assert [x.value for x in metrics] == pytest.approx([f(truth, values) for f in references])
    assert (np.mean(covered, axis=0) > 0.9).all()


def test_numbers_agree_by_value():
    settings = QuestionSettings(question="Weight?", kind="number")
    pairs = [("70.0", "70"), ("80.0", "8"), ("90.0", None), (None, None)]
    metrics = {x.name: x.value for x in compute_agreement(pairs, settings, True).metrics}
    assert (metrics["sensitivity"], metrics["ppv"]) == pytest.approx((1 / 3, 1 / 2))


def test_a_word_of_one_patient_gets_no_weight():
    charts = [ReviewedChart([Candidate("yes", "", {"Smith": 1}), NO_ANSWER], 0, "a")] * 9
    assert fit_weights(charts).keys() == PRIOR_WEIGHTS.keys()


def test_agreement_does_not_reward_memorising():
    rng = np.random.default_rng(0)
    readings = {
        key: (key, [Candidate("yes", "", dict.fromkeys(map(str, words), 1)), NO_ANSWER])
        for key, words in zip(IDS[:80], rng.integers(400, size=(80, 60)), strict=True)
    }
    reviews = {key: str(rng.choice(["no", "yes"])) for key in readings}
    question = FittedQuestion(settings=SETTINGS, model={}, prompt=[], synonyms=(), weights={})
    kappa = learn_from_reviews(question, reviews, readings, readings).agreement.metrics[0]
    assert kappa.low < 0 < kappa.high < 0.5

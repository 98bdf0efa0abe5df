"""Learns one question's weights from reviewed charts, and cross-validates their agreement."""

from collections.abc import Iterable, Mapping, Sequence

from chartfuse.agents.extraction.agreement import compute_agreement
from chartfuse.agents.extraction.candidates import Candidate
from chartfuse.agents.extraction.sampling import find_random_part, shuffle_ids
from chartfuse.agents.extraction.scoring import ReviewedChart, choose_candidate, fit_weights
from chartfuse.cohort.question import FittedQuestion, QuestionSettings
from chartfuse.readers.reviews import Reviews

_FOLD_COUNT = 10


def learn_from_reviews(
    question: FittedQuestion,
    reviews: Reviews,
    readings: Mapping[str, tuple[str, Sequence[Candidate]]],
    cohort_ids: Iterable[str],
) -> FittedQuestion:
    """Return `question` with the weights that `reviews` give, and with its agreement.

    `readings` has the patient and the candidates of each reviewed encounter. Agreement is measured
    on the part of them that is a random sample of `cohort_ids`, or on all if there is none. Each
    is answered by weights that were learned without that patient.
    """
    charts = {
        key: ReviewedChart(options, _find_answer(options, reviews[key], question.settings), patient)
        for key, (patient, options) in sorted(readings.items())
    }
    random_ids = find_random_part(cohort_ids, charts)
    measured = {key: charts[key] for key in random_ids or charts}
    patients, pairs = shuffle_ids({chart.patient for chart in measured.values()}), []
    for fold in range(min(_FOLD_COUNT, len(patients))):
        held_out = set(patients[fold::_FOLD_COUNT])
        weights = fit_weights([chart for chart in charts.values() if chart.patient not in held_out])
        pairs += [
            (reviews[key], choose_candidate(chart.candidates, weights)[0].value)
            for key, chart in measured.items()
            if chart.patient in held_out
        ]
    return question.model_copy(
        update={
            "weights": fit_weights(list(charts.values())),
            "review_count": len(charts),
            "agreement": compute_agreement(pairs, question.settings, bool(random_ids)),
        }
    )


def _find_answer(
    candidates: Sequence[Candidate], answer: str | None, settings: QuestionSettings
) -> int:
    """Return the index of `answer` among `candidates`, or that of the fallback, which is last."""
    values = [candidate.value for candidate in candidates]
    if settings.kind == "number":
        values = [value and str(float(value)) for value in values]
    return values.index(answer) if answer in values else len(values) - 1

"""Cohen's kappa, sensitivity and PPV of extracted values against reviews, with 95% intervals."""

from collections import Counter
from collections.abc import Iterator, Sequence

from chartfuse.cohort.question import Agreement, AgreementMetric, QuestionSettings

type _Pairs = Sequence[tuple[str | None, str | None]]


def compute_agreement(pairs: _Pairs, settings: QuestionSettings, is_random: bool) -> Agreement:
    """Return the agreement of `pairs`, each a reviewed and an extracted answer to `settings`.

    No answer counts as `settings.default`, as "no" to a yes/no question, or else as its own class.
    `is_random` says whether the charts are a random sample.
    """
    yes_no = settings.yes_no_classes
    fallback = settings.default or (yes_no[0] if yes_no else None)

    def normalize_answer(value: str | None) -> str | None:
        return str(float(value)) if value and settings.kind == "number" else value or fallback

    pairs = [(normalize_answer(truth), normalize_answer(value)) for truth, value in pairs]
    metrics = list(_compute_kappa(pairs))
    for name in [None] if settings.kind == "number" else yes_no[1:] if yes_no else settings.classes:
        for metric, side in (("sensitivity", 0), ("ppv", 1)):
            # The one "class" of a number is every answer, and a hit is the same number.
            selected = [pair for pair in pairs if pair[side] and name in (None, pair[side])]
            if selected:
                metrics.append(AgreementMetric(metric, name, *_estimate_match_rate(selected)))
    return Agreement(
        chart_count=len(pairs),
        is_random=is_random,
        metrics=tuple(metrics),
        min_cell_count=min(Counter(pairs).values()),
    )


def _compute_kappa(pairs: _Pairs) -> Iterator[AgreementMetric]:
    """Yield kappa, if it is defined. Its limits hold the agreement by chance fixed."""
    reviewed, extracted = (Counter(values) for values in zip(*pairs, strict=True))
    chance = sum(reviewed[value] * extracted[value] for value in reviewed) / len(pairs) ** 2
    if chance < 1:
        values = (max((rate - chance) / (1 - chance), -1) for rate in _estimate_match_rate(pairs))
        yield AgreementMetric("kappa", None, *values)


def _estimate_match_rate(pairs: _Pairs) -> tuple[float, float, float]:
    """Return the fraction of `pairs` with equal values, and its Wilson interval."""
    from scipy.stats import binomtest

    result = binomtest(sum(truth == value for truth, value in pairs), len(pairs))
    low, high = result.proportion_ci(method="wilson")
    return float(result.statistic), float(low), float(high)

"""The opening of the report: the chosen model, its performance, and cautions about it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.cohort_summary import MIN_EVENT_COUNT, TargetSummary
from chartfuse.evaluation.disclosure import WITHHELD
from chartfuse.evaluation.label_summary import DisclosedMetric, GroupSummary, LabelSummary
from chartfuse.outcomes.estimates import SIGNIFICANCE_LEVEL
from chartfuse.outcomes.metrics import Metric
from chartfuse.report.blocks import FULL_REPORT_FILE
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import (
    describe_p,
    format_difference,
    format_fixed,
    format_metric,
    format_sentence,
)
from chartfuse.report.sections.comparators import describe_comparators

_MAX_LISTED_SHIFTS = 4
_REASON = f"would reveal a count under {MIN_CELL_COUNT}"


class LabelConclusion(NamedTuple):
    """The conclusion for the label `name`. Each tile is a title, a value and a caption."""

    name: str
    tiles: list[tuple[str, str, str]]
    performance: str
    comparisons: list[str]


class Conclusion(NamedTuple):
    """The `lead` sentence of the report, the `reason` for it, and the details by label."""

    lead: str
    reason: str
    labels: list[LabelConclusion]


def build_conclusion(content: ReportContent) -> Conclusion:
    """Return the opening of the report on `content`."""
    if content.pending_methods:
        reason = (
            "The run was interrupted or is still in progress, so no model is recommended. The "
            "figures below cover only the finished methods. Repeat the command to finish it."
        )
        lead = f"Incomplete run: no results yet for {', '.join(content.pending_methods)}"
        return Conclusion(lead, reason, [])
    if content.selected is None:
        return Conclusion("No method finished.", "There is nothing to recommend.", [])
    labels = [
        LabelConclusion(
            label.name,
            list(_list_tiles(label)),
            _describe_performance(label),
            list(_describe_comparisons(content, label)),
        )
        for label in content.labels
    ]
    return Conclusion(*_describe_selection(content), labels)


def _describe_performance(label: LabelSummary) -> str:
    metrics = label.expected_metrics
    sentences = [format_sentence(sentence, metrics) for sentence in label.performance_sentences]
    if label.row_noun != "encounters":
        sentences.append(f"These figures count {label.row_noun}, of which an encounter has many.")
    return _explain_withheld(" ".join(sentences))


def _explain_withheld(text: str) -> str:
    """Return `text`, followed by the reason if it has a withheld figure."""
    reason = f" What is withheld {_REASON}; {FULL_REPORT_FILE} has it."
    return text + reason * (WITHHELD in text)


def _describe_selection(content: ReportContent) -> tuple[str, str]:
    """Return the lead sentence and the reason for it."""
    best = content.selected
    count = sum("comparator" not in description for description in content.descriptions.values())
    if content.split_kind == "external":
        reason = "It was applied as saved, with its own calibration and decision threshold."
        return f"The saved model {best}, on this cohort", reason
    if not (predictable := content.predictable_labels):
        subject = f"{best}, the best of {count} methods on inner validation," if count > 1 else best
        reason = f"The model {subject} is not shown to beat chance on held-out patients."
        return "No model is recommended", reason
    is_partial = len(predictable) < len(content.labels)
    scope = f", for {' and '.join(predictable)} only" if is_partial else ""
    if count == 1:
        return f"The model: {best}{scope}", "No other method was trained."
    reason = f"Of {count} methods it did best on validation rows inside the training data. " + (
        "That choice was repeated without each held-out fold, and the figures below are the "
        "lower of its own and those of the folds' choices."
        if content.is_selected_by_fold
        else "The figures below are from held-out patients, and had no part in that choice."
    )
    return f"Recommended model: {best}{scope}", reason


def _list_tiles(label: LabelSummary) -> Iterator[tuple[str, str, str]]:
    for key, title in label.layout.tile_titles.items():
        cell = format_metric(
            label.expected_metrics[key], 3 if key == label.primary_metric.key else 2
        )
        caption = f"95% CI {cell.interval}" if cell.interval else "no interval"
        yield title, cell.value, f"It {_REASON}." if cell.is_suppressed else caption


def _describe_comparisons(content: ReportContent, label: LabelSummary) -> Iterator[str]:
    best, primary, metric = content.selected, content.primary, label.primary_metric
    differences = label.differences[metric]

    def compare_with_baseline(method: str, *, is_corrected: bool) -> str:
        difference = differences[method]
        p = difference.p_holm if is_corrected else difference.p
        verb = "beats" if difference.value > 0 else "does worse than"
        return (
            f"{verb if p < SIGNIFICANCE_LEVEL else 'is not shown to beat'} the baseline, "
            f"{content.baseline}: the {metric.title} differs by {format_difference(difference)}, "
            f"{'corrected ' * is_corrected}{describe_p(p)}."
        )

    if label.is_nested:
        yield (
            f"Expect an {metric.title} of {format_metric(label.expected_metrics[metric.key])}. "
            f"Some folds chose another method than {best}, and this figure scores each fold by its "
            "own choice, so the choice does not flatter it."
        )
    better = [
        method
        for method, difference in differences.items()
        if difference.value > 0 and difference.p_holm < SIGNIFICANCE_LEVEL
    ]
    if best in differences and best == primary:
        comparison = compare_with_baseline(best, is_corrected=False)
        yield f"{best} is the study's primary method, and {comparison}"
    elif best in differences:
        yield f"{best} {compare_with_baseline(best, is_corrected=len(differences) > 1)}"
    elif better:
        yield (
            f"{best} is itself the baseline. On the held-out rows {', '.join(better)} did better: "
            "confirm that on new data before you switch."
        )
    elif differences:
        yield f"{best} is itself the baseline, and no other method is shown to beat it."
    yield from describe_comparators(content, label.name, metric.title)
    if primary in differences and primary != best:
        yield f"The primary method, {primary}, {compare_with_baseline(primary, is_corrected=False)}"


def list_cautions(content: ReportContent) -> Iterator[str]:
    """Yield the cautions about `content` in decreasing order of severity."""
    for label in content.labels:
        for text in label.calibration_cautions:
            yield _explain_withheld(format_sentence(text, label.expected_metrics))
    yield from content.run_cautions
    if failed := content.failed_methods:
        yield f"These methods failed and are not in the results: {', '.join(failed)}."
    if (invalid_count := content.cohort.invalid_chart_count).high:
        yield f"Bad charts were left out ({invalid_count}). left_out.csv names them."
    for role in ("baseline", "primary"):
        method = content.settings.get("run", {}).get(role)
        if method and method not in content.descriptions:
            yield f"The study's {role} method, {method}, has no results here."
    for message, count in content.findings:
        yield message if count is None else f"{message} (Count: {count}.)"
    for label in content.labels:
        yield from _describe_heterogeneity(label, str(content.selected))
    yield from _describe_sample_sizes(content.cohort.targets, content.row_noun)
    if names := content.shifted_inputs:
        excess = len(names) - _MAX_LISTED_SHIFTS
        listed = [*names[:_MAX_LISTED_SHIFTS], *[f"and {excess} more"] * (excess > 0)]
        yield f"These inputs have shifted since training: {'; '.join(listed)}."


def _describe_sample_sizes(targets: Sequence[TargetSummary], row_noun: str) -> Iterator[str]:
    sizes = []
    for target in targets:
        if target.rarest_stratum:
            stratum, (encounters, patients) = target.rarest_stratum
            size = f"{patients or encounters} held-out patients"
            if patients and not encounters.is_small and row_noun == "encounters":
                size += f" ({encounters} encounters)"
            noun = target.stratum_noun.singular
            sizes.append(f"for {target.name} rest on {size} in the {noun} {stratum!r}")
    if sizes:
        yield (
            f"The figures {'; those '.join(sizes)}. With fewer than {MIN_EVENT_COUNT}, read the "
            "intervals rather than the estimates."
        )
    for target in targets:
        if target.small_strata:
            yield (
                f"These {target.stratum_noun.plural} of {target.name} are too small to judge, with "
                f"fewer than {MIN_CELL_COUNT} held-out patients each: "
                f"{', '.join(map(repr, target.small_strata))}."
            )


def _describe_heterogeneity(label: LabelSummary, method: str) -> Iterator[str]:
    for breakdown in label.breakdowns[method]:
        if gaps := [_describe_gap(metric, *pair) for metric, pair in breakdown.gaps.items()]:
            yield _explain_withheld(f"For {label.name}, by {breakdown.column}: {'; '.join(gaps)}.")


def _describe_gap(metric: Metric, lower: GroupSummary, higher: GroupSummary) -> str:
    """Return which way and how far `metric` differs between the groups `lower` and `higher`."""
    hidden = DisclosedMetric(float("nan"), is_suppressed=True)
    low, high = (group.metrics.get(metric.key, hidden) for group in (lower, higher))
    low_text, high_text = (format_metric(value, 2).value for value in (low, high))
    is_suppressed = low.is_suppressed or high.is_suppressed
    size = (
        "" if is_suppressed else f"{format_fixed(round(high.value, 2) - round(low.value, 2), 2)} "
    )
    return (
        f"{metric.title} is {size}lower in {lower.name!r} ({low_text}) than in "
        f"{higher.name!r} ({high_text})"
    )

"""The variables that a language model extracted from the notes, and their agreement."""

from typing import NamedTuple

from chartfuse.cohort import Cohort, column_names
from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.cohort.question import AgreementMetric, FittedQuestion
from chartfuse.evaluation.disclosure import WITHHELD, Disclosure
from chartfuse.explanations.explanation import Explanation
from chartfuse.report.blocks import MetricCell, ReportTable, Row, Section

_METRIC_TITLES = {"kappa": "Cohen's kappa", "sensitivity": "Sensitivity", "ppv": "PPV"}
_AGREEMENT_NOTE = (
    "Each reviewed chart is answered without learning from that patient's reviews. Intervals are "
    "95%. Where a count is small, kappa has one decimal."
)


class ExtractedVariable(NamedTuple):
    """What a report may show of one extracted variable."""

    description: Row
    agreement: list[Row]


def describe_extraction(
    cohort: Cohort, label_names: list[str], disclosure: Disclosure
) -> list[ExtractedVariable]:
    """Return the extracted variables of `cohort`, of which `label_names` may name some."""
    variables = []
    for name, question in cohort.extraction.questions.items():
        uses = {"a variable": cohort.variable_kinds, "a label": label_names}
        use = next((x for x in uses if column_names.find_column(name, uses[x])), "a column")
        answered = disclosure.disclose_share(
            cohort.extraction.answers[name]["quote"].count(), len(cohort)
        )
        reviewed = disclosure.disclose_count(question.review_count)
        cells = name, question.settings.question, use, question.model["name"], answered, reviewed
        variables.append(ExtractedVariable(Row(cells), _list_agreement(name, question, disclosure)))
    return variables


def _list_agreement(name: str, question: FittedQuestion, disclosure: Disclosure) -> list[Row]:
    if not (agreement := question.agreement):
        return [Row([name, "Not measured: no chart was reviewed."])]
    count = disclosure.disclose_count(agreement.chart_count)
    sample = "random charts" if agreement.is_random else "charts, not known to be a random sample"
    is_small = not disclosure.is_full and agreement.min_cell_count < MIN_CELL_COUNT
    rows = [Row([f"{name}, on {count} {sample}"], "group")]
    for metric in agreement.metrics:
        title = ", ".join(filter(None, (_METRIC_TITLES[metric.name], metric.class_name)))
        rows.append(Row([title, _format_metric(metric, is_small)], "inner"))
    return rows


def _format_metric(metric: AgreementMetric, has_small_count: bool) -> MetricCell:
    if has_small_count and metric.name != "kappa":
        return MetricCell(WITHHELD, is_suppressed=True)
    style = "z.1f" if has_small_count else "z.2f"
    value, low, high = (f"{x:{style}}".replace("-", "−") for x in metric[2:])
    return MetricCell(value, f"{low} to {high}")


def build_extraction_section(variables: list[ExtractedVariable]) -> Section | None:
    """Return the report's section on the extracted `variables`, if there are any."""
    if not variables:
        return None
    columns = ["Name", "Question", "Used as", "Language model", "Charts that answer", "Reviewed"]
    note = (
        "A language model wrote these values from the notes, and they can be incorrect. A label "
        "that was extracted from the notes which a method reads makes that method look too good."
    )
    descriptions = [variable.description for variable in variables]
    rows = [row for variable in variables for row in variable.agreement]
    return Section(
        "Variables extracted from the notes",
        [
            ReportTable("What the language model was asked", columns, descriptions, note, "words"),
            ReportTable("Agreement with reviewers", ["Metric", "Value"], rows, _AGREEMENT_NOTE),
        ],
    )


def build_quote_sections(explanation: Explanation) -> list[Section]:
    """Return the section of the patient's page with the quotes of `explanation`, if it has any."""
    rows = [
        Row(
            [
                f"{answer['name']}: {answer['question']}",
                f"{answer['value'] or 'not stated'} ({answer['probability']:.0%})",
                f"“{answer['quote']}”" if answer["quote"] else "The notes do not say.",
            ]
        )
        for answer in explanation.extracted
    ]
    columns = ["Variable", "Value (probability)", "Quote"]
    table = ReportTable("Variables that a language model wrote", columns, rows, style="words")
    return [Section("Extracted from the notes", [table])] if rows else []

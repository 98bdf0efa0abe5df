"""points.html: the bedside scores of a run, ready to print."""

from chartfuse.evaluation.model_tables import tabulate_models
from chartfuse.report.formatting import format_title
from chartfuse.report.input import ReportInput
from chartfuse.report.notices import list_notices
from chartfuse.report.rendering import render_template
from chartfuse.report.sections.points import build_points_sections


def render_points_page(run: ReportInput) -> str | None:
    """Return the page of the `points` models of `run`, if it has any."""
    evaluation = run.evaluation
    items, totals = (tabulate_models(evaluation, name) for name in ("points", "points_to_risk"))
    if not (sections := build_points_sections(items, totals, evaluation.outcomes)):
        return None
    return render_template(
        "points.html",
        kind="Chartfuse bedside score",
        title=format_title(run.question, totals["label"].unique(maintain_order=True).to_list()),
        subtitle=f"Run on {run.run_date}. Its validation is in report.html.",
        notices=list(list_notices(run.synthetic, ())),
        sections=sections,
    )

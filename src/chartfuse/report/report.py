"""The report: one offline page without patient text or identifiers, in two versions.

report.html withholds small counts, and is made to be shared. The full report withholds none.
"""

from chartfuse.evaluation.subgroup_table import tabulate_subgroups
from chartfuse.report.blocks import FULL_REPORT_FILE, SUPPRESSION_NOTE, Figure, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.curve_tables import tabulate_curves
from chartfuse.report.formatting import format_title
from chartfuse.report.input import ReportInput
from chartfuse.report.rendering import render_template
from chartfuse.report.sections import (
    agents,
    alarms,
    breakdowns,
    checklist,
    cohort,
    comparators,
    conclusion,
    evidence,
    extraction,
    importance,
    performance,
    points,
    provenance,
    thresholds,
)
from chartfuse.report.spreadsheet import format_csv

_FULL_NOTICE = "Keep this report inside the hospital: it shows small counts. Share report.html."


def build_sections(content: ReportContent) -> list[Section]:
    """Return the sections of the report on `content`. A builder returns None to have none."""
    sections: list[Section | None] = [cohort.build_cohort_section(content)]
    sections.append(extraction.build_extraction_section(content.extracted))
    if content.labels:
        sections += [
            *(performance.build_performance_section(content, label) for label in content.labels),
            *alarms.build_alarm_sections(content.alarms),
            comparators.build_comparator_section(content),
            thresholds.build_threshold_section(content),
            importance.build_importance_section(content),
            *points.build_points_sections(
                content.decisions.tables["points"],
                content.decisions.tables["points_to_risk"],
                content.decisions.outcomes,
            ),
            breakdowns.build_subgroup_section(content),
            breakdowns.build_modality_section(content),
            agents.build_agents_section(content),
            evidence.build_evidence_section(content),
            provenance.build_cost_section(content),
            provenance.build_settings_section(content),
            checklist.build_checklist_section(content),
        ]
    return [section for section in sections if section]


def render_report(run: ReportInput, *, is_full: bool = False) -> str:
    """Return the HTML report on `run`: the full one if `is_full`, and else the one to share."""
    content = ReportContent(run, is_full=is_full)
    return _render_page(content, build_sections(content))


def render_report_files(run: ReportInput) -> dict[str, str]:
    """Return, by file name, both reports on `run` and the data of its subgroups and curves."""
    content = ReportContent(run, is_full=True)
    sections = build_sections(content)
    return {
        "report.html": render_report(run),
        FULL_REPORT_FILE: _render_page(content, sections),
        "subgroups.csv": format_csv(tabulate_subgroups(run.evaluation)),
        "curves.csv": format_csv(tabulate_curves(_list_figures(sections))),
    }


def collect_figures(run: ReportInput) -> dict[str, Figure]:
    """Return the figures of the full report on `run`, by title."""
    sections = build_sections(ReportContent(run, is_full=True))
    return {figure.title: figure for figure in _list_figures(sections)}


def _list_figures(sections: list[Section]) -> list[Figure]:
    return [block for section in sections for block in section.blocks if isinstance(block, Figure)]


def _render_page(content: ReportContent, sections: list[Section]) -> str:
    size = f"{content.cohort.held_out_count} held-out {content.row_noun}"
    return render_template(
        "report.html",
        kind="Chartfuse validation report" + " · full version" * content.is_full,
        title=format_title(content.question, [target.name for target in content.cohort.targets]),
        subtitle=f"{content.design} · {size} · Run on {content.run_date}",
        notices=[_FULL_NOTICE] * content.is_full + content.notices,
        is_full=content.is_full,
        suppression_note=f"{SUPPRESSION_NOTE} {FULL_REPORT_FILE} has the true figures.",
        conclusion=conclusion.build_conclusion(content),
        cautions=list(conclusion.list_cautions(content)),
        sections=sections,
    )

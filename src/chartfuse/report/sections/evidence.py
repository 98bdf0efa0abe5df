"""How often the agents' texts contain a statement that the chart does not support."""

from chartfuse.report.blocks import ReportTable, Row, Section
from chartfuse.report.content import ReportContent
from chartfuse.report.formatting import format_percent
from chartfuse.report.linking import FLAG_TITLES


def build_evidence_section(content: ReportContent) -> Section | None:
    """Return the section on the evidence check of each method in `content`, if any had one."""
    if not any(content.evidence.values()):
        return None
    rows = []
    for method, agents in content.evidence.items():
        rows.append(Row([method], "group"))
        for agent, (texts, flagged_texts, sentences, rates) in agents.items():
            counts = texts, flagged_texts.format_share(), sentences
            rows.append(Row([agent, *counts, *map(format_percent, rates.values())], "inner"))
    note = (
        "Each sentence is compared with the words and numbers of the chart. A flag is no proof: "
        "a free paraphrase or a conclusion can be flagged, and an error can be missed. What the "
        "image specialist writes cannot be checked, and counts as a source for the aggregator. "
        "A dropped sentence is read by no other agent or predictor, and is not shown. "
        "A chart that was short enough to be its own summary is not counted."
    )
    columns = [
        "Agent",
        "Texts",
        "With a flag",
        "Sentences",
        "Flagged",
        *FLAG_TITLES.values(),
        "Dropped",
    ]
    table = ReportTable("Sentences that the chart does not support", columns, rows, note)
    return Section("Evidence for the summaries", [table])

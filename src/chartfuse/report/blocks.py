"""The elements of a page. Their text is plain, and templates escape it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Literal, NamedTuple

import polars as pl
from markupsafe import Markup

from chartfuse.cohort.profile import MIN_CELL_COUNT
from chartfuse.evaluation.disclosure import WITHHELD
from chartfuse.outcomes.plots import LinePlot
from chartfuse.report.rendering import render_template
from chartfuse.report.spreadsheet import format_csv

FULL_REPORT_FILE = "report-full.html"
SUPPRESSION_NOTE = (
    f"A figure is withheld, and a count is given as <{MIN_CELL_COUNT} or ≥, where it would reveal "
    f"a count of 1 to {MIN_CELL_COUNT - 1}."
)
PHONE_WIDTH = 360
"""The pixels that a table or a figure has on a screen of 390."""
_SUPPRESSED_CELL = re.compile(rf"{WITHHELD}|<{MIN_CELL_COUNT}\b|≥\d")
_NUMBER = re.compile(r"[+−]?\d+(\.\d+)?")
_CHARACTER_WIDTH, _CELL_PADDING, _NAME_LENGTH = 7.2, 16, 18
_PANEL_GAP = 20


class MetricCell(NamedTuple):
    """A formatted `value`, with its `interval` as "LOW to HIGH" if it has one."""

    value: str
    interval: str = ""
    is_suppressed: bool = False

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


class Row(NamedTuple):
    """A table row. `cells` are shown with `str`, and the last spans any remaining columns."""

    cells: Sequence[object]
    style: Literal["", "group", "inner", "strong", "open"] = ""
    """The CSS class."""


class ReportTable(NamedTuple):
    """A numbered table. `style` is its CSS class; "dense" shows intervals in small type."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Row]
    note: str = ""
    style: Literal["numbers", "dense", "words"] = "numbers"

    @property
    def footnote(self) -> str:
        """`note`, followed by the reason if any figure in the table is suppressed."""
        cells = (cell for row in self.rows for cell in row.cells[1:] if self.style != "words")
        has_suppressed = any(_SUPPRESSED_CELL.match(str(cell)) for cell in cells)
        return f"{self.note} {SUPPRESSION_NOTE}".strip() if has_suppressed else self.note

    @property
    def is_wide(self) -> bool:
        """Whether the columns may not fit in `PHONE_WIDTH`, by an estimate from their text."""
        lengths = [
            max(map(len, [*heading.split(), *self._list_lines(cells)]), default=0)
            for heading, *cells in self._list_columns()
        ]
        length = min(lengths[0], _NAME_LENGTH) + sum(lengths[1:])
        return _CHARACTER_WIDTH * length + _CELL_PADDING * len(lengths) > PHONE_WIDTH

    def to_csv(self) -> str:
        """Return the table as CSV, with two more columns for each interval, then the footnote."""
        names, *others = self._list_columns()
        columns = [
            list(map(str, names)),
            *(list(map(_export_cell, part)) for cells in others for part in _split_column(cells)),
        ]
        rows = list(zip(*columns, strict=True))
        if footnote := self.footnote:
            rows.append((f"Note: {footnote}", *[""] * (len(columns) - 1)))
        return format_csv(pl.DataFrame(rows, orient="row"), header=False)

    def _list_lines(self, cells: Sequence[object]) -> Iterator[str]:
        for cell in cells:
            has_two_lines = self.style == "dense" and isinstance(cell, MetricCell)
            yield from cell[:2] if has_two_lines else [str(cell)]  # type: ignore[index]

    def _list_columns(self) -> list[tuple]:
        """Return each column as its heading and then its cells."""
        width = len(self.columns)
        rows = ([*row.cells, *[""] * width][:width] for row in self.rows)
        return list(zip(self.columns, *rows, strict=True))


def _split_column(column: tuple) -> Iterator[Sequence[object]]:
    """Yield `column`, or else its values and each limit of its intervals as separate columns."""
    heading = column[0].removesuffix(" (95% CI)")
    cells = [cell if isinstance(cell, MetricCell) else MetricCell(str(cell)) for cell in column[1:]]
    if not any(cell.interval for cell in cells):
        yield column
        return
    yield [heading, *(cell.value for cell in cells)]
    yield [f"{heading}, low", *(cell.interval.partition(" to ")[0] for cell in cells)]
    yield [f"{heading}, high", *(cell.interval.partition(" to ")[2] for cell in cells)]


def _export_cell(cell: object) -> str:
    """Return `cell` without a leading ASCII sign unless it is a number, so it is no formula."""
    text = re.sub(r"^\+(?=\d)", "", str(cell))
    return text.replace("−", "-") if _NUMBER.fullmatch(text) else text


class Panel(Markup):
    """An SVG document, with what a page needs to show it on a phone and as a table."""

    compact: Markup | None = None
    """The same figure in `PHONE_WIDTH`, if the document is wider."""
    table: ReportTable | None = None
    plot: LinePlot | None = None
    """The curves that the document draws."""


def measure_panel(svg: str) -> tuple[float, float]:
    """Return the width and the height of the document `svg`."""
    width, height = re.findall(r'viewBox="0 0 ([\d.]+) ([\d.]+)"', svg)[0]
    return float(width), float(height)


class Figure(NamedTuple):
    """A numbered figure. `panels` are SVG documents, and `table` has its numbers.

    A notebook displays it.
    """

    title: str
    panels: Sequence[Markup]
    note: str = ""
    table: ReportTable | None = None
    """By default, the numbers are the tables of the panels."""
    label: str | None = None
    """The name of the label that the figure is about, for curves.csv."""

    @property
    def tables(self) -> list[ReportTable]:
        """The numbers of the figure."""
        tables = [self.table] if self.table else [getattr(x, "table", None) for x in self.panels]
        return [table for table in tables if table]

    @property
    def footnote(self) -> str:
        """`note`, followed by the reason if any of the numbers is suppressed."""
        return self.table._replace(note=self.note).footnote if self.table else self.note

    @property
    def sized_panels(self) -> list[tuple[Markup, float, float]]:
        """Each panel with its width and height."""
        return [(panel, *measure_panel(panel)) for panel in self.panels]

    def to_svg(self) -> str:
        """Return all panels as one SVG document, in two columns."""
        column_width = max(width for _, width, _ in self.sized_panels) + _PANEL_GAP
        placed, top = [], 0.0
        for row in batched(self.sized_panels, 2, strict=False):
            placed += [(cell[0], index * column_width, top) for index, cell in enumerate(row)]
            top += max(height for *_, height in row) + _PANEL_GAP
        width = column_width * min(len(placed), 2) - _PANEL_GAP
        size = {"width": width, "height": top - _PANEL_GAP}
        return str(render_template("grid.svg", title=self.title, panels=placed, **size)).strip()

    def __repr__(self) -> str:
        return f"<Figure: {self.title}>"

    def _repr_svg_(self) -> str:
        return self.to_svg()

    def _repr_html_(self) -> str:
        html = Markup("<figure><figcaption><b>{}</b></figcaption>{}<p>{}</p></figure>")
        return str(html.format(self.title, Markup(self.to_svg()), self.footnote))


@dataclass(frozen=True)
class Section:
    """A heading, followed by `blocks` and then by `listings`, which are verbatim text by title."""

    title: str
    blocks: Sequence[ReportTable | Figure | str]
    listings: dict[str, str] = field(default_factory=dict)

"""The flow diagram and confusion matrices as SVG."""

import math
from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from chartfuse.evaluation.disclosure import DisclosedCount
from chartfuse.report.blocks import PHONE_WIDTH, Panel
from chartfuse.report.figures import PAGE_WIDTH, estimate_width, truncate_text, wrap_text
from chartfuse.report.rendering import render_template

type Box = Sequence[str]
"""A heading and the paragraphs below it."""
_BOX_PADDING, _BOX_GAP, _BOX_WIDTH = 24, 12, 320
_MAX_NAME_WIDTH, _NAME_MARGIN, _CELL_PADDING = 110, 30, 6
_MAX_CLASSES_WITH_SHARES = 3


def draw_flow(title: str, read: Box, excluded: Box, analyzed: Box, sides: Sequence[Box]) -> Panel:
    """Return the diagram `title`, from `read` past `excluded` to `analyzed` and its `sides`."""

    def render_diagram(width: int, box_width: int, stem: int, branch: int) -> Markup:
        def wrap_box(box: Box, max_width: float) -> list[str]:
            return [line for text in box for line in wrap_text(text, max_width - _BOX_PADDING)]

        side_width = min(box_width, (width - 2 + _BOX_GAP) / max(len(sides), 1) - _BOX_GAP)
        return render_template(
            "flow.svg",
            title=title,
            width=width,
            box_width=box_width,
            side_width=side_width,
            stem=stem,
            branch=branch,
            read=wrap_box(read, box_width),
            excluded=wrap_box(excluded, width - branch),
            analyzed=wrap_box(analyzed, box_width),
            sides=[wrap_box(side, side_width) for side in sides],
        )

    panel = Panel(render_diagram(PAGE_WIDTH, _BOX_WIDTH, _BOX_WIDTH // 2, _BOX_WIDTH + 13))
    panel.compact = render_diagram(PHONE_WIDTH, PHONE_WIDTH - 2, 24, 48)
    return panel


def format_confusion(matrix: Sequence[Sequence[DisclosedCount]]) -> list[list[str]]:
    """Return the cells of `matrix` as text, with the shares of each row if there are few."""
    has_shares = len(matrix) <= _MAX_CLASSES_WITH_SHARES
    return [[cell.format_share() if has_shares else str(cell) for cell in row] for row in matrix]


def draw_confusion_matrix(
    title: str, names: Sequence[str], matrix: Sequence[Sequence[DisclosedCount]]
) -> Markup:
    """Return `matrix` under `title`. If the class `names` do not fit, columns get their numbers."""
    texts = format_confusion(matrix)
    text_width = max(estimate_width(text) for row in texts for text in row) + _CELL_PADDING

    def fit_columns(row_names: Sequence[str]) -> tuple[int, int]:
        left = _NAME_MARGIN + min(max(map(estimate_width, row_names)), _MAX_NAME_WIDTH)
        width = max(math.ceil(text_width), (PHONE_WIDTH - 2 - left) // len(names))
        return math.ceil(left), int(width)

    headings = names
    if max(map(estimate_width, names)) + _CELL_PADDING > fit_columns(names)[1]:
        headings = [str(number) for number in range(1, len(names) + 1)]
        names = [f"{name} ({number})" for number, name in zip(headings, names, strict=True)]
    left, width = fit_columns(names)
    midpoints = np.array([[(cell.low + cell.high) / 2 for cell in row] for row in matrix])
    shades = (5 * midpoints / midpoints.sum(axis=1, keepdims=True).clip(1)).round() / 5
    return render_template(
        "confusion.svg",
        title=truncate_text(title, PHONE_WIDTH - 20, 14),
        names=[truncate_text(name, _MAX_NAME_WIDTH) for name in names],
        headings=headings,
        left=left,
        width=width,
        cells=[list(zip(*row, strict=True)) for row in zip(texts, shades, strict=True)],
    )

"""The HTML page that explains one encounter's prediction."""

import io
from collections.abc import Sequence

from PIL import ImageOps
from PIL.Image import Image

from chartfuse.explanations.explanation import Explanation, FeatureAttributions, LabelExplanation
from chartfuse.outcomes.registry import get_outcome
from chartfuse.report.blocks import Figure, Section
from chartfuse.report.figures import ForestRow, draw_forest_plot, draw_line_plot
from chartfuse.report.formatting import format_title
from chartfuse.report.history import build_history_sections
from chartfuse.report.linking import LinkedSentence, PassageLinker
from chartfuse.report.notices import list_notices
from chartfuse.report.rendering import encode_data_uri, render_template
from chartfuse.report.sections.extraction import build_quote_sections

_MAX_IMAGE_SIZE = 900


def render_explanation(explanation: Explanation, cautions: Sequence[str] = ()) -> str:
    """Return the page for `explanation`, headed by `cautions`. It contains patient data."""
    links, risks = PassageLinker(explanation), explanation.risks
    notices = list(list_notices(explanation.synthetic, [explanation.model]))
    if explanation.trained_on:
        notices.append("The model was trained on this patient, and has seen the outcome.")
    elif explanation.trained_on is None:
        notices.append(
            "Whether the model was trained on this patient could not be checked: its training "
            "hashes were not found."
        )
    figures = [_draw_ablations(risk) for risk in risks if risk.without] + [
        _draw_attributions(risk, attributions)
        for risk in risks
        for attributions in risk.drivers
        if attributions.largest_effects
    ]
    nouns = " and the ".join(dict.fromkeys(risk.scale.noun for risk in risks))
    # Linking records the quoted passages, so it must precede the marking of the sources.
    sentences = link_generations(explanation, links)
    return render_template(
        "case.html",
        kind=f"Chartfuse · encounter {explanation.id}".rstrip(),
        title=format_title(explanation.question, [risk.label.name for risk in risks]),
        subtitle="This page holds patient data: keep it private.",
        model_name=explanation.model["name"],
        model_version=explanation.model_version,
        missing_variables=explanation.missing_variables,
        notices=[*notices, *explanation.warnings, *cautions],
        risks=[(risk, *_describe_risk(risk)) for risk in risks],
        sections=[
            *build_quote_sections(explanation),
            *build_history_sections(explanation),
            *([Section(f"What moves the {nouns}", figures)] if figures else []),
        ],
        sentences=sentences,
        is_summary_copied=any(generation.is_copied for generation in explanation.generations),
        sources=[
            (source, links.mark_source(index)) for index, source in enumerate(explanation.sources)
        ],
        images={path: _encode_jpeg(image) for path, image in explanation.images.items()},
    )


def link_generations(
    explanation: Explanation, links: PassageLinker
) -> dict[str, list[LinkedSentence]]:
    """Return each agent's sentences in `explanation`, as linked by `links`.

    The description of an image is omitted, since it is one of the sources.
    """
    sentences: dict[str, list[LinkedSentence]] = {}
    for generation in explanation.generations:
        if not generation.image:
            sentences.setdefault(generation.agent, []).extend(links.link_sentences(generation))
    return sentences


def _describe_risk(risk: LabelExplanation) -> tuple[list[tuple[str, str, str]], str, Figure | None]:
    """Return the tiles, the sentence and the figure, if any, that present `risk`."""
    evaluator = get_outcome(risk.label).evaluator
    plot = evaluator.plot_prediction(risk.probabilities)
    tiles, sentence = evaluator.describe_prediction(
        risk.probabilities, risk.predicted, risk.threshold
    )
    return (
        [
            (title, value if isinstance(value, str) else risk.scale.format_value(value), caption)
            for title, value, caption in tiles
        ],
        sentence,
        Figure(plot.title, [draw_line_plot(plot)]) if plot else None,
    )


def _draw_ablations(risk: LabelExplanation) -> Figure:
    scale, full = risk.scale, float(risk.probabilities[risk.shown])
    factor, noun, cells = scale.axis_factor, scale.noun.capitalize(), (scale.format_value(full), "")
    rows = [ForestRow("the whole chart", cells, factor * full, is_highlighted=True)]
    for modality, reduced in risk.without:
        cells = scale.format_value(reduced), scale.format_change(reduced - full)
        position = factor * reduced
        rows.append(ForestRow(f"without {modality}", cells, position, factor * full, position))
    return draw_forest_plot(
        f"{noun} of {risk.outcome} without each modality",
        ["Given", noun, "Change"],
        rows,
        scale.axis_title,
        factor * full,
        "This shows what the model relies on, not what causes the outcome.",
        axis_values=(0, factor * (risk.threshold or 0)),
    )


def _draw_attributions(risk: LabelExplanation, attributions: FeatureAttributions) -> Figure:
    rows = [
        ForestRow(name, [risk.scale.format_effect(effect)], effect, 0, effect)
        for name, effect in attributions.largest_effects
    ]
    note = f"Right of the line raises the {risk.scale.noun}. " + (
        "Each effect is the change when that part alone is left out."
        if attributions.by_omission
        else "Each effect is that input's share of the model's score."
    )
    title = f"{attributions.title} with the most effect on {risk.outcome}"
    columns = attributions.title, "Effect"
    return draw_forest_plot(
        title, columns, rows, risk.scale.effect_title, 0, note, max_name_width=480
    )


def _encode_jpeg(image: Image) -> str:
    """Return `image` as a data URI. Re-encoding drops the metadata of the original file."""
    is_large = max(image.size) > _MAX_IMAGE_SIZE
    image = (
        ImageOps.contain(image, (_MAX_IMAGE_SIZE, _MAX_IMAGE_SIZE)) if is_large else image.copy()
    )
    image.info.clear()
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return encode_data_uri(buffer.getvalue(), "image/jpeg")

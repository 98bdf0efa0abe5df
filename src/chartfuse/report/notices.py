"""Warnings that head a page, because they limit what all of its results mean."""

from collections.abc import Iterable, Iterator
from typing import Any

from chartfuse.engines.settings import PRESETS


def list_notices(is_synthetic: bool, descriptions: Iterable[dict[str, Any]]) -> Iterator[str]:
    """Yield the warnings for data that `is_synthetic` and for the models with `descriptions`."""
    if is_synthetic:
        yield "The data is synthetic. These results say nothing about real patients."
    pins = (pin for description in descriptions for pin in description.get("models", {}).values())
    if any(pin["name"] == PRESETS["tiny"]["llm"] for pin in pins):
        yield (
            "The tiny preset's language model was used. It is there to try the pipeline: "
            "its summaries are not clinically meaningful."
        )

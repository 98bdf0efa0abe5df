"""Reads the annotated documents that a tagger is trained on."""

from collections.abc import Collection
from pathlib import Path

from chartfuse.entities.tags import Mention
from chartfuse.readers.brat import read_brat
from chartfuse.runtime.errors import InputError, suggest_name
from chartfuse.runtime.progress import log


def read_corpus(
    directory: Path, types: Collection[str] | None = None
) -> tuple[list[str], list[list[Mention]]]:
    """Return the texts in a BRAT `directory`, and their mentions of `types` (by default, all)."""
    documents = read_brat(directory)
    available_types = sorted({span.type for document in documents for span in document.spans})
    for name in types or ():
        if name not in available_types:
            suggestion = suggest_name(name, available_types)
            raise InputError(f"{directory} has no entity type {name!r}. {suggestion}")
    if mismatch_count := sum(document.mismatched for document in documents):
        log.warning(
            "Spans omitted because they do not match the text they quote: %d.", mismatch_count
        )
    selected_types = set(types or available_types)
    return [document.text for document in documents], [
        [
            Mention(span.start, span.end, span.type, span.assertion)
            for span in document.spans
            if span.type in selected_types
        ]
        for document in documents
    ]

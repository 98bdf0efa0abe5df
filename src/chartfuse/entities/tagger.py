"""Finds mentions with any Hugging Face token-classification model."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from chartfuse.engines.encoders.encoder import (
    Encoder,
    get_max_window_size,
    group_by_length,
    resolve_encoder_precision,
)
from chartfuse.engines.hub import ModelFiles
from chartfuse.entities.tags import Mention, decode_labels, find_words
from chartfuse.run_context import RunContext
from chartfuse.runtime.cache import compute_cache_key
from chartfuse.runtime.errors import InputError

_MAX_WINDOW_SIZE = 512


def check_tagger(files: ModelFiles) -> ModelFiles:
    """Return `files`, or raise `InputError` if it is not a token-classification model.

    Any other model would load too, but with a randomly initialized output layer.
    """
    architectures = files.read_json("config.json").get("architectures") or []
    if not any(name.endswith("ForTokenClassification") for name in architectures):
        raise InputError(
            f"The model {files.name!r} is not a token-classification model, so it cannot tag "
            "entities. Name another, or train one with `chartfuse entities train`."
        )
    return files


def tag_texts(
    texts: Sequence[str], files: ModelFiles, run_context: RunContext
) -> list[list[Mention]]:
    """Return the mentions that the tagger `files` finds in `texts`, cached in `run_context`."""
    precision = resolve_encoder_precision(run_context.models.precision)
    model_key = compute_cache_key("tags", check_tagger(files).revision, precision)
    key_parts = [(model_key, text) for text in texts]
    run_tagger = partial(_run_tagger, files, run_context)
    results = run_context.map_cached("tagger", key_parts, run_tagger, texts)
    return [[Mention(*mention) for mention in mentions] for mentions in results]


def _run_tagger(
    files: ModelFiles, run_context: RunContext, texts: Sequence[str]
) -> Iterator[dict[int, list[Mention]]]:
    model = run_context.model_pool.get_or_load(
        ("tagger", files.revision),
        lambda: Encoder(files, "AutoModelForTokenClassification", run_context.models.precision),
    )
    for indices in group_by_length(texts):
        yield dict(
            zip(indices, _tag_batch(model, [texts[index] for index in indices]), strict=True)
        )


def _tag_batch(model: Encoder, texts: list[str]) -> Iterator[list[Mention]]:
    window_size = min(_MAX_WINDOW_SIZE, get_max_window_size(model.tokenizer, model.config))
    window_tokenizer = model.create_window_tokenizer(window_size, window_size // 8)
    ids, offsets = window_tokenizer.tokenize_texts(texts)
    windows = window_tokenizer.split_windows(ids)
    label_ids = [np.zeros(len(tokens), np.int64) for tokens in ids]
    for index, logits in model.compute_outputs(windows):
        window = windows[index]
        label_ids[window.text_index][window.text_slice] = logits[window.window_slice].argmax(axis=1)
    names = model.config.id2label
    for text, text_offsets, labels in zip(texts, offsets, label_ids, strict=True):
        words, first_tokens = find_words(text, text_offsets)
        yield decode_labels(words, [names[label] for label in labels[first_tokens].tolist()])

"""`chartfuse entities`: training a Hugging Face tagger, and tagging notes as BRAT files."""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

from chartfuse.engines.encoders.encoder import get_max_window_size, pad_token_ids
from chartfuse.engines.encoders.finetuning import get_default_learning_rate, load_for_tuning
from chartfuse.engines.encoders.window_tokenizer import WindowTokenizer
from chartfuse.engines.hub import ModelFiles, locate_model
from chartfuse.engines.pytorch.devices import select_device
from chartfuse.entities.scores import compute_span_scores
from chartfuse.entities.tagger import tag_texts
from chartfuse.entities.tags import OUTSIDE, PRESENT, Mention, encode_labels, find_words
from chartfuse.outcomes.classification.objective import CrossEntropy
from chartfuse.readers.brat import read_text
from chartfuse.run_context import RunContext
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.storage import write_atomically
from chartfuse.study.overwrite_check import check_unused
from chartfuse.study.study_file import Study
from chartfuse.training.loop import TrainingSchedule, train_network, use_seed

SCORES_FILE = "scores.json"
_WINDOW_LENGTH = 128
"""A mention's context is its sentence. Short windows give more steps for less attention."""
_TEST_FRACTION, _VALIDATION_FRACTION = 0.15, 0.07
_MIN_DOCUMENT_COUNT = 5

_INVALID_FILE_NAME = re.compile(r"[/\\\x00-\x1f]|^\.|^.{200}")


def train_tagger(
    texts: Sequence[str],
    mentions: Sequence[Sequence[Mention]],
    encoder: ModelFiles,
    out: Path,
    *,
    epochs: int = 8,
    learning_rate: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Train a tagger on `texts` and their `mentions`, and return its held-out span scores.

    It is fine-tuned from `encoder` for at most `epochs` and saved in `out`. `learning_rate`
    defaults to one that suits the encoder's width. `seed` determines the split and the training.
    """
    check_unused(out)
    is_test, is_validation = _split_documents(texts, seed)
    tokenizer = encoder.load(AutoTokenizer)
    window_length = min(_WINDOW_LENGTH, get_max_window_size(tokenizer, encoder.load(AutoConfig)))
    tokenizer.model_max_length = window_length
    training_indices = np.flatnonzero(~is_test).tolist()
    token_ids, y, document_indices, tag_names = _build_examples(
        WindowTokenizer(tokenizer, window_length, 0),
        [texts[index] for index in training_indices],
        [mentions[index] for index in training_indices],
    )
    with use_seed(seed):
        model = _create_tagger(encoder, tag_names)

    def forward(rows: np.ndarray) -> Sequence[torch.Tensor]:
        batch = pad_token_ids([token_ids[row] for row in rows], tokenizer.pad_token_id or 0)
        logits = model(batch[0].to(model.device), attention_mask=batch[1].to(model.device)).logits
        # To the training loop, each position of a window is one more label.
        return torch.nn.functional.pad(logits, (0, 0, 0, y.shape[1] - logits.shape[1])).unbind(1)

    learning_rate = learning_rate or 2 * get_default_learning_rate(model.config)
    schedule = TrainingSchedule(
        learning_rate, batch_size=4, epochs=epochs, warmup_steps=min(len(token_ids) // 16, 100)
    )
    objectives = [CrossEntropy(len(tag_names))] * y.shape[1]
    train_network(
        model,
        forward,
        objectives,
        y,
        is_validation[training_indices][document_indices],
        schedule,
        seed,
    )
    with write_atomically(out) as temporary_path:
        model.save_pretrained(temporary_path)
        tokenizer.save_pretrained(temporary_path)
        test_indices = np.flatnonzero(is_test).tolist()
        predicted_mentions = tag_texts(
            [texts[index] for index in test_indices],
            locate_model(str(temporary_path)),
            RunContext(),
        )
        scores = {
            "encoder": encoder.name,
            "documents": {"trained": len(training_indices), "tested": len(test_indices)},
            **compute_span_scores([mentions[index] for index in test_indices], predicted_mentions),
        }
        (temporary_path / SCORES_FILE).write_text(json.dumps(scores, indent=1), encoding="utf-8")
    return scores


def _split_documents(texts: Sequence[str], seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the test and early-stopping documents. Equal `texts` stay together."""
    index_by_text = {
        text: index for index, text in enumerate(sorted(set(filter(str.strip, texts))))
    }
    if len(index_by_text) < _MIN_DOCUMENT_COUNT:
        raise InputError(
            f"A tagger needs at least {_MIN_DOCUMENT_COUNT} different documents, to train on some "
            f"and test on others. There are {len(index_by_text)}."
        )
    permutation = np.random.default_rng(seed).permutation(len(index_by_text))
    rank = np.array(
        [
            permutation[index_by_text[text]] if text in index_by_text else len(permutation)
            for text in texts
        ]
    )
    test_count, validation_count = (
        int(np.ceil(fraction * len(index_by_text)))
        for fraction in (_TEST_FRACTION, _VALIDATION_FRACTION)
    )
    return rank < test_count, (rank >= test_count) & (rank < test_count + validation_count)


def _build_examples(
    window_tokenizer: WindowTokenizer, texts: list[str], mentions: list[Sequence[Mention]]
) -> tuple[list[list[int]], np.ndarray, np.ndarray, list[str]]:
    """Return the tokens, labels and document index of each window, and then the tag names.

    Only the first token of a word has a label; the others have -1.
    """
    token_ids, offsets = window_tokenizer.tokenize_texts(texts)
    frequency = Counter(
        mention.type for document_mentions in mentions for mention in document_mentions
    )
    if not frequency:
        raise InputError("The training documents have no annotated mention to learn from.")
    tag_indices = {OUTSIDE: 0}
    token_labels = [np.full(len(tokens), -1) for tokens in token_ids]
    for text, spans, document_mentions, labels in zip(
        texts, offsets, mentions, token_labels, strict=True
    ):
        words, first_tokens = find_words(text, spans)
        # Of nested mentions the longest is kept, then the rarer type: it says more.
        ranked = sorted(
            document_mentions,
            key=lambda mention: (mention.start - mention.end, frequency[mention.type], mention),
        )
        labels[first_tokens] = [
            tag_indices.setdefault(name, len(tag_indices)) for name in encode_labels(words, ranked)
        ]
    windows = window_tokenizer.split_windows(token_ids)
    y = np.full((len(windows), max(len(window.ids) for window in windows)), -1)
    for row, window in zip(y, windows, strict=True):
        row[window.window_slice] = token_labels[window.text_index][window.text_slice]
    document_indices = np.array([window.text_index for window in windows])
    return [window.ids for window in windows], y, document_indices, list(tag_indices)


def _create_tagger(encoder: ModelFiles, tag_names: list[str]) -> Any:
    model = load_for_tuning(
        encoder,
        AutoModelForTokenClassification,
        id2label=dict(enumerate(tag_names)),
        label2id={name: index for index, name in enumerate(tag_names)},
        ignore_mismatched_sizes=True,
    )
    return model.to(select_device())


def tag_to_brat(
    tagger: str, notes: Path, out: Path, limit: int | None, overrides: list[str] | None
) -> tuple[int, int]:
    """Tag `notes` with `tagger`, write BRAT files to `out`, and count the notes and mentions.

    `notes` is a study, a .txt file or a directory of them. `limit` is the size of a seeded sample,
    and `overrides` sets study keys.
    """
    check_unused(out)
    if notes.suffix == ".toml" or (notes / "study.toml").is_file():
        study = Study.read(notes, overrides)
        texts, run_context = _read_study_notes(study, limit), study.create_run_context()
    else:
        texts, run_context = _read_text_files(notes, limit), RunContext()
    if not texts:
        raise InputError(f"{notes} holds no notes to tag.")
    mentions_by_note = tag_texts(
        list(texts.values()), run_context.model_pool.locate(tagger), run_context
    )
    with write_atomically(out) as temporary_path:
        for (name, text), mentions in zip(texts.items(), mentions_by_note, strict=True):
            (temporary_path / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_path / f"{name}.txt").write_bytes(text.encode())
            (temporary_path / f"{name}.ann").write_bytes(
                "".join(_format_standoff(text, mentions)).encode()
            )
    return len(texts), sum(map(len, mentions_by_note))


def _format_standoff(text: str, mentions: Sequence[Mention]) -> Iterator[str]:
    """Yield the .ann lines of `mentions` in `text`. A line break splits one into fragments."""
    for number, mention in enumerate(mentions, start=1):
        fragments = list(re.compile(r"\S+(?: \S+)*").finditer(text, mention.start, mention.end))
        offsets = ";".join(f"{fragment.start()} {fragment.end()}" for fragment in fragments)
        entity_type, mention_text = (
            "_".join(mention.type.split()),
            " ".join(fragment[0] for fragment in fragments),
        )
        yield f"T{number}\t{entity_type} {offsets}\t{mention_text}\n"
        if mention.assertion != PRESENT:
            yield f"A{number}\t{mention.assertion.title()} T{number}\n"


def _read_study_notes(study: Study, limit: int | None) -> dict[str, str]:
    texts: dict[str, str] = {}
    for name, text in study.read_cohort(limit).notes.select("note_id", "text").iter_rows():
        if _INVALID_FILE_NAME.search(name) or texts.setdefault(name, text) != text:
            raise InputError(
                "Each BRAT file is named by its note_id, and one of them is repeated, too long, or "
                "has a slash or a leading dot. Give the notes plain, distinct identifiers."
            )
    return texts


def _read_text_files(source: Path, limit: int | None) -> dict[str, str]:
    if not source.is_dir():
        if source.suffix != ".txt":
            raise InputError(f"{source} is not a study file, a .txt file or a directory of them.")
        return {source.stem: read_text(source)}
    paths = sorted(source.rglob("*.txt"))
    paths = random.Random(0).sample(paths, min(limit or len(paths), len(paths)))
    return {str(path.relative_to(source).with_suffix("")): read_text(path) for path in paths}

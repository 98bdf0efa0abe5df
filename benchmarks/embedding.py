"""Text and entity embedding against the heart-failure study's baseline, in one run.

    python benchmarks/embedding.py STUDY TAGGER [--notes N] [--slow-notes N]

The baseline reads one note at a time in float32, each window padded to 512 tokens. Both sides get
the same mentions and threads, and start with the model loaded. Chartfuse starts with no cache.
"""

import argparse
import time

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from chartfuse.engines.encoders.encoder import get_default_pooling
from chartfuse.entities.tagger import tag_texts
from chartfuse.features.embedding import Embedder
from chartfuse.run_context import RunContext
from chartfuse.study.study_file import Study

ROUND_COUNT = 3


@torch.inference_mode()
def embed_baseline(model, tokenizer, pooling, text, spans):
    """Return the document vector of `text`, and the sum of the vectors of its `spans`."""
    encoding = tokenizer(
        text,
        max_length=512,
        stride=64,
        padding="max_length",
        truncation=True,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
        return_tensors="pt",
    )
    states = model(encoding["input_ids"], attention_mask=encoding["attention_mask"])[0]
    mask = encoding["attention_mask"][:, :, None]
    windows = (states * mask).sum(1) / mask.sum(1) if pooling == "mean" else states[:, 0]
    starts, ends = encoding["offset_mapping"].unbind(-1)
    mentions = [states[(ends > start) & (starts < end)].mean(0) for start, end, _ in spans]
    return windows.mean(0), sum(mentions, torch.zeros(states.shape[-1]))


def read_clocks():
    return np.array([time.perf_counter(), time.process_time()])


def index_types(mentions):
    type_indices = {}
    return [
        (item.start, item.end, type_indices.setdefault(item.type, len(type_indices)))
        for item in mentions
    ]


def compute_min_cosine(expected, actual):
    expected, actual = torch.stack(expected), torch.tensor(np.stack(actual))
    return torch.cosine_similarity(expected, actual)[expected.any(1)].min().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("tagger")
    parser.add_argument("--notes", type=int, default=60, help="the size of a seeded sample")
    parser.add_argument("--slow-notes", type=int, help="time the baseline on only this many notes")
    options = parser.parse_args()
    study = Study.read(options.study)
    run_context, texts = (
        RunContext(study.models),
        study.read_cohort(options.notes).notes["text"].to_list(),
    )
    spans = [
        index_types(mentions)
        for mentions in tag_texts(texts, run_context.model_pool.locate(options.tagger), run_context)
    ]
    files = run_context.model_pool.get_files("encoder", study.task.language)
    plain = files.load(AutoModel).eval(), files.load(AutoTokenizer), get_default_pooling(files)
    embedder = Embedder(files, run_context, get_default_pooling(files), 512, 64)
    embedder.embed_windows(["Load the model."])
    embed_baseline(*plain, "Load the model.", [])

    # The sides alternate, so that changes in machine load affect both.
    baseline_seconds, chartfuse_seconds = np.zeros(2), np.zeros(2)
    expected, actual = [], []
    for round_index in range(ROUND_COUNT):
        part = texts[round_index::ROUND_COUNT], spans[round_index::ROUND_COUNT]
        baseline_notes = list(zip(*part, strict=True))[
            : options.slow_notes and options.slow_notes // ROUND_COUNT
        ]
        started = read_clocks()
        expected += [embed_baseline(*plain, *note) for note in baseline_notes]
        switched = read_clocks()
        types, windows = embedder.embed_entity_types(*part), embedder.embed_windows(part[0])
        chartfuse_seconds += read_clocks() - switched
        baseline_seconds += switched - started
        pairs = list(zip(windows, types, strict=True))[: len(baseline_notes)]
        actual += [(window.mean(0), sums[:, :-1].sum(0)) for window, sums in pairs]

    baseline_ms, chartfuse_ms = (
        1000 * baseline_seconds / len(expected),
        1000 * chartfuse_seconds / len(texts),
    )
    agreement = map(
        compute_min_cosine, zip(*expected, strict=True), zip(*actual, strict=True), strict=True
    )
    print(f"{files.name}, {torch.get_num_threads()} threads")
    # Fewer busy cores than threads means that something else ran, and the ratio is invalid.
    for name, (wall, cpu), notes in (
        ("one at a time", baseline_ms, expected),
        ("Chartfuse", chartfuse_ms, texts),
    ):
        print(f"{name}: {wall:.1f} ms a note ({len(notes)} notes, {cpu / wall:.2f} cores busy)")
    print("ratio: {:.2f}; in processor time: {:.2f}".format(*baseline_ms / chartfuse_ms))
    print("minimum cosine: documents {:.3f}, entities {:.3f}".format(*agreement))


if __name__ == "__main__":
    main()

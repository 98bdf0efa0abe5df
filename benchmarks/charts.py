"""Summaries of whole charts, against the plain pipeline on the plain loop and on OpenVINO GenAI.

    python benchmarks/charts.py DATA [--model NAME] [--studies NAME ...] [--encounters N]

Each study's sample is evenly spread over its chart sizes. Loading is excluded on all sides.
OpenVINO GenAI runs the plain pipeline's chats with its default precision, and is charged
Chartfuse's time for the images. An agent whose chats exceed --peer-tokens is timed on its median
chat, and scaled by tokens. The plain loop would need hours, so it is timed at several prompt
lengths and summed over those chats.
"""

import argparse
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from charts_plain import (
    STUDIES,
    PlainLoop,
    format_all_results,
    join_notes,
    load_study_and_cohort,
    run_plain_pipeline,
    time_plain_images,
)

from chartfuse.agents import pipeline
from chartfuse.engines.chat_format import ChatFormat
from chartfuse.engines.hub import locate_model
from chartfuse.engines.openvino.engine import CACHE_BLOCK, import_openvino, start_pipeline
from chartfuse.engines.openvino.gguf_conversion import convert_to_gguf
from chartfuse.engines.prompt import get_shared_prefix_length
from chartfuse.engines.settings import PRESETS


def sample_by_size(items, sizes, count):
    """Return `count` of `items`, at evenly spaced quantiles of `sizes`."""
    order = np.argsort(sizes, kind="stable")
    return [items[order[(index + 1) * len(items) // (count + 1)]] for index in range(count)]


@contextmanager
def report_peak_memory(side):
    Path("/proc/self/clear_refs").write_text("5")
    yield
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    print(f"  peak memory, {side}: {int(kilobytes) / 2**20:.1f} GB", flush=True)


class OpenVinoPeer:
    """OpenVINO GenAI, called directly. `seconds` is the time of all its replies."""

    def __init__(self, files, max_tokens):
        self._openvino, self._genai = import_openvino()
        self._engine = start_pipeline(convert_to_gguf(files), properties={})
        self._stop_ids, self._max_tokens = set(ChatFormat(files).stop_ids), max_tokens
        self._run_engine([[9] * 20], [2])
        self.seconds = 0.0

    def generate(self, _agent, prompts):
        if not prompts:
            return []
        sizes, timed = [len(prompt.ids) for prompt in prompts], prompts
        if sum(sizes) > self._max_tokens:
            timed = sample_by_size(prompts, sizes, 1)
        started = time.perf_counter()
        # The shared prefix goes first, or each chat would compute it.
        if shared := get_shared_prefix_length(prompts) // CACHE_BLOCK * CACHE_BLOCK:
            self._run_engine([prompts[0].ids[:shared]], [1])
        prefix_finished = time.perf_counter()
        replies = self._run_engine([x.ids for x in timed], [x.max_tokens for x in timed])
        scale = sum(size - shared for size in sizes) / sum(len(x.ids) - shared for x in timed)
        self.seconds += prefix_finished - started + scale * (time.perf_counter() - prefix_finished)
        print(f"  OpenVINO GenAI ran {len(timed)} of {len(prompts)} chats", flush=True)
        return replies if timed is prompts else [replies[0][: x.max_tokens] for x in prompts]

    def _run_engine(self, sequences, limits):
        stopping = {"eos_token_id": min(self._stop_ids), "stop_token_ids": self._stop_ids}
        configs = [self._genai.GenerationConfig(max_new_tokens=x, **stopping) for x in limits]
        tensors = [self._openvino.Tensor(np.array([ids])) for ids in sequences]
        return [result.m_generation_ids[0] for result in self._engine.generate(tensors, configs)]


def time_chartfuse(study, cohort, run_context):
    """Return the seconds in all, those for images, and the generations."""
    pipeline.locate_agent_models(cohort, study.task, run_context)
    with run_context.timings.measure_stage("other"):
        generations = pipeline.summarize_charts(cohort, study.task, run_context).generations
    stages = run_context.timings.stages
    images = sum(stages[name].seconds for name in ("images", "image-encoder") if name in stages)
    run_context.unload_models()
    return run_context.timings.sum_seconds(), images, generations


def run_study(name, loop, options):
    study, cohort = load_study_and_cohort(options.data, name, [f"models.llm={options.model}"])
    texts = zip(join_notes(cohort), format_all_results(cohort), strict=True)
    sizes, count = [len(notes) + len(results) for notes, results in texts], options.encounters
    cohort = cohort.take(np.unique(sample_by_size(range(len(cohort)), sizes, count)))
    count, paths = len(cohort), cohort.images["path"].to_list()
    print(f"{name}: {count} encounters, {len(paths)} images", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        run_context = study.create_run_context(Path(directory))
        with report_peak_memory("Chartfuse"):
            seconds, image_seconds, generations = time_chartfuse(study, cohort, run_context)
        reports = [
            "\n".join(item.reply for item in generations if item.image and item.row == row)
            for row in range(count)
        ]
        with report_peak_memory("OpenVINO GenAI"):
            peer = OpenVinoPeer(locate_model(options.model), options.peer_tokens)
            chats = run_plain_pipeline(cohort, study.task, run_context, peer.generate, reports)
            peer_seconds, peer = peer.seconds + image_seconds, None
        plain = sum(map(loop.estimate_seconds, chats))
        if paths:
            plain += len(paths) * time_plain_images(paths[:1], study.task, run_context)
    avoidable = sum(loop.estimate_seconds(chat) for chat in chats if chat.is_avoidable)
    replies = [item for item in generations if item.messages and not item.image]
    print(
        f"  chats, prompt and new tokens: Chartfuse {len(replies)},",
        f"{sum(item.prompt_tokens for item in replies)}, {sum(x.new_tokens for x in replies)};",
        f"plain {len(chats)}, {sum(len(chat.prompt.ids) for chat in chats)},",
        sum(len(chat.reply) for chat in chats),
    )
    print(f"  Chartfuse: {seconds / count:.1f} s each")
    for side, total in {
        "plain": plain,
        "plain without its calls on variables alone": plain - avoidable,
        "OpenVINO GenAI": peer_seconds,
    }.items():
        print(f"  {side}: {total / count:.1f} s each, {total / seconds:.1f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=PRESETS["small"]["llm"])
    parser.add_argument("--studies", nargs="+", default=STUDIES)
    parser.add_argument("--encounters", type=int, default=8)
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 1200, 3600])
    parser.add_argument("--peer-tokens", type=int, default=15_000)
    options = parser.parse_args()
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    print(processor, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), "threads")
    with report_peak_memory("plain loop"):
        loop = PlainLoop(locate_model(options.model), options.lengths, 8)
    for name in options.studies:
        run_study(name, loop, options)


if __name__ == "__main__":
    main()

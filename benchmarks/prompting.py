"""Direct prompting, against the plain transformers loop generating an answer to the same chats.

    python benchmarks/prompting.py STUDY... [--limit 96] [--plain 8]

The plain loop stops at the model's end token, or after the 16 tokens that `answer = "free"` allows.
It gets a systematic sample of the chats, sorted by length. Neither time includes loading.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import torch
import transformers

from chartfuse.agents.charts import format_notes, format_structured_data, join_nonempty
from chartfuse.agents.client import LanguageModelClient
from chartfuse.engines.chat_format import ChatFormat
from chartfuse.methods.learners.prompted import PromptedSettings
from chartfuse.methods.learners.questions import Question
from chartfuse.outcomes.targets import build_targets
from chartfuse.study.study_file import Study


def compare_engines(path, options, directory):
    study = Study.read(path)
    cohort, run_context = study.read_cohort(options.limit), study.create_run_context(directory)
    question = Question.create(study.task, build_targets(study.task, cohort).labels[0])
    llm = LanguageModelClient(run_context)
    charts = map(
        join_nonempty, zip(format_structured_data(cohort), format_notes(cohort), strict=True)
    )
    chats = [question.build_chat(chart) for chart in charts]
    llm.score_options("prompting", chats, question.options)
    seconds = run_context.timings.sum_seconds() / len(chats)

    model = llm.files.load(transformers.AutoModelForCausalLM, dtype=torch.float32)
    greedy = {"max_new_tokens": PromptedSettings().max_tokens, "do_sample": False}
    model.generate(torch.tensor([[9] * 20]), **greedy)
    step = len(chats) // options.plain
    sample = sorted(ChatFormat(llm.files).encode_chats(chats), key=len)[step // 2 :: step]
    started, generated_count = time.perf_counter(), 0
    for ids in map(torch.tensor, sample):
        output_ids = model.generate(ids[None], attention_mask=torch.ones_like(ids)[None], **greedy)
        generated_count += output_ids.shape[1] - len(ids)
    baseline_seconds = (time.perf_counter() - started) / len(sample)
    print(
        f"{path.name}: {sum(map(len, sample)) / len(sample):.0f} tokens read and "
        f"{generated_count / len(sample):.0f} generated; Chartfuse {seconds:.3f} s, "
        f"plain {baseline_seconds:.2f} s, {baseline_seconds / seconds:.1f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", type=Path, nargs="+")
    parser.add_argument("--limit", type=int, default=96)
    parser.add_argument("--plain", type=int, default=8)
    options = parser.parse_args()
    for path in options.studies:
        with tempfile.TemporaryDirectory() as directory:
            compare_engines(path, options, Path(directory))
    print(f"peak memory: {resource.getrusage(0).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()

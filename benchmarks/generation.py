"""Generation against the plain transformers loop and OpenVINO GenAI called directly, in one run.

    python benchmarks/generation.py NOTES.csv [--images DIRECTORY] [--model NAME]

Each chat has 298 shared tokens and about 216 of its own, cut from the `text` column, and gets
exactly 64 new tokens. Models are loaded and warmed first. Every round has new own tokens and a new
shared prefix, so no implementation gets a cache hit. The plain loop's time is the same for each
prompt, so it runs on a sample of them.
"""

import argparse
import resource
import statistics
import time
from pathlib import Path

import numpy as np
import polars as pl
import torch
import transformers

from chartfuse.engines.chat_format import ChatFormat
from chartfuse.engines.hub import locate_model
from chartfuse.engines.openvino.engine import OpenVinoEngine, import_openvino, start_pipeline
from chartfuse.engines.openvino.gguf_conversion import convert_to_gguf
from chartfuse.engines.prompt import Prompt, StoppingCriteria
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.engines.pytorch.transformers_engine import TransformersEngine
from chartfuse.engines.pytorch.vision import VisionModel
from chartfuse.engines.settings import PRESETS
from chartfuse.readers.images import load_image

NEW_TOKENS = 64
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
IMAGE_PROMPT = "Describe the findings on this chest X-ray."


def sample_prompts(notes, chat_format, count, seed):
    generator = np.random.default_rng(seed)

    def sample_passage(token_count):
        (ids,) = chat_format.encode([" ".join(generator.choice(notes, 20))])
        return chat_format.decode(ids[:token_count])

    system = {"role": "system", "content": sample_passage(290)}
    chats = [
        [system, {"role": "user", "content": sample_passage(generator.integers(150, 270))}]
        for _ in range(count)
    ]
    return [Prompt(ids, NEW_TOKENS) for ids in chat_format.encode_chats(chats)]


def wrap_engine(engine):
    def generate(prompts):
        replies = {}
        for batch in engine.generate(prompts, StoppingCriteria(stop_on_loop=False)):
            replies |= batch
        return [replies[index] for index in range(len(prompts))]

    return generate


def create_plain_loop(files):
    model = files.load(transformers.AutoModelForCausalLM, dtype=torch.float32)

    def generate_reply(prompt):
        ids = torch.tensor([prompt.ids])
        return model.generate(ids, attention_mask=torch.ones_like(ids), **GREEDY)[0, -NEW_TOKENS:]

    return lambda prompts: [generate_reply(prompt).tolist() for prompt in prompts]


def create_openvino_baseline(files):
    openvino, genai = import_openvino()
    pipeline = start_pipeline(convert_to_gguf(files))
    config = genai.GenerationConfig(max_new_tokens=NEW_TOKENS, ignore_eos=True, eos_token_id=0)

    def generate(prompts):
        tensors = [openvino.Tensor(np.array([prompt.ids])) for prompt in prompts]
        # The first prompt runs alone, so that the others find the shared prefix in the cache.
        pipeline.generate(tensors[:1], [genai.GenerationConfig(max_new_tokens=1, eos_token_id=0)])
        return [
            result.m_generation_ids[0]
            for result in pipeline.generate(tensors, [config] * len(tensors))
        ]

    return generate


def time_per_item(generate, items):
    start_time = time.perf_counter()
    results = generate(items)
    seconds = (time.perf_counter() - start_time) / len(items)
    if {len(ids) for ids in results} != {NEW_TOKENS}:
        raise RuntimeError("An implementation generated an unexpected number of tokens.")
    return seconds, results


def benchmark_text(options):
    files = locate_model(options.model)
    chat_format, notes = ChatFormat(files), pl.read_csv(options.notes)["text"].to_list()
    implementations = {
        "plain loop": create_plain_loop(files),
        "OpenVINO GenAI directly": create_openvino_baseline(files),
        "openvino engine": wrap_engine(OpenVinoEngine(convert_to_gguf(files))),
        "transformers engine, fp32": wrap_engine(TransformersEngine(Decoder.load(files, "fp32"))),
    }
    for generate in implementations.values():
        generate([Prompt(list(range(100, 120)), NEW_TOKENS)])
    seconds, matches = {name: [] for name in implementations}, []
    for seed in range(options.rounds):
        prompts, replies = sample_prompts(notes, chat_format, options.chats, seed), {}
        for name, generate in implementations.items():
            item_seconds, replies[name] = time_per_item(
                generate, prompts[: options.plain] if name == "plain loop" else prompts
            )
            seconds[name].append(item_seconds)
        pairs = zip(replies["plain loop"], replies["transformers engine, fp32"], strict=False)
        matches += [expected == actual for expected, actual in pairs]
    medians = {name: statistics.median(item_seconds) for name, item_seconds in seconds.items()}
    for name, median in medians.items():
        rounds = ", ".join(f"{item_seconds:.2f}" for item_seconds in seconds[name])
        print(f"{name}: {median:.2f} s a chat ({rounds}), {medians['plain loop'] / median:.1f}x")
    ratio = medians["OpenVINO GenAI directly"] / medians["openvino engine"]
    print(f"openvino engine against OpenVINO GenAI directly: {ratio:.2f}x")
    print(f"fp32 gave the plain loop's tokens in {sum(matches)} of {len(matches)} chats")


def benchmark_images(options):
    files, paths = locate_model(PRESETS["tiny"]["vision"]), sorted(options.images.iterdir())[:16]
    processor = files.load(transformers.AutoProcessor)
    baseline = files.load(transformers.AutoModelForImageTextToText, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "text", "text": IMAGE_PROMPT}]
    chat = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )

    def describe_with_defaults(path):
        inputs = processor(text=[chat], images=[[load_image(path)]], return_tensors="pt")
        return baseline.generate(**inputs, **GREEDY)[0, -NEW_TOKENS:]

    model = VisionModel(files)
    generate = wrap_engine(TransformersEngine(model.decoder))

    def describe_with_chartfuse(paths):
        messages = [{"role": "user", "content": IMAGE_PROMPT}]
        encoded = model.encode(map(load_image, paths))
        return generate(
            [model.format.build_prompt(messages, [tokens], NEW_TOKENS) for tokens in encoded]
        )

    describe_with_chartfuse(paths[:1])
    baseline_seconds, _ = time_per_item(
        lambda paths: [*map(describe_with_defaults, paths)], paths[:2]
    )
    seconds, _ = time_per_item(describe_with_chartfuse, paths)
    print(
        f"X-ray: {baseline_seconds:.1f} s by the model's defaults, {seconds:.2f} s ours, "
        f"{baseline_seconds / seconds:.1f}x"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notes", type=Path)
    parser.add_argument("--images", type=Path, help="a directory of X-rays")
    parser.add_argument("--model", default=PRESETS["tiny"]["llm"])
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--plain", type=int, default=4, help="chats per round for the plain loop")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    if options.rounds:
        benchmark_text(options)
    if options.images:
        benchmark_images(options)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")


if __name__ == "__main__":
    main()

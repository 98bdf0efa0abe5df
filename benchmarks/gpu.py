"""Measurements on a CUDA GPU, with random weights and tokens, so that nothing is downloaded.

    python benchmarks/gpu.py [speed] [memory] [invariance]

`speed` compares generation with transformers' `generate` and `generate_batch`, on the same bf16
weights of Llama-3-8B's shape. Every reply runs to its limit. The plain loop takes the same time for
each item of a workload, so it runs on a sample. `memory` is the peak of a LoRA step, and
`invariance` counts the replies that depend on their batch. Both use Qwen3-4B's shape. The script
needs only PyTorch, transformers and PEFT.
"""

import argparse
import functools
import gc
import operator
import time

import numpy as np
import torch
import transformers

from chartfuse.engines.hub_kernels import disable_hub_kernels
from chartfuse.engines.prompt import Prompt, StoppingCriteria
from chartfuse.engines.pytorch.decoder import PackedDecoder
from chartfuse.engines.pytorch.paged_engine import PagedEngine
from chartfuse.training import lora

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
QWEN3_4B = {
    "vocab_size": 151936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
PREFIX_LENGTH = 298
WORKLOADS = {
    # Name: the item count, the item count for the plain loop, and an item's stages, each as
    # (chat count, tokens after the shared prefix, new tokens).
    "a chat of 216 own and 64 new tokens": (1024, 4, [(1, 216, 64)]),
    "an encounter of 5,000 tokens in two parts": (64, 1, [(2, 2500, 256), (1, 512, 256)]),
    "an encounter of 5,000 tokens in one chat": (64, 1, [(1, 5000, 256)]),
    "that chat alone": (1, 1, [(1, 5000, 256)]),
}


def time_per_item(generate, item_count, stages):
    # The seed depends on the workload, so that no prompt is in a prefix cache already.
    generator, elapsed = np.random.default_rng([item_count, *np.ravel(stages)]), 0.0
    for chat_count, suffix_length, new_token_count in stages:
        prefix = generator.integers(0, 128000, PREFIX_LENGTH).tolist()
        suffixes = generator.integers(0, 128000, (item_count * chat_count, suffix_length)).tolist()
        prompts = [Prompt(prefix + ids, new_token_count) for ids in suffixes]
        torch.cuda.synchronize()
        start_time = time.perf_counter()
        replies = generate(prompts)
        elapsed += time.perf_counter() - start_time
        if [len(ids) for ids in replies] != [new_token_count] * len(prompts):
            raise RuntimeError("An implementation generated an unexpected number of tokens.")
    return elapsed / item_count


def create_model(config, dtype=torch.bfloat16):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def generate_replies(engine, prompts):
    batches = engine.generate(prompts, StoppingCriteria(stop_on_loop=False))
    return [ids for _, ids in sorted(reply for batch in batches for reply in batch.items())]


def measure_memory():
    """Print the peak memory of one training step on 4,096 tokens, with adapters on every layer."""
    decoder = PackedDecoder(create_model(transformers.Qwen3Config(**QWEN3_4B)))
    layer_count = len(decoder.body.layers)
    torch.cuda.reset_peak_memory_stats()
    with lora.attach_adapters(decoder, layer_count, 8, 16, 0.05, 0) as layers:
        layers.train()
        lora.compute_last_states(decoder, [Prompt(range(4096))], [], layer_count).sum().backward()
    print(f"LoRA on every layer, 4,096 tokens: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")


def measure_invariance():
    """Print how many of 16 replies change when their batch of 64 prompts does."""
    generator = np.random.default_rng(0)
    prefix = generator.integers(0, 128000, PREFIX_LENGTH).tolist()
    prompts = [
        Prompt(prefix + generator.integers(0, 128000, length).tolist(), 32)
        for length in generator.integers(20, 600, 64)
    ]
    for dtype in (torch.bfloat16, torch.float32):
        model = create_model(transformers.Qwen3Config(**QWEN3_4B), dtype)
        engine = PagedEngine(model)
        expected = generate_replies(engine, prompts)[:16]
        for name, replies in {
            "repeated": generate_replies(engine, prompts),
            "reversed": generate_replies(engine, prompts[::-1])[::-1],
            "alone": [generate_replies(engine, [prompt])[0] for prompt in prompts[:16]],
        }.items():
            print(f"{dtype}, {name}: {sum(map(operator.ne, expected, replies))} of 16 differ")


def time_generate_batch(model):
    """Return the seconds per item of `model.generate_batch` for each workload, after a warm-up."""

    def generate(prompts):
        ids = [list(prompt.ids) for prompt in prompts]
        outputs = model.generate_batch(
            ids, greedy, persistent_manager=True, max_new_tokens=prompts[0].max_tokens
        )
        return [output.generated_tokens for output in outputs.values()]

    greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=256)
    seconds = {}
    for name, (item_count, _, stages) in WORKLOADS.items():
        time_per_item(generate, 2, stages)  # The manager sizes its cache by the first batch.
        seconds[name] = time_per_item(generate, item_count, stages)
        print(f"{name}: generate_batch {seconds[name]:.4f} s")
        model.destroy_cached_continuous_batching_manager()
    return seconds


def measure_speed():
    """Print the seconds per item of each implementation, for each workload."""
    model = create_model(transformers.LlamaConfig(**LLAMA_3_8B))

    def generate_baseline(prompts):
        replies = []
        for prompt in prompts:
            ids = torch.tensor([prompt.ids], device="cuda")
            greedy = {"max_new_tokens": prompt.max_tokens, "do_sample": False, "eos_token_id": None}
            output = model.generate(ids, attention_mask=torch.ones_like(ids), **greedy)
            replies.append(output[0, len(prompt.ids) :].tolist())
        return replies

    # cuDNN's attention plans again for each length, which would inflate the speedup.
    torch.backends.cuda.enable_cudnn_sdp(False)
    time_per_item(generate_baseline, 1, [(1, 100, 8)])
    baseline_seconds = {
        name: time_per_item(generate_baseline, baseline_count, stages)
        for name, (_, baseline_count, stages) in WORKLOADS.items()
    }
    peer_seconds = time_generate_batch(model)
    gc.collect()
    torch.cuda.empty_cache()
    generate_chartfuse = functools.partial(generate_replies, PagedEngine(model))
    time_per_item(generate_chartfuse, 2, [(1, 100, 8)])
    for name, (item_count, _, stages) in WORKLOADS.items():
        torch.cuda.reset_peak_memory_stats()
        seconds = time_per_item(generate_chartfuse, item_count, stages)
        peak = torch.cuda.max_memory_allocated() / 2**30
        print(
            f"{name}: plain {baseline_seconds[name]:.2f} s, ours {seconds:.4f} s, "
            f"{baseline_seconds[name] / seconds:.1f}x, "
            f"{peer_seconds[name] / seconds:.1f}x generate_batch, {peak:.0f} GB at most"
        )


def main():
    parts = {"speed": measure_speed, "memory": measure_memory, "invariance": measure_invariance}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    names = parser.parse_args().parts or parts
    disable_hub_kernels()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in names:
        parts[name]()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()

"""The CUDA path in bf16, compared with the reference model in fp32."""

import contextlib

import numpy as np
import pytest
import torch
import transformers as hf

from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch import transformers_engine
from chartfuse.engines.pytorch.attention import PackedSequences
from chartfuse.engines.pytorch.decoder import Decoder, load_model
from chartfuse.engines.pytorch.paged_engine import PagedEngine
from chartfuse.engines.pytorch.transformers_engine import TransformersEngine, create_engine
from chartfuse.outcomes.classification.objective import CrossEntropy
from chartfuse.training import loop, lora
from tests.engines.prompts import create_random_prompts, generate_replies
from tests.tiny_models import DECODERS, UNPACKED_DECODERS, create_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


def compute_token_ranks(files, prompts, replies):
    """Return the rank of each generated token under the fp32 model; 0 is the most probable."""
    model, token_ranks = files.load(hf.AutoModelForCausalLM, dtype=torch.float32), []
    for prompt, ids in zip(prompts, replies, strict=True):
        logits = model(torch.tensor([[*prompt.ids, *ids[:-1]]])).logits[0, -len(ids) :]
        token_ranks += (logits > logits[range(len(ids)), ids][:, None]).sum(1).tolist()
    return np.array(token_ranks)


@contextlib.contextmanager
def limit_gpu_memory(megabytes):
    torch.cuda.empty_cache()
    max_bytes = torch.cuda.memory_reserved() + megabytes * 2**20
    torch.cuda.set_per_process_memory_fraction(max_bytes / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("architecture", DECODERS)
@pytest.mark.parametrize(("prefix_length", "slot_count"), [(0, 5), (20, 5), (20, 1), (40, 256)])
def test_each_reply_follows_its_own_prompt(
    tiny_decoder, monkeypatch, architecture, prefix_length, slot_count
):
    monkeypatch.setitem(transformers_engine._MAX_SLOTS, "cuda", slot_count)
    files, prompts = (
        locate_model(tiny_decoder(architecture)),
        create_random_prompts(30, prefix_length, 30),
    )
    prompts.append(Prompt([*prompts[0].ids, *range(6, 606)], 9))
    ranks = compute_token_ranks(
        files, prompts, generate_replies(TransformersEngine(Decoder.load(files)), prompts)
    )
    # Rounding swaps near ties of a random model. A wrong key would give any of 768 ranks.
    assert np.mean(ranks == 0) > 0.8
    assert ranks.max() < 10


@pytest.mark.parametrize("model_type", UNPACKED_DECODERS)
def test_an_unpacked_architecture_generates_and_trains(model_type, tmp_path):
    create_model(model_type, **UNPACKED_DECODERS[model_type]).save_pretrained(tmp_path)
    files, prompts = locate_model(str(tmp_path)), create_random_prompts(9, 5)
    decoder = Decoder.load(files)
    ranks = compute_token_ranks(files, prompts, generate_replies(create_engine(decoder), prompts))
    assert np.mean(ranks < 3) > 0.8
    with lora.attach_adapters(decoder, 3, 8, 16, 0.0, 0) as top:
        lora.compute_last_states(decoder, prompts, [], 3)[:, 0].sum().backward()
        assert all(weight.grad.any() for name, weight in top.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("architecture", DECODERS)
def test_each_reply_of_the_paged_engine_follows_its_own_prompt(tiny_decoder, architecture):
    files, prompts = locate_model(tiny_decoder(architecture)), create_random_prompts(30, 20, 30)
    replies = generate_replies(PagedEngine(load_model(files), max_memory_percent=0.1), prompts)
    ranks = compute_token_ranks(files, prompts, replies)
    assert np.mean(ranks == 0) > 0.8
    assert ranks.max() < 10


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
def test_bf16_gradients_match_fp32_gradients(tiny_decoder, architecture):
    files, prompts, gradients = (
        locate_model(tiny_decoder(architecture)),
        create_random_prompts(6, 0),
        [],
    )
    for precision in ("bf16", "fp32"):
        decoder, layout = Decoder.load(files, precision), PackedSequences(prompts)
        embedded = decoder.embed_prompts(prompts).requires_grad_()
        decoder(embedded, layout)[layout.last_indices, 0].sum().backward()
        gradients.append(embedded.grad.float())
    assert (gradients[0] - gradients[1]).norm() < 0.2 * gradients[1].norm()


def test_generation_recovers_from_a_real_out_of_memory_error(tiny_llm):
    files, generator = locate_model(tiny_llm), np.random.default_rng(0)
    prompts = [Prompt(generator.integers(6, 700, 3000).tolist(), 3) for _ in range(256)]
    engine = TransformersEngine(Decoder.load(files))
    with limit_gpu_memory(300):
        replies = generate_replies(engine, prompts)
    assert engine._max_slots < 256
    assert compute_token_ranks(files, prompts[::32], replies[::32]).max() < 10


def test_training_recovers_from_a_real_out_of_memory_error(tiny_llm):
    decoder, generator = Decoder.load(locate_model(tiny_llm)), np.random.default_rng(0)
    prompts = [Prompt(generator.integers(6, 700, 1000).tolist()) for _ in range(72)]
    y, held_out = generator.integers(0, 2, (72, 1)), np.arange(72) < 8
    batch_sizes = []

    def forward(rows):
        batch_sizes.append(len(rows))
        return [lora.compute_last_states(decoder, [prompts[index] for index in rows], [], 3)[:, :2]]

    with lora.attach_adapters(decoder, 3, 8, 16, 0.0, 0) as adapted_layers, limit_gpu_memory(400):
        (risks,) = loop.train_network(
            adapted_layers,
            forward,
            [CrossEntropy(2)],
            y,
            held_out,
            loop.TrainingSchedule(1e-3, 64, 2),
            0,
        )
    assert batch_sizes.count(64) == 1
    assert np.isfinite(risks[:8]).all()

import pytest
import torch
import transformers as hf

from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import Prompt, StoppingCriteria
from chartfuse.engines.pytorch import transformers_engine
from chartfuse.engines.pytorch.decoder import Decoder, load_model
from chartfuse.engines.pytorch.paged_engine import PagedEngine
from chartfuse.engines.pytorch.transformers_engine import TransformersEngine
from tests.engines.prompts import create_random_prompts, generate_replies
from tests.tiny_models import DECODERS


def generate_reference(files, prompts):
    model = files.load(hf.AutoModelForCausalLM, dtype=torch.float32)
    replies = []
    for prompt in prompts:
        ids = torch.tensor([prompt.ids])
        options = {"max_new_tokens": prompt.max_tokens, "do_sample": False, "eos_token_id": None}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        replies.append(output[0, len(prompt.ids) :].tolist())
    return replies


@pytest.mark.parametrize("architecture", DECODERS)
@pytest.mark.parametrize("prefix_length", [0, 20])
def test_fp32_tokens_equal_those_of_transformers_generate(
    tiny_decoder, monkeypatch, architecture, prefix_length
):
    monkeypatch.setattr(transformers_engine, "_DEFAULT_MAX_SLOTS", 5)
    files, prompts = (
        locate_model(tiny_decoder(architecture)),
        create_random_prompts(14, prefix_length),
    )
    prompts.append(Prompt([*prompts[0].ids, *range(6, 606)], 3))
    engine = TransformersEngine(Decoder.load(files, "fp32"))
    assert generate_replies(engine, prompts) == generate_reference(files, prompts)


def create_paged_engine(files):
    return PagedEngine(
        load_model(files, "fp32"), page_size=16, num_blocks=128, max_batch_tokens=128
    )


@pytest.mark.parametrize("architecture", DECODERS)
def test_the_paged_engine_gives_the_tokens_of_transformers_generate(tiny_decoder, architecture):
    files, prompts = locate_model(tiny_decoder(architecture)), create_random_prompts(6, 40)
    engine = create_paged_engine(files)
    assert generate_replies(engine, prompts) == generate_reference(files, prompts)


def test_the_paged_engine_ends_replies_as_the_other_engine_does(tiny_llm):
    files, prompts = locate_model(tiny_llm), create_random_prompts(4, 5, 40)
    criteria = StoppingCriteria(frozenset(generate_reference(files, prompts[:1])[0][-1:]))
    expected, replies = (
        {index: ids for batch in engine.generate(prompts, criteria) for index, ids in batch.items()}
        for engine in (TransformersEngine(Decoder.load(files, "fp32")), create_paged_engine(files))
    )
    assert replies == expected
    assert len(replies[0]) < prompts[0].max_tokens


def test_the_paged_engine_raises_a_failure(tiny_llm):
    with pytest.raises(RuntimeError, match=r"[Gg]eneration"):
        generate_replies(create_paged_engine(locate_model(tiny_llm)), [Prompt([10**6], 2)])


def test_running_out_of_memory_halves_the_batch_and_loses_nothing(tiny_llm, monkeypatch):
    files, prompts = locate_model(tiny_llm), create_random_prompts(12, 5)
    engine = TransformersEngine(Decoder.load(files, "fp32"))
    expected, decode_step = (
        generate_replies(engine, prompts),
        transformers_engine.KVCache.decode_step,
    )

    def decode_small_batches(kv_cache, tokens):
        if len(tokens) > 3:
            raise torch.OutOfMemoryError
        return decode_step(kv_cache, tokens)

    monkeypatch.setattr(transformers_engine.KVCache, "decode_step", decode_small_batches)
    assert generate_replies(engine, prompts) == expected


def test_next_token_logits_equal_those_of_the_model(tiny_llm):
    files, prompts = locate_model(tiny_llm), create_random_prompts(5, 10)
    ((_, scores),) = Decoder.load(files, "fp32").compute_next_token_logits(prompts, [7, 9])
    model = files.load(hf.AutoModelForCausalLM, dtype=torch.float32)
    expected = [model(torch.tensor([prompt.ids])).logits[0, -1, [7, 9]] for prompt in prompts]
    assert torch.allclose(scores, torch.stack(expected), atol=1e-4)

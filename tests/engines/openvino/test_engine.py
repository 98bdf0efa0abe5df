import numpy as np
import pytest

from chartfuse.engines.hub import locate_model
from chartfuse.engines.openvino import engine, gguf_conversion
from chartfuse.engines.openvino.engine import OpenVinoEngine, import_openvino
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.engines.pytorch.transformers_engine import TransformersEngine
from tests.engines.prompts import create_random_prompts, generate_replies


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_openvino_runs_the_same_model_in_eight_bits(tiny_decoder, tmp_path, architecture):
    files, prompts = (
        locate_model(tiny_decoder(architecture)),
        create_random_prompts(80, 40, max_tokens=2),
    )
    gguf_conversion._write_gguf(files, tmp_path / "model.gguf")
    actual = generate_replies(OpenVinoEngine(tmp_path / "model.gguf"), prompts)
    assert [len(ids) for ids in actual] == [prompt.max_tokens for prompt in prompts]
    # Rounding swaps near ties of a random model; a wrong layout would agree on almost none.
    expected = generate_replies(TransformersEngine(Decoder.load(files, "fp32")), prompts)
    assert (
        np.mean(
            [
                actual_ids[0] == expected_ids[0]
                for actual_ids, expected_ids in zip(actual, expected, strict=True)
            ]
        )
        > 0.7
    )


@pytest.mark.parametrize("prefix_length", [20, 32, 45])
def test_openvino_never_gives_one_chat_the_content_of_another(tiny_llm, tmp_path, prefix_length):
    """The chats share a prefix, and diverge within one block of the prefix cache."""
    gguf_conversion._write_gguf(locate_model(tiny_llm), tmp_path / "model.gguf")
    prefix, suffixes = (
        list(range(100, 100 + prefix_length)),
        np.random.default_rng(0).integers(6, 700, (90, 6)),
    )
    prompts = [
        Prompt([*prefix, 7 + (index == 89), *ids], 3) for index, ids in enumerate(suffixes.tolist())
    ]
    actual = generate_replies(OpenVinoEngine(tmp_path / "model.gguf"), prompts)
    # This pipeline has no prefix cache, so no chat can reuse the blocks of another.
    openvino, genai = import_openvino()
    uncached_pipeline = genai.ContinuousBatchingPipeline(
        tmp_path / "model.gguf",
        genai.Tokenizer(tmp_path),
        genai.SchedulerConfig(),
        "CPU",
        **engine._FLOAT32_ARITHMETIC,
    )
    greedy = genai.GenerationConfig(max_new_tokens=3, ignore_eos=True, eos_token_id=0)
    expected = uncached_pipeline.generate(
        [openvino.Tensor(np.array([prompt.ids])) for prompt in prompts], [greedy] * 90
    )
    assert actual == [result.m_generation_ids[0] for result in expected]


def test_a_reply_depends_on_neither_its_batch_nor_earlier_requests(tiny_llm, tmp_path):
    gguf_conversion._write_gguf(locate_model(tiny_llm), tmp_path / "model.gguf")
    prompts = create_random_prompts(40, 45, max_tokens=24)
    expected = generate_replies(OpenVinoEngine(tmp_path / "model.gguf"), prompts)
    used_engine = OpenVinoEngine(tmp_path / "model.gguf")
    for _ in range(2):
        assert [generate_replies(used_engine, [prompt])[0] for prompt in prompts] == expected
    assert generate_replies(used_engine, prompts[::-1]) == expected[::-1]

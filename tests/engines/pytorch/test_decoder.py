"""Each architecture against transformers' own forward pass, with small random weights."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf

from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import ImageEmbedding, Prompt, StoppingCriteria
from chartfuse.engines.pytorch.decoder import PACKED_ARCHITECTURES, Decoder, create_decoder
from chartfuse.engines.pytorch.devices import select_dtype
from chartfuse.engines.pytorch.pooling import LayerPooler
from chartfuse.engines.pytorch.transformers_engine import create_engine
from chartfuse.training import lora
from tests.engines.prompts import create_random_prompts, generate_replies
from tests.tiny_models import GEMMA, SHAPE, UNPACKED_DECODERS, create_model

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
}
OPTIONS = {
    "cohere2": {"logit_scale": 0.0625, "sliding_window": 24},
    "gemma": {"head_dim": 16},
    "gemma3_text": {**GEMMA, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 8.0},
    "ministral": {"head_dim": 16, "sliding_window": 24},
    "mistral": {"sliding_window": 24},
    "mixtral": {"sliding_window": 24, "num_local_experts": 4},
    "olmo3": {"sliding_window": 24},
    "phi3": {"sliding_window": 24},
    "phi3 longrope": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 40},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **UNPACKED_DECODERS,
}
PROMPTS = [Prompt(prompt.ids, 4) for prompt in create_random_prompts(3, 5)]


@pytest.fixture(scope="module", params=sorted({*PACKED_ARCHITECTURES, *OPTIONS}))
def model(request):
    return create_model(request.param.split()[0], **OPTIONS.get(request.param, {}))


@torch.no_grad()
def run_reference(model, ids):
    return model(torch.tensor([ids]), use_cache=False, output_hidden_states=True)


def test_logits_equal_those_of_the_model(model):
    batches = create_decoder(copy.deepcopy(model)).compute_next_token_logits(PROMPTS, [7, 8, 9])
    expected = [run_reference(model, prompt.ids).logits[0, -1, 7:10] for prompt in PROMPTS]
    np.testing.assert_allclose(torch.cat([logits for _, logits in batches]), expected, atol=1e-4)


def test_replies_are_the_most_probable_tokens_of_the_model(model):
    replies = generate_replies(create_engine(create_decoder(copy.deepcopy(model))), PROMPTS)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = run_reference(model, [*prompt.ids, *reply[:-1]]).logits
        assert reply == logits[0, -4:].argmax(-1).tolist()


def test_frozen_and_tuned_states_equal_those_of_the_model(model):
    decoder = create_decoder(copy.deepcopy(model))
    expected = [run_reference(model, prompt.ids).hidden_states[-1][0, -1] for prompt in PROMPTS]
    frozen = list(next(lora.compute_frozen_states(decoder, PROMPTS, 2)).values())
    np.testing.assert_allclose([states[-1] for states in frozen], expected, atol=1e-4)
    with lora.attach_adapters(decoder, 2, 4, 8, 0.0, 0):
        tuned = lora.compute_last_states(decoder, PROMPTS, frozen, 2)
    np.testing.assert_allclose(tuned.detach(), expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma4_text", "llama4_text", "qwen3_5_text"])
def test_checkpointing_saves_memory_and_changes_no_gradient(model_type, monkeypatch):
    decoder = create_decoder(create_model(model_type, **OPTIONS.get(model_type, {})))
    layer_count, gradients, saved_counts = len(decoder.body.layers), [], []
    for plain_layer_count in (1, layer_count):
        monkeypatch.setattr(lora, "_LAYERS_WITHOUT_CHECKPOINTS", plain_layer_count)
        saved = []
        with lora.attach_adapters(decoder, layer_count, 4, 8, 0.0, 0) as top:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor, saved=saved: saved.append(tensor) or tensor, lambda tensor: tensor
            ):
                states = lora.compute_last_states(decoder, PROMPTS[:2], [], layer_count)
            states[:, 0].sum().backward()
            weights = [weight for name, weight in top.named_parameters() if "lora_B" in name]
            gradients.append([weight.grad for weight in weights])
        saved_counts.append(len(saved))
    assert saved_counts[0] < 0.6 * saved_counts[1]
    assert all(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("model_type", "text_type", "vision_options"),
    [
        ("gemma4", "gemma4_text", {"num_key_value_heads": 2, "position_embedding_size": 16}),
        ("llama4", "llama4_text", {"projector_input_dim": 32, "projector_output_dim": 32}),
        ("mistral3", "ministral3", {"model_type": "pixtral"}),
        ("qwen3_5", "qwen3_5_text", {"depth": 1, "num_heads": 2}),
    ],
)
def test_a_multimodal_checkpoint_loads_as_a_text_model(
    model_type, text_type, vision_options, tmp_path
):
    vision_shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = hf.AutoConfig.for_model(
        model_type,
        text_config={"model_type": text_type, "vocab_size": 768, **SHAPE}
        | OPTIONS.get(text_type, {}),
        vision_config={**vision_shape, "num_attention_heads": 2, **vision_options},
    )
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    decoder = Decoder.load(locate_model(str(tmp_path)), "fp32")
    ((_, logits),) = decoder.compute_next_token_logits(PROMPTS[:1], [7, 8, 9])
    expected = run_reference(model, PROMPTS[0].ids).logits[:, -1, 7:10]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("model_type", ["falcon_h1", "gemma4_text", "qwen3_5_text"])
def test_mean_states_of_a_middle_layer_equal_those_of_the_model(model_type, tmp_path):
    options = OPTIONS.get(
        model_type, {"mamba_d_ssm": 128, "mamba_d_state": 8, "mamba_chunk_size": 16}
    )
    create_model(model_type, **options).bfloat16().save_pretrained(tmp_path)
    files, texts = locate_model(str(tmp_path)), [prompt.ids for prompt in PROMPTS]
    (means,) = LayerPooler(files, [2]).compute_means(texts, 1)
    model = files.load(hf.AutoModelForCausalLM, dtype=torch.bfloat16).float()
    for index, ids in enumerate(texts):
        states = run_reference(model, [1, *ids]).hidden_states[2][:, 1:]
        np.testing.assert_allclose(means[index], torch.rms_norm(states, [64]).mean(1), atol=1e-4)


def test_a_cpu_with_bfloat16_instructions_gets_float32_by_default(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert select_dtype(torch.device("cpu")) == torch.float32


def test_sequential_generation_ignores_the_models_penalties_and_ends_at_a_stop_token(tmp_path):
    model = create_model("lfm2", **OPTIONS["lfm2"])
    (expected,) = generate_replies(create_engine(Decoder(model)), PROMPTS[:1])
    model.generation_config.update(do_sample=True, suppress_tokens=expected)
    model.save_pretrained(tmp_path)
    engine = create_engine(Decoder.load(locate_model(str(tmp_path)), "fp32"))
    criteria = StoppingCriteria(frozenset(expected[2:3]))
    assert generate_replies(engine, PROMPTS[:1], criteria) == [expected[:2]]


def test_sequential_generation_reads_images_as_the_packed_engine_does():
    image = ImageEmbedding(2, np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32))
    prompts = [Prompt(range(6, 12), 5, [image]), Prompt(range(6, 12), 5)]
    replies = generate_replies(create_engine(Decoder(create_model("llama"))), prompts)
    assert replies == generate_replies(
        create_engine(create_decoder(create_model("llama"))), prompts
    )
    assert replies[0] != replies[1]

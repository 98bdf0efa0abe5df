import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image

from chartfuse.engines.hub import locate_model
from chartfuse.engines.prompt import StoppingCriteria
from chartfuse.engines.pytorch.transformers_engine import TransformersEngine
from chartfuse.engines.pytorch.vision import VisionFormat, VisionModel
from chartfuse.runtime.errors import InputError

CHAT = [{"role": "user", "content": "Describe what this image shows, and then sum up in brief."}]


def create_noise_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 50, 3), np.uint8))


def test_gemma_replies_equal_those_of_transformers_generate(tiny_vision):
    files, images = locate_model(tiny_vision), [create_noise_image(seed) for seed in range(4)]
    model = VisionModel(files, "fp32")
    prompts = [model.format.build_prompt(CHAT, [tokens], 12) for tokens in model.encode(images)]
    replies = {}
    for batch in TransformersEngine(model.decoder).generate(
        prompts, StoppingCriteria(stop_on_loop=False)
    ):
        replies |= batch

    processor = files.load(hf.AutoProcessor)
    reference = files.load(hf.AutoModelForImageTextToText, dtype=torch.float32)
    parts = [{"type": "image"}, {"type": "text", "text": CHAT[0]["content"]}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    for index, image in enumerate(images):
        inputs = processor(text=[text], images=[[image]], return_tensors="pt")
        output = reference.generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)
        assert replies[index] == output[0, -12:].tolist()
    assert len({tuple(ids) for ids in replies.values()}) > 1


def test_smolvlm_uses_one_tile_for_any_image_size():
    vision = VisionFormat(locate_model("HuggingFaceTB/SmolVLM-256M-Instruct"))
    pixels = vision.preprocess_images([Image.new("RGB", (3000, 2500)), create_noise_image(0)])[
        "pixel_values"
    ]
    assert pixels.shape == (2, 1, 3, 512, 512)
    injection = [{"role": "user", "content": "<image> <end_of_utterance>"}]
    prompt = vision.build_prompt(injection, [np.zeros((64, 576))])
    assert prompt.ids.count(0) == 64
    assert sum(token in vision.stop_ids for token in prompt.ids) == 1


def test_a_text_only_model_is_rejected(tiny_llm):
    with pytest.raises(InputError, match="architecture qwen3"):
        VisionFormat(locate_model(tiny_llm))

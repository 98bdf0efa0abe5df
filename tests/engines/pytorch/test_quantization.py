import torch
from safetensors.torch import save_file

from chartfuse.engines.hub import locate_model
from chartfuse.engines.openvino import gguf_conversion
from chartfuse.engines.pytorch.decoder import Decoder
from chartfuse.engines.settings import ModelSettings
from chartfuse.methods.learners import lora_tuner
from chartfuse.run_context import RunContext
from tests.tiny_models import create_model


def test_the_predictor_has_eight_bits_on_cuda_only_if_requested(tiny_llm, monkeypatch):
    monkeypatch.setattr(lora_tuner, "select_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(lora_tuner.importlib.util, "find_spec", lambda _: True)
    files, run_context = locate_model(tiny_llm), RunContext(ModelSettings())
    for options in ({}, {"eight_bit": True}):
        settings = lora_tuner.LoraSettings(**options)
        tuner = lora_tuner.LoraTuner.create(files, settings, run_context, 0)
        assert tuner.is_quantized == bool(options)


def test_fp8_weights_are_dequantized(tmp_path):
    model = create_model("qwen3", head_dim=16)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    model.config.save_pretrained(tmp_path)
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = torch.ones_like(weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 32 for size in weights[name].shape], 0.5)
    save_file(weights, tmp_path / "model.safetensors")
    files = locate_model(str(tmp_path))
    weight = Decoder.load(files, "fp32").body.layers[0].mlp.up_proj.weight
    assert (weight.dtype, weight.unique().tolist()) == (torch.float32, [0.5])
    assert not gguf_conversion.is_convertible(files)

import os
import sys

import torch
from safetensors.torch import save_file
from transformers.quantizers import quantizer_mxfp4

from chartfuse.engines.hub import locate_model
from chartfuse.engines.hub_kernels import disable_hub_kernels
from chartfuse.engines.prompt import Prompt
from chartfuse.engines.pytorch.decoder import Decoder
from tests.tiny_models import UNPACKED_DECODERS, create_model

# The real package queries the hub only on a CPU with AVX-512 bf16, in this way.
FAKE_BITSANDBYTES = """
try:
    from kernels import get_kernel
except ImportError:
    get_kernel = None
"""


def test_transformers_and_bitsandbytes_cannot_fetch_kernels(monkeypatch, tmp_path):
    from transformers.integrations import hub_kernels

    (tmp_path / "bitsandbytes.py").write_text(FAKE_BITSANDBYTES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes", raising=False)
    monkeypatch.setitem(os.environ, "USE_HUB_KERNELS", "YES")
    assert hub_kernels._kernels_enabled()

    disable_hub_kernels()

    assert sys.modules.pop("bitsandbytes").get_kernel is None
    assert not hub_kernels._kernels_enabled()
    assert callable(__import__("kernels").get_kernel)


def test_mxfp4_weights_are_dequantized_where_transformers_would_fetch_a_kernel(
    monkeypatch, tmp_path
):
    model = create_model("gpt_oss", **UNPACKED_DECODERS["gpt_oss"])
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    weights = model.state_dict()
    for name in [name for name in weights if name.endswith("_proj")]:
        expert_count, input_width, output_width = weights.pop(name).shape
        shape = (expert_count, output_width, input_width // 32)
        # Each byte is two 4-bit values of 1.0, and each block's scale is 2 ** (125 - 127).
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0x22, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(shape, 125, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors")
    # With CUDA and Triton, transformers does not check whether hub kernels are enabled.
    monkeypatch.setattr(
        quantizer_mxfp4.Mxfp4HfQuantizer, "validate_environment", lambda *_, **__: None
    )

    decoder = Decoder.load(locate_model(str(tmp_path)), "fp32")

    assert decoder.body.layers[0].mlp.experts.down_proj.unique().tolist() == [0.25]
    assert next(decoder.compute_next_token_logits([Prompt([7, 8])], [9]))[1].isfinite().all()

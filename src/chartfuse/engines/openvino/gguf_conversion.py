"""Conversion of a model's weights to an 8-bit GGUF file for OpenVINO, once per revision."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from chartfuse.engines.hub import ModelFiles
from chartfuse.runtime.progress import log
from chartfuse.runtime.storage import write_atomically

_QUANTIZATION_BLOCK = 32


def is_convertible(files: ModelFiles) -> bool:
    """Return whether OpenVINO's GGUF reader, which ignores unknown options, reproduces `files`."""
    config = files.read_json("config.json")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        config.get("model_type") in ("llama", "qwen2", "qwen3")
        and rope.get("rope_type", rope.get("type", "default")) == "default"
        and config.get("hidden_act", "silu") == "silu"
        and not any(
            config.get(key)
            for key in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")
        )
        and config["hidden_size"] % _QUANTIZATION_BLOCK
        == config["intermediate_size"] % _QUANTIZATION_BLOCK
        == 0
    )


def convert_to_gguf(files: ModelFiles) -> Path:
    """Return the path of the GGUF file for `files`, converting the weights at first use."""
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("chartfuse", "gguf", files.revision) / "model-q8_0.gguf"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                log.info("Converting %s for OpenVINO (once).", files.name)
                with write_atomically(path) as temporary_path:
                    _write_gguf(files, temporary_path)
    return path


def _write_gguf(files: ModelFiles, path: Path) -> None:
    import gguf
    from transformers import AutoConfig

    config = files.load(AutoConfig)
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    _write_metadata(writer, config)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers
    )
    quantization = gguf.GGMLQuantizationType.Q8_0
    for name, weight in _read_weights(files, config):
        if (gguf_name := names.get_name(name, try_suffixes=(".weight", ".bias"))) is None:
            continue
        if weight.ndim == 2:
            writer.add_tensor(
                gguf_name, gguf.quantize(weight, quantization), raw_dtype=quantization
            )
        else:
            writer.add_tensor(gguf_name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_metadata(writer: Any, config: Any) -> None:
    from chartfuse.engines.pytorch.decoder import get_head_width

    width = get_head_width(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _read_weights(files: ModelFiles, config: Any) -> Iterator[tuple[str, np.ndarray]]:
    from safetensors import safe_open

    head_counts = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for shard in sorted(files.directory.glob("*.safetensors")):
        with safe_open(shard, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                weight = tensors.get_tensor(name).float().numpy()
                head_count = (
                    head_counts.get(name.split(".")[-2]) if config.model_type == "llama" else None
                )
                if head_count:
                    # GGUF's Llama interleaves the two rotary halves of each head.
                    halves = weight.reshape(head_count, 2, -1, weight.shape[1])
                    weight = halves.swapaxes(1, 2).reshape(weight.shape)
                yield name, weight

"""A real llama.cpp server on loopback, for the tests and the benchmarks. `make llama` installs it.

with serve_model("HuggingFaceTB/SmolLM2-135M-Instruct", "--parallel", "16") as endpoint: ...
"""

import json
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import gguf
from huggingface_hub import cached_assets_path

from chartfuse.engines.hub import ModelFiles, locate_model
from chartfuse.engines.openvino import gguf_conversion
from chartfuse.runtime.storage import write_atomically

EXECUTABLE = Path(__file__).parents[1] / ".tools" / "llama" / "bin" / "llama-server"
_TEXT_PREFIX, _VISION_PREFIXES = "model.text_model.", ("model.vision_model.", "model.connector.")


@contextmanager
def serve_model(name, *options):
    """Serve the Llama, Qwen or SmolVLM model `name` in 8 bits, and yield the endpoint."""
    files = locate_model(name)
    weights = ["--model", _get_or_write(files, "text.gguf", _write_text)]
    if "vision_config" in files.read_json("config.json"):
        weights += ["--mmproj", _get_or_write(files, "projector.gguf", _write_projector)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--offline", "--alias", name]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            [EXECUTABLE, *weights, *address, *options], stdout=log, stderr=log
        )
        try:
            while not _is_ready(port):
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"llama-server ended:\n{log.read().decode()[-3000:]}")
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()
            server.wait()


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


def _get_or_write(files, name, write):
    path = cached_assets_path("chartfuse", "llama-server", files.revision) / name
    if not path.exists():
        with write_atomically(path) as temporary_path:
            writer = write(files)
            writer.write_header_to_file(temporary_path)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
    return path


def _write_text(files):
    """Return a GGUF writer with OpenVINO's weights, plus the tokenizer and the chat template."""
    with tempfile.TemporaryDirectory() as directory:
        reader = gguf.GGUFReader(
            gguf_conversion.convert_to_gguf(_extract_language_model(files, Path(directory)))
        )
    writer = gguf.GGUFWriter(None, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    tokenizer = files.read_json("tokenizer.json")
    control = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    vocabulary = {index: token for token, index in tokenizer["model"]["vocab"].items()} | control
    ids = range(files.text_config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if "Digits" in str(tokenizer["pre_tokenizer"]) else "gpt-2")
    writer.add_token_list([vocabulary.get(index, f"[unused {index}]") for index in ids])
    token_types = gguf.TokenType
    writer.add_token_types(
        [token_types.CONTROL if index in control else token_types.NORMAL for index in ids]
    )
    gguf.SpecialVocab(files.directory, load_merges=True).add_to_gguf(writer, quiet=True)
    return writer


def _extract_language_model(files, directory):
    """Return the text decoder of `files` as a separate model, written to `directory` if needed."""
    from safetensors.torch import load_file, save_file

    if "vision_config" not in files.read_json("config.json"):
        return files
    weights = load_file(files.directory / "model.safetensors")
    text_weights = {
        name.replace(_TEXT_PREFIX, "model."): tensor
        for name, tensor in weights.items()
        if not name.startswith(_VISION_PREFIXES)
    }
    save_file(text_weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(files.text_config))
    return ModelFiles(files.name, directory, f"{files.revision}-text")


def _write_projector(files):
    """Return a GGUF writer with SmolVLM's image encoder, with image tiling disabled."""
    from safetensors.torch import load_file

    config, preprocessing = (
        files.read_json("config.json"),
        files.read_json("preprocessor_config.json"),
    )
    vision = config["vision_config"]
    writer = gguf.GGUFWriter(None, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(files.text_config["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)
    writer.add_vision_image_mean(preprocessing["image_mean"])
    writer.add_vision_image_std(preprocessing["image_std"])
    writer.add_vision_preproc_image_size(vision["image_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    quantization = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in load_file(files.directory / "model.safetensors").items():
        if name.startswith(_VISION_PREFIXES):
            weight, gguf_name = tensor.float().numpy(), names.get_name(name, (".weight", ".bias"))
            if weight.ndim == 2 and "embeddings" not in name:
                writer.add_tensor(
                    gguf_name, gguf.quantize(weight, quantization), raw_dtype=quantization
                )
            else:
                writer.add_tensor(gguf_name, weight)
    return writer

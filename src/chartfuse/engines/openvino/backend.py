"""The OpenVINO back end. Importing this module does not load OpenVINO."""

import importlib.util

from chartfuse.engines.hub import ModelFiles
from chartfuse.engines.local import LocalBackend
from chartfuse.engines.openvino import gguf_conversion
from chartfuse.engines.prompt import Engine
from chartfuse.engines.settings import ModelSettings
from chartfuse.runtime.errors import InputError
from chartfuse.runtime.extras import describe_missing_module

_FLOAT32_BYTES = 4


class OpenVinoBackend(LocalBackend):
    """Runs Llama and Qwen models on a CPU, with int8 weights."""

    @classmethod
    def is_default_for(cls, files: ModelFiles, settings: ModelSettings) -> bool:
        """Return whether there is no GPU, `files` is supported, and `settings` set no precision."""
        from chartfuse.engines.pytorch.devices import select_device

        return (
            settings.precision == "auto"
            and is_openvino_installed()
            and gguf_conversion.is_convertible(files)
            and select_device().type == "cpu"
        )

    def describe_generation(self) -> dict[str, str]:
        """Return the engine's name and precision. Raise `InputError` if it cannot run the model."""
        if not is_openvino_installed():
            cause = describe_missing_module("openvino_genai")
            raise InputError(f'models.engine = "openvino": {cause} Or set models.engine = "auto".')
        if not gguf_conversion.is_convertible(self.files):
            raise InputError(
                f"models.engine: OpenVINO cannot run {self.files.name!r}. It takes Llama, Qwen2 "
                'and Qwen3 models without rotary scaling. Set models.engine = "auto".'
            )
        return {"engine": "openvino", "precision": "int8", "arithmetic": "float32"}

    def load_engine(self) -> Engine:
        """Load the model into a new engine, converting it to GGUF at first use."""
        from chartfuse.engines.openvino.engine import OpenVinoEngine

        config = self.files.text_config
        head_count = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // head_count
        layer_width = (config.get("num_key_value_heads") or head_count) * head_width
        token_bytes = 2 * _FLOAT32_BYTES * config["num_hidden_layers"] * layer_width
        return OpenVinoEngine(gguf_conversion.convert_to_gguf(self.files), token_bytes)


def is_openvino_installed() -> bool:
    """Return whether OpenVINO GenAI can be imported."""
    return importlib.util.find_spec("openvino_genai") is not None

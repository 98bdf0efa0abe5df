"""The `[models]` table: the model for each role, and the engine that runs it."""

import ctypes
import functools
import os
import re
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_serializer, field_validator, model_validator

from chartfuse.runtime.errors import suggest_name
from chartfuse.runtime.settings import Settings

Role = Literal["llm", "predictor", "vision", "encoder", "tagger"]
Preset = Literal["standard", "small", "tiny"]

ENGINES = {
    "openvino": "chartfuse.engines.openvino.backend:OpenVinoBackend",
    "transformers": "chartfuse.engines.pytorch.backend:TransformersBackend",
    "openai": "chartfuse.engines.openai.backend:OpenAiBackend",
}
"""The `Backend` for each value of `models.engine`, in the order in which "auto" tries them."""

_SMALL_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PRESETS: dict[str, dict[str, str]] = {
    "standard": {
        "llm": "Qwen/Qwen3-4B-Instruct-2507",
        "vision": "HuggingFaceTB/SmolVLM-Instruct",
        "encoder": "thomas-sounack/BioClinical-ModernBERT-base",
        "encoder.fr": "doctolib-lab/doctobert-fr-base",
        "tagger": "blaze999/Medical-NER",
        "tagger.fr": "medkit/DrBERT-CASM2",
    },
    "small": {
        "llm": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "vision": _SMALL_VISION,
        "encoder": "sentence-transformers/all-mpnet-base-v2",
        "encoder.fr": _MULTILINGUAL,
    },
    "tiny": {
        "llm": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "vision": _SMALL_VISION,
        "encoder": "sentence-transformers/all-MiniLM-L6-v2",
        "encoder.fr": _MULTILINGUAL,
    },
}

PARAMETER_COUNTS = {
    PRESETS[preset][role]: count
    for preset, counts in {
        "standard": {
            "llm": 4e9,
            "vision": 2.2e9,
            "encoder": 1.1e8,
            "encoder.fr": 1.1e8,
            "tagger": 8.6e7,
            "tagger.fr": 8.6e7,
        },
        "small": {"llm": 1.7e9, "encoder": 8.5e7},
        "tiny": {"llm": 1.2e8, "vision": 2.3e8, "encoder": 1.1e7, "encoder.fr": 2.2e7},
    }.items()
    for role, count in counts.items()
}
"""The approximate number of weights applied to each token, for runtime estimates."""


CONNECTION_KEYS = frozenset(
    {"endpoint", "vision_endpoint", "api_key_env", "concurrency", "timeout", "retries"}
)
"""The keys that configure the connection to a server. They are never saved or reported."""


@functools.cache
def detect_default_preset() -> Preset:
    """Return "standard" if PyTorch can use a CUDA GPU, and "small" otherwise."""
    try:
        # Importing PyTorch takes seconds, and without the driver it cannot find a GPU.
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return "small"
    import torch

    return "standard" if torch.cuda.is_available() else "small"


class ModelSettings(Settings):
    """The pretrained models of a study, and how they are run."""

    preset: Preset | None = None
    """The default model for each role. The default preset is `standard` with a CUDA GPU, and
    `small` otherwise. Each of the next five keys overrides one model with a hub name or a local
    directory."""
    llm: str | None = None
    """The chat model that the specialists and the aggregator use."""
    predictor: str | None = None
    """The causal language model that MoMA fine-tunes. By default it is the same as `llm`."""
    vision: str | None = None
    """The vision-language model that reads images."""
    encoder: str | None = None
    """The text encoder that turns notes into vectors."""
    tagger: str | None = None
    """A token-classification model that finds entities in notes without annotations."""
    engine: str = Field(default="auto", json_schema_extra={"enum": ["auto", *ENGINES]})
    """The engine that generates text. `auto` selects OpenVINO on a CPU if it supports the model,
    and `transformers` otherwise. `openai` sends requests to your own server at `endpoint`."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The numeric precision of PyTorch models. `auto` selects bf16 only on a GPU that has it."""
    trust_remote_code: bool = False
    """Whether a model's own Python code may run. A saved model never turns this on."""
    endpoint: str | None = None
    """The address of the `openai` engine's server, such as `http://127.0.0.1:8000/v1`."""
    vision_endpoint: str | None = None
    """The address of the server for images, if it differs from `endpoint`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the server's key."""
    concurrency: int = Field(default=16, ge=1, le=1024)
    """The maximum number of concurrent requests to the server."""
    timeout: float = Field(default=300, gt=0)
    """The number of seconds to wait for data from the server before a request times out."""
    retries: int = Field(default=6, ge=0)
    """The maximum number of retries after a dropped connection, a timeout, or a transient HTTP
    status such as 429 or 500."""
    server_tokenizer: bool = True
    """Whether token counts and the context length come from the server, if it provides them.
    Otherwise a chart's length is overestimated, so long charts are condensed sooner."""
    request: dict[str, Any] = {}  # noqa: RUF012  (pydantic copies defaults)
    """Extra fields for each request to the server, such as `{ reasoning_effort = "none" }`."""

    @field_serializer("preset")
    def _resolve_preset(self, preset: Preset | None) -> Preset:
        """Saved models and reports record the preset that was used, on whichever machine."""
        return preset or detect_default_preset()

    @field_validator("engine")
    @classmethod
    def _validate_engine(cls, name: str) -> str:
        if name != "auto" and name not in ENGINES:
            raise ValueError(f"there is no such engine. {suggest_name(name, ['auto', *ENGINES])}")
        return name

    @field_validator("endpoint", "vision_endpoint")
    @classmethod
    def _validate_endpoint(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if (
            not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~%:-]*)?", url)
            or urlsplit(url).port == 0
        ):
            raise ValueError(
                "write it as http://HOST:PORT/v1 or https://..., with no password and no query. "
                "A key goes in the environment variable that models.api_key_env names."
            )
        return url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")

    @field_validator("api_key_env")
    @classmethod
    def _validate_key_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("give the name of an environment variable, and not the key itself.")
        return name

    @model_validator(mode="after")
    def _check_endpoint_is_used(self) -> Self:
        if self.engine == "auto" and (self.endpoint or self.vision_endpoint):
            raise ValueError('an endpoint is used only with engine = "openai". Set that too.')
        return self

    def get_model_name(self, role: Role, language: str = "en") -> str | None:
        """Return the model for `role` and `language`, or None if no key or preset names one."""
        if name := getattr(self, role):
            return str(name)
        if role == "predictor":
            return self.get_model_name("llm", language)
        preset = PRESETS[self._resolve_preset(self.preset)]
        return preset.get(f"{role}.{language}", preset.get(role))

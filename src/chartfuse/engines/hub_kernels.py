"""Prevents libraries from downloading and running compute kernels from the model hub."""

import importlib.util
import logging
import os
import sys
from typing import Any

_METHODS_WITH_HUB_KERNELS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def disable_hub_kernels() -> None:
    """Disable the downloads of transformers and bitsandbytes. Call it before loading a model."""
    os.environ["USE_HUB_KERNELS"] = "NO"
    if "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    # bitsandbytes ignores that variable and queries the hub at import, which PEFT triggers. It
    # uses its own kernel, and logs a warning, when the `kernels` package cannot be imported.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def get_dequantization_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return the `from_pretrained` options under which the model with `config` needs no hub kernel.

    On CUDA, transformers fetches one for gpt-oss's MXFP4 weights despite `USE_HUB_KERNELS`.
    """
    import transformers

    method = (config.get("quantization_config") or {}).get("quant_method")
    if method not in _METHODS_WITH_HUB_KERNELS:
        return {}
    config_class = getattr(transformers, _METHODS_WITH_HUB_KERNELS[method])
    return {"quantization_config": config_class(dequantize=True)}

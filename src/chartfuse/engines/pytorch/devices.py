"""Selection of PyTorch's device and precision."""

import torch


def select_device() -> torch.device:
    """Return a CUDA or Apple GPU if one is available, and otherwise the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def select_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return the dtype for `precision`; for "auto", bfloat16 on a GPU that supports it natively.

    A CPU gets float32, because bfloat16 rounds coarsely enough to make results depend on the batch.
    Emulated bfloat16 is far slower than float32, and float16 overflows in some models.
    """
    if precision != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)
    return torch.bfloat16 if is_native else torch.float32


def resolve_precision(precision: str) -> str:
    """Return "float32" or "bfloat16": the meaning of the setting `precision` on this machine."""
    return str(select_dtype(select_device(), precision)).removeprefix("torch.")

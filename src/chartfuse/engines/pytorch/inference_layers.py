"""Faster layers for a network that will not be trained."""

from typing import Any

import torch
from torch import Tensor, nn

_TYPICAL_BATCH_SIZE = 64
_STANDARD_RMS_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


class _PrepackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(
            layer.weight.detach(), _TYPICAL_BATCH_SIZE
        )
        self._bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows, self._weight, self._bias, "none", [], "")


def optimize_for_inference(network: nn.Module) -> None:
    """Replace layers of `network` in place with faster ones that cannot be trained.

    On a CPU, a linear layer reorders its weights at each call, which takes a third of a decoding
    step. On a GPU, an RMS norm launches seven kernels instead of one.
    """
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear and _can_prepack(layer.weight):
                setattr(parent, name, _PrepackedLinear(layer))
            elif type(layer).__name__ in _STANDARD_RMS_NORMS and next(layer.parameters()).is_cuda:
                setattr(parent, name, _create_fused_norm(layer))


def _create_fused_norm(layer: Any) -> nn.Module:
    norm = nn.RMSNorm(layer.weight.shape, layer.variance_epsilon)
    norm.weight = layer.weight
    return norm


def _can_prepack(weight: Tensor) -> bool:
    return (
        weight.device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and (weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )

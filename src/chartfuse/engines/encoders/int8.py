"""Linear layers in 8-bit integers, which x86 processors multiply over twice as fast as floats.

Each token has its own scale and the products are exact, so a note's result does not depend on its
batch. PyTorch's dynamic quantization lacks that property, since a batch shares one scale.
"""

import threading

import torch
from torch import Tensor, nn

_MAX_WEIGHT = 63
"""Seven bits: AVX2 adds pairs of products in 16 bits, which eight-bit weights would overflow."""


def is_supported() -> bool:
    """Return whether this CPU has the AVX instructions that the int8 kernels need."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX")


class _InputQuantizer(threading.local):
    """Quantizes a layer's input. The query, key and value layers share one input and its result."""

    def __init__(self) -> None:
        self._source: Tensor | None = None

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        if inputs is not self._source:
            max_magnitude = torch.maximum(
                inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)
            )
            scale = max_magnitude.clamp_(min=1e-8).div_(127)
            # The kernel takes unsigned bytes, but PyTorch vectorises only the signed cast.
            # Flipping the top bit adds the 128.
            shifted = inputs.div(scale).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
            self._source, self._quantized = inputs, (shifted, scale)
        return self._quantized


class Int8Linear(nn.Module):
    """An int8 replacement for `layer`, whose inputs are quantized by `quantizer`."""

    def __init__(self, layer: nn.Linear, quantizer: _InputQuantizer) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self._scales = weight.abs().amax(1).clamp(min=1e-8) / _MAX_WEIGHT
        quantized = (weight / self._scales[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(quantized, None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.long)
        self._bias = torch.zeros(len(weight)) if layer.bias is None else layer.bias.detach()
        self._quantize_input = quantizer

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the layer's float32 output for `inputs`."""
        quantized, scale = self._quantize_input(inputs)
        product = torch.ops.onednn.qlinear_pointwise(
            *(quantized.flatten(0, -2), 1.0, 128),
            *(self._packed, self._scales, self._zero_points, None),
            *(1.0, 0, torch.float32, "none", [], ""),
        ).view(*inputs.shape[:-1], -1)
        return torch.addcmul(self._bias, product, scale, out=product)


def quantize_linear_layers(model: nn.Module) -> None:
    """Replace the linear layers of the float32 `model` in place."""
    quantizer = _InputQuantizer()
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, Int8Linear(child, quantizer))

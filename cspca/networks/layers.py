"""Convolution and normalisation that stay in channels-last memory, where PyTorch's own would leave it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from analysis.prepared import SEQUENCES
from cspca.networks.winograd import convolve_in_tiles, repays_tiling

_ONES = (1, 1, 1)
_NUMBERS_IN_A_SLAB = 2**20


def is_exporting() -> bool:
    """Whether a graph is being recorded for another runtime, which knows only standard operators."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def without_autocast(tensor: Tensor) -> AbstractContextManager:
    """A block in which `tensor`'s device computes in the types that it is given."""
    # Even an idle autocast block would be recorded in an exported graph, and slow the exporter down.
    kind = tensor.device.type
    return torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()


def channels_last(tensor: Tensor) -> Tensor:
    """In the memory order that 3D convolutions run fastest in, except while exporting."""
    return tensor if is_exporting() else tensor.to(memory_format=torch.channels_last_3d)


def convolve(inputs: Tensor, weight: Tensor, stride: tuple[int, ...] = _ONES) -> Tensor:
    """A bias-free 3x3x3 convolution, padded by one voxel."""
    if is_exporting():
        # Given no bias, the ONNX exporter makes one of a shape that ONNX Runtime rejects.
        return F.conv3d(inputs, weight, weight.new_zeros(len(weight)), stride, padding=1)
    if not uses_one_dnn(inputs):
        return F.conv3d(inputs, channels_last(weight), None, stride, padding=1)
    if stride == _ONES and repays_tiling(inputs):
        return convolve_in_tiles(inputs, weight)
    # For one float32 sample with few channels or slices, F.conv3d picks a kernel 2 to 4 times slower.
    return torch.mkldnn_convolution(inputs, channels_last(weight), None, _ONES, stride, _ONES, 1)


def uses_one_dnn(inputs: Tensor) -> bool:
    """Whether oneDNN's float32 convolution can be called directly. The compiler picks its own."""
    is_plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and not torch.compiler.is_compiling() and torch.backends.mkldnn.is_available()


def instance_norm(inputs: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Batch norm of one sample is instance norm, and has channels-last kernels in both directions."""
    if is_exporting():
        return F.instance_norm(inputs, weight=weight, bias=bias)
    if weight is None and inputs.element_size() == 2:
        # Without float32 terms, the CPU kernel rounds each channel's mean and scale to 16 bits.
        weight = torch.ones(inputs.shape[1], device=inputs.device)
    if len(inputs) == 1:
        return F.batch_norm(inputs, None, None, weight, bias, training=True)
    return torch.cat([instance_norm(sample, weight, bias) for sample in inputs.split(1)])


class ConvBlock(nn.Module):
    """Twice: convolution, instance norm without affine terms, leaky ReLU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(in_channels, out_channels, 3, padding=1, bias=False)
        self.second = nn.Conv3d(out_channels, out_channels, 3, padding=1, bias=False)

    def forward(self, inputs: Tensor) -> Tensor:
        # A scan's contrast is small beside its mean, and would lose most of its digits in 16 bits.
        with without_autocast(inputs) if self.first.in_channels <= len(SEQUENCES) else nullcontext():
            hidden = _activated(inputs, self.first)
        return _activated(hidden, self.second)


def _activated(inputs: Tensor, convolution: nn.Conv3d) -> Tensor:
    return F.leaky_relu_(instance_norm(convolve(channels_last(inputs), convolution.weight)))


class Float32Conv(nn.Conv3d):
    """A 1x1x1 output layer in float32 under any autocast: 16-bit logits would tie the scores of cases."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias=bias)

    def forward(self, inputs: Tensor) -> Tensor:
        with without_autocast(inputs):
            return pointwise(inputs.float(), self)


def pointwise(inputs: Tensor, convolution: nn.Conv3d) -> Tensor:
    """Apply a 1x1x1 convolution as the one matrix product that it is in channels-last memory."""
    if uses_one_dnn(inputs) and not is_exporting():  # On AMD's processors, twice as fast as MKL's product.
        weight, bias = convolution.weight, convolution.bias
        return torch.mkldnn_convolution(inputs, weight, bias, (0, 0, 0), _ONES, _ONES, 1)
    return F.linear(inputs.movedim(1, -1), convolution.weight.flatten(1), convolution.bias).movedim(-1, 1)


def voxelwise(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which must not mix slices. A CPU takes a few at a time, to work in its cache."""
    if is_exporting() or not inputs[0].is_cpu:
        return function(*inputs)
    count = -(-inputs[0].numel() // _NUMBERS_IN_A_SLAB)
    slabs = zip(*(tensor.chunk(count, dim=2) for tensor in inputs), strict=True)
    return torch.cat([function(*slab) for slab in slabs], dim=2)


def channel_means(inputs: Tensor) -> Tensor:
    """Over each sample's voxels, in float32. Long rows of numbers add up three times as fast in 16 bits."""
    rows = inputs.movedim(1, -1).flatten(3).flatten(1, 2)
    # On a CPU, `mean` first copies bfloat16 to float32. A sum could overflow float16.
    by_column = rows.sum(1).float() / rows.shape[1] if rows.dtype == torch.bfloat16 else rows.mean(1).float()
    return by_column.reshape(len(inputs), -1, inputs.shape[1]).mean(1)

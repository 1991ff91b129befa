"""The paper's nnU-Nets: a small four-level U-Net, bare or with three gated branches at each encoder level."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.gate import GatedBranches
from cspca.networks.layers import ConvBlock
from cspca.networks.skeleton import EncoderDecoder, lesion_output

WIDTHS = (32, 64, 128, 256)


class UpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(2 * width, width, 2, stride=2)
        self.block = ConvBlock(2 * width, width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        upsampled = self.up(coarse)
        if upsampled.shape != skip.shape:
            upsampled = F.interpolate(upsampled, skip.shape[2:], mode="trilinear")
        return self.block(torch.cat([upsampled, skip.to(upsampled.dtype)], dim=1))


class NnUNet(EncoderDecoder):
    feature_channels = WIDTHS[:3]

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(self._level(width, first=width == WIDTHS[0]) for width in WIDTHS[:3])
        self.down = nn.ModuleList(nn.Conv3d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(WIDTHS))
        self.bottom = ConvBlock(WIDTHS[3], WIDTHS[3])
        self.decoder = nn.ModuleList(UpBlock(width) for width in WIDTHS[:3])
        self.output = lesion_output(WIDTHS[0])
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def _level(self, width: int, *, first: bool) -> nn.Module:
        return ConvBlock(3 if first else width, width)


class MigfNnUNet(NnUNet):
    trains_with_modality_dropout = True

    def _level(self, width: int, *, first: bool) -> nn.Module:
        branches = [ConvBlock(1 if first else width, width) for _ in range(3)]
        return GatedBranches(branches, width, isolated=first)

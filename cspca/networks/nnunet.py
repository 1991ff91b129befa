"""Four-level U-Nets: the paper's, bare or with three gated branches at each level, and a narrow one."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.base import Features
from cspca.networks.gate import GatedBranches
from cspca.networks.layers import ConvBlock
from cspca.networks.skeleton import EncoderDecoder, lesion_output

WIDTHS = (32, 64, 128, 256)
COMPACT_WIDTHS = (16, 32, 64, 128)


class UpBlock(nn.Module):
    """Doubles the resolution, and merges in the skip connection."""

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
    """The bare U-Net, with `widths` channels from the finest level to the coarsest."""

    def __init__(self, widths: tuple[int, int, int, int] = WIDTHS) -> None:
        super().__init__()
        self.feature_channels = widths[:3]
        self.encoder = nn.ModuleList(self._level(width, first=width == widths[0]) for width in widths[:3])
        self.down = nn.ModuleList(nn.Conv3d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(widths))
        self.bottom = ConvBlock(widths[3], widths[3])
        self.decoder = nn.ModuleList(UpBlock(width) for width in widths[:3])
        self.output = lesion_output(widths[0])
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def _level(self, width: int, *, first: bool) -> nn.Module:
        return ConvBlock(3 if first else width, width)


class MigfNnUNet(NnUNet):
    """Has three gated branches at each level. At the first, each sees one sequence alone."""

    trains_with_modality_dropout = True

    def _level(self, width: int, *, first: bool) -> nn.Module:
        branches = [ConvBlock(1 if first else width, width) for _ in range(3)]
        return GatedBranches(branches, width, isolated=first)


class Compact(NnUNet):
    """Ours: half as wide as the bare one, so a step costs a quarter, with outputs at two coarser levels."""

    trains_with_modality_dropout = True

    def __init__(self) -> None:
        super().__init__(COMPACT_WIDTHS)
        self.coarse_outputs = nn.ModuleList(lesion_output(width) for width in COMPACT_WIDTHS[1:3])

    def coarse_logits(self, features: Features) -> list[Tensor]:
        return [output(level) for output, level in zip(self.coarse_outputs, features[2:], strict=True)]

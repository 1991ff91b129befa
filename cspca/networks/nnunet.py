"""MIGF-nnUNet: a four-level U-Net whose encoder runs three branches and fuses them with a gate."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.base import Backbone, Features
from cspca.networks.layers import ConvBlock, Float32Conv, pointwise

WIDTHS = (32, 64, 128, 256)
LESION_PRIOR = 0.01


class GatedBranches(nn.Module):
    """Three blocks, weighted against each other, then gated voxel by voxel.

    With `isolated`, each block sees one sequence only; otherwise all see the whole input.
    """

    def __init__(self, width: int, *, isolated: bool) -> None:
        super().__init__()
        self.isolated = isolated
        self.branches = nn.ModuleList(ConvBlock(1 if isolated else width, width) for _ in range(3))
        self.scorers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width // 4), nn.SiLU(), nn.Linear(width // 4, 1)) for _ in range(3)
        )
        self.gate_hidden = nn.Conv3d(width, width, 1)
        self.gate = nn.Conv3d(width, width, 1)
        self.mix = nn.Conv3d(width, width, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        views = inputs.split(1, dim=1) if self.isolated else [inputs] * 3
        branches = [block(view) for block, view in zip(self.branches, views, strict=True)]
        scores = [scorer(each.mean((2, 3, 4))) for scorer, each in zip(self.scorers, branches, strict=True)]
        shares = torch.stack(scores).softmax(0).to(branches[0].dtype)[..., None, None, None]
        fused = (branches[0] * shares[0]).addcmul_(branches[1], shares[1]).addcmul_(branches[2], shares[2])
        gate = pointwise(F.silu(pointwise(fused, self.gate_hidden)), self.gate).sigmoid()
        return pointwise(fused * gate, self.mix)


class UpBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.ConvTranspose3d(2 * width, width, 2, stride=2)
        self.block = ConvBlock(2 * width, width)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        upsampled = self.up(coarse)
        if upsampled.shape != skip.shape:
            upsampled = F.interpolate(upsampled, skip.shape[2:], mode="trilinear")
        return self.block(torch.cat([upsampled, skip], dim=1))


class MigfNnUNet(Backbone):
    feature_channels = WIDTHS[:3]
    trains_with_modality_dropout = True

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(
            GatedBranches(width, isolated=width == WIDTHS[0]) for width in WIDTHS[:3]
        )
        self.down = nn.ModuleList(nn.Conv3d(fine, coarse, 2, stride=2) for fine, coarse in pairwise(WIDTHS))
        self.bottom = ConvBlock(WIDTHS[3], WIDTHS[3])
        self.decoder = nn.ModuleList(UpBlock(width) for width in WIDTHS[:3])
        self.output = Float32Conv(WIDTHS[0], 2)
        self.output.bias = nn.Parameter(torch.tensor([0.0, math.log(LESION_PRIOR / (1 - LESION_PRIOR))]))
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def features(self, image: Tensor) -> Features:
        skips = []
        hidden = image
        for level, down in zip(self.encoder, self.down, strict=True):
            skips.append(level(hidden))
            hidden = down(skips[-1])
        dec3 = self.decoder[2](self.bottom(hidden), skips.pop())
        dec2 = self.decoder[1](dec3, skips.pop())
        dec1 = self.decoder[0](dec2, skips.pop())
        return Features(self.output(dec1), dec1, dec2, dec3)

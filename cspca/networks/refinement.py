"""P2a: a small head that adds a residual to a frozen backbone's logits."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cspca.networks.base import Backbone, Features, OnFrozenBackbone
from cspca.networks.enlarged import convolve_enlarged
from cspca.networks.layers import Float32Conv, convolve, instance_norm, pointwise, voxelwise


class RefinementHead(nn.Module):
    """From the decoder's three finest levels to a residual for the two logits."""

    def __init__(self, feature_channels: tuple[int, int, int], width: int = 32) -> None:
        super().__init__()
        fine, middle, coarse = feature_channels
        self.project_dec2 = nn.Conv3d(middle, width, 1, bias=False)
        self.project_dec3 = nn.Conv3d(coarse, width, 1, bias=False)
        self.fuse = nn.Conv3d(fine + 2 * width, width, 3, padding=1, bias=False)
        self.norm = nn.InstanceNorm3d(width, affine=True)
        self.output = Float32Conv(width, 2, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, features: Features) -> Tensor:
        logits, dec1, dec2, dec3 = features
        projected = (pointwise(dec2, self.project_dec2), pointwise(dec3, self.project_dec3))
        # The same as convolving the concatenation, without the copy or a gradient for the frozen dec1.
        weights = self.fuse.weight.split([stream.shape[1] for stream in (dec1, *projected)], dim=1)
        coarse = zip(projected, weights[1:], strict=True)
        parts = convolve(dec1, weights[0]), *(convolve_enlarged(*pair, dec1.shape[2:]) for pair in coarse)
        hidden = voxelwise(_sum_in_float32, *parts)  # The residual can be large, so round it no further.
        residual = self.output(instance_norm(hidden, self.norm.weight, self.norm.bias).relu_())
        if residual.shape != logits.shape:
            residual = F.interpolate(residual, logits.shape[2:], mode="trilinear")
        return residual


def _sum_in_float32(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
    return first.float() + second.float() + third.float()


class RefinedNetwork(OnFrozenBackbone):
    """The backbone's logits plus the head's residual. Only the head learns."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__(backbone)
        self.head = RefinementHead(backbone.feature_channels)
        self.feature_cache: Callable[[Backbone, Tensor], Features] | None = None

    def _features(self, image: Tensor) -> Features:
        cache = self.feature_cache
        return cache(self.backbone, image) if cache else self.backbone.features(image)

    def bare_logits(self, image: Tensor) -> Tensor:
        return self._features(image).logits

    def forward(self, image: Tensor, with_bare: bool = False) -> Tensor:
        """The refined logits; with `with_bare`, followed by the backbone's own as channels 2 and 3."""
        features = self._features(image)
        refined = features.logits + self.head(features)
        return torch.cat([refined, features.logits], dim=1) if with_bare else refined

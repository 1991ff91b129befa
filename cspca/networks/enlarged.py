"""Convolving an enlarged feature without making it: channels are mixed while the grid is still coarse."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cspca.networks.layers import convolve, is_exporting

_MIN_VOXELS_PER_CELL = 16
"""Below this, 27 values a cell are more to move than the enlarged feature itself."""


def convolve_enlarged(coarse: Tensor, weight: Tensor, size: Sequence[int]) -> Tensor:
    """Equals trilinear interpolation to `size`, then a 3x3x3 convolution that keeps the size."""
    if is_exporting() or math.prod(size) < _MIN_VOXELS_PER_CELL * math.prod(coarse.shape[2:]):
        return convolve(F.interpolate(coarse, size, mode="trilinear"), weight)
    taps = F.linear(coarse.movedim(1, -1), weight.permute(2, 3, 4, 0, 1).flatten(0, 3))
    # Each axis is followed by its three taps, so that one matrix product enlarges, shifts and sums them.
    hidden = taps.unflatten(-1, (3, 3, 3, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
    outer = len(coarse)
    for cells, voxels in zip(coarse.shape[2:], size, strict=True):
        spread = _spread(cells, voxels, coarse.device).to(hidden.dtype)
        hidden = torch.bmm(spread.expand(outer, -1, -1), hidden.reshape(outer, 3 * cells, -1))
        outer *= voxels
    return hidden.view(len(coarse), *size, -1).movedim(-1, 1)


def _spread(cells: int, voxels: int, device: torch.device) -> Tensor:
    """How much each voxel takes from each cell through each tap."""
    enlarge = F.interpolate(torch.eye(cells, device=device)[None], voxels, mode="linear")[0]
    return F.pad(enlarge, (1, 1)).unfold(1, 3, 1).transpose(0, 1).flatten(1)

"""Padding a field for a network's strides, and laying its features back over the unpadded field."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from cspca.networks.base import Features


def pad_to_multiple(grid: Tensor, multiples: Sequence[int]) -> Tensor:
    """Zeros at the far end of each spatial axis."""
    lacking = [-size % multiple for size, multiple in zip(grid.shape[2:], multiples, strict=True)]
    return F.pad(grid, [side for count in lacking[::-1] for side in (0, count)]) if any(lacking) else grid


def features_over_field(padded: Features, strides: Sequence[Sequence[int]], field: Sequence[int]) -> Features:
    """`strides` are those of the three decoder features."""
    pairs = zip(padded, [(1, 1, 1), *strides], strict=True)
    return Features(*(over_field(feature, stride, field) for feature, stride in pairs))


def over_field(feature: Tensor, stride: Sequence[int], field: Sequence[int]) -> Tensor:
    """Cells of `stride` voxels that may overhang `field`, as cells that divide it evenly.

    The heads stretch a feature over the field, so an overhang would shift everything in it.
    """
    for axis, (step, size) in enumerate(zip(stride, field, strict=True), start=2):
        cells = -(-size // step)
        feature = feature.narrow(axis, 0, cells)
        if size % step:
            centres = (torch.arange(cells, device=feature.device) + 0.5) * size / (cells * step) - 0.5
            feature = _sample(feature, axis, centres.clamp(min=0))
    return feature


def _sample(feature: Tensor, axis: int, positions: Tensor) -> Tensor:
    below, above = (feature.index_select(axis, index.long()) for index in (positions, positions.ceil()))
    weight = (positions - positions.floor()).to(feature.dtype).view(-1, *[1] * (4 - axis))
    return below.lerp(above, weight)

"""Turning, scaling and moving a study, quickly enough to feed a GPU.

It turns only within the slices, so each slice is resampled in two dimensions and the slices are then mixed.
That equals MONAI's three-dimensional `Affine`, in a tenth of the time.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from monai.transforms import Randomizable, Transform
from torch import Tensor
from torch.nn import functional as F

from cspca.workflows.transforms import Item


def warped(
    image: Tensor,
    shift: Sequence[float],
    angle: float = 0,
    scale: Sequence[float] = (1, 1, 1),
    *,
    nearest: bool = False,
    padding: str = "zeros",
) -> Tensor:
    """A voxel at `x` from the centre takes the value at `turn(scale * x + shift)`. Channels come first."""
    sizes = image.shape[1:]
    slices, rows, columns = (
        (torch.arange(size) - (size - 1) / 2) * factor + voxels
        for size, factor, voxels in zip(sizes, scale, shift, strict=True)
    )
    cos, sin = math.cos(angle), math.sin(angle)
    places = (
        (sin * rows[:, None] + cos * columns) / sizes[2],
        (cos * rows[:, None] - sin * columns) / sizes[1],
    )
    grid = 2 * torch.stack(places, dim=-1)[None]
    mode = "nearest" if nearest else "bilinear"
    planes = F.grid_sample(image.flatten(0, 1)[None].float(), grid, mode, padding, align_corners=False)

    slices += (sizes[0] - 1) / 2
    slices = slices.clamp(0, sizes[0] - 1) if padding == "border" else slices
    distances = (slices.round() if nearest else slices)[:, None] - torch.arange(sizes[0])
    mixed = (1 - distances.abs()).relu() @ planes.view(len(image), sizes[0], -1)
    return mixed.view(image.shape).to(image.dtype)


class RandWarpd(Randomizable, Transform):
    """Warps `image` and `label` with the chance `prob`. Each limit holds either way, by array axis."""

    def __init__(self, prob: float, radians: float, scale: Sequence[float], shift: Sequence[float]) -> None:
        self.prob = prob
        self.limits = np.array([radians, *scale, *shift])

    def __call__(self, item: Item) -> Item:
        if self.R.random() >= self.prob:
            return item
        angle, *changes = self.R.uniform(-self.limits, self.limits).tolist()
        warp = changes[3:], angle, [1 + change for change in changes[:3]]
        return {
            **item,
            "image": warped(item["image"], *warp),
            "label": warped(item["label"], *warp, nearest=True),
        }

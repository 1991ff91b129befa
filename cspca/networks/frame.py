"""An adopted model's input: its whole view of a scan, and where in that view the answer is wanted.

Engines, loaders, caches and MONAI Label all pass a network one tensor, so a frame packs itself into one.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from analysis.grid import Grid
from analysis.prepared import ModelInput

_HEADER = 52
"""Each of its 26 numbers is the sum of two in float32, which together place a voxel exactly."""


class Axis(NamedTuple):
    """One axis of the answer: `size` positions along the view's axis `source`."""

    source: int
    first: float
    step: float
    size: int
    start: int
    stop: int
    """The scan spans these voxels of the view. The rest is padding."""
    stepwise: bool

    def positions(self, cells: int) -> np.ndarray:
        """Of the middles of `cells` that divide the answer evenly."""
        return self.first + self.step * (self.size / cells * (np.arange(cells) + 0.5) - 0.5)


@dataclass(frozen=True)
class Frame:
    """A view of a scan, and the answer's axes within it."""

    voxels: Tensor
    """Channels first, in the model's own order of channels and axes."""
    axes: tuple[Axis, ...]
    left_out: int = 0
    """A bit for each fold that must not answer, since it has learned from this patient."""

    @classmethod
    def of(cls, view: ModelInput, grid: Grid, left_out: Collection[int] = ()) -> Self:
        """For an answer on `grid`, whose axes are parallel to the view's."""
        first, *further = view.grid.to_indices(grid.to_lps(np.eye(4, 3, -1)))
        axes = []
        for moved, count in zip(further - first, grid.shape, strict=True):
            source = int(np.abs(moved).argmax())
            stepwise = source == view.stepwise_axis
            axes.append(Axis(source, first[source], moved[source], count, *view.span[source], stepwise))
        return cls(torch.from_numpy(view.array).float(), tuple(axes), sum(1 << fold for fold in left_out))

    @classmethod
    def unpack(cls, image: Tensor) -> Self:
        """From `packed`, whose voxels it shares. A plain image asks for an answer on its own voxels."""
        if image.ndim > 1:
            sizes = enumerate(image.shape[1:])
            return cls(image, tuple(Axis(axis, 0, 1, size, 0, size, False) for axis, size in sizes))
        left_out, *numbers = image[:_HEADER].cpu().double().view(2, -1).sum(0).tolist()
        axes = [
            Axis(int(source), first, step, int(count), int(start), int(stop), bool(stepwise))
            for source, first, step, count, start, stop, stepwise in np.reshape(numbers[4:], (3, 7))
        ]
        return cls(image[_HEADER:].view(*map(int, numbers[:4])), tuple(axes), int(left_out))

    def packed(self) -> Tensor:
        """One flat tensor: a header, then the voxels."""
        numbers = torch.tensor([self.left_out, *self.voxels.shape, *np.ravel(self.axes)], dtype=torch.float64)
        header = torch.cat([numbers, numbers - numbers.float()]).to(self.voxels)
        return torch.cat([header, self.voxels.flatten()])

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the answer."""
        return tuple(axis.size for axis in self.axes)

    def mirrored(self) -> Self:
        """The scan's mirror image along the answer's last axis."""
        axis = self.axes[-1]
        size = self.voxels.shape[axis.source + 1]
        first = size - 1 - (axis.first + axis.step * (axis.size - 1))
        axis = axis._replace(first=first, start=size - axis.stop, stop=size - axis.start)
        return replace(self, voxels=self.voxels.flip(axis.source + 1), axes=(*self.axes[:-1], axis))


def is_framed(batch: Tensor) -> bool:
    """Whether it holds packed frames, and not images."""
    return batch.ndim == 2


def mirrored(batch: Tensor) -> Tensor:
    """Images or packed frames, with the patient's left and right exchanged."""
    if not is_framed(batch):
        return batch.flip(-1)
    return torch.stack([Frame.unpack(image).mirrored().packed() for image in batch])

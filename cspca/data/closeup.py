"""Coarse views of the gland, in which sequences are compared whatever their brightness or the coil's."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

from analysis.grid import Grid
from cspca.data.field import place_field
from cspca.data.geometry import resampled, upright
from cspca.data.volume import Volume

_VOXEL_MM = (3.0, 2.0, 2.0)
_NEIGHBOURHOOD = (1, 7, 7)
_FAINTEST_DETAIL = 0.01
"""As a share of the local signal. Anything fainter is rounding, and is not amplified."""
_SPILL = 1e-3
"""Of the mean signal. A header's rounding lets this much be interpolated into a blank voxel."""


@dataclass(frozen=True)
class Closeup:
    """The gland's box in a scan's plane, at about the resolution of diffusion."""

    grid: Grid
    gland: np.ndarray

    @classmethod
    def of(cls, scan: Volume, gland: Volume, *, own_slices: bool = False) -> Self:
        plane = upright(scan).grid
        voxel_mm = (plane.voxel_mm[0], *_VOXEL_MM[1:]) if own_slices else _VOXEL_MM
        grid = place_field(plane, gland, voxel_mm, (1, 1, 1), margin_mm=3)
        return cls(grid, resampled(gland, grid, nearest=True) > 0)

    def core(self) -> Self:
        """Without the gland's rim, where partial volume makes every sequence fade together."""
        return replace(self, gland=ndimage.minimum_filter(self.gland, (1, 3, 3)))

    def widened(self, voxels: np.ndarray) -> Self:
        grid = self.grid.sub_grid(-voxels, self.grid.shape + 2 * voxels)
        return replace(self, grid=grid, gland=np.pad(self.gland, voxels[:, None]))

    def view(self, scan: Volume) -> np.ndarray:
        if min(scan.grid.spacing) > _VOXEL_MM[-1] / 2:
            return resampled(scan, self.grid)
        # A fine scan is averaged, since single voxels of it are mostly noise.
        (columns, rows, slices), (across, down, through) = self.grid.size, self.grid.spacing
        start = tuple(self.grid.to_lps((0, -0.25, -0.25)).tolist())
        fine = Grid(
            (2 * columns, 2 * rows, slices), (across / 2, down / 2, through), start, self.grid.direction
        )
        values = resampled(scan, fine)
        values = values[:, ::2] + values[:, 1::2]
        return (values[..., ::2] + values[..., 1::2]) / 4

    def detail(self, scan: Volume) -> np.ndarray:
        return detail(self.view(scan))

    def likeness(self, first: np.ndarray, second: np.ndarray) -> float:
        """The correlation of two `detail` images in the gland."""
        first, second = first[self.gland], second[self.gland]
        # Detail has a variance near 1. The floor keeps that of a featureless image from counting.
        floor = 0.1 * first.size
        return float(first @ second / np.sqrt(max(first @ first, floor, 1) * max(second @ second, floor, 1)))


def detail(view: np.ndarray) -> np.ndarray:
    """Each voxel's difference from its neighbours in the slice, in units of the local contrast.

    Zero is no signal: scanners blank the background, and its edge would outweigh the anatomy.
    """
    has_signal = (view > _SPILL * view.mean()).astype(np.float32)
    weight = ndimage.uniform_filter(has_signal, _NEIGHBOURHOOD) + np.float32(1e-4)
    level = ndimage.uniform_filter(view * has_signal, _NEIGHBOURHOOD) / weight
    difference = (view - level) * has_signal
    variance = np.abs(ndimage.uniform_filter(difference**2, _NEIGHBOURHOOD)) / weight
    return difference / np.sqrt(variance + (_FAINTEST_DETAIL * level) ** 2 + np.finfo(np.float32).tiny)

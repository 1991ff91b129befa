"""A T2W scan as a gland network sees it: upright, coarse and scaled by the signal near its middle."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from analysis.grid import Grid
from cspca.data.geometry import reach, upright
from cspca.data.volume import Volume
from cspca.networks.gland import ZoneNetwork

_STATISTICS_MM = 96
"""Signal is scaled by this much of the scan's middle, so that the field of view does not matter."""
_LIMIT = 4


def respaced(grid: Grid, spacing_mm: Sequence[float], multiple: int | tuple[int, ...] = 1) -> Grid:
    """A grid with the same axes and middle that covers `grid`."""
    extent = np.multiply(grid.shape, grid.voxel_mm)
    shape = np.multiply(multiple, np.ceil(np.round(extent / spacing_mm / multiple, 3))).astype(int)
    middle = tuple(grid.to_lps((np.array(grid.shape) - 1) / 2).tolist())
    return replace(grid, spacing=tuple(spacing_mm[::-1]), origin=middle).sub_grid(-(shape - 1) / 2, shape)


def zone_view(t2w: Volume) -> Volume:
    """For `ZoneNetwork`. Padding, and nothing else, is exactly 0."""
    view, scanned, middle = _coarse(t2w, ZoneNetwork.spacing_mm, ZoneNetwork.stride)
    sample = view.array[middle]
    # The root tames a coil's glare, and spreads out the dark tissues that border the gland.
    floor = min(np.percentile(sample, 1), 0)
    low, high = np.sqrt(np.percentile(sample, (5, 95)).astype(np.float32) - floor)
    scaled = (2 * np.sqrt(np.maximum(view.array - floor, 0)) - low - high) / ((high - low) or 1) * 1.5
    return replace(view, array=np.where(scanned, scaled.clip(-_LIMIT, _LIMIT) + 1e-6, 0).astype(np.float32))


def coarse_view(t2w: Volume) -> Volume:
    """For the coarse network."""
    view, scanned, middle = _coarse(t2w, (4.0, 3.0, 3.0), 8)
    sample = view.array[middle]
    return replace(view, array=np.where(scanned, (view.array - sample.mean()) / (sample.std() or 1), 0))


def _coarse(
    t2w: Volume, spacing_mm: Sequence[float], multiple: int | tuple[int, ...]
) -> tuple[Volume, np.ndarray, np.ndarray]:
    """The resampled scan, its scanned voxels, and those of them that are near its middle."""
    scan = upright(t2w)
    grid = respaced(scan.grid, spacing_mm, multiple)
    bins = np.clip(np.divide(grid.spacing, scan.grid.spacing).round(3).astype(int), 1, scan.grid.size)
    signal = grid.resample(sitk.BinShrink(sitk.Cast(scan.image(), sitk.sitkFloat32), bins.tolist()))
    scanned, middle = reach(scan.grid, grid), np.zeros(grid.shape, dtype=bool)
    half = np.divide(_STATISTICS_MM / 2, grid.voxel_mm).astype(int)
    middle[tuple(slice(max(n // 2 - h, 0), n // 2 + h) for n, h in zip(grid.shape, half, strict=True))] = True
    return replace(scan, array=signal, grid=grid), scanned, middle & scanned

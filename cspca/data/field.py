"""Placing the grid that a study is prepared on."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from analysis.grid import Grid
from cspca.data.geometry import TIE_BREAK, sub_grid
from cspca.data.volume import Volume


def place_field(
    scan: Grid, gland: Volume, spacing_mm: Sequence[float], shape: Sequence[int], margin_mm: float
) -> Grid:
    """A field centred on the gland, moved and then grown only as far as the gland and its margin need.

    `scan` is the upright T2W grid. The field has its axes, and shares the voxel centre nearest the gland's.
    """
    centre = gland.grid.to_lps(_centroid(gland.array != 0))
    anchor = scan.to_lps(_nearest(scan.to_indices(centre)))
    lattice = replace(scan, spacing=tuple(spacing_mm[::-1]), origin=tuple(anchor.tolist()))
    first, last = _extent(gland, lattice, margin_mm)
    grown = np.maximum(shape, last - first + 1)
    centred = _nearest(lattice.to_indices(centre) - (grown - 1) / 2)
    return sub_grid(lattice, np.clip(centred, last - grown + 1, first), grown)


def grown_to_cover(grid: Grid, mask: Volume) -> Grid:
    """`grid`, extended by whole voxels until it holds all of `mask`."""
    first, last = _extent(mask, grid, margin_mm=0)
    start = np.minimum(first, 0)
    return sub_grid(grid, start, np.maximum(last + 1, grid.shape) - start)


def _centroid(filled: np.ndarray) -> list[float]:
    per_row, per_column = filled.sum(axis=2, dtype=np.int32), filled.sum(axis=(0, 1), dtype=np.int32)
    counts = (per_row.sum(axis=1), per_row.sum(axis=0), per_column)
    return [float(np.arange(len(profile)) @ profile / profile.sum()) for profile in counts]


def _nearest(indices: np.ndarray) -> np.ndarray:
    return np.floor(indices + 0.5 + TIE_BREAK).astype(int)


def _extent(mask: Volume, grid: Grid, margin_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """The first and last indices of `grid` that the mask's voxels, widened by the margin, overlap."""
    filled = mask.array != 0
    # The extremes in any direction lie at the ends of rows, so the voxels between need no visit.
    slices, rows = np.nonzero(filled.any(axis=2))
    left = filled.argmax(axis=2)[slices, rows]
    right = filled.shape[2] - 1 - filled[..., ::-1].argmax(axis=2)[slices, rows]
    ends = np.concatenate([np.column_stack([slices, rows, columns]) for columns in (left, right)])
    indices = grid.to_indices(mask.grid.to_lps(ends))
    half_voxel = np.abs(np.linalg.inv(grid.affine) @ mask.grid.affine)[2::-1, :3].sum(axis=1) / 2
    width = half_voxel + margin_mm / np.array(grid.voxel_mm) - 2 * TIE_BREAK
    return _nearest(indices.min(axis=0) - width), _nearest(indices.max(axis=0) + width)

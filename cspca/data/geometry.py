"""Boxes and orientations of voxel grids. Indices and shapes run (slice, row, column)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.masks import bounding_box
from cspca.data.volume import Volume

TIE_BREAK = 1e-3
"""Far below a voxel and far above a header's rounding, so ties fall one way however a file is stored."""
_MAX_TILT_DEGREES = 60
_SAME_VOXEL = 0.05

sub_grid = Grid.sub_grid


def trimmed(volume: Volume) -> Volume | None:
    """The smallest box that holds every non-zero voxel, or `None` if there is none."""
    box = bounding_box(volume.array)
    array = volume.array[box]
    return replace(volume, array=array, grid=volume.grid.cropped(box), undefined=None) if array.size else None


def upright(t2w: Volume) -> Volume:
    """The same voxels, uncopied, with array axes towards the head, the back and the patient's left."""
    grid = t2w.grid
    axes = np.reshape(grid.direction, (3, 3))
    closeness = np.abs(axes)
    thick = int(np.argmax(grid.spacing))
    if grid.spacing[thick] > 2 * np.median(grid.spacing):
        tilt = np.degrees(np.arccos(min(closeness[2, thick], 1)))
        if tilt > _MAX_TILT_DEGREES:
            raise InputError(f"{t2w.name}: is not an axial scan; its slices are tilted by {tilt:.0f} degrees")
        closeness[2, thick] = 3  # Slices stay slices, even beyond 45 degrees.
    order = linear_sum_assignment(closeness, maximize=True)[1]
    return rearranged(t2w, (2 - order[::-1]).tolist(), (axes[(0, 1, 2), order] < 0)[::-1].tolist())


def rearranged(volume: Volume, order: Sequence[int], reversed_: Sequence[bool]) -> Volume:
    """The same voxels, uncopied. Array axis `i` is the former `order[i]`, backwards if `reversed_[i]`."""
    grid, order, signs = volume.grid, list(order), np.where(reversed_, -1, 1)
    array = volume.array.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
    first = np.zeros(3)
    first[order] = np.where(reversed_, np.subtract(array.shape, 1), 0)
    axes = np.reshape(grid.direction, (3, 3))[:, ::-1][:, order] * signs
    moved = Grid(
        size=array.shape[::-1],
        spacing=tuple(grid.voxel_mm[axis] for axis in order[::-1]),
        origin=tuple(grid.to_lps(first).tolist()),
        direction=tuple(axes[:, ::-1].ravel().tolist()),
    )
    return replace(volume, array=array, grid=moved)


def resampled(volume: Volume, grid: Grid, *, nearest: bool = False) -> np.ndarray:
    """The volume on `grid`, with ties between nearest voxels broken alike for every stored order."""
    if nearest:
        grid = replace(grid, origin=tuple(np.add(grid.origin, TIE_BREAK).tolist()))
    return grid.take(volume.array, volume.grid, nearest=nearest)


def coincide(first: Grid, second: Grid) -> bool:
    """Whether the same index means the same voxel in both, allowing for rounding in their headers."""
    gap = second.to_indices(first.corners_lps()) - second.to_indices(second.corners_lps())
    return first.size == second.size and bool(np.abs(gap).max() < 0.25)


def same_lattice(part: Grid, whole: Grid) -> bool:
    """Whether each voxel of `part` is one of `whole` or its continuation, in any axis order."""
    steps = np.linalg.inv(whole.affine) @ part.affine
    is_reordering = np.array_equal(np.abs(np.rint(steps[:3, :3])).sum(axis=0), np.ones(3))
    corners = whole.to_indices(part.corners_lps()) + 0.5
    return is_reordering and bool(np.abs(corners - np.rint(corners)).max() < _SAME_VOXEL)


def reach(source: Grid, grid: Grid) -> np.ndarray:
    """True for the voxels of `grid` whose centres lie within `source`."""
    to_source = np.linalg.inv(source.affine) @ grid.affine
    slices, rows, columns = np.ogrid[tuple(map(slice, grid.shape))]
    within = np.ones(grid.shape, dtype=bool)
    for (per_column, per_row, per_slice, offset), length in zip(to_source[:3], source.size, strict=True):
        in_plane = per_column * columns + per_row * rows
        from_middle = per_slice * slices + offset - (length - 1) / 2
        half = length / 2 - TIE_BREAK
        if in_plane.min() > -half - from_middle.min() and in_plane.max() < half - from_middle.max():
            continue  # Most scans reach past the field on most sides.
        within &= (in_plane > -half - from_middle) & (in_plane < half - from_middle)
    return within

"""Boxes and orientations of voxel grids. Indices and shapes run (slice, row, column)."""

from dataclasses import replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.volume import Volume

TIE_BREAK = 1e-3
"""Far below a voxel and far above a header's rounding, so ties fall one way however a file is stored."""
_MAX_TILT_DEGREES = 60


def sub_grid(grid: Grid, start: ArrayLike, shape: ArrayLike) -> Grid:
    """A box of the same lattice, which may reach beyond `grid`."""
    return replace(grid, size=tuple(np.flip(shape).tolist()), origin=tuple(grid.to_lps(start).tolist()))


def trimmed(volume: Volume) -> Volume | None:
    """The smallest box that holds every non-zero voxel, or `None` if there is none."""
    in_plane = np.asarray(volume.array.any(axis=0))
    if not in_plane.any():
        return None
    rows, columns = _span(in_plane.any(axis=1)), _span(in_plane.any(axis=0))
    slices = _span(volume.array[:, rows, columns].any(axis=(1, 2)))
    array = volume.array[slices, rows, columns]
    start = (slices.start, rows.start, columns.start)
    return replace(volume, array=array, grid=sub_grid(volume.grid, start, array.shape))


def _span(filled: ArrayLike) -> slice:
    places = np.flatnonzero(filled)
    return slice(places[0], places[-1] + 1)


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
    signs = np.where(axes[(0, 1, 2), order] < 0, -1, 1)
    first = np.zeros(3)
    first[order] = np.where(signs < 0, np.take(grid.size, order) - 1, 0)
    array = t2w.array.T.transpose(order)[tuple(slice(None, None, sign) for sign in signs)].T
    upright_grid = Grid(
        size=array.shape[::-1],
        spacing=tuple(grid.spacing[axis] for axis in order),
        origin=tuple(grid.to_lps(first[::-1]).tolist()),
        direction=tuple((axes[:, order] * signs).ravel().tolist()),
    )
    return replace(t2w, array=array, grid=upright_grid)


def box_around(inner: Grid, outer: Grid) -> tuple[np.ndarray, np.ndarray]:
    """The start and stop, within `outer`, of the voxels that interpolation anywhere in `inner` can touch."""
    corners = list(product(*((-0.5, length - 0.5) for length in inner.shape)))
    indices = outer.to_indices(inner.to_lps(corners))
    start = np.clip(np.floor(indices.min(axis=0)), 0, np.subtract(outer.shape, 1))
    stop = np.clip(np.ceil(indices.max(axis=0)) + 1, start + 1, outer.shape)
    return start.astype(int), stop.astype(int)


def resampled(volume: Volume, grid: Grid, *, nearest: bool = False) -> np.ndarray:
    """The volume on `grid`. Only the part under `grid` is copied and read."""
    start, stop = box_around(grid, volume.grid)
    part = volume.array[tuple(map(slice, start, stop))]
    image = replace(volume, array=part, grid=sub_grid(volume.grid, start, part.shape)).image()
    if nearest:
        grid = replace(grid, origin=tuple(np.add(grid.origin, TIE_BREAK).tolist()))
    return grid.resample(image, nearest=nearest)


def reach(source: Grid, grid: Grid) -> np.ndarray:
    """True for the voxels of `grid` whose centres lie within `source`."""
    to_source = np.linalg.inv(source.affine) @ grid.affine
    slices, rows, columns = np.ogrid[tuple(map(slice, grid.shape))]
    within = np.ones(grid.shape, dtype=bool)
    for (per_column, per_row, per_slice, offset), length in zip(to_source[:3], source.size, strict=True):
        in_plane = per_column * columns + per_row * rows
        from_middle = per_slice * slices + offset - (length - 1) / 2
        half = length / 2 - TIE_BREAK
        within &= (in_plane > -half - from_middle) & (in_plane < half - from_middle)
    return within

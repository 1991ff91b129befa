"""Resampling between grids with parallel axes, one axis at a time: ITK's result, several times as fast."""

from typing import NamedTuple

import numpy as np

_SAME_PLACE = 1e-4
"""In voxels. Headers round by less."""


class Axis(NamedTuple):
    """Along which of the source's axes one of the target's runs, and its voxels' indices there."""

    source: int
    positions: np.ndarray


def parallel_axes(steps: np.ndarray, start: np.ndarray, shape: tuple[int, ...]) -> list[Axis] | None:
    """`steps @ index + start` is a target voxel's place in the source. `None` unless axes are parallel."""
    sources, targets = np.abs(steps).argmax(axis=0), np.arange(3)
    sideways = steps * shape
    sideways[sources, targets] = 0
    if len(set(sources)) < 3 or np.abs(sideways).sum(axis=1).max() > _SAME_PLACE:
        return None
    return [
        Axis(int(source), start[source] + steps[source, target] * np.arange(shape[target]))
        for target, source in enumerate(sources)
    ]


def sampled(array: np.ndarray, axes: list[Axis], nearest: bool) -> np.ndarray:
    """Linear in float32, or nearest in the array's own type. It is 0 beyond the source's outer edges."""
    part = array.transpose([axis.source for axis in axes])
    whole = np.zeros([len(axis.positions) for axis in axes], array.dtype if nearest else np.float32)
    written, read, places = [], [], []
    for (_, positions), size in zip(axes, part.shape, strict=True):
        (within,) = np.nonzero((positions >= -0.5) & (positions < size - 0.5))
        if not within.size:
            return whole
        positions = positions[within].clip(0, size - 1)
        rounded = np.floor(positions + 0.5)
        if nearest or np.abs(positions - rounded).max() < _SAME_PLACE:
            positions = rounded
        first = int(positions.min())
        written.append(slice(within[0], within[-1] + 1))
        read.append(slice(first, int(np.ceil(positions.max())) + 1))
        places.append(positions - first)
    part = part[tuple(read)].astype(whole.dtype, copy=False)
    # Picking along the last axis costs the most, so it comes while the array is small.
    grows = len(places[1]) > part.shape[1]
    for axis in (2, 0, 1) if grows else (1, 0, 2):
        part = _along(part, axis, places[axis])
    whole[tuple(written)] = part
    return whole


def _along(array: np.ndarray, axis: int, positions: np.ndarray) -> np.ndarray:
    if np.array_equal(positions, np.arange(array.shape[axis])):
        return array
    below = positions.astype(int)
    values = array.take(below, axis)
    if (shares := (positions - below).astype(np.float32)).any():
        rise = array.take(np.ceil(positions).astype(int), axis)
        rise -= values
        rise *= shares.reshape(-1, *[1] * (2 - axis))
        values += rise
    return values

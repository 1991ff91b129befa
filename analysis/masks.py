"""Sets of voxels kept with their bounding box, so that work on one costs its size and not the volume's."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

Box = tuple[slice, ...]
CORNERS_TOUCH = np.ones((3, 3, 3), dtype=bool)
"""26-connectivity. The default, 6-connectivity, joins voxels by their faces only."""


def bounding_box(mask: np.ndarray) -> Box:
    """The smallest box around the true voxels; an empty box when there are none."""
    plane = np.asarray(mask.any(axis=0))
    if not plane.any():
        return (slice(0, 0),) * 3
    rows, columns = _span(plane.any(axis=1)), _span(plane.any(axis=0))
    return _span(mask[:, rows, columns].any(axis=(1, 2))), rows, columns


def _span(filled: ArrayLike) -> slice:
    places = np.flatnonzero(filled)
    return slice(int(places[0]), int(places[-1]) + 1)


@dataclass(frozen=True, eq=False)
class Region:
    """The true voxels of `mask`, which fills `box` of some larger volume."""

    box: Box
    mask: np.ndarray

    @classmethod
    def of(cls, mask: np.ndarray) -> Self:
        """All the non-zero voxels of a volume as one region."""
        box = bounding_box(mask)
        return cls(box, mask[box] != 0)

    @classmethod
    def placed(cls, mask: np.ndarray, corner: ArrayLike, shape: tuple[int, ...]) -> Self:
        """`mask` with its first voxel at `corner`, less whatever then lies outside a volume of `shape`."""
        box, kept = [], []
        for start, length, limit in zip(np.asarray(corner).tolist(), mask.shape, shape, strict=True):
            low, high = (min(max(edge, 0), limit) for edge in (start, start + length))
            box.append(slice(low, high))
            kept.append(slice(low - start, high - start))
        return cls(tuple(box), mask[tuple(kept)])

    @property
    def size(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def corner(self) -> np.ndarray:
        return np.array([side.start for side in self.box])

    @property
    def indices(self) -> np.ndarray:
        """Array indices, shaped (voxels, 3)."""
        return np.argwhere(self.mask) + self.corner

    def values(self, volume: np.ndarray) -> np.ndarray:
        return volume[self.box][self.mask]

    def within(self, allowed: np.ndarray) -> Self:
        return type(self)(self.box, np.logical_and(self.mask, allowed[self.box]))

    def outside(self, excluded: np.ndarray) -> Self:
        return type(self)(self.box, self.mask & (excluded[self.box] == 0))

    def full(self, shape: tuple[int, ...]) -> np.ndarray:
        """The region as a mask of the whole volume."""
        volume = np.zeros(shape, dtype=bool)
        volume[self.box] = self.mask
        return volume


def components(mask: np.ndarray, min_size: int = 1, structure: np.ndarray | None = None) -> list[Region]:
    """The connected parts of a boolean volume that have at least `min_size` voxels, in array order."""
    outer = bounding_box(mask)
    if not mask[outer].size:
        return []
    labels, _ = ndimage.label(mask[outer], structure)
    boxes = ndimage.find_objects(labels)
    sizes = np.bincount(labels[mask[outer]])
    return [
        Region(_nested(outer, boxes[number - 1]), labels[boxes[number - 1]] == number)
        for number in np.flatnonzero(sizes >= max(min_size, 1))
    ]


def _nested(outer: Box, inner: Box) -> Box:
    return tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner, strict=True))


def numbered(regions: list[Region], shape: tuple[int, ...]) -> np.ndarray:
    """A volume in which each region holds its place in the list, counted from 1."""
    volume = np.zeros(shape, dtype=np.int32)
    for number, region in enumerate(regions, start=1):
        volume[region.box][region.mask] = number
    return volume


def mask_dice(first: np.ndarray, second: np.ndarray) -> float:
    """The Dice of two boolean volumes, of which at least one has a true voxel."""
    return float(dice(*map(np.count_nonzero, (first & second, first, second))))


def dice(shared: ArrayLike, first_size: ArrayLike, second_size: ArrayLike) -> np.ndarray:
    """From counts of voxels."""
    return 2 * np.asarray(shared) / np.add(first_size, second_size)

"""Interpolation along one axis, as a matrix. Between grids with parallel axes, three of them resample."""

import numpy as np
from scipy import ndimage


def interpolation(size: int, positions: np.ndarray, order: int, mode: str = "nearest") -> np.ndarray:
    """Shaped (positions, size): how much of each voxel a spline of `order` takes at each position."""
    if order > 1:
        places = np.meshgrid(positions, np.arange(size), indexing="ij")
        return ndimage.map_coordinates(np.eye(size), places, np.float32, order, mode)
    positions = np.clip(positions if order else np.floor(positions + 0.5), 0, size - 1)
    return np.maximum(1 - np.abs(positions[:, None] - np.arange(size)), 0).astype(np.float32)


def centres(size: int, count: int) -> np.ndarray:
    """The positions of `count` cells that divide `size` voxels evenly."""
    return size / count * (np.arange(count) + 0.5) - 0.5


def along(image: np.ndarray, axis: int, matrix: np.ndarray) -> np.ndarray:
    """`axis` is spatial, and `image` has its channels first."""
    return np.moveaxis(np.tensordot(image, matrix, (axis + 1, 1)), -1, axis + 1)

"""Smooth random fields, made as small ones enlarged by three matrix products."""

from collections.abc import Sequence

import numpy as np


def smooth_noise(
    rng: np.random.Generator, shape: Sequence[int], voxel_mm: Sequence[float], scale_mm: float
) -> np.ndarray:
    """A float32 field of unit variance, with features of about `scale_mm`."""
    slices, rows, columns = (_from_knots(n, scale_mm / mm) for n, mm in zip(shape, voxel_mm, strict=True))
    knots = rng.standard_normal((slices.shape[1], rows.shape[1], columns.shape[1]), dtype=np.float32)
    return rows @ np.tensordot(slices, knots, 1) @ columns.T


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """A draw between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _from_knots(count: int, voxels_per_knot: float) -> np.ndarray:
    distance = np.arange(count)[:, None] / voxels_per_knot - np.arange(-1, count / voxels_per_knot + 1)
    weights = np.where(np.abs(distance) < 3, np.exp(-(distance**2)), 0)  # Tiny floats are slow to multiply.
    return (weights / np.linalg.norm(weights, axis=1, keepdims=True)).astype(np.float32)

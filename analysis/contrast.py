"""Rings and contrast ratios: how a region's signal differs from that of the tissue around it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from analysis.errors import InputError
from analysis.masks import Region

RING_MM = 5.0
_SLACK_MM = 1e-4
"""Headers round their spacing, which must not decide whether a voxel exactly 5 mm away is in the ring."""


def ring(
    region: Region, allowed: np.ndarray, voxel_mm: Sequence[float], radius_mm: float = RING_MM
) -> Region:
    """The `allowed` voxels outside the region but within `radius_mm` of it. `voxel_mm` is in array order."""
    limit = radius_mm + _SLACK_MM
    reach = [math.floor(limit / step) for step in voxel_mm]
    squared = np.where(region.mask, np.float32(0), np.float32(np.inf))
    # Squared distance adds up axis by axis. The longest reach goes first, while the array is smallest.
    for axis in sorted(range(3), key=lambda axis: -reach[axis]):
        squared = _spread(squared, axis, reach[axis], voxel_mm[axis])
    near = (squared > 0) & (squared <= limit**2)
    return Region.placed(near, region.corner - reach, allowed.shape).within(allowed)


def _spread(squared: np.ndarray, axis: int, reach: int, step_mm: float) -> np.ndarray:
    """Carry squared distances up to `reach` voxels along an axis, which grows by that much at each end."""
    source = np.ascontiguousarray(squared.swapaxes(0, axis))
    length = len(source)
    spread = np.full((length + 2 * reach, *source.shape[1:]), np.inf, dtype=np.float32)
    spread[reach : reach + length] = source
    for shift in range(1, reach + 1):
        further = source + np.float32((shift * step_mm) ** 2)
        for start in (reach - shift, reach + shift):
            window = spread[start : start + length]
            np.minimum(window, further, out=window)
    return spread.swapaxes(0, axis)


def contrast_ratio(signal: np.ndarray, region: Region, reference: Region) -> float | None:
    """(region mean - reference mean) / (|reference mean| + 1e-6); `None` when either is empty."""
    inner, outer = region.values(signal), reference.values(signal)
    if not (inner.size and outer.size):
        return None
    inner_mean, outer_mean = (float(values.sum(dtype=float)) / values.size for values in (inner, outer))
    if not math.isfinite(inner_mean + outer_mean):
        raise InputError("the signal holds NaN or infinity")
    return (inner_mean - outer_mean) / (abs(outer_mean) + 1e-6)


def contrasts(
    signals: Mapping[str, np.ndarray], region: Region, reference: Region
) -> dict[str, float | None]:
    """Each sequence's contrast ratio against a reference, such as the region's ring or its mirror image."""
    return {name: contrast_ratio(signal, region, reference) for name, signal in signals.items()}

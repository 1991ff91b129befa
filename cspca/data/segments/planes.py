"""The slices that a DICOM mask lies on, of which it stores only those that are not empty."""

from collections.abc import Sequence

import numpy as np

from cspca.data.volume import Volume

SAME_PLANE_MM = 0.3
_PARALLEL = 0.9999


def scan_through(
    points: np.ndarray, normal: np.ndarray, scans: Sequence[Volume]
) -> tuple[Volume, int] | None:
    """The first scan with slices of this normal through all the points, and its array axis across them."""
    for scan in scans:
        across = np.abs(normal @ np.reshape(scan.grid.direction, (3, 3)))[::-1]
        axis = int(across.argmax())
        if across[axis] > _PARALLEL and are_whole(
            scan.grid.to_indices(points)[:, axis], scan.grid.voxel_mm[axis]
        ):
            return scan, axis
    return None


def are_whole(slices: np.ndarray, step_mm: float) -> bool:
    """Whether every position, counted in slices of `step_mm`, lies on a slice."""
    return bool(np.abs(slices - np.rint(slices)).max() < min(SAME_PLANE_MM / step_mm, 0.25))


def smallest_step(heights: np.ndarray) -> float | None:
    """The spacing of planes at these heights, if there are several and they keep to one."""
    gaps = np.diff(np.sort(heights))
    if not (gaps := gaps[gaps > SAME_PLANE_MM]).size:
        return None
    step = float(np.ptp(heights) / np.rint(gaps / gaps.min()).sum())
    return step if are_whole((heights - heights.min()) / step, step) else None

"""A finding in a radiologist's terms. Axial means the T2W's own plane."""

from typing import Any

import numpy as np
from scipy import special
from scipy.spatial.distance import pdist

from analysis.grid import Grid
from analysis.masks import Region, bounding_box
from analysis.prepared import PreparedStudy
from analysis.regions import midplane

_LEVELS = ("apex", "mid", "base")
_MIDLINE_SHARE = 0.3
"""A finding with this much of itself on each side is on neither."""


def describe_finding(region: Region, log_odds: np.ndarray, study: PreparedStudy) -> dict[str, Any]:
    """Its entry in `findings.json`, less what takes a network: its zone and its evidence."""
    indices, adc = region.indices, study.signal.get("adc")
    scanned = region.within(study.inside)
    return {
        "probability": float(special.expit(region.values(log_odds).max())),
        "volume_mm3": region.size * study.grid.voxel_mm3,
        "centroid_lps_mm": study.grid.to_lps(indices.mean(axis=0)).round(2).tolist(),
        "diameter_mm": round(_longest_axial_diameter(region, study.grid.voxel_mm), 1),
        "adc_mean": None if adc is None or not scanned.size else round(float(scanned.values(adc).mean()), 1),
        "side": _side(indices[:, 2], midplane(study.gland)),
        "level": _level(indices[:, 0].mean(), bounding_box(study.gland)[0]),
        "share_in_gland": round(float(region.values(study.gland).mean()), 3),
        "slice": scan_slice(widest_point(region), study.grid, study.scan_grid),
    }


def widest_slice(region: Region) -> int:
    """The slice of the prepared grid on which the region has the most voxels."""
    return region.box[0].start + int(region.mask.sum(axis=(1, 2)).argmax())


def widest_point(region: Region) -> np.ndarray:
    """The region's centroid on its widest slice."""
    index = widest_slice(region)
    in_plane = np.argwhere(region.mask[index - region.corner[0]]).mean(axis=0) + region.corner[1:]
    return np.array([index, *in_plane])


def scan_slice(point: np.ndarray, grid: Grid, scan_grid: Grid) -> int:
    """The index of a point of `grid` along whichever axis of the stored T2W runs through the slices."""
    here, above = scan_grid.to_indices(grid.to_lps([point, point + np.array([1, 0, 0])]))
    axis = int(np.abs(above - here).argmax())
    return int(np.clip(round(here[axis]), 0, scan_grid.shape[axis] - 1))


def _longest_axial_diameter(region: Region, voxel_mm: tuple[float, ...]) -> float:
    """Between voxel centres. Only the first and last voxel of a row can be an end of it."""
    longest = 0.0
    for plane in region.mask:
        rows = np.flatnonzero(plane.any(axis=1))
        ends = plane[rows].argmax(axis=1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(axis=1)
        points = np.column_stack([np.tile(rows, 2), np.concatenate(ends)]) * voxel_mm[1:]
        longest = max(longest, float(pdist(points).max(initial=0)))
    return longest


def _side(columns: np.ndarray, middle: float) -> str:
    """Columns run to the patient's left. A voxel on the midplane is shared between the sides."""
    left = np.clip(columns - middle + 0.5, 0, 1).mean()
    return "right" if left < _MIDLINE_SHARE else "left" if left > 1 - _MIDLINE_SHARE else "midline"


def _level(position: float, gland: slice) -> str:
    """By thirds of the gland's height. Slices run towards the head."""
    height = (position + 0.5 - gland.start) / (gland.stop - gland.start)
    return _LEVELS[int(np.clip(height * len(_LEVELS), 0, len(_LEVELS) - 1))]

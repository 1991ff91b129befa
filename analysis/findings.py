"""Detections as a reader gets them: a list of findings, and a detection map on the scan's own grid."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from analysis.grid import Grid
from analysis.masks import CORNERS_TOUCH, Region, components, numbered

Explain = Callable[[list[Region]], list[dict[str, Any]]]
"""From all of a study's findings to further fields for each, in the same order."""


def describe_findings(
    regions: list[Region], logits: np.ndarray, grid: Grid, explain: Explain | None = None
) -> list[dict[str, Any]]:
    """The regions, most probable first."""
    ranked = sorted(regions, key=lambda region: -region.values(logits).max())
    further = explain(ranked) if explain else [{} for _ in ranked]
    return [
        {
            "probability": float(special.expit(region.values(logits).max())),
            "volume_mm3": region.size * grid.voxel_mm3,
            "centroid_lps_mm": grid.to_lps(region.indices.mean(axis=0)).round(2).tolist(),
            **fields,
        }
        for region, fields in zip(ranked, further, strict=True)
    ]


def detection_map(regions: list[Region], logits: np.ndarray, grid: Grid, scan_grid: Grid) -> np.ndarray:
    """Each region filled with its peak probability, as picai_eval expects, on `scan_grid`."""
    detection = np.zeros(scan_grid.shape, dtype=np.float32)
    box = scan_grid.box_around(grid)
    part, target = detection[box], scan_grid.cropped(box)
    peaks = special.expit(
        np.array([-np.inf, *(region.values(logits).max() for region in regions)], np.float32)
    )
    part[:] = peaks[target.take(numbered(regions, grid.shape), grid, nearest=True)]
    for region, peak in zip(regions, peaks[1:], strict=True):
        # A small region can fall between a coarser scan's voxel centres, so its peak always claims a voxel.
        position = grid.to_lps(region.indices[region.values(logits).argmax()])
        voxel = tuple(np.clip(target.to_indices(position).round().astype(int), 0, np.subtract(part.shape, 1)))
        part[voxel] = max(part[voxel], peak)
    # To picai_eval, regions that touch at a corner are one candidate, which must have one value.
    for candidate in components(part > 0, structure=CORNERS_TOUCH):
        part[candidate.box][candidate.mask] = candidate.values(part).max()
    return detection

"""Regions as outlines on the viewer's slices, in millimetres from a slice's top left corner."""

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from analysis.grid import Grid
from analysis.masks import Region

_STEP_MM = 1.0
_FEWEST_POINTS = 16
"""A shorter outline is neither smoothed nor thinned, either of which would shrink it."""


def outlines(region: Region, grid: Grid, view: Grid) -> dict[int, str]:
    """An SVG path for each slice of `view` that meets the region. The two grids' axes must run alike."""
    origin, step = view.to_indices(grid.to_lps([region.corner, region.corner + 1]))
    step -= origin
    planes, slices = np.arange(len(region.mask)), np.arange(view.shape[0])
    # A slice shows the plane nearest to it, and any to which it is nearest, so that none falls between two.
    meets = np.rint((slices[:, None] - origin[0]) / step[0]) == planes
    meets |= slices[:, None] == np.clip(np.rint(origin[0] + planes * step[0]), 0, slices[-1])
    corner_mm, pixel_mm = (origin[1:] + 0.5) * view.voxel_mm[1:], np.array(grid.voxel_mm[1:])
    masks = {int(index): region.mask[meets[index]].any(axis=0) for index in np.flatnonzero(meets.any(axis=1))}
    return {
        index: _path(mask, corner_mm[::-1], pixel_mm[::-1]) for index, mask in masks.items() if mask.any()
    }


def _path(mask: np.ndarray, corner_mm: np.ndarray, pixel_mm: np.ndarray) -> str:
    loops = []
    for line in contour_generator(z=np.pad(mask, 1), line_type="Separate").lines(0.5):
        points = (np.asarray(line)[:-1] - 1) * pixel_mm + corner_mm
        if len(points) >= _FEWEST_POINTS:
            stride = max(1, min(int(_STEP_MM / pixel_mm.max()), len(points) // _FEWEST_POINTS))
            points = ndimage.gaussian_filter1d(points, 1, axis=0, mode="wrap")[::stride]
        loops.append("M" + " ".join(map("{:.1f}".format, points.ravel().tolist())) + "Z")
    return "".join(loops)

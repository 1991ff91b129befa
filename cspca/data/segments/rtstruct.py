"""The structures of an RT Structure Set, filled in on the slices that they were drawn on."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.path import Path as Polygon
from pydicom import Dataset

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.geometry import trimmed
from cspca.data.limits import check_voxels
from cspca.data.segments.choice import Segment
from cspca.data.segments.planes import SAME_PLANE_MM, scan_through, smallest_step
from cspca.data.volume import Volume

_OWN_PIXEL_MM = 0.5
_ON_THE_LINE = 0.02
"""In voxels. Some tools trace the centres of the outermost voxels, and these belong to the structure."""


def referenced_series(header: Dataset) -> set[str]:
    """The UIDs of the series that it was drawn on."""
    return {
        str(series.get("SeriesInstanceUID"))
        for frame in header.get("ReferencedFrameOfReferenceSequence") or ()
        for study in frame.get("RTReferencedStudySequence") or ()
        for series in study.get("RTReferencedSeriesSequence") or ()
    }


def segments_of(header: Dataset, name: str, scans: Sequence[Volume]) -> list[Segment]:
    """Its structures, each with its name and coded type."""
    codes = {
        item.ReferencedROINumber: " ".join(
            [str(item.get("RTROIInterpretedType") or "")]
            + [
                f"{code.get('CodeValue', '')} {code.get('CodeMeaning', '')}"
                for code in item.get("RTROIIdentificationCodeSequence") or ()
            ]
        )
        for item in header.get("RTROIObservationsSequence") or ()
    }
    return [
        Segment(
            number=int(item.ROINumber),
            name=str(item.get("ROIName") or ""),
            code=codes.get(item.ROINumber, ""),
            mask=partial(_mask, header, int(item.ROINumber), name, scans),
            is_automatic=item.get("ROIGenerationAlgorithm") == "AUTOMATIC",
        )
        for item in header.StructureSetROISequence
    ]


def _mask(header: Dataset, number: int, name: str, scans: Sequence[Volume]) -> Volume | None:
    drawn = [
        contour
        for item in header.ROIContourSequence
        if item.ReferencedROINumber == number
        for contour in item.get("ContourSequence") or ()
    ]
    if not drawn:
        return None
    closed = [contour for contour in drawn if str(contour.ContourGeometricType).startswith("CLOSED")]
    if not closed:
        raise InputError(f"{name}: structure {number} is points or lines, which enclose no volume")
    contours = [np.array(contour.ContourData, dtype=float).reshape(-1, 3) for contour in closed]
    lattice, axis = _lattice(contours, scans, f"{name}: structure {number}")
    corners = lattice.to_indices(np.concatenate(contours))
    start = np.floor(corners.min(axis=0)).astype(int)
    grid = lattice.sub_grid(start, np.ceil(corners.max(axis=0)).astype(int) - start + 1)
    check_voxels(grid.size, name)
    voxels = np.zeros(grid.shape, dtype=bool)
    slices = np.moveaxis(voxels, axis, 0)
    centres = np.argwhere(np.ones(slices.shape[1:], dtype=bool))
    for contour in map(grid.to_indices, contours):
        outline = np.delete(contour, axis, axis=1)
        polygon = Polygon(np.vstack([outline, outline[:1]]), closed=True)
        # The sign of the radius that widens a polygon depends on the way round that it was drawn.
        within = [polygon.contains_points(centres, radius=side * _ON_THE_LINE) for side in (1, -1)]
        # A contour within another is a hole.
        slices[round(contour[:, axis].mean())] ^= np.any(within, axis=0).reshape(slices.shape[1:])
    if not voxels.any():
        raise InputError(f"{name}: structure {number} is too small to hold one voxel")
    return trimmed(Volume(voxels, grid, name))


def _lattice(contours: list[np.ndarray], scans: Sequence[Volume], what: str) -> tuple[Grid, int]:
    """A grid whose slices, along the array axis that is given with it, hold the contours."""
    centred = np.concatenate([contour - contour.mean(axis=0) for contour in contours])
    normal, *in_plane = np.linalg.eigh(centred.T @ centred)[1].T
    if np.abs(centred @ normal).max() > SAME_PLANE_MM:
        raise InputError(f"{what} is not drawn on parallel planes")
    if through := scan_through(np.concatenate(contours), normal, scans):
        return through[0].grid, through[1]
    middles = np.array([contour.mean(axis=0) for contour in contours])
    if (step := smallest_step(middles @ normal)) is None:
        raise InputError(f"{what} is not drawn on this study's slices, and its own have no one spacing")
    direction = tuple(np.column_stack([*in_plane, normal]).ravel().tolist())
    return Grid((1, 1, 1), (_OWN_PIXEL_MM, _OWN_PIXEL_MM, step), tuple(middles[0].tolist()), direction), 0

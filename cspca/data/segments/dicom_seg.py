"""The segments of a DICOM Segmentation: binary, fractional or a label map."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import nibabel as nib
import numpy as np
from pydicom import Dataset

from analysis.errors import InputError
from cspca.data.dicom.frames import frames_of, functional_group
from cspca.data.geometry import trimmed
from cspca.data.limits import check_voxels
from cspca.data.segments.choice import Segment
from cspca.data.segments.planes import SAME_PLANE_MM, are_whole, scan_through, smallest_step
from cspca.data.volume import Volume, checked_volume


def referenced_series(header: Dataset) -> set[str]:
    """The UIDs of the series that it was drawn on."""
    return {str(item.get("SeriesInstanceUID")) for item in header.get("ReferencedSeriesSequence") or ()}


def segments_of(
    header: Dataset, name: str, pixels: Callable[[], np.ndarray], scans: Sequence[Volume]
) -> list[Segment]:
    """Its segments. `pixels` is called once at most, when a mask is first needed."""
    stored = cache(pixels)
    return [
        Segment(
            number=int(item.SegmentNumber),
            name=str(item.get("SegmentLabel") or ""),
            code=" ".join(
                f"{code.get('CodeValue', '')} {code.get('CodeMeaning', '')}"
                for code in item.get("SegmentedPropertyTypeCodeSequence") or ()
            ),
            mask=partial(_mask, header, int(item.SegmentNumber), name, stored, scans),
            is_automatic=item.get("SegmentAlgorithmType") == "AUTOMATIC",
        )
        for item in header.SegmentSequence
        if item.SegmentNumber  # A label map describes its background as 0.
    ]


def _mask(
    header: Dataset, number: int, name: str, stored: Callable[[], np.ndarray], scans: Sequence[Volume]
) -> Volume | None:
    check_voxels((int(header.get("NumberOfFrames") or 1), header.Rows, header.Columns), name)
    frames = frames_of(header, name)
    first, positions = frames[0], np.array([frame.position for frame in frames])
    heights = (positions - positions[0]) @ first.normal
    off_line = positions - positions[0] - np.outer(heights, first.normal)
    planes = np.array([(*frame.orientation, *frame.pixel_mm) for frame in frames])
    if np.abs(off_line).max() > SAME_PLANE_MM or np.ptp(planes, axis=0).max() > 1e-3:
        raise InputError(f"{name}: its frames do not form one stack")
    step = _slice_step(header, positions, first.normal, scans, name)
    slices = np.rint((heights - heights.min()) / step).astype(int)
    check_voxels((slices.max() + 1, *first.shape), name)

    voxels = np.zeros((slices.max() + 1, *first.shape), dtype=np.uint8)
    half = header.MaximumFractionalValue / 2 if header.SegmentationType == "FRACTIONAL" else 0.5
    for index, (place, values) in enumerate(zip(slices, stored(), strict=True)):
        if header.SegmentationType == "LABELMAP":
            voxels[place] |= values == number
        elif _group(header, index, "SegmentIdentificationSequence").ReferencedSegmentNumber == number:
            voxels[place] |= values >= half
    if header.SegmentationType == "FRACTIONAL" and 0 < stored().max() < half:
        raise InputError(
            f"{name}: is a fractional segmentation that nowhere reaches one half; save it as binary"
        )
    along_row, down_column = np.reshape(first.orientation, (2, 3))
    axes = np.column_stack(
        [along_row * first.pixel_mm[1], down_column * first.pixel_mm[0], first.normal * step]
    )
    return trimmed(checked_volume(voxels, nib.affines.from_matvec(axes, positions[heights.argmin()]), name))


def _slice_step(
    header: Dataset, positions: np.ndarray, normal: np.ndarray, scans: Sequence[Volume], name: str
) -> float:
    measures, heights = _group(header, 0, "PixelMeasuresSequence"), positions @ normal
    through = scan_through(positions, normal, scans)
    steps = (
        measures.get("SpacingBetweenSlices"),
        through and through[0].grid.voxel_mm[through[1]],
        measures.get("SliceThickness"),
        smallest_step(heights),
    )
    for step in (abs(float(step)) for step in steps if step):
        if are_whole((heights - heights.min()) / step, step):
            return step
    raise InputError(f"{name}: its frames are not evenly spaced, or their spacing is not stated")


def _group(header: Dataset, frame: int, sequence: str) -> Dataset:
    shared = (header.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    return functional_group(header, (header.PerFrameFunctionalGroupsSequence[frame], shared), sequence)

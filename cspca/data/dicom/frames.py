"""What a DICOM header says about each of its slices, in classic and enhanced multi-frame files alike."""

import re
import struct
from dataclasses import dataclass
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue

_PRIVATE_B_VALUES = (
    (0x0019, "SIEMENS MR HEADER", 0x0C),
    (0x0043, "GEMS_PARM_01", 0x39),
    (0x2001, "Philips Imaging DD 001", 0x03),
)
_GE_B_VALUE_OFFSET = 10**9


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    index: int
    """Its place among the frames of its file."""
    shape: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    """The direction along a row, then the one down a column."""
    pixel_mm: tuple[float, ...]
    """The distance between rows, then the one between columns."""
    slope: float
    intercept: float
    b_value: float | None
    image_type: frozenset[str]


def frames_of(header: Dataset, file: str) -> list[Frame]:
    """Raises whatever a missing or malformed attribute raises."""
    shared = header.get("SharedFunctionalGroupsSequence") or [Dataset()]
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    if len(per_frame) != int(header.get("NumberOfFrames") or 1):
        raise ValueError("it does not give a position for each of its frames")
    return [_frame(header, (own, shared[0]), file, index) for index, own in enumerate(per_frame)]


def _frame(header: Dataset, groups: tuple[Dataset, Dataset], file: str, index: int) -> Frame:
    def group(sequence: str) -> Dataset:
        """An enhanced file keeps in a functional group what a classic one keeps at the top."""
        return next((holder[sequence][0] for holder in (*groups, header) if holder.get(sequence)), header)

    scaling, mapping = group("PixelValueTransformationSequence"), group("RealWorldValueMappingSequence")
    slope, intercept = float(scaling.get("RescaleSlope") or 1), float(scaling.get("RescaleIntercept") or 0)
    if (slope, intercept) == (1, 0) and mapping.get("RealWorldValueSlope"):
        slope, intercept = mapping.RealWorldValueSlope, mapping.get("RealWorldValueIntercept") or 0
    image_type = group("MRImageFrameTypeSequence").get("FrameType") or header.get("ImageType")
    return Frame(
        file=file,
        index=index,
        shape=(int(header.Rows), int(header.Columns)),
        position=_numbers(group("PlanePositionSequence").ImagePositionPatient, 3),
        orientation=_numbers(group("PlaneOrientationSequence").ImageOrientationPatient, 6),
        pixel_mm=_numbers(group("PixelMeasuresSequence").PixelSpacing, 2),
        slope=slope,
        intercept=intercept,
        b_value=_b_value(header, group("MRDiffusionSequence")),
        image_type=frozenset(str(word).upper() for word in _values(image_type)),
    )


def _values(value: Any) -> list[Any]:
    return list(value) if isinstance(value, MultiValue | list) else [value]


def _numbers(value: Any, count: int) -> tuple[float, ...]:
    numbers = tuple(map(float, _values(value)))
    if len(numbers) != count:
        raise ValueError(f"expected {count} numbers, not {value}")
    return numbers


def _b_value(header: Dataset, diffusion: Dataset) -> float | None:
    if (standard := diffusion.get("DiffusionBValue")) is not None:
        return float(standard)
    for group, creator, offset in _PRIVATE_B_VALUES:
        try:
            value = _values(header.get_private_item(group, offset, creator).value)[0]
            if isinstance(value, bytes):  # Anonymisers keep the bytes but drop their type.
                is_binary = creator.startswith("Philips")
                value = struct.unpack("<f", value)[0] if is_binary else value.split(b"\\")[0].strip(b"\0")
            return float(value) % _GE_B_VALUE_OFFSET
        except (KeyError, TypeError, ValueError, struct.error):
            continue
    named = re.search(r"_b(\d+)(t|#\d+)?$", str(header.get("SequenceName", "")))
    return float(named[1]) if named else None

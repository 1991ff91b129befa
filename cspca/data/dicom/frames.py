"""What a DICOM header says about each of its slices, in classic and enhanced multi-frame files alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag

from cspca.data.dicom.vendors import stated_b_value, stated_gradient, values_of
from cspca.data.diffusion import direction_of


@dataclass(frozen=True, slots=True)
class Frame:
    """One slice: where it is stored, where it lies in the patient, and how it was acquired."""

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
    direction: tuple[float, ...] | None
    """Of the diffusion gradient. `None` for a trace image, and where none is stated."""
    echo_ms: float
    image_type: frozenset[str]

    @property
    def normal(self) -> np.ndarray:
        return np.cross(self.orientation[:3], self.orientation[3:])


def frames_of(header: Dataset, file: str) -> list[Frame]:
    """Raises whatever a missing or malformed attribute raises."""
    shared = header.get("SharedFunctionalGroupsSequence") or [Dataset()]
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or [Dataset()]
    if len(per_frame) != int(header.get("NumberOfFrames") or 1):
        raise ValueError("it does not give a position for each of its frames")
    return [_frame(header, (own, shared[0]), file, index) for index, own in enumerate(per_frame)]


def functional_group(header: Dataset, groups: tuple[Dataset, Dataset], sequence: str) -> Dataset:
    """An enhanced file keeps in a functional group what a classic one keeps at the top."""
    tag = Tag(sequence)
    holders = (holder[tag].value for holder in (*groups, header) if tag in holder)
    return next((items[0] for items in holders if items), header)


def _frame(header: Dataset, groups: tuple[Dataset, Dataset], file: str, index: int) -> Frame:
    def group(sequence: str) -> Dataset:
        return functional_group(header, groups, sequence)

    scaling, mapping = group("PixelValueTransformationSequence"), group("RealWorldValueMappingSequence")
    slope, intercept = float(scaling.get("RescaleSlope") or 1), float(scaling.get("RescaleIntercept") or 0)
    if (slope, intercept) == (1, 0) and mapping.get("RealWorldValueSlope"):
        slope, intercept = mapping.RealWorldValueSlope, mapping.get("RealWorldValueIntercept") or 0
    image_type = group("MRImageFrameTypeSequence").get("FrameType") or header.get("ImageType")
    diffusion = group("MRDiffusionSequence")
    b_value = diffusion.get("DiffusionBValue")
    b_value = stated_b_value(header) if b_value is None else float(b_value)
    return Frame(
        file=file,
        index=index,
        shape=(int(header.Rows), int(header.Columns)),
        position=_numbers(group("PlanePositionSequence").ImagePositionPatient, 3),
        orientation=_numbers(group("PlaneOrientationSequence").ImageOrientationPatient, 6),
        pixel_mm=_numbers(group("PixelMeasuresSequence").PixelSpacing, 2),
        slope=slope,
        intercept=intercept,
        b_value=b_value,
        direction=_direction(header, diffusion) if b_value else None,
        echo_ms=float(group("MREchoSequence").get("EffectiveEchoTime") or header.get("EchoTime") or 0),
        image_type=frozenset(str(word).upper() for word in values_of(image_type)),
    )


def _numbers(value: Any, count: int) -> tuple[float, ...]:
    numbers = tuple(map(float, values_of(value)))
    if len(numbers) != count:
        raise ValueError(f"expected {count} numbers, not {value}")
    return numbers


def _direction(header: Dataset, diffusion: Dataset) -> tuple[float, ...] | None:
    if diffusion.get("DiffusionDirectionality") == "ISOTROPIC":
        return None
    holder = (diffusion.get("DiffusionGradientDirectionSequence") or [diffusion])[0]
    return direction_of(values_of(holder.get("DiffusionGradientOrientation") or stated_gradient(header)))

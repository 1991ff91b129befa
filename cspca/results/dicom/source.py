"""The T2W images to which a result refers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.valuerep import DA, TM

from analysis.errors import InputError
from analysis.grid import Grid
from cspca.data.dicom.choice import choose
from cspca.data.dicom.containers import opened
from cspca.data.dicom.series import Series, list_series
from cspca.data.manifest import Case
from cspca.data.reading import t2w_source
from cspca.data.sources import Source

# The standard lets these be empty, and anonymisers drop them.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex"),
    *("AccessionNumber", "StudyID", "StudyDate", "StudyTime"),
)
# highdicom refuses what archives accept, such as the sex U or the date 00000000.
_PARSERS: dict[str, Callable[[str], object]] = {
    "PatientSex": ("", "F", "M", "O").index,
    "PatientBirthDate": DA,
    "StudyDate": DA,
    "StudyTime": TM,
}


@dataclass(frozen=True)
class SourceImages:
    """The series' headers, and where each of its frames lies in the result's arrays."""

    series: Series
    by_file: dict[str, Dataset]
    slices: np.ndarray
    """The slice of the scan's grid at which each of the series' frames lies."""

    @classmethod
    def of(cls, case: Case, t2w: Source, grid: Grid) -> Self:
        catalogue = cache(list_series)
        series = choose(catalogue(t2w.path), t2w_source(case, catalogue) or t2w, "t2w")
        # A slice that was exported twice is referred to once.
        series = replace(series, frames=list({frame.position: frame for frame in series.frames}.values()))
        slices = grid.to_indices([frame.position for frame in series.frames])[:, 0].round().astype(int)
        if (len(slices), *series.frames[0].shape) != grid.shape or not np.array_equal(
            np.sort(slices), np.arange(len(slices))
        ):
            raise InputError(f"the result does not lie on the slices of {series.container}, {series}")
        by_file = {}
        with opened(series.container) as container:
            for name in dict.fromkeys(frame.file for frame in series.frames):
                with container.open(name) as stream:
                    header = completed(pydicom.dcmread(stream, stop_before_pixels=True, force=True))
                header.SpacingBetweenSlices = round(grid.spacing[2], 4)
                header.SliceThickness = header.get("SliceThickness") or header.SpacingBetweenSlices
                by_file[name] = header
        return cls(series, by_file, slices)

    @property
    def headers(self) -> list[Dataset]:
        return list(self.by_file.values())

    def image_at(self, index: int) -> tuple[Dataset, int | None]:
        """The header of a slice of the scan's grid, and its frame's number if the file has several."""
        frame = self.series.frames[self.slices.tolist().index(index)]
        header = self.by_file[frame.file]
        return header, frame.index + 1 if "PerFrameFunctionalGroupsSequence" in header else None


def completed(header: Dataset) -> Dataset:
    """Of the patient and study attributes that highdicom copies, the absent and malformed become empty."""
    header.decode()
    header.SpecificCharacterSet = "ISO_IR 192"
    for keyword in _MAY_BE_EMPTY:
        if (element := header.setdefault(keyword, "")).VM > 1:  # A backslash was typed into it.
            element.value = element.value[0]
    for keyword, parse in _PARSERS.items():
        try:
            parse(str(header.get(keyword) or ""))
        except ValueError:
            setattr(header, keyword, "")
    return header

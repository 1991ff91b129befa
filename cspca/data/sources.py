"""Where an image is kept, and how a manifest's cell says so."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import SimpleITK as sitk

SERIES_MARK = "#series="
SEGMENT_MARK = "#segment="
B_MARK = "#b="
EITHER = " or "
"""Joins the candidates in a cell where the choice is still to be made."""
TOGETHER = "+"
"""Joins the segments, or series of them, that make one mask."""
IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd")
_MARKS = (SERIES_MARK, SEGMENT_MARK, B_MARK)
_DATA_FILE = re.compile(rb"^\s*ElementDataFile\s*=\s*(.*?)\s*$", re.IGNORECASE | re.MULTILINE)
_MAX_HEADER_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    """An image file, or a folder, zip or file of DICOM."""

    path: Path
    series: str = ""
    """A DICOM series number or UID. Without one, the series is chosen by its header."""
    segment: str = ""
    """The name or number of a mask's segment. Without one, segments are chosen by their names and codes."""
    b_value: str = ""
    """The b-value to take from a diffusion scan, which is computed if it was not acquired."""
    image: sitk.Image | None = field(default=None, compare=False, repr=False)
    """An image in memory, for which `path` is only a name."""

    @classmethod
    def from_cell(cls, cell: str, folder: Path) -> Self:
        path, *rest = re.split(f"({'|'.join(_MARKS)})", cell)
        stated = dict(zip(rest[::2], rest[1::2], strict=True))
        return cls(
            folder / path.strip().replace("\\", "/"), *(stated.get(mark, "").strip() for mark in _MARKS)
        )

    def to_cell(self, folder: Path) -> str:
        # A link to a file keeps its own name, because the suffix gives the format.
        path = self.path.parent.resolve() / self.path.name
        if path.drive == folder.resolve().drive:
            path = Path(os.path.relpath(path, folder.resolve()))
        return path.as_posix() + self._selector

    @property
    def is_dicom(self) -> bool:
        return self.image is None and (self.path.is_dir() or not image_stem(self.path))

    @property
    def files(self) -> list[Path]:
        """The path, and the files beside it that are read with it."""
        if self.is_dicom:
            return [self.path]
        bval = b_value_file(self.path)
        beside = (bval, bval.with_suffix(".bvec"), voxel_file(self.path))
        return [self.path, *(file for file in beside if file and file.is_file())]

    @property
    def choice(self) -> str:
        """All that is said beyond the path."""
        return self._selector.removeprefix(SERIES_MARK)

    @property
    def _selector(self) -> str:
        values = (self.series, self.segment, self.b_value)
        return "".join(mark + value for mark, value in zip(_MARKS, values, strict=True) if value)

    def __str__(self) -> str:
        return f"{self.path}{self._selector}"


def b_value_file(path: Path) -> Path:
    """Where the `.bval` beside an image would be."""
    return path.with_name(f"{image_stem(path)}.bval")


def voxel_file(path: Path) -> Path | None:
    """The file that an .mhd header names. It is looked for only beside the header, wherever that points."""
    if path.suffix.lower() != ".mhd" or not path.is_file():
        return None
    with path.open("rb") as stream:
        named = _DATA_FILE.search(stream.read(_MAX_HEADER_BYTES))
    name = os.fsdecode(named[1]).removeprefix("./") if named else ""
    return path.parent / name if re.fullmatch(r"[^/\\]+", name) and name.upper() != "LOCAL" else None


def image_stem(path: Path) -> str | None:
    """The name without its suffix for a NIfTI, MHA or NRRD file, else `None`."""
    suffix = next((suffix for suffix in IMAGE_SUFFIXES if path.name.lower().endswith(suffix)), None)
    return path.name[: -len(suffix)] if suffix else None


def files_below(folder: Path) -> list[Path]:
    """Every file at any depth, in a fixed order, without the hidden ones that file managers leave."""
    files, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name for name in folders if name[0] != "." and Path(parent, name).resolve() not in visited
        ]
        files += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(path for path in files if path.is_file())

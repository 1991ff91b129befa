"""Where an image is kept, and how a manifest's cell says so."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

SERIES_MARK = "#series="
SEGMENT_MARK = "#segment="
IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mha", ".nrrd")


@dataclass(frozen=True)
class Source:
    """An image file, or a folder, zip or file of DICOM."""

    path: Path
    series: str = ""
    """A DICOM series number or UID. Without one, the series is chosen by its header."""

    @classmethod
    def from_cell(cls, cell: str, folder: Path) -> Self:
        path, _, series = cell.partition(SERIES_MARK)
        return cls(folder / path.strip().replace("\\", "/"), series.strip())

    def to_cell(self, folder: Path) -> str:
        # A link to a file keeps its own name, because the suffix gives the format.
        path = self.path.parent.resolve() / self.path.name
        if path.drive == folder.resolve().drive:
            path = Path(os.path.relpath(path, folder.resolve()))
        return path.as_posix() + self._selector

    @property
    def _selector(self) -> str:
        return SERIES_MARK + self.series if self.series else ""

    def __str__(self) -> str:
        return f"{self.path}{self._selector}"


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

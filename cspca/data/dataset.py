"""Finding the cases of whatever a user names as a dataset."""

from collections.abc import Sequence
from pathlib import Path

from analysis.errors import InputError
from analysis.prepared import SEQUENCES
from cspca.data.layouts import dicom, nnunet, picai, prostate158
from cspca.data.manifest import Case, cohort_problems, read_manifest
from cspca.data.sources import files_below
from cspca.data.workbooks import WORKBOOK_SUFFIXES

_LAYOUTS = (picai.find_cases, nnunet.find_cases, prostate158.find_cases, dicom.find_cases)


def load_dataset(path: Path | str, sequences: Sequence[str] = SEQUENCES) -> list[Case]:
    """The cases of a manifest, of a folder with a manifest.csv, or of a layout that `index_cases` knows."""
    return _sound(*read_dataset(Path(path), sequences))


def index_cases(source: Path) -> list[Case]:
    """The cases of a PI-CAI, nnU-Net raw, Prostate158 or DICOM cohort."""
    return _sound(*_read_layout(source))


def read_dataset(path: Path, sequences: Sequence[str] = SEQUENCES) -> tuple[list[Case], list[str]]:
    """The cases that can be read, and all that keeps them from being used as a cohort."""
    path = path.expanduser()
    for name in ("manifest.csv", "manifest.xlsx"):
        if (path / name).is_file():
            return read_manifest(path / name, sequences)
    if path.suffix.lower() in WORKBOOK_SUFFIXES and path.is_file():
        return read_manifest(path, sequences)
    if path.is_file() and path.suffix.lower() != ".zip" and not prostate158.is_table(path):
        return read_manifest(path, sequences)
    return _read_layout(path)


def _sound(cases: list[Case], problems: list[str]) -> list[Case]:
    if problems:
        raise InputError("\n".join(problems))
    return cases


def _read_layout(source: Path) -> tuple[list[Case], list[str]]:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    source = source.resolve()
    files = files_below(source) if source.is_dir() else [source]
    for find_cases in _LAYOUTS:
        if (cases := find_cases(source, files)) is not None:
            return cases, cohort_problems(cases, source)
    raise InputError(
        f"{source}: holds no studies: found no manifest.csv, and no images of PI-CAI, Prostate158,"
        " nnU-Net raw or DICOM MR"
    )

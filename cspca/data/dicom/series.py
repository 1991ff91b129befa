"""The MR series in a folder or zip, found by their headers alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import pydicom
from pydicom import Dataset

from analysis.errors import InputError
from cspca.data.dicom.containers import Container, check_inflated_size, opened
from cspca.data.dicom.frames import Frame, frames_of

# Classic, enhanced and legacy-converted MR image storage.
_MR_IMAGES = {"1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1", "1.2.840.10008.5.1.4.1.1.4.4"}


@dataclass
class Series:
    container: Path
    uid: str
    number: str
    description: str
    study_uid: str
    study_date: str
    patient_id: str
    t2_weighted: bool
    """By the acquisition's settings, whatever the description says."""
    frames: list[Frame] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    """Files of this series whose headers cannot be read."""

    @property
    def b_values(self) -> list[float]:
        return sorted({frame.b_value for frame in self.frames if frame.b_value is not None})

    def __str__(self) -> str:
        return f"series {self.number or self.uid} ({self.description!r}, {len(self.frames)} images)"


Catalogue = Callable[[Path], list[Series]]
"""`list_series`, or a version of it that remembers."""


def list_series(path: Path) -> list[Series]:
    """Every MR series at any depth. An ADC map stored within its diffusion series is listed by itself."""
    found: dict[tuple[str, bool], Series] = {}
    damaged = []
    with opened(path) as container:
        for name in container.names():
            uid = ""
            try:
                if (header := _mr_header(container, name, path / name)) is None:
                    continue
                uid = str(header.SeriesInstanceUID)
                for frame in frames_of(header, name):
                    key = (uid, "ADC" in frame.image_type)
                    if key not in found:
                        found[key] = _series(path, header)
                    found[key].frames.append(frame)
            except InputError:
                raise
            except Exception as error:  # pydicom parses lazily, and fails in many ways on damaged bytes.
                damaged.append((uid, name, f"{path / name}: is truncated or damaged ({error})"))
    if damaged and not found:
        raise InputError(damaged[0][2])
    for series in found.values():
        folder = PurePosixPath(series.frames[0].file).parent
        series.damage = [
            message
            for uid, name, message in damaged
            if series.uid.startswith(uid) and (uid == series.uid or PurePosixPath(name).parent == folder)
        ]
    return sorted(found.values(), key=lambda series: (series.study_uid, series.number.zfill(12), series.uid))


def _mr_header(container: Container, name: str, where: Path) -> Dataset | None:
    with container.open(name) as stream:
        start = stream.read(132)
        # Old exports have no preamble, and start with an attribute of group 2 or 8.
        if start[128:] != b"DICM" and start[:2] not in (b"\2\0", b"\x08\0"):
            return None
        container.check_size(name)
        check_inflated_size(stream, where)
        stream.seek(0)
        header = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
    if not header and start[128:] == b"DICM":
        raise ValueError("it ends within its header")
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    return header if kind in _MR_IMAGES else None


def _series(container: Path, header: Dataset) -> Series:
    def text(keyword: str) -> str:
        return "" if header.get(keyword) is None else str(header.get(keyword)).strip()

    long_spin_echo = (
        "SE" in text("ScanningSequence")
        and "EP" not in text("ScanningSequence")
        and float(text("EchoTime") or 0) >= 80
        and float(text("RepetitionTime") or 0) >= 1500
    )
    return Series(
        container=container,
        uid=text("SeriesInstanceUID"),
        number=text("SeriesNumber"),
        description=text("SeriesDescription") or text("ProtocolName"),
        study_uid=text("StudyInstanceUID"),
        study_date=text("StudyDate"),
        patient_id=text("PatientID"),
        t2_weighted=long_spin_echo or text("AcquisitionContrast") == "T2",
    )

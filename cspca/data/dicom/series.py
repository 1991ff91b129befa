"""The MR series in a folder or zip, found by their headers alone."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import UID

from analysis.errors import InputError
from cspca.data.dicom.containers import Container, checked_file_meta, opened
from cspca.data.dicom.frames import Frame, frames_of
from cspca.data.dicom.names import map_in
from cspca.data.dicom.vendors import values_of
from cspca.data.diffusion import shell_of_each
from cspca.data.volume import Identity

# Classic, enhanced and legacy-converted MR image storage.
MR_IMAGES = {"1.2.840.10008.5.1.4.1.1.4", "1.2.840.10008.5.1.4.1.1.4.1", "1.2.840.10008.5.1.4.1.1.4.4"}


@dataclass
class Series:
    """What the headers say of an MR series. It holds no pixels."""

    container: Path
    uid: str
    number: str
    description: str
    identity: Identity
    study_date: str
    acquired: str
    """Date and time as DICOM writes them, which sorts them. Either may be absent."""
    t2_weighted: bool
    """By the acquisition's settings, whatever the description says."""
    fat_suppressed: bool
    frames: list[Frame] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    """Files of this series whose headers cannot be read."""

    @cached_property
    def shells(self) -> dict[float, list[Frame]]:
        """The frames by rising b-value; empty if none states one. Toshiba and Canon state none for b=0."""
        if all(frame.b_value is None for frame in self.frames):
            return {}
        shell_of = shell_of_each(frame.b_value or 0 for frame in self.frames)
        shells: dict[float, list[Frame]] = {b: [] for b in shell_of.values()}
        for frame in self.frames:
            shells[shell_of[frame.b_value or 0]].append(frame)
        return shells

    @property
    def b_values(self) -> list[float]:
        return list(self.shells)

    @property
    def highest_shell(self) -> list[Frame]:
        """Every frame, if none states a b-value."""
        return [self.frames, *self.shells.values()][-1]

    @property
    def details(self) -> str:
        """What tells it from a repeat of the same protocol."""
        first, time = self.frames[0], self.acquired.partition(" ")[2][:6]
        positions = np.unique([frame.position for frame in self.frames], axis=0)
        step = np.linalg.norm(np.ptp(positions, axis=0)) / max(len(positions) - 1, 1)
        size = "x".join(map(str, (*first.shape[::-1], len(positions))))
        spacing = "x".join(f"{mm:.2g}" for mm in (*first.pixel_mm[::-1], step))
        tilt = np.degrees(np.arccos(min(abs(first.normal[2]), 1)))
        when = f"at {time[:2]}:{time[2:4]}:{time[4:] or '00'}" if time else "time unknown"
        return f"{when}, {size} voxels of {spacing} mm, tilted {tilt:.0f} degrees"

    def __str__(self) -> str:
        return f"series {self.number or self.uid} ({self.description!r}, {len(self.frames)} images)"


Catalogue = Callable[[Path], list[Series]]
"""`list_series`, or a version of it that remembers."""


def recent_series() -> Catalogue:
    """`list_series` with a short memory, since a study's sequences often share one folder or zip."""
    return lru_cache(maxsize=4)(list_series)


def list_series(path: Path) -> list[Series]:
    """Every MR series at any depth. A map stored within the series that it comes from is listed by itself."""
    with opened(path) as container:
        return series_in(path, container.names(), partial(read_header, container, classes=MR_IMAGES))


def series_in(path: Path, names: Iterable[str], header_of: Callable[[str], Dataset | None]) -> list[Series]:
    """The series of the named files, wherever their headers are kept. `None` stands for no MR image."""
    found: dict[tuple[str, str], Series] = {}
    damaged = []
    for name in names:
        uid = ""
        try:
            if (header := header_of(name)) is None:
                continue
            uid = str(header.SeriesInstanceUID)
            for frame in frames_of(header, name):
                key = (uid, map_in(frame.image_type))
                if key not in found:
                    found[key] = _series(path, header)
                found[key].frames.append(frame)
        except (InputError, MemoryError):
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
    return sorted(
        found.values(), key=lambda series: (series.identity.study_uid, series.number.zfill(12), series.uid)
    )


def read_header(container: Container, name: str, classes: Collection[str]) -> Dataset | None:
    """All but the pixels, if the file is DICOM of one of these SOP classes."""
    with container.open(name) as stream:
        start = stream.read(132)
        # Old exports have no preamble, and start with an attribute of group 2 or 8.
        if start[128:] != b"DICM" and start[:2] not in (b"\2\0", b"\x08\0"):
            return None
        container.check_size(name)
        stated = checked_file_meta(stream, container.path / name).get("MediaStorageSOPClassUID", "")
        # A UID that was cut short is no other kind of file, but damage.
        if stated and UID(stated).type == "SOP Class" and stated not in classes:
            return None
        stream.seek(0)
        header = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
    if not header and start[128:] == b"DICM":
        raise ValueError("it ends within its header")
    kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
    return header if kind in classes else None


def text_of(header: Dataset, keyword: str) -> str:
    """The attribute without its padding; empty where it is absent."""
    return "" if header.get(keyword) is None else str(header.get(keyword)).strip()


def identity_of(header: Dataset) -> Identity:
    """The patient, study and frame of reference to which an object belongs."""
    return Identity(
        *(text_of(header, key) for key in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID"))
    )


def _series(container: Path, header: Dataset) -> Series:
    text = partial(text_of, header)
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
        identity=identity_of(header),
        study_date=text("StudyDate"),
        acquired=f"{text('SeriesDate')} {text('SeriesTime') or text('AcquisitionTime')}".replace(":", ""),
        fat_suppressed=bool({"FS", "SFS"} & set(values_of(header.get("ScanOptions"))))
        or text("SpectrallySelectedSuppression").startswith("FAT"),
        t2_weighted=long_spin_echo or text("AcquisitionContrast") == "T2",
    )

"""The DICOM masks in a file, folder or zip, and the choice among them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from pydicom import Dataset

from analysis.errors import InputError
from cspca.data.dicom.containers import is_zip, named_if_damaged, opened
from cspca.data.dicom.pixels import stored_values
from cspca.data.dicom.series import identity_of, read_header, text_of
from cspca.data.segments import dicom_seg, rtstruct
from cspca.data.segments.choice import Segment, chosen_mask
from cspca.data.sources import EITHER, SERIES_MARK, TOGETHER, Source
from cspca.data.volume import Identity, Volume

OUR_MANUFACTURER = "cspca"
_STRUCTURE_SET = "1.2.840.10008.5.1.4.1.1.481.3"
_SEGMENTATIONS = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")


@dataclass(frozen=True)
class DicomMask:
    """A SEG or RTSTRUCT object, known by its header."""

    container: Path
    file: str
    header: Dataset

    @property
    def path(self) -> Path:
        return self.container / self.file

    @property
    def identity(self) -> Identity:
        """A structure set states its frame of reference in a sequence."""
        frames = self.header.get("ReferencedFrameOfReferenceSequence") or [self.header]
        return replace(identity_of(self.header), frame_of_reference=text_of(frames[0], "FrameOfReferenceUID"))

    @property
    def names(self) -> list[str]:
        """What `#series=` may call it, from the shortest to the surest."""
        return [text_of(self.header, key) for key in ("SeriesNumber", "SeriesInstanceUID", "SOPInstanceUID")]

    @property
    def referenced_series(self) -> set[str]:
        return dicom_seg.referenced_series(self.header) | rtstruct.referenced_series(self.header)

    def segments(self, scans: Sequence[Volume] = ()) -> list[Segment]:
        with named_if_damaged(self.path):
            if "StructureSetROISequence" in self.header:
                return rtstruct.segments_of(self.header, str(self.path), scans)
            return dicom_seg.segments_of(self.header, str(self.path), self._pixels, scans)

    def is_drawn(self, role: str) -> bool:
        """Whether it has the role unasked. A detector's findings, ours among them, are no truth."""
        if role == "lesion" and text_of(self.header, "Manufacturer") == OUR_MANUFACTURER:
            return False
        return any(
            segment.role == role and not (role == "lesion" and segment.is_automatic)
            for segment in self.segments()
        )

    def _pixels(self) -> np.ndarray:
        with opened(self.container) as container, container.open(self.file) as stream:
            return stored_values(io.BytesIO(stream.read()))


def list_masks(path: Path) -> list[DicomMask]:
    """Each once, however often it was exported. Damaged files are named only if nothing else is found."""
    found, damage = {}, None
    with opened(path) as container:
        for name in container.names():
            try:
                with named_if_damaged(path / name):
                    if (
                        header := read_header(container, name, (_STRUCTURE_SET, *_SEGMENTATIONS))
                    ) is not None:
                        found[text_of(header, "SOPInstanceUID") or name] = DicomMask(path, name, header)
            except InputError as error:
                damage = damage or error
    if damage and not found and path.is_file():
        raise damage
    return list(found.values())


def mask_selector(mask: DicomMask, found: Sequence[DicomMask]) -> str:
    """What a manifest can call `mask`: its first name that no other has, else its last."""
    others = {name for other in found if other is not mask for name in other.names}
    return next((name for name in mask.names if name and name not in others), mask.names[-1])


def choose_masks(source: Source, role: str) -> list[DicomMask]:
    """Those that `source` names, or else the only one that is known to have the `role`."""
    if not (found := list_masks(source.path)):
        raise InputError(f"{source.path}: is not NIfTI, MHA or NRRD, and holds no DICOM SEG or RTSTRUCT")
    if source.series:
        stated = source.series.replace(EITHER, TOGETHER).split(TOGETHER)
        fitting = [mask for mask in found if set(stated) & set(mask.names)]
        if missing := set(stated).difference(*(mask.names for mask in fitting)):
            raise InputError(f"{source.path}: has no mask {min(missing)}; it holds {_listed(found, found)}")
        if EITHER not in source.series and len(fitting) == len(stated):
            return fitting
    elif source.path.is_file() and not is_zip(source.path):
        return found
    else:
        fitting = [mask for mask in found if mask.is_drawn(role)]
    if len(fitting) != 1:
        raise InputError(
            f"{source.path}: {len(fitting)} DICOM masks are known to be the {role}; choose one in the"
            f" manifest, or join several with {TOGETHER!r}, by ending the path with"
            f" {_listed(fitting or found, found)}"
        )
    return fitting


def read_dicom_mask(source: Source, role: str, scans: Sequence[Volume], *, holds_both: bool) -> Volume:
    """The gland or the lesion from the chosen objects, which must be of one patient."""
    masks = choose_masks(source, role)
    if len({mask.identity.patient_id for mask in masks}) > 1:
        raise InputError(f"{source}: these masks are of different patients")
    with named_if_damaged(masks[0].path if len(masks) == 1 else source.path):
        segments = [segment for mask in masks for segment in mask.segments(scans)]
        return replace(chosen_mask(segments, source, role, holds_both=holds_both), identity=masks[0].identity)


def _listed(masks: Sequence[DicomMask], found: Sequence[DicomMask]) -> str:
    contents = [", ".join(repr(segment.name) for segment in mask.segments()) for mask in masks]
    return EITHER.join(
        f"{SERIES_MARK}{mask_selector(mask, found)} for {names}"
        for mask, names in zip(masks, contents, strict=True)
    )

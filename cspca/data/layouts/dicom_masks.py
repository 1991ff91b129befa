"""The masks that lie in or beside a DICOM export, and which study each belongs to."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from analysis.errors import InputError
from cspca.data.dicom.containers import is_zip
from cspca.data.dicom.series import Series
from cspca.data.images import slicer_header
from cspca.data.layouts.common import images_by_stem
from cspca.data.reading import MASKS
from cspca.data.segments.dicom import DicomMask, list_masks, mask_selector
from cspca.data.segments.label_maps import slicer_roles
from cspca.data.sources import EITHER, Source, image_stem

logger = logging.getLogger(__name__)

_SLICER_SUFFIX = ".seg.nrrd"


class MasksNearby:
    """Masks named after a case, Slicer's segmentations, and DICOM SEG and RTSTRUCT objects."""

    def __init__(self, files: list[Path], containers: list[Path], studies: dict[str, list[Series]]) -> None:
        self._studies = studies
        wanted = {f"{case_id}_{role}" for case_id in studies for role in MASKS}
        self._named = images_by_stem(file for file in files if image_stem(file) in wanted)
        self._slicer = _slicer_files(files, studies)
        if not containers[0].is_dir():  # A folder's own listing has its loose files already.
            containers = list({*containers, *(file for file in files if file.suffix.lower() == ".dcm")})
        self._in_container: dict[Path, list[DicomMask]] = {}
        self._by_uid: dict[str, list[DicomMask]] = defaultdict(list)
        for container in sorted(containers):
            try:
                self._in_container[container] = list_masks(container)
                for mask in self._in_container[container]:
                    for uid in {mask.identity.study_uid, *mask.referenced_series}:
                        self._by_uid[uid].append(mask)
            except InputError as error:
                logger.warning("%s", error)

    def source(self, case_id: str, role: str) -> Source | None:
        try:
            return (
                self._named.get(f"{case_id}_{role}")
                or self._slicer_source(case_id, role)
                or self._dicom_source(case_id, role)
            )
        except InputError as error:
            logger.warning("%s: %s", case_id, error)
            return None

    def _slicer_source(self, case_id: str, role: str) -> Source | None:
        files = self._slicer[case_id]
        fitting = [file for file in files if file.name == f"{case_id}_{role}{_SLICER_SUFFIX}"] or [
            file for file in files if role in slicer_roles(slicer_header(file))
        ]
        _check_one(fitting, role)
        return Source(fitting[0]) if fitting else None

    def _dicom_source(self, case_id: str, role: str) -> Source | None:
        """Where several masks fit, the source lists them all, as for series."""
        study = self._studies[case_id]
        uids = [study[0].identity.study_uid, *(series.uid for series in study)]
        own = {mask.names[-1]: mask for uid in uids for mask in self._by_uid[uid]}
        if not (fitting := [mask for mask in own.values() if mask.is_drawn(role)]):
            return None
        _check_one(sorted({mask.container for mask in fitting}), role)
        path = container = fitting[0].container
        if not is_zip(container):
            path = Path(os.path.commonpath([mask.path for mask in fitting]))
            if len(fitting) == 1:
                return Source(path)
        if len(fitting) > 1:
            logger.warning("%s: choose the %s in the manifest: %d masks fit", case_id, role, len(fitting))
        neighbours = [mask for mask in self._in_container[container] if mask.path.is_relative_to(path)]
        return Source(path, EITHER.join(mask_selector(mask, neighbours) for mask in fitting))


def _slicer_files(files: list[Path], studies: dict[str, list[Series]]) -> dict[str, list[Path]]:
    """Those named after a study, or in a folder that has no other study below it."""
    owners: dict[str | Path, set[str]] = defaultdict(set)
    for case_id, study in studies.items():
        folders = {
            folder for series in study for folder in (series.container / series.frames[0].file).parents
        }
        names = [f"{case_id}{ending}{_SLICER_SUFFIX}" for ending in ("", "_gland", "_lesion")]
        keys: list[str | Path] = [*names, *(folders if study[0].container.is_dir() else ())]
        for key in keys:
            owners[key].add(case_id)
    found: dict[str, list[Path]] = defaultdict(list)
    for file in (file for file in files if file.name.lower().endswith(_SLICER_SUFFIX)):
        if len(case_ids := owners[file.name] or owners[file.parent]) == 1:
            found[min(case_ids)].append(file)
    return found


def _check_one(paths: list[Path], role: str) -> None:
    if len(paths) > 1:
        raise InputError(f"name the {role} in the manifest: {EITHER.join(map(str, paths))}")

"""Turning another detector's probability maps into a run folder."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from analysis.decision import detections, min_voxels
from analysis.errors import InputError
from analysis.prepared import PreparedStudy
from analysis.run_header import IMPORTED, RunHeader
from analysis.run_writer import RunWriter
from cspca.data.case_info import case_info
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import recent_series
from cspca.data.gaps import Gaps
from cspca.data.geometry import upright
from cspca.data.manifest import Case
from cspca.data.maps import find_maps, read_map
from cspca.data.masks import voxels_on_scan, warnings_in
from cspca.data.preparation import Preparation, StudyImages, prepare_images, read_study
from cspca.data.refused_gland import ImplausibleGlandError
from cspca.glands.shipped import ShippedFinder
from cspca.glands.zones import with_zones

_LOWEST_THRESHOLD = 0.1
"""The prepared grid holds every region above this, so that a report may look below the run's threshold."""

logger = logging.getLogger(__name__)


def import_maps(
    dataset: Path, maps: Path, out: Path, threshold: float = 0.5, name: str | None = None, viewer: bool = True
) -> dict[str, str]:
    """Write the run, and return the reason for each case that failed."""
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold}")
    cases = load_dataset(dataset)
    paths = find_maps(maps, [case.case_id for case in cases])
    lowest = min(threshold, _LOWEST_THRESHOLD)
    model = name or "Imported detector"  # Not the folder's name, which may be a person's.
    header = RunHeader(kind=IMPORTED, model=model, threshold=threshold, lowest_threshold=lowest)
    writer = RunWriter(out, out, header, viewer)
    catalogue = recent_series()

    def add(case: Case) -> None:
        try:
            images = read_study(case, catalogue, Gaps(gland_finder=ShippedFinder()))
            found = read_map(maps / case.case_id, paths[case.case_id], images.scans["t2w"], images.gland)
            study = _prepare(replace(images, notes=images.notes + found.notes), found.probability, lowest)
        except ImplausibleGlandError as error:
            writer.add_failure(case_info(case, case.label), error.with_picture(out, case.case_id))
        except InputError as error:
            writer.add_failure(case_info(case, case.label), str(error))
        else:
            for warning in warnings_in(study.notes):
                logger.warning("%s: %s", case.case_id, warning)
            label = int(images.lesion is not None) if images.has_lesion_mask else case.label
            writer.add_imported(case_info(case, label), study, found.probability, with_zones(study))

    for case in tqdm(cases, desc="Importing", unit="study", disable=None):
        writer.in_background(case.case_id, partial(add, case))
    writer.finish()
    for case_id, reason in writer.failures.items():
        logger.error("%s failed: %s", case_id, reason)
    logger.info("Imported %d of %d cases", len(cases) - len(writer.failures), len(cases))
    return writer.failures


def _prepare(images: StudyImages, probability: np.ndarray, lowest: float) -> PreparedStudy:
    """The study on a box of the T2W's own voxels, grown to hold every lesion and detection."""
    t2w, usual = images.scans["t2w"], Preparation()
    spacing = upright(t2w).grid.voxel_mm
    field = np.ceil(np.multiply(usual.field, usual.spacing_mm) / spacing).astype(int)
    cover = np.zeros(t2w.grid.shape, dtype=bool)
    for region in detections(probability, lowest, min_voxels(t2w.grid.voxel_mm3)):
        cover[region.box] |= region.mask
    if images.lesion:
        cover.flat[voxels_on_scan(images.lesion, t2w.grid)] = True
    return prepare_images(images, Preparation(spacing, tuple(field)), cover=t2w.grid.image(cover))

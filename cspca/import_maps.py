"""Turning another detector's probability maps into a run folder."""

import logging
from functools import lru_cache
from pathlib import Path

import numpy as np
from tqdm import tqdm

from analysis.decision import detections, min_voxels
from analysis.errors import InputError
from analysis.grid import Grid
from analysis.prepared import PreparedStudy
from analysis.run_folder import IMPORTED
from analysis.run_writer import CaseInfo, RunWriter
from cspca.data.dataset import load_dataset
from cspca.data.dicom.series import list_series
from cspca.data.geometry import upright
from cspca.data.images import read_volume
from cspca.data.masks import voxels_on_scan, warnings_in
from cspca.data.preparation import Preparation, StudyImages, prepare_images, read_study
from cspca.data.sources import Source, image_stem
from cspca.data.volume import Volume

_OVERSHOOT = 0.02
"""How far outside [0, 1] rounding or spline interpolation may leave a probability."""
_LOWEST_THRESHOLD = 0.1
"""The prepared grid holds every region above this, so that a report may look below the run's threshold."""

logger = logging.getLogger(__name__)


def import_maps(
    dataset: Path, maps: Path, out: Path, threshold: float = 0.5, name: str | None = None
) -> dict[str, str]:
    """Write the run, and return the reason for each case that failed."""
    if not 0 < threshold < 1:
        raise InputError(f"the threshold must be a probability between 0 and 1, not {threshold}")
    cases = load_dataset(dataset)
    paths = _find_maps(maps, [case.case_id for case in cases])
    lowest = min(threshold, _LOWEST_THRESHOLD)
    description = {"kind": IMPORTED, "model": name or maps.resolve().name, "lowest_threshold": lowest}
    writer = RunWriter(out, out, threshold=threshold, description=description)
    catalogue = lru_cache(maxsize=4)(list_series)  # A study's sequences often share one archive.
    for case in tqdm(cases, desc="Importing", unit="study", disable=None):
        try:
            path = _only_map(maps / case.case_id, paths[case.case_id])
            images = read_study(case, catalogue)
            probability = _read_probability(path, images.scans["t2w"])
            study = _prepare(images, probability, lowest)
        except InputError as error:
            writer.add_failure(CaseInfo(case.case_id, case.patient_id, case.label, case.strata), str(error))
        else:
            for warning in warnings_in(study.notes):
                logger.warning("%s: %s", case.case_id, warning)
            label = int(images.lesion is not None) if images.has_lesion_mask else case.label
            writer.add_imported(
                CaseInfo(case.case_id, case.patient_id, label, case.strata), study, probability
            )
    writer.finish()
    for case_id, reason in writer.failures.items():
        logger.error("%s failed: %s", case_id, reason)
    logger.info("Imported %d of %d cases", len(cases) - len(writer.failures), len(cases))
    return writer.failures


def _find_maps(folder: Path, case_ids: list[str]) -> dict[str, list[Path]]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    found: dict[str, list[Path]] = {case_id: [] for case_id in case_ids}
    strays: list[Path] = []
    for path in sorted(folder.iterdir()):
        if (stem := image_stem(path)) and not stem.startswith("."):
            found.get(stem, strays).append(path)
    if not any(found.values()):
        example = f"; it holds {strays[0].name}" if strays else ""
        raise InputError(f"{folder}: no map is named after a case, such as {case_ids[0]}.nii.gz{example}")
    if strays:
        logger.warning("Maps that match no case are passed over: %d, such as %s", len(strays), strays[0].name)
    return found


def _only_map(stem: Path, paths: list[Path]) -> Path:
    if not paths:
        raise InputError(f"{stem}.nii.gz: no such map, nor a .nii, .mha or .nrrd")
    if len(paths) > 1:
        raise InputError(f"{' and '.join(map(str, paths))}: more than one map for this case; keep one")
    return paths[0]


def _read_probability(path: Path, t2w: Volume) -> np.ndarray:
    """The map's own values, in the order in which the T2W is stored."""
    volume = read_volume(Source(path))
    low, high = float(volume.array.min()), float(volume.array.max())
    if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
        raise InputError(
            f"{path}: its values run from {low:.3g} to {high:.3g}, but a probability lies between 0 and 1. "
            "If they are logits, apply a sigmoid or softmax first"
        )
    if 2 * np.count_nonzero(volume.array >= 0.5) > volume.array.size:
        raise InputError(
            f"{path}: most of the scan has a probability of 0.5 or more; "
            "is it the background's channel, or was a sigmoid applied twice?"
        )
    if sorted(volume.grid.size) != sorted(t2w.grid.size):
        raise InputError(
            f"{path}: has the shape {_shape(volume.grid)}, but the T2W's is {_shape(t2w.grid)}; "
            "resample the map onto the T2W's grid"
        )
    probability = np.clip(volume.array, 0, 1).astype(np.float32, copy=False)
    if _coincide(volume.grid, t2w.grid):
        return probability
    if not _coincide(upright(volume).grid, upright(t2w).grid):
        raise InputError(
            f"{path}: its header puts it elsewhere than the T2W in {t2w.name}; "
            "save it with the T2W's origin, spacing and direction"
        )
    return t2w.grid.take(probability, volume.grid, nearest=True)


def _shape(grid: Grid) -> str:
    return "x".join(map(str, grid.size))


def _coincide(first: Grid, second: Grid) -> bool:
    """Whether the same index means the same voxel in both, allowing for rounding in their headers."""
    gap = second.to_indices(first.corners_lps()) - second.to_indices(second.corners_lps())
    return first.size == second.size and bool(np.abs(gap).max() < 0.25)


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

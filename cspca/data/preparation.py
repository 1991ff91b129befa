"""Putting a study's sequences and masks on one grid around the gland."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.prepared import PHANTOM_MARK, SEQUENCES, PreparedStudy
from cspca.data import masks, signals
from cspca.data.dicom.series import Catalogue, list_series
from cspca.data.field import grown_to_cover, place_field
from cspca.data.gaps import NO_GAPS, Gaps
from cspca.data.geometry import reach, resampled, trimmed, upright
from cspca.data.images import read_volume
from cspca.data.limits import check_voxels
from cspca.data.manifest import Case
from cspca.data.specks import without_specks
from cspca.data.volume import Volume

_LEAST_COVERAGE = 0.9
_UNREMARKABLE_COVERAGE = 0.99


@dataclass(frozen=True)
class Preparation:
    """Settings, in array order: slice, row, column."""

    spacing_mm: tuple[float, ...] = (3.0, 0.5, 0.5)
    field: tuple[int, ...] = (32, 128, 128)
    margin_mm: float = 3.0
    """Room around the gland. The grid grows beyond `field` where they do not fit."""

    def __post_init__(self) -> None:
        if np.shape(self.spacing_mm) != (3,) or not all(0 < mm < math.inf for mm in self.spacing_mm):
            raise InputError(f"spacing_mm is {self.spacing_mm}; it needs three positive numbers")
        if np.shape(self.field) != (3,) or not all(n >= 1 and n % 1 == 0 for n in self.field):
            raise InputError(f"field is {self.field}; it needs three positive whole numbers")
        if not 0 <= self.margin_mm < math.inf:
            raise InputError(f"margin_mm is {self.margin_mm}; it needs to be 0 or more")
        object.__setattr__(self, "spacing_mm", tuple(map(float, self.spacing_mm)))
        object.__setattr__(self, "field", tuple(map(int, self.field)))
        object.__setattr__(self, "margin_mm", float(self.margin_mm))


@dataclass(frozen=True)
class StudyImages:
    """A study as stored, each image on its own grid."""

    scans: dict[str, Volume]
    gland: Volume
    lesion: Volume | None
    """`None` for an empty mask as well as for an absent one."""
    has_lesion_mask: bool
    notes: tuple[str, ...]


def prepare_study(
    case: Case, preparation: Preparation, *, cover: sitk.Image | None = None, gaps: Gaps = NO_GAPS
) -> PreparedStudy:
    """The study on its field, which also grows to hold the non-zero voxels of `cover`."""
    return prepare_images(read_study(case, cache(list_series), gaps), preparation, cover=cover)


def read_study(case: Case, catalogue: Catalogue, gaps: Gaps = NO_GAPS) -> StudyImages:
    """Read every file of the study, and report the faults of all of them together."""
    volumes: dict[str, Volume] = {}
    lesion = None
    faults = gaps.faults(case)
    for name, source in case.sources.items():
        try:
            volumes[name] = read_volume(source, name, catalogue)
            if name == "gland":
                volumes[name] = masks.as_gland(volumes[name])
            if name == "lesion":
                if lesion := masks.as_mask(volumes[name]):
                    volumes[name] = lesion = without_specks(lesion)
                checked_label(case, lesion is not None)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("; ".join(dict.fromkeys(faults)))
    if gaps.gland_finder and "gland" not in volumes:
        volumes["gland"] = gaps.gland_finder(volumes["t2w"])
    notes = tuple(f"{name}: {note}" for name, volume in volumes.items() for note in volume.notes)
    scans = {name: volumes[name] for name in SEQUENCES if name in volumes}
    notes += tuple(
        f"{masks.WARNING}the study has no {name.upper()}" for name in SEQUENCES if name not in scans
    )
    return StudyImages(scans, volumes["gland"], lesion, "lesion" in volumes, notes)


def checked_label(case: Case, mask_has_lesion: bool) -> int:
    """The label of a case with a lesion mask, which must agree with any label that is stated."""
    if case.label is not None and case.label != mask_has_lesion:
        content = "holds a lesion" if mask_has_lesion else "is empty"
        raise InputError(
            f"{case.lesion}: the mask {content}, which contradicts the stated label {case.label}"
        )
    return int(mask_has_lesion)


def prepare_images(
    images: StudyImages, preparation: Preparation, *, cover: sitk.Image | None = None
) -> PreparedStudy:
    t2w = images.scans["t2w"]
    grid = _target_grid(images, preparation, cover)
    gland = resampled(images.gland, grid, nearest=True).astype(bool)
    inside, coverage_notes = _inside(images, grid)
    if not (gland & inside).any():
        raise InputError(f"{images.gland.name}: the gland falls between voxels of {grid.voxel_mm} mm")
    signal, signal_notes = _signal(images.scans, grid, inside, gland)

    lesion = lesion_voxels = None
    lesion_notes = []
    if images.lesion:
        lesion = resampled(images.lesion, grid, nearest=True)
        lesion_voxels = masks.voxels_on_scan(images.lesion, t2w.grid)
        lesion_notes = masks.lesion_losses(images.lesion, grid, inside)
    elif images.has_lesion_mask:
        lesion, lesion_voxels = np.zeros(grid.shape, dtype=np.uint8), np.zeros(0, dtype=np.intp)
    return PreparedStudy(
        grid=grid,
        scan_grid=t2w.grid,
        signal=signal,
        inside=inside,
        gland=gland,
        lesion=lesion,
        scan_lesion_voxels=lesion_voxels,
        phantom=t2w.description.startswith(PHANTOM_MARK),
        notes=(
            *images.notes,
            *signal_notes,
            *masks.shape_warnings(images.gland),
            *coverage_notes,
            *lesion_notes,
        ),
    )


def _target_grid(images: StudyImages, preparation: Preparation, cover: sitk.Image | None) -> Grid:
    scan = upright(images.scans["t2w"]).grid
    grid = place_field(scan, images.gland, preparation.spacing_mm, preparation.field, preparation.margin_mm)
    if cover is not None and (
        box := trimmed(Volume(sitk.GetArrayViewFromImage(cover), Grid.of(cover), "cover"))
    ):
        grid = grown_to_cover(grid, box)
    check_voxels(grid.size, f"the field around {images.gland.name}")
    return grid


def _inside(images: StudyImages, grid: Grid) -> tuple[np.ndarray, list[str]]:
    """Where every sequence has signal. A border of zeros is padding from some earlier resampling."""
    inside = np.ones(grid.shape, dtype=bool)
    notes = []
    for name, scan in images.scans.items():
        if (filled := trimmed(scan)) is None:
            raise InputError(f"{scan.name}: the {name.upper()} is zero everywhere")
        share = reach(filled.grid, images.gland.grid)[images.gland.array].mean()
        coverage = f"the {name.upper()} covers only {math.floor(100 * share)}% of the gland"
        if share < _LEAST_COVERAGE:
            raise InputError(f"{scan.name}: {coverage} in {images.gland.name}")
        if share < _UNREMARKABLE_COVERAGE:
            notes.append(masks.WARNING + coverage)
        inside &= reach(filled.grid, grid)
    return inside, notes


def _signal(
    scans: dict[str, Volume], grid: Grid, inside: np.ndarray, gland: np.ndarray
) -> tuple[dict[str, np.ndarray], list[str]]:
    signal = {name: np.where(inside, resampled(scan, grid), 0) for name, scan in scans.items()}
    in_gland = {name: values[gland & inside] for name, values in signal.items()}
    for name, scan in scans.items():
        signals.check_not_normalised(name, scan, signal[name][inside], in_gland[name])
    signals.check_diffusion_order(scans, in_gland)
    if "adc" not in scans:
        return signal, []
    unit, factor = signals.adc_unit(scans["adc"], in_gland["adc"])
    signal["adc"] *= factor
    return signal, [] if factor == 1 else [f"adc: converted from {unit} to 1e-6 mm2/s"]

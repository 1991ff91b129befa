"""Putting a study's sequences and masks on one grid around the gland."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import SimpleITK as sitk

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.pictures import take_pictures
from analysis.prepared import PHANTOM_MARK, SEQUENCES, PreparedStudy
from cspca.data import alignment, masks, signals
from cspca.data.closeup import Closeup, detail
from cspca.data.dicom.series import Catalogue, list_series
from cspca.data.field import grown_to_cover, place_field
from cspca.data.gaps import NO_GAPS, Gaps
from cspca.data.geometry import reach, resampled, same_lattice, trimmed, upright
from cspca.data.intake import Intake
from cspca.data.limits import check_voxels
from cspca.data.manifest import Case
from cspca.data.reading import MASKS, read_volumes
from cspca.data.specks import without_specks
from cspca.data.volume import Volume

_LEAST_COVERAGE = 0.9
_UNREMARKABLE_COVERAGE = 0.99
_SURROUNDINGS_VOXELS = np.array([2, 8, 8])


@dataclass(frozen=True)
class Preparation:
    """How a model wants its studies. Sizes are in array order: slice, row, column."""

    spacing_mm: tuple[float, ...] = (3.0, 0.5, 0.5)
    field: tuple[int, ...] = (32, 128, 128)
    margin_mm: float = 3.0
    """Room around the gland. The grid grows beyond `field` where they do not fit."""
    normalisation: str = "field"
    """Which voxels scale the network's input: those of the whole "field", or of the "gland"."""
    findings_within_mm: float | None = None
    """If set, a region counts only if it comes this near to the gland."""
    intake: Intake | None = None
    """An adopted model's own steps. The field then has the size given above, but the scan's own voxels."""

    def __post_init__(self) -> None:
        if isinstance(self.intake, dict):
            object.__setattr__(self, "intake", Intake(**self.intake))
        if np.shape(self.spacing_mm) != (3,) or not all(0 < mm < math.inf for mm in self.spacing_mm):
            raise InputError(f"spacing_mm is {self.spacing_mm}; it needs three positive numbers")
        if np.shape(self.field) != (3,) or not all(n >= 1 and n % 1 == 0 for n in self.field):
            raise InputError(f"field is {self.field}; it needs three positive whole numbers")
        if not 0 <= self.margin_mm < math.inf:
            raise InputError(f"margin_mm is {self.margin_mm}; it needs to be 0 or more")
        if self.normalisation not in ("field", "gland"):
            raise InputError(f"normalisation is {self.normalisation!r}; it needs to be field or gland")
        if self.findings_within_mm is not None and not 0 <= self.findings_within_mm < math.inf:
            raise InputError(
                f"findings_within_mm is {self.findings_within_mm}; it needs to be null, 0 or more"
            )
        object.__setattr__(self, "spacing_mm", tuple(map(float, self.spacing_mm)))
        object.__setattr__(self, "field", tuple(map(int, self.field)))
        object.__setattr__(self, "margin_mm", float(self.margin_mm))

    def stored(self) -> dict[str, Any]:
        """As a provenance holds it."""
        return {name: value for name, value in asdict(self).items() if name != "intake" or value}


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
    volumes, read_faults = read_volumes(case, catalogue)
    faults = [*gaps.faults(case.having(volumes)), *read_faults]
    lesion = None
    for name in filter(volumes.__contains__, MASKS):
        try:
            if name == "gland":
                volumes[name] = masks.as_gland(volumes[name])
            else:
                if lesion := masks.as_mask(volumes[name]):
                    volumes[name] = lesion = without_specks(lesion)
                checked_label(case, lesion is not None)
        except InputError as error:
            faults.append(str(error))
    if faults:
        raise InputError("; ".join(dict.fromkeys(faults)))
    scans = {name: volumes[name] for name in SEQUENCES if name in volumes}
    if gaps.gland_finder and "gland" not in volumes:
        volumes["gland"] = gaps.gland_finder(**scans)
    notes = tuple(_note_on(name, note) for name, volume in volumes.items() for note in volume.notes)
    notes += tuple(
        f"{masks.WARNING}the study has no {name.upper()}" for name in SEQUENCES if name not in scans
    )
    return StudyImages(scans, volumes["gland"], lesion, "lesion" in volumes, notes)


def _note_on(column: str, note: str) -> str:
    return masks.WARNING * note.startswith(masks.WARNING) + f"{column}: {note.removeprefix(masks.WARNING)}"


def checked_label(case: Case, mask_has_lesion: bool) -> int:
    """The label of a case with a lesion mask, which must agree with any label that is stated."""
    if case.label is not None and case.label != mask_has_lesion:
        content = "holds a lesion" if mask_has_lesion else "is empty"
        raise InputError(
            f"{case.lesion}: the mask {content}, which contradicts the stated label {case.label}"
        )
    return int(mask_has_lesion)


def prepare_images(
    images: StudyImages, preparation: Preparation, *, cover: sitk.Image | None = None, pictures: bool = True
) -> PreparedStudy:
    """Resample, align and check images that have been read already."""
    t2w = images.scans["t2w"]
    grid = _target_grid(images, preparation, cover)
    gland = resampled(images.gland, grid, nearest=True).astype(bool)
    inside, coverage_notes = _inside(images, grid)
    signal = _signal(images, grid, inside, gland)
    shifts, signal_notes = _compared(images)
    if shifts:
        images = _moved(images, shifts)
        inside, coverage_notes = _inside(images, grid)
        signal = _signal(images, grid, inside, gland)
    for scan in images.scans.values():
        signals.check_defined(scan, images.gland)
    factor = 1.0
    if "adc" in signal:
        unit, factor = signals.adc_unit(images.scans["adc"], signal["adc"][gland & inside])
        signal["adc"] *= factor
        signal_notes += [f"adc: converted from {unit} to 1e-6 mm2/s"] * (factor != 1)
    model_input = None
    if preparation.intake:
        model_input = preparation.intake(images.scans, factor)
        coverage_notes += _coverage(model_input.scanned, images.gland, t2w.name, "adopted model's field")
        inside &= reach(model_input.scanned, grid)
        signal = {name: values * inside for name, values in signal.items()}

    lesion = lesion_voxels = None
    lesion_notes = []
    if images.lesion:
        masks.check_not_the_gland(images.lesion, images.gland)
        lesion = resampled(images.lesion, grid, nearest=True)
        lesion_voxels = masks.voxels_on_scan(images.lesion, t2w.grid)
        lesion_notes = masks.lesion_losses(images.lesion, grid, inside)
    elif images.has_lesion_mask:
        lesion, lesion_voxels = np.zeros(grid.shape, dtype=np.uint8), np.zeros(0, dtype=np.intp)
    study = PreparedStudy(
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
            *(masks.stray_lesion_warnings(images.lesion, images.gland) if images.lesion else ()),
            *lesion_notes,
        ),
        model_input=model_input,
        mask_ml=np.count_nonzero(images.gland.array) * images.gland.grid.voxel_mm3 / 1000,
    )
    scans = {name: (scan.array, scan.grid) for name, scan in images.scans.items()}
    return replace(study, pictures=take_pictures(scans, study, factor)) if pictures else study


def _target_grid(images: StudyImages, preparation: Preparation, cover: sitk.Image | None) -> Grid:
    scan = upright(images.scans["t2w"]).grid
    spacing_mm, field = preparation.spacing_mm, preparation.field
    if preparation.intake:  # Its answer is then resampled once, as by its own framework.
        field = tuple(np.round(np.multiply(field, spacing_mm) / scan.voxel_mm).astype(int).tolist())
        spacing_mm = scan.voxel_mm
    grid = place_field(scan, images.gland, spacing_mm, field, preparation.margin_mm)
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
        notes += _coverage(filled.grid, images.gland, scan.name, name.upper())
        inside &= reach(filled.grid, grid)
    return inside, notes


def _coverage(grid: Grid, gland: Volume, file: str, what: str) -> list[str]:
    """Refuses a grid that misses much of the gland, and notes one that misses a little."""
    share = np.count_nonzero(reach(grid, gland.grid) & gland.array) / np.count_nonzero(gland.array)
    coverage = f"the {what} covers only {math.floor(100 * share)}% of the gland"
    if share < _LEAST_COVERAGE:
        raise InputError(f"{file}: {coverage} in {gland.name}")
    return [masks.WARNING + coverage] * bool(share < _UNREMARKABLE_COVERAGE)


def _signal(images: StudyImages, grid: Grid, inside: np.ndarray, gland: np.ndarray) -> dict[str, np.ndarray]:
    if not (seen := np.flatnonzero(gland & inside)).size:
        raise InputError(f"{images.gland.name}: the gland falls between voxels of {grid.voxel_mm} mm")
    signal = {name: resampled(scan, grid) for name, scan in images.scans.items()}
    in_gland = {name: values.take(seen) for name, values in signal.items()}
    padding, inside_count = ~inside, np.count_nonzero(inside)
    for name, scan in images.scans.items():
        signal[name][padding] = 0
        negative_share = np.count_nonzero(signal[name] < 0) / inside_count
        signals.check_not_normalised(name, scan, negative_share, in_gland[name])
    signals.check_distinct(images.scans, in_gland)
    return signal


def _compared(images: StudyImages) -> tuple[dict[str, np.ndarray], list[str]]:
    """Check that each sequence shows this gland as it should. Gives the shifts that align them, and notes."""
    scans = images.scans
    closeup = Closeup.of(scans["t2w"], images.gland)
    views = {name: closeup.view(scan) for name, scan in scans.items()}
    details = {name: detail(view) for name, view in views.items()}
    surroundings = closeup.widened(_SURROUNDINGS_VOXELS).grid
    for name, scan in scans.items():
        signals.check_shows_anatomy(name, trimmed(scan) or scan, surroundings)
    signals.check_diffusion(scans, closeup.core(), views, details)
    if "adc" in scans:
        signals.adc_unit(
            scans["adc"], views["adc"][closeup.gland]
        )  # What is no ADC at all is refused as such.
    shifts = alignment.shifts(closeup, scans, details)
    notes = signals.gradient_warnings(closeup, views)
    return shifts, [*notes, alignment.shift_note(shifts)] if shifts else notes


def _moved(images: StudyImages, shifts: dict[str, np.ndarray]) -> StudyImages:
    """A lesion that was drawn on the voxels of a diffusion image goes with that image."""
    scans = images.scans | {name: alignment.moved(images.scans[name], mm) for name, mm in shifts.items()}
    lesion = images.lesion
    if lesion and not same_lattice(lesion.grid, images.scans["t2w"].grid):
        drawn_on = [name for name in shifts if same_lattice(lesion.grid, images.scans[name].grid)]
        lesion = alignment.moved(lesion, shifts[drawn_on[0]]) if drawn_on else lesion
    return replace(images, scans=scans, lesion=lesion)

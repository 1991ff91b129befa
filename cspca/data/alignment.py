"""Movement between the T2W and diffusion: measured in every study, and undone where it is clear."""

from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk
from scipy import fft

from analysis.errors import InputError
from cspca.data.closeup import Closeup
from cspca.data.volume import Volume

MOVED = "diffusion: moved"
"""What the note of a study starts with if it was corrected."""
ORDINARY_MM = 3.0
"""Distortion alone sets diffusion this far from the T2W, and networks are trained on such studies."""
_TOLERATED_MM = 3.5
"""Up to here, an offset that cannot be undone with confidence is left, not refused."""
_VOXEL_MM = 2.0
_MINOR_SHARE = 0.4
_SEARCHED_VOXELS = np.array([5, 8, 8])
_RIVAL_BEYOND_MM = 6.0
# In six real studies the ADC's likeness to the T2W peaks at 0.39 to 0.66, which is 1.8 to 5.4 times its
# best rival's. With another man's ADC it peaks at 0.08 to 0.30, and at 1.7 times the rival's at most.
_NO_LIKENESS = 0.1
_SOME_LIKENESS = 0.25
_GOOD_LIKENESS = 0.45
_SOME_LEAD, _CLEAR_LEAD = 1.5, 2.0
_ALMOST_AS_GOOD = 0.9
_ANATOMY_ACROSS_SLICES = 0.3


@dataclass(frozen=True)
class _Match:
    """Where one image's detail is most like another's."""

    offset_mm: np.ndarray
    """Along the closeup's array axes."""
    likeness: float
    rival: float
    """The best likeness well away from that place."""
    unmoved: float
    """The best likeness within the ordinary distance of where the header puts the image."""
    at_limit: bool

    @property
    def distance_mm(self) -> float:
        return float(np.linalg.norm(self.offset_mm))

    @property
    def is_displaced(self) -> bool:
        return self.distance_mm > ORDINARY_MM and self.likeness >= _SOME_LIKENESS

    @property
    def is_distinct(self) -> bool:
        return self.likeness >= _SOME_LEAD * self.rival

    @property
    def is_clear(self) -> bool:
        lead = _SOME_LEAD if self.likeness >= _GOOD_LIKENESS else _CLEAR_LEAD
        return self.likeness >= lead * self.rival and not self.at_limit


def shifts(
    closeup: Closeup, scans: dict[str, Volume], details: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The LPS millimetres by which to move each diffusion image that is out of place.

    The ADC is matched to the T2W. A high-b image shares too little with the T2W, so it is matched to the ADC.
    """
    if "adc" not in scans:
        return {}
    match = _search(closeup, details["t2w"], scans["adc"])
    _check_same_gland(closeup, match, scans)
    found = {"adc": _shift(closeup, details["t2w"], scans["adc"], match, scans["t2w"])}
    if "hbv" in scans:
        found["hbv"] = _hbv_shift(closeup.core(), scans, details, found["adc"])
    return {name: shift for name, shift in found.items() if shift.any()}


def moved(volume: Volume, shift_mm: np.ndarray) -> Volume:
    """Only the header changes, so the voxels are still resampled just once."""
    return replace(volume, grid=replace(volume.grid, origin=tuple((volume.grid.origin + shift_mm).tolist())))


def shift_note(shifts_mm: dict[str, np.ndarray]) -> str:
    """The note that says how far each sequence was moved. Equal moves are named together."""
    names_by_move: dict[str, list[str]] = {}
    for name, shift in shifts_mm.items():
        lps = ", ".join(f"{round(mm, 1) + 0:.1f}" for mm in shift)
        names_by_move.setdefault(f"{np.linalg.norm(shift):.1f} mm (LPS {lps})", []).append(name.upper())
    moves = ", and ".join(f"{' and '.join(names)} by {move}" for move, names in names_by_move.items())
    return f"{MOVED} {moves} to match the T2W"


def _hbv_shift(
    core: Closeup, scans: dict[str, Volume], details: dict[str, np.ndarray], with_adc: np.ndarray
) -> np.ndarray:
    """It is usually of one scan with the ADC, so it moves with it unless it clearly belongs elsewhere."""
    hbv, reference, own = scans["hbv"], -details["adc"], details["hbv"]
    if with_adc.any():
        reference, hbv = -core.detail(moved(scans["adc"], with_adc)), moved(hbv, with_adc)
        if core.likeness(reference, own) > core.likeness(reference, own := core.detail(hbv)) + _NO_LIKENESS:
            return np.zeros(3)
    if core.likeness(reference, own) >= _SOME_LIKENESS:
        return with_adc
    match = _search(core, reference, hbv)
    if not match.is_clear or match.likeness < _GOOD_LIKENESS:  # It is often too noisy to be placed.
        return with_adc
    return with_adc + _shift(core, reference, hbv, match, scans["adc"])


def _shift(closeup: Closeup, reference: np.ndarray, scan: Volume, match: _Match, fixed: Volume) -> np.ndarray:
    if not match.is_displaced:
        return np.zeros(3)
    to_lps = np.reshape(closeup.grid.direction, (3, 3))[:, ::-1]
    if match.is_clear:
        rest = to_lps.T @ _registered(closeup, reference, moved(scan, -to_lps @ match.offset_mm))
        if np.linalg.norm(rest) < _VOXEL_MM:
            offset = match.offset_mm + rest
            # Under a voxel across the main movement is what distortion leaves in studies that never moved.
            is_minor = np.abs(offset) < min(_VOXEL_MM, _MINOR_SHARE * np.abs(offset).max())
            return -to_lps @ np.where(is_minor, 0, offset)
    fits_as_it_is = not match.is_distinct and match.unmoved >= _ALMOST_AS_GOOD * match.likeness
    if fits_as_it_is or match.distance_mm <= _TOLERATED_MM:
        return np.zeros(3)
    raise InputError(
        f"{scan.name}: seems to lie {match.distance_mm:.0f} mm from {fixed.name}, but matches it too poorly"
        " there to be moved; register it to the T2W, or leave the study out"
    )


def _shows_detail(scan: Volume, gland: Volume) -> bool:
    """Unlike noise, anatomy continues from slice to slice. Interpolated slices would blur the two."""
    core = Closeup.of(scan, gland, own_slices=True).core()
    own = core.detail(scan)
    return core.likeness(own, np.roll(own, 1, axis=0)) >= _ANATOMY_ACROSS_SLICES


def _check_same_gland(closeup: Closeup, match: _Match, scans: dict[str, Volume]) -> None:
    """Noise hides a likeness too, and is no reason to refuse."""
    if match.unmoved >= _NO_LIKENESS or match.is_displaced:
        return
    gland = Volume(closeup.gland, closeup.grid, "the gland")
    if all(_shows_detail(scans[name], gland) for name in ("t2w", "adc")):
        raise InputError(
            f"{scans['adc'].name}: does not show the gland of {scans['t2w'].name}, neither in place nor"
            " within 15 mm; is it another study's, or is its header wrong?"
        )


def _search(closeup: Closeup, reference: np.ndarray, scan: Volume) -> _Match:
    """Every whole-voxel shift at once, because an optimiser that starts 10 mm away ends anywhere."""
    wide = closeup.widened(_SEARCHED_VOXELS).detail(scan)
    shape = [fft.next_fast_len(length, real=True) for length in wide.shape]
    tried = tuple(slice(2 * reach + 1) for reach in _SEARCHED_VOXELS)

    def summed(image: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return fft.irfftn(fft.rfftn(image, shape) * fft.rfftn(weights, shape).conj(), shape)[tried]

    in_gland, floor = reference * closeup.gland, 0.5 * max(closeup.gland.sum(), 1)
    energy = np.maximum(summed(wide**2, closeup.gland.astype(np.float32)), floor)
    likeness = summed(wide, in_gland) / np.sqrt(energy * max(np.square(in_gland).sum(), floor))

    best = np.array(np.unravel_index(likeness.argmax(), likeness.shape))
    at_limit = bool((np.abs(best - _SEARCHED_VOXELS) == _SEARCHED_VOXELS).any())
    offsets = (np.moveaxis(np.indices(likeness.shape), 0, -1) - _SEARCHED_VOXELS) * closeup.grid.voxel_mm
    offset = offsets[tuple(best)] + (0 if at_limit else _summit(likeness, best) * closeup.grid.voxel_mm)
    return _Match(
        offset_mm=offset,
        likeness=float(likeness.max()),
        rival=float(likeness[np.linalg.norm(offsets - offset, axis=-1) > _RIVAL_BEYOND_MM].max()),
        unmoved=float(likeness[np.linalg.norm(offsets, axis=-1) <= ORDINARY_MM].max()),
        at_limit=at_limit,
    )


def _summit(values: np.ndarray, best: np.ndarray) -> np.ndarray:
    """The top of a parabola along each axis, in voxels from the `best` one."""
    before, after = (values[tuple((best + side * np.eye(3, dtype=int)).T)] for side in (-1, 1))
    return (after - before) / np.maximum(2 * (2 * values[tuple(best)] - before - after), 1e-9)


def _registered(closeup: Closeup, reference: np.ndarray, scan: Volume) -> np.ndarray:
    """The LPS offset that remains of a scan that is nearly in place."""
    wide = closeup.widened(np.array([2, 3, 3]))
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsCorrelation()
    method.SetMetricFixedMask(closeup.grid.image(closeup.gland))
    method.SetInterpolator(sitk.sitkBSpline)
    method.SetOptimizerAsAmoeba(0.5, numberOfIterations=60, parametersConvergenceTolerance=0.05)
    method.SetInitialTransform(sitk.TranslationTransform(3))
    method.SetNumberOfWorkUnits(1)  # So that sums, and with them the result, are the same on every machine.
    images = closeup.grid.image(reference), wide.grid.image(wide.detail(scan))
    return np.array(method.Execute(*images).GetParameters())

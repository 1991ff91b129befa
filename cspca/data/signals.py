"""Checks that each sequence holds the scanner's own signal, and the unit of ADC."""

from itertools import combinations

import numpy as np
from scipy import ndimage

from analysis.errors import InputError
from analysis.grid import Grid
from analysis.masks import CORNERS_TOUCH
from analysis.prepared import PHANTOM_MARK
from cspca.data.closeup import Closeup
from cspca.data.geometry import resampled
from cspca.data.masks import WARNING
from cspca.data.volume import Volume

_GLAND_ADC = (400, 3000)
_ADC_UNITS = {"1e-6 mm2/s": 1.0, "1e-3 mm2/s": 1e3, "mm2/s": 1e6}
_MAX_NEGATIVE_SHARE = 0.1
_MAX_UNDEFINED_SHARE = 0.2
_SAMPLE_MM, _SAMPLES_AVERAGED = 2.0, 3
_LEAST_CONTINUITY = 0.15
"""Real scans have 0.75 or more, and noise has 0 give or take 0.03."""
_LOW_B_LIKENESS, _LOW_B_FLUID = 0.3, 1.15
"""In two real studies, likeness to the ADC is over 0.6 at b=50 and under 0 at b=800. Fluid is over twice as
bright as the gland at b=50, and under three quarters as bright at b=800."""
_SWAPPED_LEAD = 0.3
_STEEP_GRADIENT = 2.0


def check_not_normalised(sequence: str, scan: Volume, negative_share: float, in_gland: np.ndarray) -> None:
    """Contrast is a ratio of signals, so it means nothing once zero has been moved."""
    if 2 * np.count_nonzero(in_gland) < in_gland.size:
        raise InputError(f"{scan.name}: the {sequence.upper()} is zero in most of the gland")
    sample = scan.array[tuple(slice(None, None, max(1, length // 48)) for length in scan.array.shape)]
    centred = sample.min() < 0 and abs(sample.mean()) < 0.1 * sample.std()
    highest = scan.array.max()
    if centred or negative_share > _MAX_NEGATIVE_SHARE:
        sign = "much of it is negative, as after a z-score"
    elif highest <= 1.001 and not (sequence == "adc" and highest < 0.1):  # ADC in mm2/s is that small.
        sign = "no value is above 1"
    else:
        return
    raise InputError(f"{scan.name}: is already normalised ({sign}); give the scanner's own signal")


def check_shows_anatomy(sequence: str, scan: Volume, around_gland: Grid) -> None:
    """However noisy a scan is, each slice resembles the next. `scan` is as stored, not resampled."""
    order = np.argsort(np.round(scan.grid.voxel_mm, 2)[::-1], kind="stable")[::-1]  # The thickest axis first.
    steps = [max(1, round(_SAMPLE_MM / mm)) for mm in scan.grid.voxel_mm]
    box = scan.grid.box_around(around_gland)
    sample = scan.array[box][tuple(slice(None, None, step) for step in steps)].T.transpose(order)
    values = np.sort(sample[sample != 0])
    if values.size and values[0] == values[-1]:
        raise InputError(f"{scan.name}: the {sequence.upper()} is {values[0]:g} all around the gland")
    if not values.size or len(sample) < 2:
        return
    # Clipped, so that a few hot voxels are not taken for the image.
    sample = np.minimum(sample, values[-1 - values.size // 100], dtype=np.float32)
    smooth = ndimage.uniform_filter(sample, (1, _SAMPLES_AVERAGED, _SAMPLES_AVERAGED))
    if _correlation(smooth[:-1], smooth[1:]) < _LEAST_CONTINUITY:
        raise InputError(f"{scan.name}: the {sequence.upper()} shows only noise around the gland")


def check_defined(scan: Volume, gland: Volume) -> None:
    """The background's NaN may reach into the gland's rim, as its zeros do. A hole in the gland may not."""
    if scan.undefined is None:
        return
    in_gland = resampled(gland, scan.grid, nearest=True) > 0
    pieces, _ = ndimage.label(scan.undefined, CORNERS_TOUCH)
    within = np.bincount(pieces[in_gland], minlength=pieces.max() + 1)[1:]
    is_hole = 2 * within > np.bincount(pieces.ravel())[1:]
    if is_hole.any() or within.sum() > _MAX_UNDEFINED_SHARE * in_gland.sum():
        raise InputError(f"{scan.name}: holds NaN or infinity in {within.sum():,} voxels of the gland")


def check_distinct(scans: dict[str, Volume], in_gland: dict[str, np.ndarray]) -> None:
    """Refuse one image given as two sequences."""
    for first, second in combinations(in_gland, 2):
        if np.array_equal(in_gland[first], in_gland[second]):
            raise InputError(f"{scans[second].name}: the same image is given as {first} and as {second}")


def check_diffusion(
    scans: dict[str, Volume], core: Closeup, views: dict[str, np.ndarray], details: dict[str, np.ndarray]
) -> None:
    """Fluid is bright on T2W, on ADC and at a low b-value, and dark at a high one."""
    if not ({"hbv", "adc"} <= scans.keys() and core.gland.any()):
        return
    in_gland = {name: views[name][core.gland] for name in ("hbv", "adc")}
    with_hbv, with_adc = (core.likeness(details["t2w"], details[name]) for name in ("hbv", "adc"))
    if _unit_of(in_gland["hbv"]) and (
        _unit_of(in_gland["adc"]) is None or with_hbv > max(with_adc, 0) + _SWAPPED_LEAD
    ):
        raise InputError(
            f"{scans['adc'].name}: ADC and HBV look swapped: this image does not behave as an ADC map"
            f" in the gland (median {np.median(in_gland['adc']):.4g}), and {scans['hbv'].name} does"
        )
    is_phantom = scans["t2w"].description.startswith(PHANTOM_MARK)  # Some imitate a low b-value on purpose.
    if is_phantom or core.likeness(details["hbv"], details["adc"]) < _LOW_B_LIKENESS:
        return
    in_fluid = views["hbv"][views["adc"] >= np.quantile(views["adc"], 0.99)]
    if np.median(in_fluid) > _LOW_B_FLUID * np.median(in_gland["hbv"]):
        raise InputError(
            f"{scans['hbv'].name}: is bright wherever the ADC is, so it is no high-b image; is it a low"
            " b-value, such as the first volume of a 4D file?"
        )


def gradient_warnings(closeup: Closeup, views: dict[str, np.ndarray]) -> list[str]:
    """A bright peripheral zone makes the T2W's back brighter too, but not the HBV's."""
    if "hbv" not in views or not closeup.gland.any():
        return []
    rows = np.nonzero(closeup.gland)[1]
    front, back = rows <= np.quantile(rows, 0.25), rows >= np.quantile(rows, 0.75)
    in_gland = [views[name][closeup.gland] for name in ("t2w", "hbv")]
    ratio = min(values[back].mean() / max(values[front].mean(), 1e-9) for values in in_gland)
    if ratio < _STEEP_GRADIENT:
        return []
    return [
        f"{WARNING}T2W and HBV are at least {ratio:.1f} times brighter at the back of the gland than at its"
        " front, as with an endorectal coil"
    ]


def adc_unit(scan: Volume, in_gland: np.ndarray) -> tuple[str, float]:
    """The unit's name, and the factor that turns it into 1e-6 mm2/s."""
    if (unit := _unit_of(in_gland)) is None:
        raise InputError(
            f"{scan.name}: the gland's median of {np.median(in_gland):.4g} is no plausible ADC; expected"
            f" {_GLAND_ADC[0]} to {_GLAND_ADC[1]} in 1e-6 mm2/s, or the same in 1e-3 mm2/s or mm2/s"
        )
    return unit, _ADC_UNITS[unit]


def _unit_of(in_gland: np.ndarray) -> str | None:
    median = np.median(in_gland)
    fitting = (
        unit for unit, factor in _ADC_UNITS.items() if _GLAND_ADC[0] <= median * factor <= _GLAND_ADC[1]
    )
    return next(fitting, None)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = ((values - values.mean()).ravel() for values in (first, second))
    scale = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / scale) if scale else 0.0

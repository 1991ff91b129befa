"""Checks that each sequence holds the scanner's own signal, and the unit of ADC."""

from itertools import combinations

import numpy as np

from analysis.errors import InputError
from cspca.data.volume import Volume

_GLAND_ADC = (400, 3000)
_ADC_UNITS = {"1e-6 mm2/s": 1.0, "1e-3 mm2/s": 1e3, "mm2/s": 1e6}
_MAX_NEGATIVE_SHARE = 0.1


def check_not_normalised(sequence: str, scan: Volume, in_field: np.ndarray, in_gland: np.ndarray) -> None:
    """Contrast is a ratio of signals, so it means nothing once zero has been moved."""
    if not np.median(in_gland):
        raise InputError(f"{scan.name}: the {sequence.upper()} is zero in most of the gland")
    sample = scan.array[tuple(slice(None, None, max(1, length // 48)) for length in scan.array.shape)]
    centred = sample.min() < 0 and abs(sample.mean()) < 0.1 * sample.std()
    highest = scan.array.max()
    if centred or np.mean(in_field < 0) > _MAX_NEGATIVE_SHARE:
        sign = "much of it is negative, as after a z-score"
    elif highest <= 1.001 and not (sequence == "adc" and highest < 0.1):  # ADC in mm2/s is that small.
        sign = "no value is above 1"
    else:
        return
    raise InputError(f"{scan.name}: is already normalised ({sign}); give the scanner's own signal")


def check_diffusion_order(scans: dict[str, Volume], in_gland: dict[str, np.ndarray]) -> None:
    for first, second in combinations(in_gland, 2):
        if np.array_equal(in_gland[first], in_gland[second]):
            raise InputError(f"{scans[second].name}: the same image is given as {first} and as {second}")
    if len(in_gland) < 3 or _unit_of(in_gland["hbv"]) is None:
        return
    t2w, hbv, adc = (in_gland[name] for name in ("t2w", "hbv", "adc"))
    # Fluid is bright on T2W and ADC alike, and dark at a high b-value.
    with_hbv, with_adc = _correlation(t2w, hbv), _correlation(t2w, adc)
    if _unit_of(adc) is None or (with_adc < 0.1 and with_hbv > max(with_adc, 0) + 0.3):
        raise InputError(
            f"{scans['adc'].name}: ADC and HBV look swapped: this image does not behave as an ADC map"
            f" in the gland (median {np.median(adc):.4g}), and {scans['hbv'].name} does"
        )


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
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0

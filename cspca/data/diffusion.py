"""Diffusion as shells of one b-value each, and the HBV and ADC that are taken or computed from them."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median_low

import numpy as np

from analysis.errors import InputError
from cspca.data.geometry import coincide
from cspca.data.sources import B_MARK, Source
from cspca.data.volume import Volume

COMPUTED = "computed"
"""What the note of an image starts with if it is not the scanner's."""
HIGH_B = 1000
"""The least b-value, in s/mm2, that is taken unasked."""
LEAST_NAMED_B = 800
"""The least that is accepted where the manifest asks for it."""
COMPUTED_B = 1400
"""The least that PI-RADS v2.1 recommends."""
_MAX_B = 10_000
_SHELL_SHARE, _SHELL_WIDTH = 0.05, 5
"""Scanners that state the b-value as applied give each direction a slightly different one."""
_LEAST_FITTED_SPAN = 400
_NO_SIGNAL_SHARE = 0.02
_MAX_ADC = 4e-3
_MAX_BRIGHTNESS_RATIO = 2


@dataclass(frozen=True)
class Shells:
    """A diffusion scan, whose voxels are read only for the shells that are needed."""

    name: str
    b_values: list[float]
    read: Callable[[float], Volume]
    is_named: bool = False
    """Whether the user singled out this very image, as a file of its own."""


def shell_of_each(b_values: Iterable[float]) -> dict[float, float]:
    """The b-value of the shell that each stated one belongs to."""
    groups: list[list[float]] = []
    for b in sorted(set(b_values)):
        if not groups or b > groups[-1][0] * (1 + _SHELL_SHARE) + _SHELL_WIDTH:
            groups.append([])
        groups[-1].append(b)
    return {b: float(round(median_low(group))) for group in groups for b in group}


def direction_of(gradient: Sequence[float]) -> tuple[float, ...] | None:
    """The same value for all gradients along one line, and `None` for no gradient."""
    if not (length := math.hypot(*gradient)) > 1e-3:
        return None
    rounded = [round(part / length, 2) for part in gradient]
    return max(tuple(sign * part + 0.0 for part in rounded) for sign in (1, -1))


def trace(images: Sequence[np.ndarray], directions: Sequence[Hashable | None], name: str) -> np.ndarray:
    """One shell as one image: the scanner's own trace if it is there, else the directions' geometric mean.

    An image with no direction, among others that have one, is the trace.
    """
    repeats: dict[Hashable, list[np.ndarray]] = {}
    for image, direction in zip(images, directions, strict=True):
        repeats.setdefault(direction, []).append(image)
    # The trace is the geometric mean itself, so it does no harm among directions that are not stated.
    means = repeats.get(None) or [np.mean(same_direction, axis=0) for same_direction in repeats.values()]
    if len(means) == 1:
        return means[0]
    levels = [float(image.mean()) for image in means]
    if None in repeats and max(levels) > _MAX_BRIGHTNESS_RATIO * min(levels):
        raise InputError(
            f"{name}: images that state one b-value differ too much in brightness to be one shell;"
            " their b-values may have been overwritten"
        )
    with np.errstate(divide="ignore"):
        return np.exp(sum(np.log(np.maximum(mean, 0), dtype=np.float32) for mean in means) / len(means))


def can_fit(b_values: Sequence[float]) -> bool:
    """Whether these rising b-values span enough to fit a decay."""
    return len(b_values) > 1 and b_values[-1] - b_values[0] >= _LEAST_FITTED_SPAN


def high_b_image(shells: Shells, source: Source) -> Volume:
    """The HBV: an acquired shell where one fits, and otherwise a computed one."""
    highest = shells.b_values[-1]
    if source.b_value:
        wanted = _asked_b(source)
    elif highest >= (LEAST_NAMED_B if source.series or shells.is_named else HIGH_B):
        wanted = highest
    else:
        wanted = COMPUTED_B
    acquired = min(shells.b_values, key=lambda b: abs(b - wanted))
    if abs(acquired - wanted) <= _SHELL_SHARE * wanted:
        volume = shells.read(acquired)
        among = f" taken from {_listed(shells.b_values)}" * (len(shells.b_values) > 1)
        *notes, last = volume.notes or ("",)
        return replace(volume, notes=(*notes, f"{last}, b={acquired:g}{among}".removeprefix(", ")))
    if not can_fit(shells.b_values):
        way_out = f"; to use it as it is, end the path in the manifest with {B_MARK}{highest:g}"
        raise InputError(
            f"{shells.name}: has only b={_listed(shells.b_values)}; the HBV needs"
            f" b={source.b_value or f'{HIGH_B} or more'}, or two b-values {_LEAST_FITTED_SPAN} apart to be"
            f" computed from{way_out * (highest >= LEAST_NAMED_B)}"
        )
    volume, adc, unweighted = _fit(shells, shells.b_values)
    image = unweighted * np.exp(-wanted * adc)
    if wanted > highest:  # Noise can give any slope, but signal never rises with b.
        image = np.minimum(image, np.maximum(volume.array, 0))
    note = f"{COMPUTED} at b={wanted:g} from b={_listed(shells.b_values)}"
    return replace(volume, array=image.astype(np.float32), notes=(*volume.notes, note))


def fitted_adc(shells: Shells) -> Volume:
    """In 1e-6 mm2/s. Above b=1000 the decay is no longer exponential, so such shells are a last resort."""
    if not can_fit(shells.b_values):
        raise InputError(
            f"{shells.name}: is no ADC map, and has only b={_listed(shells.b_values)}; an ADC is computed"
            f" from two b-values at least {_LEAST_FITTED_SPAN} apart"
        )
    b_values = shells.b_values
    while b_values[-1] > HIGH_B and can_fit(b_values[:-1]):
        b_values = b_values[:-1]
    volume, adc, _ = _fit(shells, b_values)
    note = f"{COMPUTED} from b={_listed(b_values)}"
    return replace(volume, array=(1e6 * adc).astype(np.float32), notes=(*volume.notes, note))


def _fit(shells: Shells, b_values: Sequence[float]) -> tuple[Volume, np.ndarray, np.ndarray]:
    """The highest shell, and the ADC in mm2/s and the signal at b=0 of a log-linear fit.

    A shell has no say where it is zero. Both results are 0 where there is no signal to fit.
    """
    first = shells.read(b_values[0])
    sums = np.zeros((5, *first.grid.shape))
    for b in b_values:
        volume = first if b == b_values[0] else shells.read(b)
        if not coincide(volume.grid, first.grid):
            raise InputError(f"{shells.name}: its slices at b={b:g} are not those at b={b_values[0]:g}")
        seen = volume.array > 0
        log = np.log(np.where(seen, volume.array, 1), dtype=float)
        sums += (seen, b * seen, b * b * seen, log, b * log)
    count, sum_b, sum_bb, sum_log, sum_b_log = sums
    fitted = (count > 1) & (first.array > _NO_SIGNAL_SHARE * np.quantile(first.array, 0.99))
    spread = np.where(fitted, count * sum_bb - sum_b**2, np.inf)
    adc = np.clip((sum_b * sum_log - count * sum_b_log) / spread, 0, _MAX_ADC)
    return volume, adc, fitted * np.exp((sum_log + adc * sum_b) / np.maximum(count, 1))


def _asked_b(source: Source) -> float:
    if not (source.b_value.isdecimal() and LEAST_NAMED_B <= int(source.b_value) <= _MAX_B):
        raise InputError(f"{source}: {B_MARK} needs a whole number from {LEAST_NAMED_B} to {_MAX_B}")
    return float(source.b_value)


def _listed(b_values: Sequence[float]) -> str:
    return ", ".join(f"{b:g}" for b in b_values)

"""Bootstraps in which the patient is the sampling unit.

A resample is a column of weights that says how often each case was drawn, so thousands of resamples are
a few array operations.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis.errors import TooFewPatientsError, UndefinedError

RESAMPLES = 10_000
FEWEST_PATIENTS = 5
"""Resampling fewer shows too little of the variation between patients, and intervals come out narrow."""
_Z = 1.959964
_WEIGHTS_AT_ONCE = 150_000
"""Small enough to stay in the processor's cache."""

Statistic = Callable[[np.ndarray], np.ndarray]
"""From weights shaped (cases, resamples) to values shaped (..., resamples), NaN where undefined."""


@dataclass(frozen=True)
class Interval:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    @staticmethod
    def of_share(value: float, replicates: np.ndarray, patients: int) -> "Interval":
        """Wilson's interval, for as many independent trials as would vary like the `replicates`.

        Percentiles are too narrow near 0 and 1, and have no width at all when every cancer is found. Where
        nothing varies, each of the `patients` is one trial.
        """
        value, variance = float(np.clip(value, 0, 1)), np.nanvar(replicates)
        trials = value * (1 - value) / variance if variance > 1e-12 and 0 < value < 1 else patients
        pull = _Z**2 / trials
        centre, reach = value + pull / 2, np.sqrt(pull * (value * (1 - value) + pull / 4))
        low, high = (round(float(end / (1 + pull)), 12) + 0.0 for end in (centre - reach, centre + reach))
        return Interval(value, low, high)


@dataclass(frozen=True)
class Estimate(Interval):
    """A difference or an effect, with the two-sided p for its being zero."""

    p: float

    @classmethod
    def of(cls, value: float, replicates: np.ndarray) -> Self:
        """By percentiles. Resamples without a value, such as those with one class, are passed over."""
        # Rounding keeps differences that should cancel from counting as gains.
        replicates = replicates[~np.isnan(replicates)].round(12)
        if np.isnan(value) or not replicates.size:
            raise UndefinedError("the statistic has no value on these cases")
        low, high = np.percentile(replicates, [2.5, 97.5])
        p = min(1.0, 2 * min((replicates <= 0).mean(), (replicates >= 0).mean()))
        return cls(round(float(value), 12) + 0.0, float(low) + 0.0, float(high) + 0.0, float(p))

    @classmethod
    def of_paired_shares(cls, value: float, replicates: np.ndarray, patients: int) -> Self:
        """Bonett and Price's interval, which adds a patient who differs each way.

        Two models often decide only a few cancers differently, or none, and percentiles then claim too much.
        """
        value, total = float(value), patients + 2
        centre = value * patients / total
        error = math.sqrt(np.nanvar(replicates) * patients**2 + 2 + 2 * value * centre) / total
        low, high = max(centre - _Z * error, -1.0), min(centre + _Z * error, 1.0)
        return cls(round(value, 12) + 0.0, low, high, math.erfc(abs(centre) / error / math.sqrt(2)))


def require_patients(count: int, description: str) -> None:
    """Refuse to give an interval on too few patients. `description` ends the reason."""
    if count < FEWEST_PATIENTS:
        raise TooFewPatientsError(f"fewer than {FEWEST_PATIENTS} patients {description}")


def _patient_numbers(patients: ArrayLike) -> tuple[np.ndarray, int]:
    numbers, names = pd.factorize(np.asarray(patients), sort=True)
    if (numbers < 0).any():
        raise UndefinedError("some cases have no patient id")
    require_patients(len(names), "are in the sample")
    return numbers, len(names)


def _times_drawn(rng: np.random.Generator, patients: int, resamples: int) -> np.ndarray:
    """Counts shaped (patients, resamples). Narrow integers are faster to draw."""
    drawn = rng.integers(
        patients, size=(patients, resamples), dtype=np.promote_types(np.min_scalar_type(patients), "u2")
    )
    cells = np.multiply(drawn, resamples, dtype=np.int32)
    cells += np.arange(resamples, dtype=np.int32)
    return np.bincount(cells.ravel(), minlength=cells.size).astype(np.int32).reshape(cells.shape)


def _batch_widths(resamples: int, rows: int) -> list[int]:
    step = max(1, _WEIGHTS_AT_ONCE // rows)
    return [min(step, resamples - start) for start in range(0, resamples, step)]


def bootstrap(
    statistic: Statistic, patients: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 0
) -> list[Estimate]:
    """An estimate for each value that `statistic` returns. `patients` names each case's patient."""
    return list(map(Estimate.of, *resample(statistic, patients, resamples=resamples, seed=seed)))


def resample(
    statistic: Statistic, patients: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The statistic's values on the cases as they are, and a row of replicates for each."""
    numbers, count = _patient_numbers(patients)
    rng = np.random.default_rng(seed)
    batches = []
    with np.errstate(invalid="ignore", divide="ignore"):
        observed = np.ravel(statistic(np.ones((len(numbers), 1), dtype=np.int32)))
        for width in _batch_widths(resamples, len(numbers)):
            batches.append(np.reshape(statistic(_times_drawn(rng, count, width)[numbers]), (-1, width)))
    return observed, np.hstack(batches)


def bootstrap_mean(
    values: ArrayLike, patients: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 0
) -> Estimate:
    """The mean of `values`, such as paired differences, with each patient's values drawn together."""
    values = np.asarray(values, dtype=float)
    numbers, count = _patient_numbers(patients)
    if values.shape != numbers.shape or not np.isfinite(values).all():
        raise UndefinedError("every case needs one finite value and a patient id")
    # Patients with the same total and count are interchangeable, and decisions give only a few such kinds.
    totals = np.column_stack([np.bincount(numbers, values), np.bincount(numbers)])
    kinds, frequency = np.unique(totals, axis=0, return_counts=True)
    rng, widths = np.random.default_rng(seed), _batch_widths(resamples, len(kinds))
    sums = np.vstack([rng.multinomial(count, frequency / count, size=width) @ kinds for width in widths])
    return Estimate.of(values.mean(), sums[:, 0] / sums[:, 1])


def pooled_bootstrap_mean(values: ArrayLike, *, resamples: int = RESAMPLES, seed: int = 0) -> Estimate:
    """The paper's form, which takes every row as independent, even one patient's under several seeds."""
    return bootstrap_mean(values, np.arange(np.size(values)), resamples=resamples, seed=seed)


def running_totals(weights: np.ndarray) -> np.ndarray:
    """Row k holds the sum of the first k rows, from none of them to all."""
    totals = np.zeros((len(weights) + 1, weights.shape[1]), dtype=weights.dtype)
    np.cumsum(weights, axis=0, dtype=weights.dtype, out=totals[1:])
    return totals


def weighted_median(values: np.ndarray) -> Statistic:
    """The median of the values that are not NaN, as a statistic."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    ranked = np.append(values[order], np.nan)

    def median(weights: np.ndarray) -> np.ndarray:
        totals = running_totals(weights[order])
        twice, whole = 2 * totals[1:], totals[-1]
        return (ranked[(twice < whole).sum(axis=0)] + ranked[(twice <= whole).sum(axis=0)]) / 2

    return median

"""Paired tests, effect sizes, and summaries over training seeds."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from analysis.bootstrap import Estimate, bootstrap, running_totals
from analysis.errors import UndefinedError


def mcnemar(first_only: int, second_only: int) -> float:
    """Two-sided p: exact below 25 discordant pairs, and a continuity-corrected chi-square from there."""
    discordant = first_only + second_only
    if discordant < 25:
        return float(stats.binomtest(first_only, discordant).pvalue) if discordant else 1.0
    return float(stats.chi2.sf((abs(first_only - second_only) - 1) ** 2 / discordant, df=1))


def discordant_patients(first: ArrayLike, second: ArrayLike, patients: ArrayLike) -> tuple[int, int]:
    """How many patients the first model flags more often than the second, and how many less often."""
    net = pd.Series(np.subtract(first, second, dtype=float)).groupby(np.asarray(patients)).sum().round(9)
    return int((net > 0).sum()), int((net < 0).sum())


def paired_wilcoxon(differences: ArrayLike) -> float:
    """Two-sided p that paired differences are centred on zero."""
    differences = _finite(differences)
    return float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0


def seed_wilcoxon(gains: ArrayLike) -> float:
    """The paper's test of one gain per seed: one-sided, with the ranks of zeros split between the signs."""
    # Equal gains, reached by different sums, must tie.
    return float(stats.wilcoxon(_finite(gains).round(12), alternative="greater", zero_method="zsplit").pvalue)


def seed_summary(values: ArrayLike) -> tuple[float, float | None]:
    """The mean and the sample standard deviation, which one seed does not have."""
    values = _finite(values, at_least=1)
    return float(values.mean()), float(values.std(ddof=1)) if len(values) > 1 else None


def paired_effect_size(differences: ArrayLike) -> Estimate:
    """The rank-biserial correlation of one difference per patient: +1 if all are positive, -1 if none is."""
    differences = _finite(differences)
    if not differences.any():
        return Estimate(0.0, 0.0, 0.0, 1.0)
    order = np.argsort(np.abs(differences))[np.count_nonzero(differences == 0) :]
    sizes, signs = np.abs(differences[order]), np.sign(differences[order])
    smaller, no_larger = (np.searchsorted(sizes, sizes, side) for side in ("left", "right"))

    def correlation(weights: np.ndarray) -> np.ndarray:
        totals = running_totals(moved := weights[order])
        twice_ranks = totals[smaller] + totals[no_larger] + 1  # Ties share their mean rank.
        return signs @ (moved * twice_ranks) / (totals[-1] * (totals[-1] + 1.0))

    return bootstrap(correlation, np.arange(len(differences)))[0]


def cohens_d(first: ArrayLike, second: ArrayLike) -> float:
    """The difference of two groups' means in units of their pooled standard deviation."""
    first, second = _finite(first), _finite(second)
    variance = (first.var() * len(first) + second.var() * len(second)) / (len(first) + len(second) - 2)
    if not variance:
        raise UndefinedError("the values do not vary")
    return float((first.mean() - second.mean()) / np.sqrt(variance))


def _finite(values: ArrayLike, at_least: int = 2) -> np.ndarray:
    values = np.asarray(values, dtype=float)
    if not np.isfinite(values).all():
        raise UndefinedError("some values are missing")
    if len(values) < at_least:
        raise UndefinedError(f"needs at least {at_least} values, and has {len(values)}")
    return values

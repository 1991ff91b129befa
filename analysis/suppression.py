"""Which of a backbone's false positives the refinement head removes."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from analysis.errors import UndefinedError
from analysis.masks import Region, dice, numbered

SURVIVAL_DICE = 0.3
GONE, SHRUNK, KEPT = "gone", "shrunk", "kept"
NO_LESION = "no lesion to compare"
_SIZE_EDGES_MM3 = (0, 37.5, 150, 750, np.inf)
_SIZE_NAMES = ("under 37.5 mm³", "37.5 to 150 mm³", "150 to 750 mm³", "750 mm³ or more")


def unmatched(regions: list[Region], others: list[Region], shape: tuple[int, ...]) -> list[bool]:
    """For each region, whether no single one of `others` overlaps it with a Dice above 0.3."""
    volume, sizes = numbered(others, shape), [other.size for other in others]
    shared = [np.bincount(region.values(volume), minlength=len(others) + 1)[1:] for region in regions]
    return [
        not (dice(counts, region.size, sizes) > SURVIVAL_DICE).any()
        for region, counts in zip(regions, shared, strict=True)
    ]


def fates(before: list[Region], after: list[Region], shape: tuple[int, ...]) -> list[str]:
    """What became of each of the backbone's regions, by the refined model's detections that overlap it."""
    volume, sizes = numbered(after, shape), np.array([0, *(region.size for region in after)])
    remains = (sizes[np.unique(region.values(volume))].sum() for region in before)
    return [
        GONE if not left else SHRUNK if left < region.size else KEPT
        for region, left in zip(before, remains, strict=True)
    ]


def cosine_similarity(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """The cosine between contrast vectors along the last axis; NaN where one has a gap or no length."""
    first, second = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    lengths = [np.linalg.norm(vectors, axis=-1) for vectors in (first, second)]
    return (first * second).sum(axis=-1) / np.where(
        np.minimum(*lengths) < 1e-9, np.nan, np.multiply(*lengths)
    )


def tier_cuts(cosines: pd.Series) -> np.ndarray:
    """The cosines that part the low, mid and high thirds."""
    if cosines.isna().all():
        raise UndefinedError("no false positive shares a case with a lesion")
    return np.nanpercentile(cosines, [33.333, 66.667])


def similarity_tiers(cosines: pd.Series) -> pd.Series:
    """Low, mid and high thirds of the cosines. A value on a cut goes to the lower tier."""
    codes = np.full(len(cosines), 3)
    if (known := cosines.notna().to_numpy()).any():
        codes[known] = np.searchsorted(tier_cuts(cosines), cosines[known])
    return pd.Series(
        pd.Categorical.from_codes(codes, pd.Index(["low", "mid", "high", NO_LESION])), cosines.index
    )


def size_classes(volumes_mm3: pd.Series) -> pd.Series:
    """Each volume's class, by name."""
    return pd.cut(volumes_mm3, _SIZE_EDGES_MM3, labels=_SIZE_NAMES, right=False)


def suppression_rates(groups: pd.Series, suppressed: pd.Series) -> pd.DataFrame:
    """For each group that has regions: how many, their share of all, and how many the head suppressed."""
    table = (
        suppressed.astype(int)
        .groupby(groups.rename("group"), observed=True)
        .agg(regions="size", suppressed="sum")
    )
    shares = {"share": table["regions"] / len(groups), "rate": table["suppressed"] / table["regions"]}
    return table.assign(**shares).reset_index()


def chi_square(groups: ArrayLike, suppressed: ArrayLike, patients: ArrayLike) -> tuple[float, int, float]:
    """Does the rate differ between groups? A score test with the variance taken between patients.

    Returns the statistic, its degrees of freedom and p.
    """
    membership, outcome = _test_inputs(groups, suppressed)
    terms = (membership - membership.mean(axis=0))[:, 1:] * (outcome - outcome.mean())[:, None]
    by_patient = pd.DataFrame(terms).groupby(np.asarray(patients)).sum().to_numpy()
    total, freedom = by_patient.sum(axis=0), terms.shape[1]
    if len(by_patient) <= freedom:
        raise UndefinedError("too few patients have these false positives")
    statistic = float(total @ np.linalg.pinv(by_patient.T @ by_patient) @ total)
    return statistic, freedom, float(stats.chi2.sf(statistic, freedom))


def pooled_chi_square(groups: ArrayLike, suppressed: ArrayLike) -> tuple[float, int, float]:
    """The paper's form: Pearson's test, which takes every region as independent."""
    membership, outcome = _test_inputs(groups, suppressed)
    test = stats.chi2_contingency([outcome @ membership, (1 - outcome) @ membership], correction=False)
    return float(test.statistic), int(test.dof), float(test.pvalue)


def _test_inputs(groups: ArrayLike, suppressed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    membership = pd.get_dummies(pd.Series(np.asarray(groups))).to_numpy(dtype=float)
    outcome = np.asarray(suppressed, dtype=float)
    if membership.shape[1] < 2:
        raise UndefinedError("fewer than two groups have false positives")
    if outcome.min() == outcome.max():
        raise UndefinedError(f"the head suppressed {'all' if outcome[0] else 'none'} of them")
    return membership, outcome

"""Case-level metrics. Operating curves come from the scores themselves, with no grid of thresholds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from analysis.errors import UndefinedError

SWEEP_TARGETS = (0.80, 0.85, 0.90, 0.95)


def of_class(values: ArrayLike, labels: ArrayLike, label: int) -> np.ndarray:
    """The values of the positive (1) or the negative (0) cases, of which there must be some."""
    values, labels = np.asarray(values, dtype=float), np.asarray(labels, dtype=float)
    if values.shape != labels.shape:
        raise UndefinedError(f"there are {values.size} values for {labels.size} labels")
    if np.isnan(values).any() or not np.isin(labels, (0, 1)).all():
        raise UndefinedError("every case needs a value and a label of 0 or 1; leave out those without")
    if not (labels == label).any():
        raise UndefinedError(f"there are no {'positive' if label else 'negative'} cases")
    return values[labels == label]


def sensitivity(flagged: ArrayLike, labels: ArrayLike) -> float:
    """The share of the positives that are flagged."""
    return float(of_class(flagged, labels, 1).mean())


def specificity(flagged: ArrayLike, labels: ArrayLike) -> float:
    """The share of the negatives that are not flagged."""
    return float((1 - of_class(flagged, labels, 0)).mean())


def auroc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The area under the ROC curve, by ranks, so that ties count half and infinite scores are allowed."""
    positives, negatives = of_class(scores, labels, 1), of_class(scores, labels, 0)
    ranks = stats.rankdata(np.concatenate([positives, negatives]))[: len(positives)]
    return float((ranks.mean() - (len(positives) + 1) / 2) / len(negatives))


def auroc_placements(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For each positive, then each negative, the share of the other class that it ranks rightly against."""
    positives, negatives = of_class(scores, labels, 1), of_class(scores, labels, 0)
    right = (positives[:, None] > negatives) + (positives[:, None] == negatives) / 2
    return right.mean(axis=1), right.mean(axis=0)


def operating_curve(scores: ArrayLike, labels: ArrayLike) -> pd.DataFrame:
    """Every operating point, most specific first. A row flags the cases that score at least its `cut`."""
    positives, negatives = np.sort(of_class(scores, labels, 1)), np.sort(of_class(scores, labels, 0))
    cuts = np.unique(np.concatenate([positives, negatives, [np.inf]]))[::-1]
    return pd.DataFrame(
        {
            "cut": cuts,
            "sensitivity": (len(positives) - np.searchsorted(positives, cuts)) / len(positives),
            "specificity": np.searchsorted(negatives, cuts) / len(negatives),
        }
    )


def matched_point(curve: pd.DataFrame, target: float) -> pd.Series:
    """The most specific row of a curve whose sensitivity is at least `target`."""
    caught, cleared = curve["sensitivity"].to_numpy(), curve["specificity"].to_numpy()
    reaching = np.flatnonzero(caught >= target - 1e-12)
    if not reaching.size:
        raise UndefinedError(f"no operating point reaches a sensitivity of {target}")
    return curve.iloc[reaching[np.lexsort((caught[reaching], cleared[reaching]))[-1]]]


def nearest_point(curve: pd.DataFrame, target: float) -> pd.Series:
    """The paper's rule: the sensitivity nearest `target` from either side, then the most specific point."""
    distance = (curve["sensitivity"] - target).abs()
    nearest = curve[distance <= distance.min() + 1e-9]
    return nearest.sort_values(["specificity", "cut"], ascending=[False, True]).iloc[0]


def sensitivity_sweep(curve: pd.DataFrame, targets: Sequence[float] = SWEEP_TARGETS) -> pd.DataFrame:
    """The matched point for each target."""
    return pd.DataFrame([{"target": target, **dict(matched_point(curve, target))} for target in targets])


def predictive_values(sensitivity: float, specificity: float, prevalence: float) -> tuple[float | None, ...]:
    """PPV and NPV by Bayes' rule. PPV is `None` if nobody is flagged, and NPV if everybody is."""
    if not 0 < prevalence < 1:
        raise UndefinedError(f"a prevalence must lie between 0 and 1, not {prevalence}")
    flagged = (sensitivity * prevalence, (1 - specificity) * (1 - prevalence))
    cleared = (specificity * (1 - prevalence), (1 - sensitivity) * prevalence)
    return tuple(right / (right + wrong) if right + wrong else None for right, wrong in (flagged, cleared))

"""Calibrating case scores: a threshold with a guaranteed sensitivity, and temperature and Platt scaling."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from analysis.errors import UndefinedError
from analysis.metrics import of_class

_SLOPES = (0.01, 10.0)
"""Temperatures from 100 to 0.1. A positive slope keeps the order of the cases."""

_LEAST_TO_TUNE_ON = 5


def cancers_needed(sensitivity: float, confidence: float) -> int:
    """The fewest cancers for which flagging all of them shows `sensitivity` with `confidence`."""
    for name, value in (("sensitivity", sensitivity), ("confidence", confidence)):
        if not 0 < value < 1:
            raise UndefinedError(f"the {name} must be above 0 and below 1, not {value}")
    return max(1, math.ceil(round(math.log1p(-confidence) / math.log(sensitivity), 9)))


def sensitivity_threshold(positive_scores: ArrayLike, sensitivity: float, confidence: float) -> float:
    """The highest of the scores at or above which, with `confidence`, `sensitivity` of new cancers will lie.

    Give one score per patient. This is the one-sided tolerance limit from order statistics: the k-th lowest
    of n scores is too high only if fewer than k fell among the lowest `1 - sensitivity` of all cancers, a
    binomial event. It holds for any distribution, and ties only make it safer.
    """
    scores = np.sort(np.asarray(positive_scores, dtype=float), axis=None)
    if np.isnan(scores).any():
        raise UndefinedError("every cancer needs a score, and some are NaN")
    if len(scores) < (needed := cancers_needed(sensitivity, confidence)):
        raise UndefinedError(
            f"a sensitivity of {sensitivity} at a confidence of {confidence} needs at least {needed} "
            f"patients with cancer, and there are {len(scores)}"
        )
    holds = stats.binom.sf(np.arange(1, len(scores)), len(scores), 1 - sensitivity) >= confidence
    return float(scores[holds.sum()])


def probability_flagging(score: float) -> float:
    """The probability threshold whose logit is exceeded by the float32 scores at or above `score`.

    Above a score of about 23, probabilities are coarser than scores, so some just below are flagged too.
    """
    below = float(np.nextafter(np.float32(score), np.float32(-np.inf)))
    probability = float(special.expit((score + below) / 2))
    while probability and special.logit(probability) >= score:
        probability = math.nextafter(probability, 0)
    return probability


def patient_scores(cases: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """One score for each patient with cancer, and for each without: that of their worst-judged study."""
    cancers = cases[cases["label"] == 1].groupby("patient_id")["score"].min()
    others = cases[(cases["label"] == 0) & ~cases["patient_id"].isin(cancers.index)]
    return cancers.to_numpy(), others.groupby("patient_id")["score"].max().to_numpy()


def exact_share(hits: ArrayLike, confidence: float) -> dict[str, float] | None:
    """The share of true values with its two-sided Clopper-Pearson interval; `None` if there are no values."""
    hits = np.asarray(hits, dtype=bool)
    if not hits.size:
        return None
    low, high = stats.binomtest(int(hits.sum()), hits.size).proportion_ci(confidence)
    return {"value": float(hits.mean()), "low": float(low), "high": float(high)}


@dataclass(frozen=True)
class Scaling:
    """A map from a score to calibrated log-odds. The temperature is 1 / slope."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, scores: ArrayLike) -> np.ndarray:
        return self.slope * np.asarray(scores, dtype=float) + self.intercept


def fit_temperature(scores: ArrayLike, labels: ArrayLike) -> Scaling:
    """The best slope, with no intercept."""
    return _fit(scores, labels, intercepts=(0, 0))


def fit_platt(scores: ArrayLike, labels: ArrayLike) -> Scaling:
    """The best slope and intercept."""
    return _fit(scores, labels, intercepts=(-np.inf, np.inf))


def brier_score(log_odds: ArrayLike, labels: ArrayLike) -> float:
    """The mean squared error of the probabilities."""
    return float(np.mean((special.expit(log_odds) - np.asarray(labels)) ** 2))


def _fit(scores: ArrayLike, labels: ArrayLike, intercepts: tuple[float, float]) -> Scaling:
    """Minimise the mean cross-entropy. No scaling can move an infinite score, so those are passed over."""
    groups = [of_class(scores, labels, label) for label in (0, 1)]
    negatives, positives = (group[np.isfinite(group)] for group in groups)
    if not (negatives.size and positives.size):
        raise UndefinedError("one class has no finite score")

    def loss(parameters: np.ndarray) -> float:
        scaling = Scaling(*parameters)
        return -special.log_expit(np.concatenate([scaling(positives), -scaling(negatives)])).mean()

    return Scaling(*optimize.minimize(loss, [1.0, 0.0], bounds=[_SLOPES, intercepts], tol=1e-12).x.tolist())


def tuned_threshold(scores: ArrayLike, labels: ArrayLike, sensitivity: float) -> float | None:
    """The score above which about `sensitivity` of the positives lie; `None` if they are too few to tell.

    Harrell and Davis's quantile weighs several cases, so no single one sets it. Where the classes lie
    apart, the threshold moves halfway down to the negatives.
    """
    scores, positive = np.asarray(scores, dtype=float), np.asarray(labels, dtype=bool)
    positives, negatives = (scores[np.isfinite(scores) & members] for members in (positive, ~positive))
    if min(len(positives), len(negatives)) < _LEAST_TO_TUNE_ON:
        return None
    (upper,), (lower,) = (
        stats.mstats.hdquantiles(positives, 1 - sensitivity),
        stats.mstats.hdquantiles(negatives, sensitivity),
    )
    return float(min(upper, (upper + lower) / 2))

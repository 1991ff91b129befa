"""Temperature and Platt scaling of case scores, the baselines that a refinement head has to beat."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from analysis.errors import UndefinedError
from analysis.metrics import of_class

_SLOPES = (0.01, 10.0)
"""Temperatures from 100 to 0.1. A positive slope keeps the order of the cases."""


@dataclass(frozen=True)
class Scaling:
    """A map from a score to calibrated log-odds. The temperature is 1 / slope."""

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, scores: ArrayLike) -> np.ndarray:
        return self.slope * np.asarray(scores, dtype=float) + self.intercept


def fit_temperature(scores: ArrayLike, labels: ArrayLike) -> Scaling:
    return _fit(scores, labels, intercepts=(0, 0))


def fit_platt(scores: ArrayLike, labels: ArrayLike) -> Scaling:
    return _fit(scores, labels, intercepts=(-np.inf, np.inf))


def brier_score(log_odds: ArrayLike, labels: ArrayLike) -> float:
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
